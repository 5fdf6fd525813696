"""The saved points that one prediction rests on, and the simulated model that they give."""

from dataclasses import dataclass, replace
from functools import cached_property

from fleetmark.analysis.series import Result
from fleetmark.prediction.question import Question
from fleetmark.prediction.variants import Variants, variants
from loadgen.core.grouping import grouped
from loadgen.core.point import Latency
from loadgen.core.scenarios import SERVER
from loadgen.core.server_settings import Settings
from loadgen.sim.calibration import Calibration, Uncalibrated, calibrate, same_work, settings_in
from loadgen.sim.fitting import fitted, misfit, observations

# The error of a simulated time, as a share: once it is fitted to open-loop trials, and without any.
FITTED_ERROR, UNFITTED_ERROR, POOR_FIT = 0.05, 0.1, 0.2
UNSEEN_STALLS = 0.25  # of the capacity, which stalls may cost where no open-loop trial could show them
UNSEEN_GPU = 0.25  # the same, where it is not known how much of an instance's time is the GPU's
LONGEST_REACH = 2  # a batch limit is predicted up to this many times the largest known size


@dataclass(frozen=True)
class Basis:
    """One model's results for the same work on the same hardware. The last gives the settings."""

    results: list[Result]
    question: Question
    several_settings: bool = False  # whether the model also ran with other settings than the last's

    @property
    def last(self) -> Result:
        return self.results[-1]

    @cached_property
    def batch_size(self) -> int:
        points = [result.point for result in self.results]
        in_server = [point for point in points if point.scenario == SERVER]
        return self.question.batch_size or min(point.batch_size or 1 for point in in_server or points)

    @property
    def at_batch_size(self) -> list[Result]:
        return [result for result in self.results if result.point.batch_size == self.batch_size]

    @property
    def with_slo(self) -> Result | None:
        """The one whose SLO is the default: the latest search, at this batch size if there is one."""
        return max(
            (result for result in reversed(oldest_first(self.results)) if result.point.bound_ms),
            key=lambda r: (r.point.batch_size == self.batch_size, bool(r.point.searched)),
            default=None,
        )

    @property
    def lone_latency(self) -> Latency | None:
        """Of queries on the idle server, under the queue delay that is asked for."""
        points = [result.point for result in reversed(self.at_batch_size)]
        for point in points:
            if (
                point.alone
                and (then := settings_in(point))
                and then.queue_delay_us == self.settings.queue_delay_us
            ):
                return point.alone.latency_ms
        return None

    @cached_property
    def calibration(self) -> Calibration:
        if any(trial.server.cache_hits for result in self.results for trial in result.trials):
            raise Uncalibrated(
                "Triton's response cache answered some of its queries, and the simulator has none"
            )
        return calibrate([result.point for result in self.results], self.batch_size)

    @cached_property
    def settings(self) -> Settings:
        measured, known = self.calibration.model.settings, self.calibration.sizes[-1]
        settings = self.question.settings(measured)
        if not measured.max_batch_size and (settings.max_batch_size or settings.queue_delay_us is not None):
            raise Unanswerable(
                "it does not batch (max_batch_size: 0), so it has no batch limit or queue delay"
            )
        if self.batch_size > (settings.max_batch_size or 1):
            raise Unanswerable(
                f"a query of {self.batch_size:,} samples is over the server's limit on a batch"
            )
        most = max(
            self.batch_size,
            settings.max_batch_size if settings.max_batch_size > measured.max_batch_size else 0,
        )
        if most > LONGEST_REACH * known:
            raise Unanswerable(
                f"no batch of over {known:,} samples ever ran, and {most:,} is too far beyond that"
            )
        return settings

    def _defaults_taken(self) -> list[str]:
        """Which run filled in what the question leaves open, where the runs differ in that."""
        name, notes = self.last.point.model, []
        if self.several_settings:
            notes.append(
                f"{name} ran with several settings. Those that no flag gives are from {self.last.run.name}."
            )
        points = [result.point for result in self.results if result.point.bound_ms]
        seen = {"latency_ms": {p.bound_ms for p in points}, "percentile": {p.percentile for p in points}}
        left_open = any(len(values) > 1 and key not in self.question.load for key, values in seen.items())
        if left_open and (taken := self.with_slo):
            notes.append(f"{name} ran under several SLOs. What no flag gives is from {taken.run.name}.")
        return notes

    def variants(self, mixed: bool) -> Variants:
        own = self.at_batch_size
        run_of = {id(trial): result.run for result in own for trial in result.trials}
        observed = observations(
            [result.point for result in own], lambda trial: run_of[id(trial)].records(trial)
        )
        model = fitted(self.calibration, observed)
        off = misfit(model, observed)
        error = max(FITTED_ERROR, min(off, 1) / 2) if observed else UNFITTED_ERROR
        # What a Python model does on a CPU is unknown: it may only wait, as for another service.
        found = variants(
            model, self.settings, error, model.on_gpu or self.last.point.runtime != "python", mixed
        )
        found.caveats.extend(self._defaults_taken())
        if model.on_gpu and not model.device_ms and model.settings.instances > 1:
            found = replace(found, least_loss=UNSEEN_GPU)
            found.caveats.append(
                f"{model.name} has no model-only throughput for each batch size, so its instances' wait for the GPU "
                "cannot be told from their work. This prediction may be wrong by more than its band."
            )
        if not observed:
            found = replace(found, least_loss=UNSEEN_STALLS)
            found.caveats.append(
                f"{model.name} has no steady Server run at batch {self.batch_size:,}, which would show its stalls and "
                "its cost for each query under load. A tight SLO may allow much less than this."
            )
        elif off > POOR_FIT:
            found.caveats.append(f"The simulator misses the measured latencies of {model.name} by {off:.0%}.")
        return found


class Unanswerable(Exception):
    """The question lies outside what the results cover. The message says why."""


def oldest_first(results: list[Result]) -> list[Result]:
    return sorted(results, key=lambda result: result.run.summary.created or "")


def bases(results: list[Result], question: Question) -> list[Basis]:
    """One for each hardware, model and way of sending to it. Of its instance counts, the asked or the latest."""
    found = []
    single = [result for result in results if not result.point.mix]
    for alike in grouped(
        single, lambda r: (r.hardware, r.setup.count, r.setup.server, same_work(r.point))
    ).values():
        by_count = grouped(alike, lambda r: (settings := settings_in(r.point)) and settings.instances)
        chosen = by_count.get(question.instances or -1) or next(
            rs for rs in by_count.values() if alike[-1] in rs
        )
        # After a sweep of the batch limit, the highest is the nearest to the server's own.
        chosen = sorted(
            chosen, key=lambda r: ((settings := settings_in(r.point)) and settings.max_batch_size) or 0
        )
        found.append(Basis(chosen, question, len({settings_in(r.point) for r in alike}) > 1))
    return found
