"""Is a prediction within 10% of a fresh search? Twenty cases on real Triton, fixed before any was measured.

    python -m benchmarks.prediction --out DIR [CASE ...]

Each model is calibrated by one default run. Each case is then predicted from that run alone, and measured by the
command that the prediction prints. One server holds all models of a device, which spares a start for each run. What
DIR holds is not measured again, so the CPU's and the GPU's cases can be run apart. The target is 18 of the 20.
The cases named more-* are reported beside them: the simulator was not adjusted to them.
"""

import argparse
import json
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from fleetmark.embedded import embedded_triton
from fleetmark.host.program import run_program
from fleetmark.runner.deployment import Deployment
from fleetmark.runner.reloading import Reloader
from fleetmark.tuning.settings import with_settings
from loadgen.clients.control import ServerClient
from loadgen.core.grouping import grouped
from loadgen.core.server_settings import Settings
from loadgen.results.store import SUMMARY, read_summary, saved_points
from loadgen.results.table import grid, number
from loadgen.wire.address import parse_url

TOLERANCE, MOST_MISSES = 0.1, 2
SLEEPER = """
import random
import time

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        time.sleep(({milliseconds}) / 1e3)
        return [pb.InferenceResponse([pb.Tensor("y", np.zeros((1, 1), np.float32))]) for _ in requests]
"""
TENSORS = """backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: 4 }
output { name: "y" data_type: TYPE_FP32 dims: 1 }
"""
SLEEPERS = {
    "batching": (
        "20 + 2 * len(requests)",
        "max_batch_size: 16 dynamic_batching {} instance_group { count: 1 }",
    ),
    "varying": ("random.uniform(5, 35)", "max_batch_size: 1 instance_group { count: 2 }"),
}
# A prediction's command names the server of its calibration, so one that is started again needs the same ports.
HTTP_PORT, METRICS_PORT = 18000, 18002
URL = f"http://127.0.0.1:{HTTP_PORT}"
SERVER = f"--url {URL} --metrics-url http://127.0.0.1:{METRICS_PORT}/metrics"
# The served name of each model, and the flags of its calibration run.
CPU_MODELS = {
    "batching": "batching --latency-ms 100 --percentile 95",
    "varying": "varying --latency-ms 150 --percentile 95",
    "cpu-onnx": "resnet50 --latency-ms 600 --percentile 90",
    "cpu-torch": "resnet50_torch_fp32 --latency-ms 600 --percentile 90",
}
GPU_MODELS = {
    "resnet-onnx": "resnet50_onnx_fp16 --processes 4",
    "resnet-torch": "resnet50_torch_fp16 --processes 4",
    "bert-onnx": "bert_base_onnx_fp16 --processes 4",
    "large-torch": "bert_large_torch_fp16 --processes 4",
    "gnmt-torch": "gnmt_torch_fp16 --processes 4",
}
MODELS = CPU_MODELS | GPU_MODELS


@dataclass(frozen=True)
class Case:
    models: str  # of MODELS. In `flags`, {0} and {1} stand for their served names
    flags: str

    @property
    def on_gpu(self) -> bool:
        return self.models.split()[0] in GPU_MODELS


CASES = {
    "sleep-slo": Case("batching", "--latency-ms 75"),
    "sleep-limit": Case("batching", "--max-batch-size 4"),
    "sleep-instances": Case("batching", "--instances 2"),
    "sleep-bursts": Case("batching", "--arrival-cv 3 --latency-ms 150"),
    "sleep-delay": Case("batching", "--queue-delay-ms 30"),
    "sleep-spread": Case("varying", "--latency-ms 80"),
    "cpu-slo": Case("cpu-onnx", "--latency-ms 300"),
    "cpu-limit": Case("cpu-onnx", "--max-batch-size 2"),
    "cpu-bursts": Case("cpu-torch", "--arrival-cv 2 --latency-ms 1200"),
    "gpu-looser": Case("resnet-torch", "--latency-ms 30"),
    "gpu-instances": Case("resnet-torch", "--instances 4"),
    "gpu-limit": Case("resnet-onnx", "--max-batch-size 8"),
    "gpu-tighter": Case("bert-onnx", "--latency-ms 30"),
    "gpu-bursts": Case("bert-onnx", "--arrival-cv 3 --latency-ms 50"),
    "gpu-percentile": Case("large-torch", "--latency-ms 50 --percentile 90"),
    "gpu-large-bursts": Case("large-torch", "--arrival-cv 3"),
    "gpu-gnmt-limit": Case("gnmt-torch", "--max-batch-size 16"),
    "gpu-delay": Case("gnmt-torch", "--queue-delay-ms 5 --latency-ms 40"),
    "gpu-shared-onnx": Case("resnet-onnx bert-onnx", "--mix {0}=70,{1}=30 --latency-ms {0}=30,{1}=130"),
    "gpu-shared-torch": Case("large-torch gnmt-torch", "--mix {0}=30,{1}=70"),
    "more-looser": Case("resnet-torch", "--latency-ms 45"),
    "more-instances": Case("resnet-torch", "--instances 6"),
    "more-resnet-limit": Case("resnet-torch", "--max-batch-size 16"),
    "more-bursts": Case("resnet-onnx", "--arrival-cv 2 --latency-ms 25"),
    "more-bert-delay": Case("bert-onnx", "--queue-delay-ms 3 --latency-ms 40"),
    "more-limit": Case("large-torch", "--max-batch-size 8"),
    "more-delay": Case("gnmt-torch", "--queue-delay-ms 2 --latency-ms 30"),
    "more-shared-onnx": Case("resnet-onnx bert-onnx", "--mix {0}=50,{1}=50 --latency-ms {0}=50,{1}=100"),
    "more-shared-torch": Case("resnet-torch large-torch", "--mix {0}=90,{1}=10 --latency-ms {0}=30,{1}=130"),
}


