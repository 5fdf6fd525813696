"""The measurement behind a fleet: which run it was, its latency, and whether its host limited it."""

from fleetmark.analysis.host_limit import host_limit
from fleetmark.analysis.series import DEFAULT_PERCENTILE, TELLING, limits_ms, slos_text, timings
from fleetmark.sizing.bracket import Bracket
from fleetmark.sizing.capacity import Capacity
from loadgen.core.slo import METRIC_NAMES
from loadgen.core.stored import Json
from loadgen.results.table import number

COLUMNS: Json = {
    **dict.fromkeys(("run", "run_choice", "latency_at_capacity"), str),
    **dict.fromkeys(("p50_ms", "p99_ms", "executed_batch_size"), float),
    "host_limited": bool,
    "host_limit": str,
}


def figures(capacity: Capacity) -> Json:
    taken = capacity.safest
    limit = host_limit(taken.result)
    return {
        "run": taken.result.run.name,
        "run_choice": _run_choice(taken, capacity.measured),
        "latency_at_capacity": _latency(taken),
        "p50_ms": taken.evidence.latency_ms.p50,
        "p99_ms": taken.evidence.latency_ms.p99,
        "executed_batch_size": taken.evidence.server.executed_batch_size,
        "host_limited": bool(limit),
        "host_limit": limit,
    }


def _run_choice(taken: Bracket, measured: list[Bracket]) -> str | None:
    """None where there was no choice."""
    if not (others := sorted((each for each in measured if each is not taken), key=_each_qps)):
        return None

    def named(each: Bracket) -> str:
        telling = [trait for trait in TELLING if not (each.slos and trait == "slo")]
        traits = each.result.setup.set_apart([m.result.setup for m in measured], *telling)
        if each.slos:  # the rate is not the one that the run found under its own SLO
            traits.append(
                f"{'judged again' if each.lower_qps is None else 'simulated'} for {slos_text(each.slos)}"
            )
        return f"{number(_each_qps(each))} in {', '.join([each.result.run.name, *traits])}"

    if _each_qps(taken) <= _each_qps(others[0]):
        which = "the lowest"
    elif taken.slos:
        which = "not the lowest, since probes that are judged by another SLO only give lower limits"
    else:
        which = "not the lowest, but the one measured most like the fleet"
    how = "found" if any(each.slos for each in measured) else "measured"
    return (
        f"{len(measured)} capacities were {how}, in QPS per {taken.result.setup.unit}. The one taken is "
        f"{which}: {named(taken)}. Not taken: {'; '.join(map(named, others))}."
    )


def _each_qps(bracket: Bracket) -> float:
    return bracket.passing_qps / bracket.result.setup.count


def _latency(taken: Bracket) -> str | None:
    """What the SLO limits, at its percentile. A prediction has no trial to take it from."""
    point = taken.result.point
    percentile = taken.slos[0].percentile if taken.slos else point.percentile or DEFAULT_PERCENTILE
    said = []
    for metric in [slo.metric for slo in taken.slos] or list(limits_ms(point)):
        seen = timings(taken.evidence, metric)
        shown = percentile if seen.at(percentile) else DEFAULT_PERCENTILE
        if known := [f"{number(ms)} ms at p{p:g}" for p in dict.fromkeys((50, shown)) if (ms := seen.at(p))]:
            said.append(f"{METRIC_NAMES[metric]} was {' and '.join(known)}")
    return ", and ".join(said) or None
