"""Kernels as tables: the ceilings first, then every problem, then what was not measured and why."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import geometric_mean

from fleetmark.analysis.output import grid
from fleetmark.kernels.problems import AllReduce, Convolution, Copy, Gemm, Matrix, Recurrent
from fleetmark.kernels.rows import OK, Json
from fleetmark.kernels.saved import Kernels, rate_of
from loadgen.table import number
from loadgen.textfile import printable

TITLES = {Gemm.kind: "GEMM", Convolution.kind: "Convolution", Recurrent.kind: "Recurrent layer"}
TEXT_COLUMNS = ("problem", "problems", "kind", "precision", "copy", "status", "reason")
CREDIT = "The problem sizes are those of Baidu Research's DeepBench."


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[dict[str, str]]
    notes: list[str] = field(default_factory=list)


def format_kernels(kernels: Kernels) -> str:
    tables = [*ceiling_tables(kernels), *problem_tables(kernels)]
    return "\n\n".join([printable(heading(kernels)), *format_tables(tables), *closing_words(kernels)])


def format_tables(tables: Iterable[Table]) -> list[str]:
    return [
        "\n".join([printable(table.title), *grid(table.rows, TEXT_COLUMNS), *map(printable, table.notes)])
        for table in tables
        if table.rows
    ]


def heading(kernels: Kernels) -> str:
    versions = kernels.section["libraries"] | {"driver": kernels.run.system["driver"]}
    names = {"torch": "PyTorch", "cuda": "CUDA", "cudnn": "cuDNN", "driver": "driver"}
    return " · ".join([kernels.hardware, *(f"{names[k]} {versions[k]}" for k in names if versions[k])])


def closing_words(kernels: Kernels) -> list[str]:
    done, planned = len(kernels.rows), kernels.section["planned"] or 0
    words = f"{len(kernels.timed):,} of {max(done, planned):,} measurements were timed and matched their reference."
    if done < planned:
        words += " The run was interrupted: `fleetmark kernels --resume` finishes it."
    return [f"{words} {CREDIT}"]


def ceiling_tables(kernels: Kernels) -> list[Table]:
    peaks = [
        {
            "precision": row["precision"] or "-",
            "TFLOP/s": number(row["tflops"]),
            "sustained": number(row["sustained_tflops"]),
            "problem": row["name"],
        }
        for row in _of_kind(kernels.timed, Matrix.kind)
    ]
    copies = [
        {"copy": row["name"], "GB/s": number(row["gb_per_s"])} for row in _of_kind(kernels.timed, Copy.kind)
    ]
    rates: dict[tuple[str, str], list[float]] = defaultdict(list)
    for row in kernels.timed:
        if row["kind"] in TITLES:
            rates[TITLES[row["kind"]], row["precision"] or "-"].append(rate_of(row))
    overview = [
        {
            "kind": kind,
            "precision": precision,
            "timed": str(len(values)),
            "slowest": number(min(values)),
            "geometric mean": number(geometric_mean(values)),
            "fastest": number(max(values)),
        }
        for (kind, precision), values in rates.items()
    ]
    return [
        Table("Peak matrix rate", peaks),
        Table("Bandwidth", copies),
        Table("DeepBench, TFLOP/s", overview),
    ]


def problem_tables(kernels: Kernels) -> list[Table]:
    tables = [Table(title, _by_problem(_of_kind(kernels.rows, kind))) for kind, title in TITLES.items()]
    return [*tables, _all_reduce(_of_kind(kernels.timed, AllReduce.kind)), _not_measured(kernels.rows)]


def _of_kind(rows: list[Json], kind: str) -> list[Json]:
    return [row for row in rows if row["kind"] == kind]


def _by_problem(rows: list[Json]) -> list[dict[str, str]]:
    """A line for each problem, with its precisions side by side. A problem that occurs twice has two."""
    lines: dict[tuple[str, int], dict[str, str]] = {}
    seen: Counter[tuple[str, str]] = Counter()
    for row in rows:
        name, precision = row["name"], row["precision"]
        seen[name, precision] += 1
        line = lines.setdefault((name, seen[name, precision]), {"problem": name})
        line |= {f"{precision} ms": number(row["time_ms"]), f"{precision} TFLOP/s": number(row["tflops"])}
    return list(lines.values())


def _all_reduce(rows: list[Json]) -> Table:
    lines = [{"problem": r["name"], "ms": number(r["time_ms"]), "GB/s": number(r["gb_per_s"])} for r in rows]
    on_cpu = any(row["name"].startswith("gloo") for row in rows)
    note = "Gloo ran over CPU processes, so these say nothing of the links between GPUs. NCCL needs two GPUs."
    return Table("All-reduce of FP32 values", lines, [note] if on_cpu else [])


def _not_measured(rows: list[Json]) -> Table:
    lines = [
        {
            "kind": row["kind"],
            "problem": row["name"],
            "precision": row["precision"] or "-",
            "status": row["status"],
            "reason": row["reason"] or "-",
        }
        for row in rows
        if row["status"] != OK
    ]
    return Table("Not measured", lines)
