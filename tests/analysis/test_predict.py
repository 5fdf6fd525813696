"""Predictions against fresh searches on a simulated server that they know only from its saved results."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pytest

from fleetmark import api
from loadgen.core.server_settings import Settings
from loadgen.sim.model import SimulatedModel
from loadgen.sim.sut import SimulatedSut
from tests.analysis.made_up import offline, searched
from tests.loadgen.support import measure_into

PLAIN = SimulatedModel(Settings(1, 16, 0), {1: 22, 16: 52}, 0.1, overhead_ms=1, name="plain")
# The GPU pads to 1, 4 and 16, and an instance spends 1 ms on each query.
BUCKETS = {1: 10, 2: 14, 4: 14, 5: 30, 16: 30}
WORKER = SimulatedModel(Settings(3, 16, 0), {1: 2, 16: 17}, 0.05, 1, "worker", True, device_ms=BUCKETS)
OTHER = replace(WORKER, name="other", device_ms={size: ms / 2 for size, ms in BUCKETS.items()})


def measure(folder, model, *beside, **options):
    sut = SimulatedSut(model, 1, beside)
    return measure_into(folder, sut=sut, **{"batch_sizes": 1, "warmup": 1, "percentile": 95} | options)[-1]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    for model in (PLAIN, WORKER, OTHER):
        measure(folder / model.name, model, latency_ms=120)
    return folder


@pytest.fixture
def predict(cli, results):
    def run(name, *flags):
        (answer,) = cli("predict", results / name, *flags, "--format=json").json
        return answer

    return run


@pytest.mark.parametrize(
    ("model", "flags", "settings", "options"),
    [
        (PLAIN, "--max-batch-size=4", {"max_batch_size": 4}, {}),
        (PLAIN, "--queue-delay-ms=25", {"queue_delay_us": 25_000}, {}),
        (PLAIN, "--arrival-cv=2", {}, {"arrival_cv": 2}),
        (WORKER, "--instances=2", {"instances": 2}, {}),
        (WORKER, "--latency-ms=55", {}, {"latency_ms": 55}),
    ],
)
def test_a_prediction_is_near_a_fresh_search(predict, tmp_path, model, flags, settings, options):
    changed = replace(model, settings=replace(model.settings, **settings))
    fresh = measure(tmp_path, changed, scenario="server", **{"latency_ms": 120} | options)
    answer = predict(model.name, flags)
    assert answer["simulated"] is True and answer["model"] == model.name
    assert answer["capacity_qps"] == pytest.approx(fresh["search"]["passing_qps"], rel=0.1)
    assert answer["lower_qps"] < answer["capacity_qps"] < answer["upper_qps"]


def test_two_models_share_a_gpu(predict, tmp_path):
    options = {"scenario": "server", "mix": "worker=1,other=3", "latency_ms": 120}
    fresh = [measure(tmp_path / str(seed), WORKER, OTHER, seed=seed, **options) for seed in range(5)]
    fresh_qps = np.median([point["search"]["passing_qps"] for point in fresh])  # one has too much luck
    answer = predict(".", "--mix=worker=1,other=3")
    assert answer["capacity_qps"] == pytest.approx(fresh_qps, rel=0.1)
    assert "--mix worker=1,other=3" in answer["command"] and "worker=120,other=120" in answer["command"]


def test_latencies_at_a_rate(predict, tmp_path):
    fresh = measure(tmp_path, PLAIN, scenario="server", latency_ms=120, qps=150, duration=100)["latency_ms"]
    answer = predict("plain", "--qps=150")
    for key in ("p50", "p99"):
        assert answer["latency_ms"][key] == pytest.approx(fresh[key], rel=0.05)
        assert answer["lower_ms"][key] < fresh[key] < answer["upper_ms"][key]


def test_the_terminal_marks_it_and_says_how_to_confirm(cli, results):
    out = cli("predict", results / "plain", "--instances=2", "--max-batch-size=8", "--qps=5000").out
    assert "simulated, not measured" in out and "error band" in out and "overloaded" in out
    assert "with 1 instance, and never with 2" in out and "instance_group { count: 2 }" in out
    command = next(line for line in out.splitlines() if line.startswith("Confirm it with: "))
    flags = shlex.split(command)[5:]
    given = dict(zip(flags[::2], flags[1::2], strict=True))
    wanted = {"--model": "plain", "--max-batch-sizes": "8", "--latency-ms": "120", "--percentile": "95"}
    assert wanted.items() <= given.items()


def test_a_trace_is_scaled(results, tmp_path):
    trace = tmp_path / "bursts.csv"
    trace.write_text("time_s\n" + "\n".join(f"{n // 30 + n % 30 / 1e4:.4f}" for n in range(600)))
    row = api.predict(results / "plain", arrivals=trace, latency_ms=90).row(0, named=True)
    assert row["capacity_qps"] == 0  # a burst of 30 takes two batches of about 50 ms
    assert row["command"].endswith("--search")


def test_batch_sizes_that_never_ran_are_named(predict):
    answer = predict("plain", "--max-batch-size=32", "--latency-ms=400")
    assert any("which never ran" in caveat for caveat in answer["caveats"])
    # Beyond 16, each query adds 2 ms. At half of that, 32 take 68 ms, and at none, 52.
    assert 1.2 * answer["capacity_qps"] < answer["upper_qps"] < 1.05 * 32_000 / 68
    assert answer["lower_qps"] < 310


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-batch-size=64", "no batch of over 16 samples ever ran"),
        ("--batch-size=8 --max-batch-size=4", "over the server's limit"),
        ("--instances=0", "--instances"),
        ("--mix=plain=1,plane=1", "Did you mean"),
        ("--latency-ms=other=5", "names 'other'"),
        ("--arrival-cv=2 --arrivals=x.csv", "cannot go together"),
        ("--percentile=99.999", "Lower --percentile"),
    ],
)
def test_refusals(cli, results, flags, message):
    ran = cli("predict", results / "plain", *flags.split())
    assert ran.status == 2 and message in ran.err


def test_large_batches_alone_say_nothing_of_small_ones(cli, tmp_path):
    measure(tmp_path, PLAIN, scenario="offline", batch_sizes=16)
    ran = cli("predict", tmp_path, "--batch-size=1", "--latency-ms=100")
    assert ran.status == 2 and "no query of batch 1 or less was timed" in ran.err


def test_older_results_are_told_what_to_measure(cli, saved):
    ran = cli("predict", saved(searched(1800), offline(3000)))
    assert ran.status == 2 and "did not record" in ran.err and "fleetmark run" in ran.err


def test_size_predicts_an_slo_that_was_not_measured(cli, size, predict, results):
    flags = results / "plain", "--peak-qps=10000", "--latency-ms=70"
    (answer,) = size(*flags)
    assert answer["simulated"] and not answer["lower_limit"]
    assert answer["capacity_qps"] == predict("plain", "--latency-ms=70")["capacity_qps"]
    assert answer["count_at_best"] < answer["count"] < answer["count_at_worst"]
    assert "Confirm it with: fleetmark run" in answer["warnings"][0]


def test_a_search_that_starts_from_the_prediction_is_short(results):
    """Not so the slower `worker`, whose p95 lies near the limit over a wide range of rates."""
    search = json.loads((results / "other/summary.json").read_text())["points"][-1]["search"]
    assert search["predicted_qps"] == pytest.approx(search["passing_qps"], rel=0.1)
    assert len(search["probes"]) <= 4
