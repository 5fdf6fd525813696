"""Adjusts a calibrated model until it gives the latencies that open-loop trials measured."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from loadgen.core import arrivals
from loadgen.core.point import Measurement, Point
from loadgen.core.records import Records
from loadgen.core.server_settings import Settings
from loadgen.sim.calibration import Calibration, open_trials, settings_in, steady_trials
from loadgen.sim.model import SimulatedModel, SimulatedServer, scaled

MOST_TRIALS, BATCHES_A_TRIAL, FEWEST_QUERIES = 4, 4000, 100
NEAR = 1.12  # a trial that failed counts up to this many times the highest steady rate
FEWEST_UNQUEUED, LUCKS = 100, 4
STEPS = 6
HOST_FACTORS, SERVICE_FACTORS, HIGHEST_CV = (0.3, 0.5, 0.7, 1.0, 1.4, 2.0, 3.0), (0.95, 1.5), 1.5
# All in the logarithm of a latency. A trial that is further from the others met a stall.
RELUCTANCE, CLOSE_ENOUGH, STALL = 0.05, 0.02, 0.2


@dataclass(frozen=True)
class Observed:
    """The start of one trial, to be sent again to the simulator."""

    settings: Settings
    batch_size: int
    due: np.ndarray
    tail: float  # the percentile that it has enough queries for
    latency_ms: np.ndarray  # the median, and that percentile
    unqueued_ms: np.ndarray  # the latencies of the queries that found an instance free
    executed_batch_size: float | None

    def log_ratios(self, model: SimulatedModel, seed: int = 0) -> np.ndarray:
        """Of the simulated figures to the measured ones: both latencies, and the executed batch size."""
        server = SimulatedServer([replace(model, settings=self.settings)], self.batch_size, seed=seed)
        served, which = server.serve_open(self.due)
        latency_ms = np.percentile(server.done_ns(served, which) - self.due, [50, self.tail]) / 1e6
        size = self.batch_size / np.mean(1 / served.batched)
        return np.log([*(latency_ms / self.latency_ms), size / (self.executed_batch_size or size)])


def observations(
    points: Sequence[Point], records_of: Callable[[Measurement], Records | None]
) -> list[Observed]:
    """Of the longest trials short of overload. Those that passed would by themselves be the lucky ones."""
    trials = [
        (point, trial)
        for point in points
        for steady_qps in [max((trial.offered_qps or 0 for trial in steady_trials(point)), default=0)]
        for trial in open_trials(point)
        if (trial.offered_qps or 0) <= NEAR * steady_qps
    ]
    trials.sort(key=lambda pair: -(pair[1].queries or 0))
    found = (_observed(point, trial, records_of(trial)) for point, trial in trials[:MOST_TRIALS])
    return [each for each in found if each]


def _observed(point: Point, trial: Measurement, records: Records | None) -> Observed | None:
    settings, batch_size = settings_in(point), point.batch_size or 1
    most = BATCHES_A_TRIAL * max(1, (trial.server.executed_batch_size or 0) / batch_size)
    queries = int(min(len(records) if records is not None else trial.queries or 0, most))
    seed, tail = (trial.seeds or {}).get("arrivals"), 99 if queries >= 1000 else 90
    if not settings or queries < FEWEST_QUERIES:
        return None
    unqueued_ms = np.empty(0)
    if records is not None:
        unqueued_ms = _unqueued_ms(records, settings)
        due = np.sort(records.due[:queries])
        latency_ms = np.percentile(records.done[:queries] - records.due[:queries], [50, tail]) / 1e6
    elif isinstance(seed, int) and trial.scheduled_qps and trial.latency_ms.at(tail):
        cv = 1 if point.arrival_cv is None else point.arrival_cv
        due = arrivals.at_rate(next(arrivals.poisson(1, seed, 0, queries, queries, cv)), trial.scheduled_qps)
        latency_ms = np.array([trial.latency_ms.p50, trial.latency_ms.at(tail)])
    else:
        return None
    if latency_ms.min() <= 0:
        return None
    return Observed(
        settings, batch_size, due, tail, latency_ms, unqueued_ms, trial.server.executed_batch_size
    )


def _unqueued_ms(records: Records, settings: Settings) -> np.ndarray:
    if settings.queue_delay_us:
        return np.empty(0)
    order = np.argsort(records.sent, kind="stable")
    sent, done = records.sent[order], records.done[order]
    in_flight = np.arange(len(sent)) - np.searchsorted(np.sort(done), sent)
    return (done - sent)[in_flight < settings.instances] / 1e6


def _with_measured_spread(model: SimulatedModel, observed: list[Observed]) -> SimulatedModel:
    """Queries that never queued show how an execution's time is spread, better than a few lone ones can."""
    times_ms = np.concatenate([each.unqueued_ms for each in observed]) - model.overhead_ms - model.jitter_ms
    if model.device_ms or len(times_ms) < FEWEST_UNQUEUED or times_ms.min() <= 0:
        return model
    # The slowest are left to the fit of the tail, since one stall would otherwise recur in every few hundred.
    times_ms = np.percentile(times_ms, np.arange(1, 100, 2))
    return replace(model, service_cv=0.0, service_factors=tuple((times_ms / times_ms.mean()).tolist()))


