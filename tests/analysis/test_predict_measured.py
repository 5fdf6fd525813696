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
