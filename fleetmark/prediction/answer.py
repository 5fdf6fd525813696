"""A prediction for each system and model: the capacity, its error band, what it cannot know, and how to confirm it."""

from dataclasses import dataclass

from fleetmark.analysis.run_command import as_typed, where_and_with_what
from fleetmark.analysis.runs import Run
from fleetmark.analysis.series import DEFAULT_PERCENTILE, Result, results_in, within
from fleetmark.prediction import simulation
from fleetmark.prediction.basis import Basis, Unanswerable, bases, oldest_first
from fleetmark.prediction.question import Question
from fleetmark.prediction.variants import LEAST_BAND, Variants
from loadgen.core.grouping import grouped
from loadgen.core.point import Latency
from loadgen.core.scenarios import SERVER
from loadgen.core.step import Server
from loadgen.core.stored import Json
from loadgen.core.workload import Workload
from loadgen.errors import FleetmarkError, did_you_mean
from loadgen.files.text import printable
from loadgen.plan.steps import make_steps
from loadgen.sim.calibration import Uncalibrated
from loadgen.sim.estimate import Estimator
from loadgen.sim.model import SimulatedModel
from loadgen.sim.sharing import TIME_SLICE_NS
from loadgen.sim.sut import SimulatedSut
from loadgen.workload.fit import fit

UNCOVERED_SHARE = 0.05  # of the queries, in batches whose time is not known
MOST_QUERIES = 500_000  # of one simulated probe
NO_SLO_MS = 1000.0  # stands in where only latencies are asked for
COLUMNS: Json = {
    **dict.fromkeys(("model", "hardware", "transport"), str),
    "simulated": bool,
    **dict.fromkeys(("capacity_qps", "lower_qps", "upper_qps"), float),
    "bound": str,
    **dict.fromkeys(("bound_ms", "percentile"), float),
    **dict.fromkeys(("batch_size", "instances", "max_batch_size"), int),
    **dict.fromkeys(("queue_delay_ms", "arrival_cv"), float),
    **dict.fromkeys(("arrivals", "server_settings"), str),
    **dict.fromkeys(("caveats", "config"), list),
    "command": str,
    "qps": float,
}


@dataclass(frozen=True)
class Predictions:
    answers: list[Json]  # as COLUMNS. With a rate also `latency_ms`, `lower_ms`, `upper_ms` and `mix`
    refusals: list[str]


def predict(runs: list[Run], question: Question) -> Predictions:
    found = bases(oldest_first(results_in(runs)), question)
    if not found:
        raise FleetmarkError("these results hold no point of a single model. Measure one with: fleetmark run")
    answers, refusals = [], []
    for together in _mixes(found, question.load["mix"]) if "mix" in question.load else [[b] for b in found]:
        try:
            answers += answers_for(together)
        except _Refused as refusal:
            refusals.append(printable(str(refusal)))
    if not answers:
        raise FleetmarkError("\n".join(dict.fromkeys(refusals)))
    return Predictions(answers, refusals)


class _Refused(FleetmarkError):
    """For one system and model. Others may still get their answer."""


def _mixes(found: list[Basis], mix: dict[str, float]) -> list[list[Basis]]:
    """On each system that ran them all by one transport. A name may be that of a model's network."""
    mixes = []
    for alike in grouped(found, lambda basis: _system(basis.last)).values():
        named = {getattr(basis.last.setup, key): basis for key in ("network", "model") for basis in alike}
        if mix.keys() <= named.keys():
            mixes.append([named[name] for name in mix])
    known = list(dict.fromkeys(name for b in found for name in (b.last.setup.model, b.last.setup.network)))
    for name in mix.keys() - known:
        text = f"--mix names {name!r}, but the results hold {', '.join(known)}.{did_you_mean(name, known)}"
        raise FleetmarkError(printable(text))
    if not mixes:
        raise FleetmarkError(
            "the models of --mix were not all measured on one kind of hardware by one transport."
        )
    if any(len({basis.last.point.model for basis in together}) < len(mix) for together in mixes):
        raise FleetmarkError("--mix names one model twice.")
    if any(len({basis.batch_size for basis in together}) > 1 for together in mixes):
        raise FleetmarkError(
            "the models of --mix ran at different batch sizes. Choose one with --batch-size."
        )
    return mixes


