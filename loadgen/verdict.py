"""Whether a Server run kept its latency bound, by LoadGen's rules."""

from dataclasses import dataclass

import numpy as np

from loadgen.percentiles import misses_allowed, queries_needed
from loadgen.records import Records
from loadgen.status import OK

VALID = "valid"
INVALID = "invalid"
GENERATOR_LIMITED = "generator_limited"


@dataclass(frozen=True)
class Bound:
    latency_ms: float
    percentile: float

    @property
    def latency_ns(self) -> int:
        return round(self.latency_ms * 1e6)


@dataclass(frozen=True)
class Tally:
    bound: Bound
    queries: int
    misses: int  # failed, or strictly over the bound

    @property
    def allowed(self) -> int:
        return misses_allowed(self.queries, self.bound.percentile)

    @property
    def passed(self) -> bool:
        # Early stopping is stricter than LoadGen's other condition, the plain percentile, so it decides.
        return self.misses <= self.allowed

    def reason(self) -> str:
        """Why the run did not pass."""
        name, bound = f"p{self.bound.percentile:g}", f"{self.bound.latency_ms:g} ms"
        counted = f"{self.misses:,} of {self.queries:,} queries failed or took over {bound}"
        if self.misses >= max(1.0, self.queries * (1 - self.bound.percentile / 100)):
            return f"{name} is over the bound: {counted}, and at most {max(self.allowed, 0):,} may."
        needed = queries_needed(self.misses, self.bound.percentile)
        return (
            f"Too few queries to prove {name}: {counted}, which takes {needed:,} queries to allow. "
            "Run for longer."
        )


def tally(records: Records, bound: Bound, model: int = 0, *, excused_ns: int | None = None) -> Tally:
    """Count one model's misses. With `excused_ns`, time each query from its send, less that much."""
    start, limit_ns = (records.due, 0) if excused_ns is None else (records.sent, excused_ns)
    chosen = records.model == model
    missed = (records.done - start > bound.latency_ns + limit_ns) | (records.status != OK)
    return Tally(bound, int(np.count_nonzero(chosen)), int(np.count_nonzero(missed & chosen)))
