"""`fleetmark report`: saved results as a table, JSON, CSV or Parquet."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from loadgen.errors import FleetmarkError

if TYPE_CHECKING:
    from fleetmark.analysis.runs import Run

FORMATS = ("table", "json", "csv", "parquet")
NOT_FOR_TERMINALS = ("parquet",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", nargs="+", metavar="RESULTS", help="results folders")
    parser.add_argument(
        "--format", type=str.lower, choices=FORMATS, help="default: the ending of --out, else table"
    )
    parser.add_argument("-o", "--out", type=Path, metavar="FILE", help="default: standard output")


def main(args: argparse.Namespace) -> int:
    from fleetmark.analysis import output
    from fleetmark.analysis.runs import load_runs
    from loadgen.results import SUMMARY

    runs, out = load_runs(args.results), args.out
    ending = out.suffix.lower().lstrip(".") if out else None
    format_name = args.format or (ending if ending in FORMATS else "table")
    if out is None and format_name in NOT_FOR_TERMINALS and sys.stdout.isatty():
        out = (runs[0].folder if len(runs) == 1 else Path()) / f"report.{format_name}"
    if out and out.is_dir():
        out /= f"report.{'txt' if format_name == 'table' else format_name}"
    if out and (out.name == SUMMARY or any(out.resolve() == Path(r).resolve() for r in args.results)):
        raise FleetmarkError(f"--out {out} would overwrite results. Choose another name.")
    output.write(_render(runs, format_name), out)
    if out:
        print(f"The report is in {out}", file=sys.stderr)
    return 0


def _render(runs: list["Run"], format_name: str) -> bytes:
    if format_name == "table":
        return ("\n\n".join(_as_text(run, titled=len(runs) > 1) for run in runs) + "\n").encode()
    from fleetmark.analysis.frames import points_frame
    from fleetmark.analysis.output import encode

    return encode(points_frame(runs), format_name)


def _as_text(run: "Run", titled: bool) -> str:
    from loadgen.table import format_summary
    from loadgen.textfile import printable

    blocks = [format_summary(run.summary)]
    body = "\n\n".join(filter(None, blocks)) or "This run has no points."
    return f"== {printable(run.name)}\n{body}" if titled else body
