"""Times a kernel: on a GPU with events around replays of a CUDA graph, on a CPU with the clock."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

Call = Callable[[], object]
GPU_BUDGET_S = 0.015  # short, so that a problem is timed before the card meets its power limit
CPU_BUDGET_S = 0.1
FEWEST_SAMPLES, MOST_SAMPLES = 3, 15
# A graph is long enough to hide its own launch, and no longer than is needed to defeat the cache.
SHORTEST_GRAPH_S, LONGEST_GRAPH_S = 0.002, 0.02
MOST_CALLS = 1024
# A card under full load slows to its power limit within a fraction of a second.
SETTLE_S, SUSTAINED_S = 0.75, 0.25


@dataclass(frozen=True)
class Timing:
    samples_s: Sequence[float]  # of one call
    method: str  # "graph", "events" or "clock"

    @property
    def median_s(self) -> float:
        return float(np.median(self.samples_s))

    @property
    def spread(self) -> float:
        """The interquartile range over the median."""
        low, high = np.percentile(self.samples_s, [25, 75])
        return float(high - low) / self.median_s


def time_calls(call: Call, device: torch.device, budget_s: float | None = None) -> Timing:
    """For work so long that its launch does not matter."""
    on_gpu = device.type == "cuda"
    sample = _event_samples if on_gpu else _clock_samples
    (warm_up_s,) = sample(call, 1)
    count = math.ceil((budget_s or (GPU_BUDGET_S if on_gpu else CPU_BUDGET_S)) / max(warm_up_s, 1e-7))
    return Timing(
        sample(call, min(max(count, FEWEST_SAMPLES), MOST_SAMPLES)), "events" if on_gpu else "clock"
    )


def time_kernel(call: Call, another: Callable[[], Call], size_bytes: int, device: torch.device) -> Timing:
    """Time a call that has run once. `another` gives the same call on fresh operands of `size_bytes` in all."""
    if device.type != "cuda":
        return time_calls(call, device)
    (launched_s,) = _event_samples(call, 1)
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    sets, count = graph_shape(launched_s, size_bytes, cache_bytes)
    calls = [call, *(another() for _ in range(sets - 1))]
    outputs: list[object] = [None] * sets  # held, so that each set also writes to memory of its own

    def run_all() -> None:
        for index in range(count):
            outputs[index % sets] = calls[index % sets]()

    graph = _capture(run_all)
    timing = time_calls(run_all if graph is None else graph.replay, device)
    return Timing([seconds / count for seconds in timing.samples_s], "events" if graph is None else "graph")


def graph_shape(launched_s: float, size_bytes: int, cache_bytes: int) -> tuple[int, int]:
    """How many sets of operands take turns, so that none is still in the cache, and how many calls in all."""
    launched_s = max(launched_s, LONGEST_GRAPH_S / MOST_CALLS)
    sets = max(1, min(math.ceil(2 * cache_bytes / size_bytes), math.floor(LONGEST_GRAPH_S / launched_s)))
    return sets, sets * math.ceil(SHORTEST_GRAPH_S / launched_s / sets)


def sustained_s(call: Call, burst_s: float) -> float:
    """The time of a call once the GPU has been under its load for a while."""
    settling, counted = math.ceil(SETTLE_S / burst_s), math.ceil(SUSTAINED_S / burst_s)
    return float(np.mean(_event_samples(call, settling + counted)[settling:]))


def _capture(work: Call) -> torch.cuda.CUDAGraph | None:
    """Capture on the current stream, or return None for work that a graph cannot hold."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    try:
        # Not `torch.cuda.graph`, which empties the allocator's caches each time.
        graph.capture_begin()
        try:
            work()
        finally:
            graph.capture_end()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return None
    return graph


def _event_samples(call: Call, count: int) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in pairwise(events)]


def _clock_samples(call: Call, count: int) -> list[float]:
    marks = [time.perf_counter()]
    for _ in range(count):
        call()
        marks.append(time.perf_counter())
    return [end - start for start, end in pairwise(marks)]
