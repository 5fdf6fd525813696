"""The command that would measure a missing capacity."""

import shlex

from fleetmark.analysis.imported import UNKNOWN_MODEL
from fleetmark.analysis.series import Measurement
from fleetmark.sizing.options import Options
from loadgen.options import SERVER
from loadgen.verdict import GENERATOR_LIMITED, INVALID


def remedy(alike: list[Measurement], options: Options) -> str:
    last = max(alike, key=lambda m: (m.point["scenario"] == SERVER, m.is_capacity))
    point, words = last.point, ["fleetmark", "run"]
    if not last.run.system["embedded"]:
        words += ["--url", "URL"]
    if point["mix"]:
        words += ["--mix", ",".join(f"{part['model']}={part['share']:g}" for part in point["mix"])]
    else:
        words += ["--model", "NAME" if point["model"] == UNKNOWN_MODEL else point["model"]]
    words += ["--scenario", SERVER, "--batch-sizes", str(options.batch_size)]
    # The same bound would fail again, and a model that the user brought states none.
    failed = point["verdict"] == INVALID and last.is_capacity and not point["errors"]
    own = point["bound_ms"] if point["bound_source"] == "user" and not failed else None
    if latency_ms := options.latency_ms or own:
        words += ["--latency-ms", f"{latency_ms:g}"]
    elif failed or not (point["bound_ms"] or point["mix"] or point["unit"]):
        words += ["--latency-ms", "MS"]
    percentile = options.percentile or (point["percentile"] if point["scenario"] == SERVER else None)
    if percentile not in (None, 99):
        words += ["--percentile", f"{percentile:g}"]
    if point["verdict"] == GENERATOR_LIMITED:
        words += ["--processes", str(2 * (point["generator"]["workers"] or 1))]
    return f"Measure it with: {shlex.join(words)}"
