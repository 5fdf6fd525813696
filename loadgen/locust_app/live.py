"""Feeds Locust's own statistics, in bulk. They draw the live charts; no reported figure comes from them."""

import time

import numpy as np
from locust.stats import RequestStats, StatsEntry, StatsError

from loadgen import status
from loadgen.records import Records

METHOD = "infer"


def feed_statistics(stats: RequestStats, name: str, block: Records) -> None:
    entry, now = StatsEntry(stats, name, METHOD), time.time()
    latencies_ms = block.latencies_ns() / 1e6
    entry.last_request_timestamp = now
    entry.num_requests = entry.num_reqs_per_sec[int(now)] = len(block)
    # Failed queries count, but stay out of the percentiles, as in the results.
    entry.num_failures = entry.num_none_requests = entry.num_fail_per_sec[int(now)] = block.errors
    if len(latencies_ms):
        entry.total_response_time = float(latencies_ms.sum())  # type: ignore[assignment]
        entry.min_response_time, entry.max_response_time = (
            latencies_ms.min().item(),
            latencies_ms.max().item(),
        )
        # Two significant digits, also below the whole millisecond that Locust would round to.
        step = 10.0 ** (np.floor(np.log10(np.maximum(latencies_ms, 0.01))) - 1)
        buckets, counts = np.unique(np.round(np.round(latencies_ms / step) * step, 3), return_counts=True)
        entry.response_times.update(zip(buckets.tolist(), counts.tolist(), strict=True))
    stats.get(name, METHOD).extend(entry)
    stats.total.extend(entry)
    if block.errors:
        for code, count in zip(
            *np.unique(block.status[block.status != status.OK], return_counts=True), strict=True
        ):
            error = status.name(int(code))
            known = stats.errors.setdefault(
                StatsError.create_key(METHOD, name, error), StatsError(METHOD, name, error)
            )
            known.occurred()
            known.occurrences += int(count) - 1
