"""A simulated model from the figures that a run stored. docs/predicting.md gives the method."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from statistics import median

import numpy as np

from loadgen.core.grouping import grouped
from loadgen.core.point import BatchStats, Latency, Measurement, Point, ServerFigures
from loadgen.core.scenarios import OFFLINE
from loadgen.core.server_settings import Settings
from loadgen.core.verdict import INVALID
from loadgen.sim.model import SimulatedModel, Times, times_at

# Points that agree in these show the same server doing the same work.
SAME_WORK = ("model", "model_version", "shapes", "inputs", "transport", "tls", "shared_memory")
BUSY = 0.9  # a device or instance that works for this share of a saturated run is what limits it
# What unpacking and answering a query costs an instance, where a busy GPU hides it.
QUERY_MS, COPIED_BYTES_A_MS = 0.1, 1.5e6
LAUNCH_MS = 0.03  # what a served batch takes the GPU beyond its model-only time: its copies, and its start
NORMAL_P90 = 1.2816
ENOUGH_BATCHES = 20  # for their mean time to stand by itself


class Uncalibrated(Exception):
    """The points are not enough for a simulated model. The message says why."""


@dataclass(frozen=True)
class Calibration:
    model: SimulatedModel
    sizes: list[int]  # the executed batch sizes whose time is known, in order
    saturated: bool  # whether any run showed what limits the server

    def covers(self, sizes: np.ndarray) -> np.ndarray:
        """Within the known sizes, and no further than a factor of two from one."""
        known = np.array(self.sizes)
        above = np.minimum(np.searchsorted(known, sizes), len(known) - 1)
        near = (known[above] <= 2 * sizes) | (sizes <= 2 * known[np.maximum(above - 1, 0)])
        return near & (known[0] <= sizes) & (sizes <= known[-1])


def settings_in(point: Point) -> Settings | None:
    stored = point.server_settings
    if not stored or not stored.instances or stored.max_batch_size is None:
        return None
    return Settings(stored.instances, stored.max_batch_size, stored.queue_delay_us)


def same_work(point: Point) -> str:
    return repr(attrgetter(*SAME_WORK)(point))


def calibrate(points: Sequence[Point], batch_size: int) -> Calibration:
    """For queries of this batch size, from points of the same work and instances. The last gives the settings."""
    last, own = points[-1], [point for point in points if point.batch_size == batch_size]
    if last.api:
        raise Uncalibrated(
            f"it was served through {last.api}, and the simulator knows only tensors in one response"
        )
    if not (settings := settings_in(last)):
        raise Uncalibrated("the run did not record Triton's instances and batching for it")
    if any((point.gpus or 1) > 1 or (point.replicas or 1) > 1 for point in points):
        raise Uncalibrated("it ran on several GPUs or replicas, and the simulator has one")
    # Other batch sizes make the same executions of fewer or more queries, so they only fill gaps.
    rows = {row.batch_size: row for some in (points, own) for row in _pooled(some)}
    # Saturation loads the host more than any rate that meets an SLO does, so Server's own times come first. But
    # instances that share a GPU are slower the more they overlap, and their full batches must give Offline's rate.
    overlap = settings.instances > 1 and last.device == "gpu"
    first = _pooled(point for point in own if (is_saturated(point) if overlap else point.offered_qps))
    rows |= {row.batch_size: row for row in first if row.count >= ENOUGH_BATCHES}
    if not rows:
        raise Uncalibrated("the run did not record Triton's time for each batch size")
    model = SimulatedModel(settings, {}, name=last.model, on_gpu=last.device == "gpu")
    model = replace(model, fixed_shapes=last.fixed_shapes is not False)
    model, lone_ms = _with_lone_query(model, own, rows.get(batch_size))
    if lone_ms and batch_size not in rows:
        rows[batch_size] = BatchStats(model=last.model, batch_size=batch_size, count=10, compute_ms=lone_ms)
    saturated = max(filter(is_saturated, own), key=lambda point: point.qps or 0, default=None)
    if device_ms := _device_ms(last):
        model = _behind_gpu_worker(
            replace(model, device_ms=device_ms), batch_size, lone_ms, saturated, points
        )
        sizes = sorted(device_ms)
    elif not any(_unsaturated(point) for point in points if (point.batch_size or 1) <= batch_size):
        # Under saturation a small batch is rare, and waits for the other instances' large ones.
        raise Uncalibrated(f"no query of batch {batch_size:,} or less was timed alone or in Server")
    else:
        model = _on_instances(replace(model, service_ms=_rising(rows.values())), saturated)
        sizes = sorted(rows)
    return Calibration(_with_overhead_under_load(model, own), sizes, saturated is not None)


def open_trials(point: Point) -> list[Measurement]:
    """Its open-loop trials in which the server did all the work, and the generator kept its schedule."""
    return [
        trial
        for trial in _trials(point)
        if trial.offered_qps
        and trial.latency_ms.p50
        and not (trial.errors or trial.server.cache_hits or "generator_behind" in trial.reason_codes)
    ]


def steady_trials(point: Point) -> list[Measurement]:
    """Those in which the server kept up."""
    return [
        trial
        for trial in open_trials(point)
        if not (trial.stopped_early or "queue_growing" in trial.reason_codes)
        and (trial.qps or 0) > 0.97 * (trial.scheduled_qps or 0)
    ]


def _trials(point: Point) -> Sequence[Measurement]:
    return point.probes or [point]


def _pooled(points: Iterable[Point]) -> list[BatchStats]:
    rows = [
        row
        for point in points
        for trial in (*_trials(point), point.alone)
        for row in (trial and trial.server.batch_stats) or []
        if row.model == point.model and row.count and row.compute_ms
    ]
    return [_mean_of(alike) for alike in grouped(rows, attrgetter("batch_size")).values()]


def _mean_of(rows: list[BatchStats]) -> BatchStats:
    count = sum(row.count for row in rows)
    return BatchStats(
        model=rows[0].model,
        batch_size=round(sum(row.count * row.batch_size for row in rows) / count),
        count=count,
        compute_ms=sum(row.count * row.compute_ms for row in rows) / count,
    )


def _rising(rows: Iterable[BatchStats]) -> Times:
    """A larger batch takes no less time, so neighbours that say otherwise are pooled."""
    pools: list[list[BatchStats]] = []
    for row in sorted(rows, key=attrgetter("batch_size")):
        pools.append([row])
        while len(pools) > 1 and _mean_of(pools[-2]).compute_ms > _mean_of(pools[-1]).compute_ms:
            pools[-2:] = [pools[-2] + pools[-1]]
    return {row.batch_size: ms for pool in pools for ms in [_mean_of(pool).compute_ms] for row in pool}


def _compute_ms(server: ServerFigures) -> float:
    return sum(filter(None, [server.compute_input_ms, server.compute_infer_ms, server.compute_output_ms]))


def _outside_ms(latency: Latency, server: ServerFigures) -> float:
    """A query's mean time outside Triton's queue and its execution."""
    return max(0.0, (latency.mean or 0) - (server.queue_ms or 0) - _compute_ms(server))


def _with_lone_query(
    model: SimulatedModel, own: list[Point], executed: BatchStats | None
) -> tuple[SimulatedModel, float | None]:
    """The overhead and the spread on the idle server. Also return how long a lone query executes."""
    lone = [(p, p.alone or p) for p in own if p.alone or (p.concurrency == 1 and not p.errors)]
    if not (lone := [(point, trial) for point, trial in lone if trial.latency_ms.p50]):
        return model, None
    point, trial = max(reversed(lone), key=lambda pair: bool(_compute_ms(pair[1].server)))
    latency, settings = trial.latency_ms, settings_in(point) or model.settings
    waits = settings.full_batch_queries(point.batch_size or 1) > 1
    busy_ms = (latency.mean or 0) - waits * (settings.queue_delay_us or 0) / 1e3
    lone_ms = _compute_ms(trial.server) or max(
        min(busy_ms, executed.compute_ms if executed else math.inf), 1e-3
    )
    fixed_ms = (latency.mean or 0) - lone_ms
    p50, p90 = ((ms or 0) - fixed_ms for ms in (latency.p50, latency.p90))
    cv = math.sqrt(math.expm1(min(math.log(p90 / p50) / NORMAL_P90, 1.5) ** 2)) if p90 > p50 > 0 else 0.0
    return replace(model, service_cv=cv, overhead_ms=max(0.0, busy_ms - lone_ms)), lone_ms


def _with_overhead_under_load(model: SimulatedModel, own: list[Point]) -> SimulatedModel:
    """What load adds to the overhead comes and goes, so it is jitter."""
    trials = [trial for point in own for trial in steady_trials(point) if _compute_ms(trial.server)]
    if not trials:
        return model
    outside_ms = median(_outside_ms(trial.latency_ms, trial.server) for trial in trials)
    overhead_ms = min(model.overhead_ms or outside_ms / 2, outside_ms)
    return replace(model, overhead_ms=overhead_ms, jitter_ms=outside_ms - overhead_ms)


def _unsaturated(point: Point) -> bool:
    return bool(point.alone or point.concurrency == 1 or point.offered_qps)


def is_saturated(point: Point) -> bool:
    usable = point.scenario == OFFLINE and point.verdict != INVALID and not point.server.cache_hits
    return usable and bool(point.qps and point.duration_s and _executions(point))


def _executions(point: Point) -> list[BatchStats]:
    return [row for row in point.server.batch_stats or [] if row.model == point.model and row.count]


def _spare_ms(point: Point) -> float | None:
    """Between an instance's executions. None unless queries were waiting, so that it was the instance's own."""
    rows, settings = _executions(point), settings_in(point)
    batches, queue_ms = sum(row.count for row in rows), point.server.queue_ms or 0
    if not settings:
        return None
    cycle_ms = settings.instances * (point.duration_s or 0) * 1e3 / batches
    compute_ms = _mean_of(rows).compute_ms
    if queue_ms - (settings.queue_delay_us or 0) / 1e3 > cycle_ms / settings.instances / 2:
        return max(0.0, cycle_ms - compute_ms)
    return 0.0 if compute_ms > BUSY * cycle_ms else None


def _on_instances(model: SimulatedModel, saturated: Point | None) -> SimulatedModel:
    """Each instance computes by itself, and Triton's times already hold what they cost each other."""
    if saturated is None:
        return model
    if (spare_ms := _spare_ms(saturated)) is None:
        outside = _outside_ms(saturated.latency_ms, saturated.server) > (saturated.latency_ms.mean or 0) / 2
        return replace(model, intake_ms=1e3 / (saturated.qps or 1)) if outside else model
    # The gap goes into answering and releasing each query, so a smaller batch has less of it.
    sample_ms = spare_ms / _mean_of(_executions(saturated)).batch_size
    service_ms = {size: ms + sample_ms * size for size, ms in model.service_ms.items()}
    overhead_ms = max(0.0, model.overhead_ms - sample_ms * (saturated.batch_size or 1))
    return replace(model, service_ms=service_ms, overhead_ms=overhead_ms)