def _system(result: Result) -> tuple[object, ...]:
    """Hardware with no name is taken to be the same, since the user named these runs together."""
    system = result.run.system
    return system.cpu if result.on_cpu else system.gpu_name, result.on_cpu, result.setup.transport


def answers_for(together: list[Basis]) -> list[Json]:
    """For the models on one device: an answer for each rate and arrival pattern asked."""
    forms = [_variants(basis, len(together) > 1) for basis in together]
    load, batch_size = _load(together), together[0].batch_size
    sut = SimulatedSut(forms[0].likely, beside=[form.likely for form in forms[1:]])
    values: Json = {"latency_ms": NO_SLO_MS} | load | {"scenario": SERVER, "batch_sizes": [batch_size]}
    rates = values.pop("qps", None)
    lone = None if together[1:] else together[0].lone_latency
    answers = []
    for step in make_steps(None, values | ({"search": True} if "arrivals" in load else {})):
        workload = fit(step, sut.describe)
        if (queries := workload.planned_queries(batch_size)) > MOST_QUERIES:
            raise FleetmarkError(
                f"a probe needs {queries:,} queries to prove this percentile, and predict simulates at most "
                f"{MOST_QUERIES:,}. Lower --percentile."
            )
        answer = _described(together, workload, "latency_ms" in load) | _capacity(
            forms, workload, batch_size, "latency_ms" in load
        )
        for qps in rates if isinstance(rates, list) else [rates]:
            at_rate = _latencies(forms, workload, batch_size, qps, lone) if qps else {}
            caveats = _caveats(together, forms, workload, max(qps or 0, answer["capacity_qps"] or 0))
            if answer["capacity_qps"] == 0 and answer["upper_qps"]:
                caveats.append("A search would confirm no rate, though a very light load may meet the SLO.")
            command = _command(together, load | {"arrival_cv": workload.arrival_cv, "qps": qps})
            answers.append(answer | at_rate | {"caveats": caveats, "command": command})
    return answers


def _variants(basis: Basis, mixed: bool) -> Variants:
    last = basis.last
    cannot = f"{last.point.model} on {last.hardware} cannot be predicted"
    try:
        return basis.variants(mixed)
    except Unanswerable as why:
        raise _Refused(f"{cannot}: {why}.") from None
    except Uncalibrated as why:
        if last.point.api:  # no run would help
            raise _Refused(
                f"{cannot}: {why}. `fleetmark size` judges its saved probes by another SLO."
            ) from None
        flags = _server_flags(basis) | {"model": last.point.model, "batch_sizes": str(basis.batch_size)}
        slo = basis.question.load.get("latency_ms") or last.point.bound_ms
        flags["latency_ms"] = f"{slo:g}" if isinstance(slo, float) else "MS"
        raise _Refused(
            f"{cannot}: {why}. It needs Offline or Server on one Triton with at most one GPU, with its statistics "
            f"on and no response cache. Measure that with: fleetmark run {as_typed(flags)}"
        ) from None


def _load(together: list[Basis]) -> Json:
    """The options of the run that is predicted, by the served names and with the measured SLO filled in."""
    load, names = dict(together[0].question.load), [basis.last.point.model for basis in together]
    typed, given = (
        list(load.get("mix") or [together[0].question.model or names[0]]),
        load.pop("latency_ms", None),
    )
    for name in given.keys() - {*typed, *names} if isinstance(given, dict) else ():
        raise FleetmarkError(
            f"--latency-ms names {name!r}, which is not among {printable(', '.join(typed))}."
        )
    limits_ms, percentiles = {}, []
    for basis, name, asked in zip(together, names, typed, strict=True):
        limit_ms = given.get(name) or given.get(asked) if isinstance(given, dict) else given
        measured = taken.point if (taken := basis.with_slo) else None
        if limit_ms := limit_ms or (measured and measured.bound_ms):
            limits_ms[name] = limit_ms
        elif "qps" not in load or len(names) > 1:
            raise _Refused(f"{name} was never measured under an SLO. Give one with --latency-ms.")
        percentiles.append((measured and measured.percentile) or DEFAULT_PERCENTILE)
    load.setdefault("percentile", max(percentiles))
    if "mix" in load:
        return load | {"mix": dict(zip(names, load["mix"].values(), strict=True)), "latency_ms": limits_ms}
    return load | {"model": names} | ({"latency_ms": limits_ms[names[0]]} if limits_ms else {})