def fleetmark(*words: object) -> str:
    done = subprocess.run(
        [sys.executable, "-m", "fleetmark", *map(str, words)], stdout=subprocess.PIPE, text=True
    )
    if done.returncode > 1:
        sys.exit(done.returncode)
    return done.stdout


def write_sleepers(repo: Path) -> None:
    for name, (milliseconds, config) in SLEEPERS.items():
        (repo / name / "1").mkdir(parents=True, exist_ok=True)
        (repo / name / "1/model.py").write_text(SLEEPER.format(milliseconds=milliseconds))
        (repo / name / "config.pbtxt").write_text(TENSORS + config)


class Server:
    """Holds the models of cases for one device, once a run needs them. So a finished DIR is read without it."""

    def __init__(self, out: Path, cases: list[Case]) -> None:
        self.out, self._running, self._started = out, ExitStack(), False
        models = {model for case in cases for model in case.models.split()}
        served = {model: MODELS[model].split()[0] for model in MODELS if model in models}
        self._deployment = Deployment(out / "model_repo", served, [0] if cases[0].on_gpu else [])

    def close(self) -> None:
        self._running.close()

    def run_once(self, name: str, *words: object, prediction: dict | None = None) -> Path:
        """A run that was cut short goes on, and a finished one is kept. Each ends with a search."""
        folder = self.out / name
        if not any(point.search for point in saved_points(folder)):
            self._start()
            with self._configured(prediction) if prediction and prediction["config"] else nullcontext():
                fleetmark("run", *words, "--out", folder, *["--resume"] * (folder / SUMMARY).exists())
        return folder

    def _start(self) -> None:
        if self._started:
            return
        repo, names, gpus = self._deployment.repo, self._deployment.names, self._deployment.gpus
        write_sleepers(repo)
        self._deployment.export_missing()
        self._running.enter_context(
            embedded_triton(repo, names, gpus=gpus, http_port=HTTP_PORT, metrics_port=METRICS_PORT)
        )
        self._started = True

    @contextmanager
    def _configured(self, prediction: dict) -> Iterator[None]:
        """With the instances and queue delay that were predicted."""
        delay_us = round(prediction["queue_delay_ms"] * 1000)
        settings = Settings(prediction["instances"], prediction["max_batch_size"], delay_us)
        reloader = Reloader(ServerClient(parse_url(URL)), prediction["model"], self.out)
        with reloader.restoring():
            reloader.load(with_settings(reloader.found, settings))
            yield


def measure(name: str, server: Server) -> dict[str, str]:
    case = CASES[name]
    runs = [
        server.run_once(model, *f"{SERVER} --batch-sizes 1 --model {MODELS[model]}".split())
        for model in case.models.split()
    ]
    flags = case.flags.format(*(read_summary(run).points[0].model for run in runs))
    (prediction,) = json.loads(fleetmark("predict", *runs, *flags.split(), "--format", "json"))
    fresh = server.run_once(name, *shlex.split(prediction["command"])[2:], "--seed", 1, prediction=prediction)
    point = read_summary(fresh).points[-1]
    predicted_qps, measured_qps = (
        prediction["capacity_qps"],
        (point.search and point.search.passing_qps) or 0.0,
    )
    return {
        "case": name,
        "flags": flags,
        "predicted": number(predicted_qps),
        "band": f"{number(prediction['lower_qps'])} to {number(prediction['upper_qps'])}",
        "measured": number(measured_qps),
        "probes": str(len(point.probes)),
        "error": f"{predicted_qps / measured_qps - 1:+.1%}" if measured_qps else "-",
        "within 10%": "yes" if abs(predicted_qps - measured_qps) <= TOLERANCE * measured_qps else "NO",
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"or the start of names: {' '.join(CASES)}")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    args = parser.parse_args()
    for start in args.cases:
        if not any(name.startswith(start) for name in CASES):
            parser.error(f"{start} starts none of {', '.join(CASES)}")
    chosen = [name for name in CASES if name.startswith(tuple(args.cases or CASES))]
    rows = []
    for names in grouped(chosen, lambda name: CASES[name].on_gpu).values():
        with closing(Server(args.out, [CASES[name] for name in names])) as server:
            for name in names:
                rows.append(measure(name, server))
                print(*rows[-1].values(), sep=" | ", file=sys.stderr)
    misses = {}
    for further, some in grouped(rows, lambda row: row["case"].startswith("more")).items():
        misses[further] = sum(row["within 10%"] == "NO" for row in some)
        print("\n".join(grid(some, ("case", "flags"))))
        print(f"{len(some) - misses[further]} of {len(some)} are within 10%.\n")
    print(f"{len(CASES) - len(rows)} cases were not run.")
    return misses.get(False, 0) > MOST_MISSES


if __name__ == "__main__":
    sys.exit(run_program(main))