def _device_ms(point: Point) -> Times:
    """From the model-only throughput. A batch is padded to the next bucket."""
    try:
        buckets = sorted(
            (int(size), float(speed)) for size, speed in (point.bare_by_batch_size or {}).items()
        )
        if not all(size > 0 and 0 < speed < math.inf for size, speed in buckets):
            raise ValueError
    except (TypeError, ValueError):
        raise Uncalibrated("its bare_by_batch_size is not a positive rate for each batch size") from None
    times, below = {}, 0
    for size, speed in buckets:
        times[below + 1] = times[size] = size / speed * 1e3 + LAUNCH_MS
        below = size
    return times


def _behind_gpu_worker(
    model: SimulatedModel,
    batch_size: int,
    lone_ms: float | None,
    saturated: Point | None,
    points: Sequence[Point],
) -> SimulatedModel:
    """The GPU runs one batch at a time. The instances unpack and answer theirs meanwhile, at a cost for each query."""
    assert model.device_ms
    device_ms, last = model.device_ms, points[-1]
    copied_bytes = (
        ((last.request_bytes or 0) + (last.response_bytes or 0)) * batch_size / (last.batch_size or 1)
    )
    query_ms = QUERY_MS + copied_bytes / COPIED_BYTES_A_MS
    first_ms = max(0.0, lone_ms - times_at(device_ms, [batch_size])[0]) if lone_ms else QUERY_MS + query_ms
    query_ms, intake_ms, release_ms = min(query_ms, first_ms), 0.0, 0.0
    if saturated:
        rows, instances = _executions(saturated), model.settings.instances
        counts, mean = [row.count for row in rows], _mean_of(rows)
        on_gpu_ms = float(np.average(times_at(device_ms, [row.batch_size for row in rows]), weights=counts))
        utilization = on_gpu_ms * mean.count / (saturated.duration_s or 1) / 1e3
        queries, spare_ms = mean.batch_size / batch_size, _spare_ms(saturated) or 0
        release_ms = spare_ms / queries
        if utilization > BUSY:
            # Triton's time is mostly the wait for the GPU, and only bounds the host's.
            device_ms = {size: ms / utilization for size, ms in device_ms.items()}
            query_ms = min(query_ms, max(0.0, mean.compute_ms - on_gpu_ms) / queries / 2)
        else:
            wait_ms = on_gpu_ms * utilization / (1 - utilization) / 2 * (instances - 1) / instances  # M/D/1
            host_ms = max(0.0, mean.compute_ms + spare_ms - on_gpu_ms - wait_ms)
            first_ms = min(first_ms, host_ms) if queries > 1.5 else host_ms
            query_ms = (host_ms - first_ms) / (queries - 1) if queries > 1.5 else query_ms
            intake_ms = 1e3 / (saturated.qps or 1)
    most = max(*device_ms, 2 * batch_size)
    service_ms = {batch_size: float(first_ms), most: float(first_ms + query_ms * (most / batch_size - 1))}
    model = replace(model, service_ms=service_ms, device_ms=device_ms, steady_device=True)
    return replace(model, intake_ms=intake_ms, release_ms=float(min(release_ms, query_ms)))
