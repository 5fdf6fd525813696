"""Models in separate processes on one GPU, which take turns of one batch or one time slice. Times are in ns."""

import math
from bisect import bisect_right
from collections import deque
from heapq import heappop, heappush

import numpy as np

from loadgen.sim.batcher import Batcher, Served

# No run records these. They give the latencies of two mixes on an H200, in benchmarks/results/h200-prediction.
TIME_SLICE_NS, SWITCH_NS = 2_000_000, 100_000


class _Lane:
    """One model's batcher, with the batches that wait for the GPU."""

    def __init__(self, batcher: Batcher, due: list[int]) -> None:
        self._batcher, self._due, self._head = batcher, due, 0
        self._free_at = [0] * batcher.instances
        self._work: deque[list[int]] = deque()  # the time that each batch still needs: GPU, then host
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._sizes: list[int] = []
        self.next_start = self._when_ready()

    def has_work(self, now: int) -> bool:
        return bool(self._work) or self.next_start <= now

    def run(self, now: int) -> int:
        """Take one turn, and return when it ends. A batch's last copy gives the GPU up, even if more are waiting."""
        while self.next_start <= now:
            self._take_batch()
        device_ns, host_ns = self._work[0]
        if device_ns > TIME_SLICE_NS:
            self._work[0][0] -= TIME_SLICE_NS
            return now + TIME_SLICE_NS
        self._work.popleft()
        self._ends.append(now + device_ns + host_ns)
        heappush(self._free_at, self._ends[-1])
        self.next_start = self._when_ready()
        return now + device_ns

    def served(self) -> Served:
        return Served.of(self._due, self._starts, self._ends, self._sizes)

    def _when_ready(self) -> float:
        batcher, due, head = self._batcher, self._due, self._head
        if head == len(due) or not self._free_at:
            return math.inf
        # This runs twice for each batch, hence comparisons in place of min() and max().
        start, last, free_at = due[head] + batcher.delay_ns, head + batcher.full - 1, self._free_at[0]
        if last < len(due) and due[last] < start:
            start = due[last]
        return start if start > free_at else free_at

    def _take_batch(self) -> None:
        batcher, head, start = self._batcher, self._head, int(self.next_start)
        size = bisect_right(self._due, start, head, min(head + batcher.full, len(self._due))) - head
        if batcher.fixed_shapes and batcher.delay_ns:
            size = batcher.closed_size(self._due, head, self._starts[-1] if head else 0, start, size)
        factor, device_ns = next(batcher.noise), batcher.device_ns[size] if batcher.device_ns else 0
        heappop(self._free_at)
        device_ns *= 1 if batcher.steady_device else factor
        self._work.append([int(device_ns), int(batcher.service_ns[size] * factor)])
        self._starts.append(start)
        self._sizes.append(size)
        self._head += size
        self.next_start = self._when_ready()


def serve_sharing(batchers: list[Batcher], dues: list[np.ndarray]) -> list[Served]:
    """Serve each model's sorted due times. One with no time on the device is served by itself."""
    pairs = list(zip(batchers, dues, strict=True))
    sharing = [position for position, batcher in enumerate(batchers) if batcher.device_ns]
    lanes = {n: _Lane(batchers[n], dues[n].tolist()) for n in sharing} if len(sharing) > 1 else {}
    _take_turns(list(lanes.values()))
    return [
        lanes[n].served() if n in lanes else batcher.serve_open(due) for n, (batcher, due) in enumerate(pairs)
    ]


def _take_turns(lanes: list[_Lane]) -> None:
    now, last = 0, None
    while True:
        idle = True
        for lane in lanes:
            if lane.has_work(now):
                switch_ns = SWITCH_NS if last and last is not lane else 0
                now, last, idle = lane.run(now + switch_ns), lane, False
        if idle:
            if (start := min((lane.next_start for lane in lanes), default=math.inf)) == math.inf:
                return
            now = int(start)
