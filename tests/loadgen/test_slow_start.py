"""The note on an Offline run that spent its start sending."""

import numpy as np
import pytest

from loadgen.closed_loop import slow_start
from loadgen.records import Records
from loadgen.telemetry import FIGURES


def note(first_s, last_s, request_mib=18, idle_s=0.1, **server):
    done = np.linspace(first_s * 1e9, last_s * 1e9, 100).astype(int)
    zeros = np.zeros(100, int)
    point = {"model": "m", "batch_size": 128, "concurrency": 64, "request_bytes": request_mib * 2**20}
    point["server"] = dict.fromkeys(FIGURES) | server
    return slow_start(point, Records(zeros, zeros, done, zeros, zeros, zeros), idle_s)


def test_the_loss_is_the_wait_for_the_first_answer_less_its_computing():
    assert "1,152 MiB at once" in note(0.7, 2)
    assert "30% too low" in note(0.7, 2, queue_ms=500)
    assert "10% too low" in note(0.7, 2, compute_input_ms=100, compute_infer_ms=400)


@pytest.mark.parametrize(
    "run",
    [
        {"last_s": 60},
        {"last_s": 2, "request_mib": 0.1},
        {"last_s": 2, "compute_infer_ms": 690},
        {"last_s": 2, "idle_s": 0.69},
    ],
)
def test_a_long_run_small_queries_and_a_slow_model_get_no_note(run):
    assert note(0.7, **run) is None
