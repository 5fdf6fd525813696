"""Predictions against the searches that real Triton gave on an H200."""

import json
from pathlib import Path

import pytest

from benchmarks.prediction import CASES
from loadgen.results.store import SUMMARY, read_summary

MEASURED = Path(__file__).parents[2] / "benchmarks/results/h200-prediction"


@pytest.mark.parametrize(
    "name", ["gpu-looser", "gpu-bursts", "gpu-delay", "gpu-shared-onnx", "more-shared-onnx"]
)
def test_a_prediction_is_within_a_tenth_of_the_search(cli, name):
    runs = [MEASURED / model for model in CASES[name].models.split()]
    flags = CASES[name].flags.format(*(read_summary(run).points[0].model for run in runs))
    (answer,) = cli("predict", *runs, *flags.split(), "--format=json").json
    measured_qps = read_summary(MEASURED / name).points[-1].search.passing_qps
    assert answer["capacity_qps"] == pytest.approx(measured_qps, rel=0.1)
    assert not any("misses the measured" in caveat for caveat in answer["caveats"])


def test_instances_on_a_gpu_whose_own_time_is_unknown_get_a_warning(cli, tmp_path):
    summary = json.loads((MEASURED / "bert-onnx" / SUMMARY).read_text())
    for point in summary["points"]:
        point["bare_by_batch_size"] = None
    (tmp_path / SUMMARY).write_text(json.dumps(summary))
    warning = "may be wrong by more than its band"
    assert warning not in cli("predict", MEASURED / "bert-onnx", "--latency-ms=30").out
    assert warning in cli("predict", tmp_path, "--latency-ms=30").out
    assert warning in cli("size", tmp_path, "--latency-ms=30", "--peak-qps=10000").out
    (answer,) = cli("predict", tmp_path, "--latency-ms=30", "--format=json").json
    assert answer["lower_qps"] < 0.751 * answer["capacity_qps"]


@pytest.mark.parametrize("name", ["resnet-torch", "bert-onnx", "large-torch", "gnmt-torch"])
def test_the_band_of_a_light_load_holds_the_latency_of_a_lone_query(cli, name):
    (answer,) = cli("predict", MEASURED / name, "--qps=1", "--format=json").json
    alone = read_summary(MEASURED / name).points[0].alone
    assert answer["lower_ms"]["p50"] <= alone.latency_ms.p50
    assert all(alone.latency_ms.at(p) <= answer["upper_ms"][f"p{p}"] for p in (50, 99, 99.9))


@pytest.mark.parametrize("names", [("gnmt-torch", "gpu-delay"), ("gpu-delay", "gnmt-torch")])
def test_the_latest_run_gives_the_defaults_and_is_named(cli, names):
    (answer,) = cli("predict", *(MEASURED / name for name in names), "--format=json").json
    assert (answer["queue_delay_ms"], answer["bound_ms"]) == (5, 40)
    settings, slos = answer["caveats"]
    assert "several settings" in settings and "several SLOs" in slos
    assert settings.endswith("gpu-delay.") and slos.endswith("gpu-delay.")


def test_size_gives_a_simulated_rate_with_the_slo_that_it_is_for(cli):
    runs = MEASURED / "gnmt-torch", MEASURED / "more-delay"
    text = cli("size", *runs, "--peak-qps=10000", "--latency-ms=250").out
    (line,) = [line for line in text.splitlines() if line.startswith("Taken from")]
    assert "simulated for p97 within 250 ms" in line and "30 ms" not in line and "were measured" not in line


def test_no_rate_with_a_band_above_zero_is_explained(cli):
    text = cli("predict", MEASURED / "gnmt-torch", "--latency-ms=10").out
    assert "no rate" in text and "a very light load may meet the SLO" in text


def test_a_language_model_is_sent_to_size_and_not_to_another_run(cli):
    llama = MEASURED.parent / "h200-llama-8b"
    refusal = cli("predict", llama).err
    assert "`fleetmark size`" in refusal and "fleetmark run" not in refusal
    assert "TTFT within 1500 ms" in cli("size", llama, "--ttft-ms=1500", "--peak-qps=100").out
