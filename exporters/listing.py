"""The suite, as `fleetmark export --list` shows it."""

from collections.abc import Sequence
from typing import Any

from exporters.description import describe_network
from exporters.network import Network


def entry(name: str, network: Network) -> dict[str, Any]:
    description = describe_network(name, network, network.workload.batch_sizes[-1])
    return {
        "name": description.pop("network"),
        **description,
        "precisions": list(network.precisions),
        "checkpoint": getattr(network.config, "checkpoint", None),
    }


def table(entries: Sequence[dict[str, Any]]) -> str:
    rows = [("model", "parameters", "one sample", "bound", "weights", "precisions")]
    for model in entries:
        count, unit = model["units_per_sample"], model["unit"]
        source = "MLPerf's" if model["bound_source"] == "mlperf" else "ours"
        rows.append(
            (
                model["name"],
                f"{model['parameters']:,}",
                f"{count:,} {unit.removesuffix('s') if count == 1 else unit}",
                f"p{model['percentile']:g} {model['latency_ms']:g} ms, {source}",
                "pretrained" if model["checkpoint"] else "seeded",
                ",".join(model["precisions"]),
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "  ".join(f"{{:{align}{width}}}" for align, width in zip("<><<<<", widths, strict=True))
    return "\n".join(line.format(*row).rstrip() for row in rows)