def _described(together: list[Basis], workload: Workload, has_slo: bool) -> Json:
    first, slo, scenario = together[0], workload.slos[0], workload.step.scenario
    assert isinstance(scenario, Server)
    answer = dict.fromkeys(COLUMNS) | {
        "model": workload.name,
        "hardware": first.last.hardware,
        "transport": first.last.setup.transport,
        "simulated": True,
        "percentile": slo.percentile,
        "batch_size": first.batch_size,
        "arrivals": scenario.arrivals,
        "arrival_cv": None if scenario.arrivals else scenario.arrival_cv,
        "server_settings": "; ".join(
            f"{s.label}{': ' * bool(s.label)}{b.settings}"
            for s, b in zip(workload.slos, together, strict=True)
        ),
        "config": [line for basis in together for line in _config(basis)],
    }
    if len(together) > 1:
        parts = zip(workload.targets, workload.slos, strict=True)
        return answer | {
            "bound": "; ".join(
                f"{t.model} ({t.share:.0%}) {within(s.percentile, s.limit_ms)}" for t, s in parts
            )
        }
    settings, delay_us = first.settings, first.settings.queue_delay_us
    answer |= {"bound": within(slo.percentile, slo.limit_ms), "bound_ms": slo.limit_ms} if has_slo else {}
    answer |= {"instances": settings.instances, "max_batch_size": settings.max_batch_size}
    return answer | {"queue_delay_ms": None if delay_us is None else delay_us / 1000}


def _sets(forms: list[Variants]) -> list[list[SimulatedModel]]:
    return [[getattr(form, kind) for form in forms] for kind in ("likely", "slow", "fast")]


def _capacity(forms: list[Variants], workload: Workload, batch_size: int, has_slo: bool) -> Json:
    if not has_slo:
        return {}
    likely, slow, fast = _sets(forms)
    estimator = Estimator(likely, workload, batch_size)
    start_qps = estimator.capacity_qps(likely)
    slow_qps, fast_qps = (estimator.capacity_qps(models, start_qps) for models in (slow, fast))
    saturated_qps = estimator.server(likely).saturated_qps()
    qps = start_qps and simulation.searched_qps(likely, workload, batch_size, start_qps, saturated_qps)
    share = qps / start_qps if qps else 1.0  # a search confirms a little less than the long-run capacity
    lower_qps, upper_qps = (
        min(slow_qps * share, qps * (1 - max(form.least_loss for form in forms))),
        max(fast_qps * share, qps * (1 + LEAST_BAND)),
    )
    return {
        "capacity_qps": qps,
        "lower_qps": float(f"{lower_qps:.4g}"),
        "upper_qps": float(f"{upper_qps:.4g}"),
    }


def _latencies(
    forms: list[Variants], workload: Workload, batch_size: int, qps: float, lone: Latency | None
) -> Json:
    """The simulator is fitted under load. An idle server wakes more slowly, so the band reaches up to `lone`."""
    likely, slow, fast = _sets(forms)
    estimator = Estimator(likely, workload, batch_size, simulation.TRIAL_QUERIES)
    (whole, each), (upper, _), (lower, _) = (
        simulation.latencies_ms(m, estimator, qps) for m in (likely, slow, fast)
    )
    lone_ms = lone.model_dump(by_alias=True) if lone else {}
    for key, ms in whole.items():
        if ms is not None:
            lower[key] = round(min(lower[key] or ms, ms * (1 - LEAST_BAND)), 6)
            upper[key] = upper[key] and round(
                max(upper[key], ms * (1 + LEAST_BAND), lone_ms.get(key) or 0), 6
            )
    mix = [{"model": model.name, "latency_ms": ms} for model, ms in zip(likely, each, strict=True)]
    return {
        "qps": qps,
        "latency_ms": whole,
        "lower_ms": lower,
        "upper_ms": upper,
        "mix": mix if mix[1:] else None,
    }


