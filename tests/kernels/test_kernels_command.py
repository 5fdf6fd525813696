import json
import os
import signal
import subprocess
import sys

import pytest

from fleetmark.kernels import run
from fleetmark.kernels.rows import NotMeasured, make_row
from tests.kernels.saved_results import point, write

# The measuring processes import torch. The command itself needs neither it nor the reporting libraries.
BARE = """
import sys
sys.modules.update(polars=None, plotly=None)
from fleetmark.cli import main
status = main()
assert "torch" not in sys.modules
sys.exit(status)
"""


def saved(folder):
    return json.loads((folder / "summary.json").read_text())


def test_a_quick_run_survives_ctrl_c_and_resumes_without_polars(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # threads that wait for each other crawl on a busy machine
    command = [sys.executable, "-c", BARE, "kernels", "--quick", "--gpus=none", f"--out={tmp_path}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as first:
        next(line for line in first.stderr if line.startswith("Measuring rnn"))
        os.killpg(first.pid, signal.SIGINT)
        said = first.stderr.read()  # ends only when every process that it started has gone
    assert first.returncode == 130 and "--resume" in said and "Traceback" not in said
    before = saved(tmp_path)["kernels"]["measurements"]
    assert 14 <= len(before) < 22

    second = subprocess.run([*command, "--resume"], capture_output=True, text=True)
    assert second.returncode == 0, second.stderr
    summary = saved(tmp_path)
    rows = summary["kernels"]["measurements"]
    assert rows[: len(before)] == before and summary["points"] == []
    assert (
        len({(row["kind"], row["name"]) for row in rows}) == len(rows) == summary["kernels"]["planned"] == 22
    )
    assert all(row["status"] == "ok" and row["time_ms"] > 0 for row in rows)
    assert (rows[-1]["name"], rows[-1]["bytes"]) == ("gloo ranks=2 elements=3097600", 12_390_400)
    for words in ("Peak matrix rate", "Gloo ran over CPU processes", "22 of 22", "DeepBench"):
        assert words in second.stdout


@pytest.fixture
def workers(monkeypatch):
    class Scripted:
        lost, status, torch = 0, "ok", "2.0"

        def __init__(self, *arguments): ...

        def start(self):
            if not self.torch:
                raise NotMeasured("failed", "PyTorch cannot use the GPU")
            return {"torch": self.torch}

        def run(self, task):
            figures = {"time_ms": 1.0, "tflops": 2.0} if self.status == "ok" else {}
            return make_row(task, self.status, "the reason", **figures)

        def close(self): ...

    monkeypatch.setattr(run, "Workers", Scripted)
    return Scripted


@pytest.fixture
def kernels(cli, tmp_path):
    return lambda *flags: cli("kernels", "--gpus=none", "--kind=conv", f"--out={tmp_path / 'run'}", *flags)


@pytest.mark.parametrize(("status", "exit_status"), [("wrong", 1), ("failed", 1), ("unsupported", 2)])
def test_the_exit_status_tells_of_what_was_not_measured(workers, kernels, status, exit_status):
    workers.status = status
    ran = kernels("--quick")
    assert ran.status == exit_status and ran.out.count("the reason") == 6


def test_resume_tries_failures_again_and_keeps_problems_that_occur_twice(workers, kernels, tmp_path):
    workers.status = "failed"
    kernels()
    assert "never overwritten" in kernels().err
    workers.status = "ok"
    assert kernels("--resume").status == kernels("--resume").status == 0
    assert [row["status"] for row in saved(tmp_path / "run")["kernels"]["measurements"]] == ["ok"] * 107
    assert (tmp_path / "run" / "report.html").exists()


def test_resume_refuses_other_libraries(workers, kernels):
    kernels("--quick")
    workers.torch = "3.0"
    ran = kernels("--resume")
    assert ran.status == 2 and "measured with torch '2.0', and this is '3.0'" in ran.err


def test_resume_leaves_a_load_test_alone(workers, kernels, tmp_path):
    before = saved(write(tmp_path / "run", [point()]))
    assert "is not a run of `fleetmark kernels`" in kernels("--resume").err
    assert saved(tmp_path / "run") == before


def test_a_gpu_that_cannot_be_used_is_an_error_that_leaves_no_folder(workers, kernels, tmp_path):
    workers.torch = None
    ran = kernels()
    assert ran.status == 2 and "cannot use the GPU" in ran.err and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--kind=gem", "Did you mean gemm?"),
        ("--precision=fp61", "must be one of fp32, tf32"),
        ("--processes=1", "from 2 to 64"),
        ("--timeout=nan", "finite"),
        ("--timeout=0", "above 0"),
        ("--gpus=999", "--gpus"),
    ],
)
def test_bad_flags_are_refused_before_any_work(kernels, tmp_path, flag, words):
    ran = kernels(flag)
    assert ran.status == 2 and words in ran.err and not (tmp_path / "run").exists()
