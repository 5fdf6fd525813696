"""What the simulator knows of a model, and a server that holds one or several."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain, count, repeat

import numpy as np

from loadgen.core.server_settings import Settings
from loadgen.sim.batcher import Batcher, Served
from loadgen.sim.sharing import serve_sharing
from loadgen.sim.unsteady import Unsteady

Times = dict[int, float]  # ms of one execution, by its samples; linear between sizes, and flat beyond them
SATURATING_BATCHES = 400


@dataclass(frozen=True)
class SimulatedModel:
    settings: Settings
    service_ms: Times  # on the instance itself, where instances do not slow each other
    service_cv: float = 0.0  # the coefficient of variation of an execution's time, which is log-normal
    overhead_ms: float = 0.0  # of each query outside the batcher: the network and the server's front end
    name: str = "simulated"
    on_gpu: bool = False
    unsteady: Unsteady | None = None
    device_ms: Times | None = None  # besides, on a device that runs one batch at a time
    intake_ms: float = 0.0  # the front end passes on one query in this time. Only open loops wait for it
    jitter_ms: float = 0.0  # the mean of an exponential addition to the overhead
    service_factors: tuple[float, ...] = ()  # measured ones, of which each execution also draws one
    fixed_shapes: bool = False  # of its inputs, which changes how Triton batches under a queue delay
    steady_device: bool = False  # only `service_ms` is spread, as where a GPU replays CUDA graphs
    release_ms: float = 0.0  # for each query of a batch: the part of `service_ms` that follows the responses

    def slowed(self, factor: float) -> "SimulatedModel":
        device_ms = self.device_ms and scaled(self.device_ms, factor)
        service_ms, intake_ms = scaled(self.service_ms, factor), self.intake_ms * factor
        return replace(self, service_ms=service_ms, device_ms=device_ms, intake_ms=intake_ms)

    def extended(self, most: int, slope: float | None = 1.0) -> "SimulatedModel":
        """Beyond the largest known size, time rises at this share of the known slope. With None, in proportion.

        One size has no slope. Its time is then taken to rise in proportion, or with a lesser share not at all.
        """
        service_ms = _extended(self.service_ms, most, slope)
        device_ms = self.device_ms and _extended(self.device_ms, most, slope)
        return replace(self, service_ms=service_ms, device_ms=device_ms)


def _extended(times: Times, most: int, slope: float | None) -> Times:
    (least, least_ms), (size, ms) = min(times.items()), max(times.items())
    if most <= size or not all(times.values()) or (size == least and slope is not None and slope < 1):
        return times
    growth = 1.0 if slope is None or size == least else slope * (1 - least_ms / ms) * size / (size - least)
    return times | {most: ms * (1 + max(0, growth) * (most / size - 1))}


def scaled(times: Times, factor: float) -> Times:
    return {size: ms * factor for size, ms in times.items()}


def times_at(times: Times, sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    known, ms = zip(*sorted(times.items()), strict=True)
    return np.interp(sizes, known, ms)


class SimulatedServer:
    """Queries of one batch size, dealt at random to the models in their shares."""

    def __init__(
        self,
        models: Sequence[SimulatedModel],
        batch_size: int,
        shares: Sequence[float] = (1.0,),
        seed: int = 0,
        work_of: Callable[[int, int, int], int] | None = None,
    ) -> None:
        self.models, self._shares, self._rng = models, shares, np.random.default_rng([seed, 1])
        self._batchers: list[Batcher] = []
        for model in models:
            sizes = np.arange(model.settings.full_batch_queries(batch_size) + 1) * batch_size
            service_ns = (times_at(model.service_ms, sizes) * 1e6).tolist()
            device_ns = (times_at(model.device_ms, sizes) * 1e6).tolist() if model.device_ms else None
            delay_ns = (model.settings.queue_delay_us or 0) * 1000
            noise = _noise(model, seed + len(self._batchers))
            instances, fixed, steady = model.settings.instances, model.fixed_shapes, model.steady_device
            self._batchers.append(
                Batcher(instances, service_ns, delay_ns, noise, work_of, device_ns, fixed, steady)
            )

    def serve_open(self, due: np.ndarray) -> tuple[Served, np.ndarray]:
        """Also return each query's model. `Served.due` is when the query reached the batcher."""
        if len(self.models) == 1:
            which = np.zeros(len(due), np.uint8)
        else:
            which = self._rng.choice(len(self.models), len(due), p=self._shares).astype(np.uint8)
        if any(intakes_ns := [round(model.intake_ms * 1e6) for model in self.models]):
            work = np.array(intakes_ns)[which]
            ahead = np.cumsum(work) - work
            due = ahead + np.maximum.accumulate(due - ahead)
        parts = serve_sharing(self._batchers, [due[which == model] for model in range(len(self.models))])
        return _joined(parts, which), which

    def serve_closed(self, concurrency: int, until_ns: int, min_queries: int) -> tuple[Served, np.ndarray]:
        """Each model has the server to itself."""
        parts = [
            batcher.serve([0] * concurrency, until_ns, min_queries, round(model.overhead_ms * 1e6))
            for model, batcher in zip(self.models, self._batchers, strict=True)
        ]
        which = np.arange(len(parts), dtype=np.uint8).repeat([len(part.due) for part in parts])
        which = which[np.argsort(np.concatenate([part.due for part in parts]), kind="stable")]
        return _joined(parts, which), which

    def done_ns(self, served: Served, which: np.ndarray) -> np.ndarray:
        """When the client has each response."""
        overhead_ms = np.array([model.overhead_ms for model in self.models])[which]
        if any(jitters_ms := [model.jitter_ms for model in self.models]):
            overhead_ms += np.array(jitters_ms)[which] * self._rng.standard_exponential(len(which))
        answered = served.finished
        if any(releases_ns := [round(model.release_ms * 1e6) for model in self.models]):
            release_ns = np.array(releases_ns)[which] * (served.batched - 1)
            answered = np.maximum(answered - release_ns, served.started)
        return answered + np.rint(overhead_ms * 1e6).astype(np.int64)

    def saturated_qps(self) -> float:
        """With every query due at once."""
        queries = max(batcher.full * batcher.instances for batcher in self._batchers) * SATURATING_BATCHES
        queries = min(queries, 200_000)
        return queries / max(1, int(self.serve_open(np.zeros(queries, np.int64))[0].finished.max())) * 1e9


def _joined(parts: list[Served], which: np.ndarray) -> Served:
    if len(parts) == 1:
        return parts[0]
    places = np.argsort(np.argsort(which, kind="stable"))
    return Served(*(np.concatenate([getattr(p, f.name) for p in parts])[places] for f in fields(Served)))


def _noise(model: SimulatedModel, seed: int) -> Iterator[float]:
    """Factors with a mean of 1."""
    if not (model.service_cv or model.service_factors):
        return repeat(1.0)
    rng, sigma = np.random.default_rng(seed), np.sqrt(np.log1p(model.service_cv**2))
    measured = np.array(model.service_factors or [1.0])
    draws = (rng.lognormal(-(sigma**2) / 2, sigma, 4096) * rng.choice(measured, 4096) for _ in count())
    return chain.from_iterable(each.tolist() for each in draws)