def _caveats(together: list[Basis], forms: list[Variants], workload: Workload, qps: float) -> list[str]:
    caveats, likely = [caveat for form in forms for caveat in form.caveats], _sets(forms)[0]
    if len(likely) > 1 and all(model.device_ms for model in likely):
        caveats.append(
            f"The models are taken to get the device in turns of one batch or {TIME_SLICE_NS / 1e6:g} ms, "
            "and to fit in its memory."
        )
    if not qps:
        return caveats
    batch_size = together[0].batch_size
    batches = simulation.batches_of(likely, Estimator(likely, workload, batch_size), qps)
    for basis, target, queries in zip(together, workload.targets, batches, strict=True):
        calibration, sizes = basis.calibration, queries * batch_size
        if len(unknown := sizes[~calibration.covers(sizes)]) > UNCOVERED_SHARE * len(sizes):
            span = " to ".join(dict.fromkeys(f"{size:,}" for size in (unknown.min(), unknown.max())))
            caveats.append(
                f"{len(unknown) / len(sizes):.0%} of the queries of {target.model} would be in batches of {span}, "
                "which never ran. Their time is extrapolated from other sizes."
            )
        seen_qps = max(
            (trial.qps or 0 for result in basis.at_batch_size for trial in result.trials), default=0
        )
        if not calibration.saturated and qps * target.share > seen_qps:
            caveats.append(
                f"{target.model} has no Offline point at batch {batch_size:,}, and never ran at this rate. The host, "
                "the network or the generator may limit it first."
            )
    return caveats


def _config(basis: Basis) -> list[str]:
    """What must change in config.pbtxt. `fleetmark run` sets only the batch limit itself."""
    asked, measured, changes = basis.settings, basis.calibration.model.settings, []
    if asked.instances != measured.instances:
        changes.append(f"instance_group {{ count: {asked.instances} }}")
    if asked.queue_delay_us != measured.queue_delay_us:
        changes.append(f"dynamic_batching {{ max_queue_delay_microseconds: {asked.queue_delay_us} }}")
    if asked.max_batch_size != measured.max_batch_size and not _sweeps_limit(basis):
        changes.append(f"max_batch_size: {asked.max_batch_size}")
    return [f"{basis.last.point.model}: {change}" for change in changes]


def _sweeps_limit(basis: Basis) -> bool:
    """Whether `--max-batch-sizes` gives the asked limit, which it can only lower."""
    asked, measured = basis.settings.max_batch_size, basis.calibration.model.settings.max_batch_size
    was_swept = "max_batch_sizes" in (basis.last.point.options or {})
    return (asked < measured or (asked == measured and was_swept)) and "mix" not in basis.question.load


def _server_flags(basis: Basis) -> dict[str, str]:
    flags = where_and_with_what(basis.last)
    return {name: text for name, text in flags.items() if not name.startswith(("arrival", "max_batch_sizes"))}


def _command(together: list[Basis], load: Json) -> str:
    first = together[0]
    flags = _server_flags(first) | {"scenario": SERVER, "batch_sizes": str(first.batch_size)}
    if _sweeps_limit(first):
        flags["max_batch_sizes"] = str(first.settings.max_batch_size)
    defaults = {"percentile": None, "arrival_cv": 1, "qps": None}
    for name, value in ({"latency_ms": "MS"} | load).items():
        if isinstance(value, dict):
            flags[name] = ",".join(f"{model}={amount:.10g}" for model, amount in value.items())
        elif value != defaults.get(name):
            flags[name] = f"{value:.10g}" if isinstance(value, int | float) else "".join(value)
    return f"fleetmark run {as_typed(flags)}{' --search' * ('arrivals' in load and not load['qps'])}"