def _too_slow(model: SimulatedModel, observed: list[Observed], seed: int = 0) -> np.ndarray:
    """The mean of the trials' `log_ratios`. Each counts by its length."""
    ratios = np.array([each.log_ratios(model, seed) for each in observed])
    middle = np.median(ratios, axis=0)
    ratios = ratios.clip(middle - STALL, middle + STALL)
    return np.average(ratios, axis=0, weights=[len(each.due) for each in observed])


def _with_host_cost(model: SimulatedModel, observed: list[Observed]) -> SimulatedModel:
    """A lone query shows what a batch costs the host, but a busy GPU hides what each further query adds.

    That makes batches uneven, so it shows in the tail and the batch size, which must speak clearly for a change.
    """
    first_ms = min(model.service_ms.values())

    def dearer(factor: float) -> SimulatedModel:
        service_ms = {size: first_ms + factor * (ms - first_ms) for size, ms in model.service_ms.items()}
        return replace(model, service_ms=service_ms, release_ms=model.release_ms * min(1, factor))

    def error(factor: float) -> float:
        return np.abs(_too_slow(dearer(factor), observed)).sum() + RELUCTANCE * abs(math.log(factor))

    return dearer(min(HOST_FACTORS, key=error))


def fitted(calibration: Calibration, observed: list[Observed]) -> SimulatedModel:
    """First the instances' time, by the median latency. Then the spread, by the tail."""
    if not observed:
        return calibration.model
    model = _with_measured_spread(calibration.model, observed)

    def too_slow(candidate: SimulatedModel, figure: int) -> float:
        return float(_too_slow(candidate, observed)[figure])

    def solve(
        vary: Callable[[float], SimulatedModel], low: float, high: float, figure: int, goal: float = 0.0
    ) -> SimulatedModel:
        for _ in range(STEPS):
            middle = (low + high) / 2
            low, high = (low, middle) if too_slow(vary(middle), figure) > goal else (middle, high)
        return vary((low + high) / 2)

    def times(factor: float) -> SimulatedModel:
        return replace(model, service_ms=scaled(model.service_ms, factor))

    if model.device_ms:
        model = _with_host_cost(model, observed)
    elif not calibration.saturated:
        model = solve(times, *SERVICE_FACTORS, 0)
    # The trials had their own luck with the execution times, so only a shortfall beyond that is made up.
    tails = [_too_slow(model, observed, seed)[1] for seed in range(LUCKS)]
    if (short := -np.mean(tails) - 2 * np.std(tails, ddof=1)) < CLOSE_ENOUGH:
        return model
    cv = model.service_cv
    return solve(lambda cv: replace(model, service_cv=cv), cv, max(HIGHEST_CV, cv), 1, tails[0] + short)


def misfit(model: SimulatedModel, observed: list[Observed]) -> float:
    """By how much the simulated latencies still differ from the measured ones, as a share."""
    return math.expm1(np.abs(_too_slow(model, observed)[:2]).max()) if observed else 0.0
