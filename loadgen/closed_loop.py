"""The scenarios that wait for answers: Offline, SingleStream and MultiStream."""

from loadgen.bench import Bench, progress
from loadgen.job import Json
from loadgen.options import SINGLE_STREAM
from loadgen.percentiles import early_stopping_index, queries_needed, rank
from loadgen.search import Saturation, find_saturation
from loadgen.verdict import SATURATED_CPU, judge_closed_loop

DEFAULT_DURATION_S = 10.0
ROUNDS = 3  # answers for each query in flight, at the least: fewer would measure only ramp and drain
LONG_STEP_S, LONG_STEP_GAIN = 5.0, 1.25


def saturate(bench: Bench, latency_limit_ms: float | None = None) -> Saturation:
    """Find the concurrency and rate at which the server saturates, or its median latency passes a limit."""
    step_s = min(max((bench.options.duration or DEFAULT_DURATION_S) / 10, 0.2), 2.0)

    best_qps = 0.0

    def rate_at(concurrency: int) -> float | None:
        nonlocal best_qps
        outcome = bench.unrecorded(bench.closed_loop(concurrency, step_s, concurrency))
        records = outcome.records
        progress(f"  {concurrency:,} in flight: {records.qps:,.1f} queries/s")
        # On a slow model each step takes twice as long as the last, and noise alone could keep that going.
        if records.duration_s > LONG_STEP_S and records.qps < LONG_STEP_GAIN * best_qps:
            return None
        best_qps = max(best_qps, records.qps)
        if latency_limit_ms is None:
            return None if records.errors or outcome.stopped else records.qps
        latencies = records.latencies_ns()
        latencies.sort()
        too_slow = not len(latencies) or latencies[rank(len(latencies), 50)] > latency_limit_ms * 1e6
        return None if too_slow or outcome.stopped else records.qps

    return find_saturation(rate_at, bench.options.max_in_flight)


def measure_offline(bench: Bench) -> Json:
    options, problems = bench.options, []
    bench.unrecorded(bench.closed_loop(options.concurrency or 1, options.warmup, 1))
    concurrency = options.concurrency
    if concurrency is None:
        saturation = saturate(bench)
        concurrency = saturation.concurrency
        if saturation.capped:
            problems.append(
                f"The rate was still rising at --max-in-flight ({options.max_in_flight:,}), so the server was not "
                "saturated. Raise it, or fix the load with --concurrency."
            )
    duration_s = options.duration or DEFAULT_DURATION_S
    progress(f"  measuring with {concurrency:,} in flight for {duration_s:g} s")
    min_queries = max(bench.min_queries, concurrency * (1 if options.duration else ROUNDS))
    outcome, figures = bench.recorded(bench.closed_loop(concurrency, duration_s, min_queries))
    if outcome.cpu >= SATURATED_CPU:
        problems = []  # the busy core is the cause to name
    verdict = judge_closed_loop(outcome, saturating=True, problems=problems)
    return bench.point(figures | {"concurrency": concurrency}, verdict)


def measure_stream(bench: Bench) -> Json:
    options, problems = bench.options, []
    percentile = options.percentile or (90.0 if options.scenario == SINGLE_STREAM else 99.0)
    needed = queries_needed(1, percentile)
    bench.unrecorded(bench.closed_loop(1, options.warmup, 1))
    duration_s = options.duration or DEFAULT_DURATION_S
    min_queries = max(bench.min_queries, 1 if options.duration else needed)
    progress(
        f"  measuring one query at a time for about {max(duration_s, min_queries * bench.idle_s):,.0f} s"
    )
    outcome, figures = bench.recorded(bench.closed_loop(1, duration_s, min_queries))
    latencies = outcome.records.latencies_ns()
    latencies.sort()
    index = early_stopping_index(len(latencies), percentile)
    if index is None:
        problems.append(
            f"Too few queries to estimate p{percentile:g}: {len(latencies):,} of the {needed:,} needed. "
            "Raise --duration or leave it out."
        )
    estimate_ms = None if index is None else int(latencies[index]) / 1e6
    figures |= {"concurrency": 1, "percentile": percentile, "estimate_ms": estimate_ms}
    return bench.point(figures, judge_closed_loop(outcome, saturating=False, problems=problems))
