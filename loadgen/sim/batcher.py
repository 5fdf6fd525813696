"""Triton's dynamic batcher: one queue, and instances that each take a batch from its head. Times are in ns."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from heapq import heapreplace

import numpy as np


@dataclass(frozen=True)
class Served:
    """For each query, in order of due time."""

    due: np.ndarray
    started: np.ndarray  # when its batch began to execute
    finished: np.ndarray
    batched: np.ndarray  # the queries in its batch

    @classmethod
    def of(cls, due: list[int], starts: list[int], ends: list[int], sizes: list[int]) -> "Served":
        """From each batch's start, end and queries."""
        counts = np.array(sizes, np.int64)
        return cls(
            np.array(due, np.int64), *(np.array(x, np.int64).repeat(counts) for x in (starts, ends, counts))
        )

    def first(self, queries: int) -> "Served":
        return Served(*(column[:queries] for column in vars(self).values()))


@dataclass(frozen=True)
class Batcher:
    instances: int
    service_ns: list[float]  # of a batch, by its number of queries; the last is a full batch
    delay_ns: int  # the longest that a query waits for a fuller batch while an instance is free
    noise: Iterator[float]  # a factor for each batch's service time
    work_of: Callable[[int, int, int], int] | None = None  # of an unsteady server, from start, usual and size
    device_ns: list[float] | None = None  # as `service_ns`, on a device for which the instances take turns
    fixed_shapes: bool = False  # see `closed_size`
    steady_device: bool = False  # the noise is in `service_ns` alone

    @cached_property
    def full(self) -> int:
        return len(self.service_ns) - 1

    def serve_open(self, due: np.ndarray) -> Served:
        """As `serve`. Where instances take lone queries in turn, Lindley's recursion is ten times as fast."""
        if self.full > 1 or self.work_of or self.device_ns or not len(due):
            return self.serve(due.tolist())
        noise = np.fromiter(self.noise, float, len(due))
        if self.instances > 1 and np.ptp(noise):
            return replace(self, noise=iter(noise.tolist())).serve(due.tolist())
        work, finished = (self.service_ns[1] * noise).astype(np.int64), np.empty_like(due)
        for turn in (slice(first, None, self.instances) for first in range(self.instances)):
            total = np.cumsum(work[turn])
            finished[turn] = total + np.maximum.accumulate(due[turn] - total + work[turn])
        return Served(due, finished - work, finished, np.ones_like(due))

    def closed_size(self, due: list[int], head: int, opened: int, start: int, size: int) -> int:
        """How many of the `size` queries that are there at `start` get into a batch that was begun at `opened`.

        With a queue delay and inputs of fixed shape, Triton's batcher sleeps once a batch is waiting for an instance,
        until enough queries have come to fill it. The others stay behind, though the batch has room for them.
        """
        last, ready = head + size, due[head] + self.delay_ns
        if ready > opened:
            taken = bisect_right(due, ready, head, last)
            filling = taken + self.full - 1
        else:  # it had no need to wait, so the next query still wakes it
            taken, filling = min(bisect_right(due, opened, head, last) + 1, last), head + self.full
        return size if filling < len(due) and due[filling] <= start else taken - head

    def serve(
        self, due: list[int], until_ns: int = 0, min_queries: int = 0, turnaround_ns: int = 0
    ) -> Served:
        """Serve sorted due times. In a closed loop, each query that ends brings another after `turnaround_ns`,
        until both `until_ns` and `min_queries` are reached. Those are added to `due`."""
        service_ns, delay_ns, noise = self.service_ns, self.delay_ns, self.noise
        full, free_at = self.full, [0] * self.instances
        starts, ends, sizes = [], [], []
        work_of, device_ns, device_free_at = self.work_of, self.device_ns, 0
        head, queries, closed = 0, len(due), until_ns or min_queries
        closes, opened, steady = self.fixed_shapes and delay_ns, 0, self.steady_device
        # This loop is the simulator's whole cost, hence comparisons in place of min() and max().
        while head < queries:
            start, tail = due[head] + delay_ns, head + full
            if tail > queries:
                tail = queries
            elif due[tail - 1] < start:  # a full batch does not wait
                start = due[tail - 1]
            if start < free_at[0]:
                start = free_at[0]
            size = bisect_right(due, start, head, tail) - head
            if closes:
                size, opened = self.closed_size(due, head, opened, start, size), start
            end, factor = start, next(noise)
            if device_ns:  # the host's work is all put after it, which keeps the device's queue in order
                if end < device_free_at:
                    end = device_free_at
                end = device_free_at = end + int(device_ns[size] if steady else device_ns[size] * factor)
            end += int(service_ns[size] * factor)
            if work_of:
                end = start + work_of(start, end - start, size)
            heapreplace(free_at, end)
            starts.append(start)
            ends.append(end)
            sizes.append(size)
            head += size
            if closed:
                again = end + turnaround_ns
                place = bisect_right(due, again, head)
                due[place:place] = [again] * (size if again < until_ns else min(size, min_queries - queries))
                queries = len(due)
        return Served.of(due, starts, ends, sizes)
