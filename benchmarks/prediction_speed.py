"""Does one prediction take under 2 s at 20,000 queries/s? On the stored H200 runs, so it needs no server.

    python -m benchmarks.prediction_speed

The time is that of calibration, search and error band, without Python's start. A miss gives status 1.
"""

import sys
import time
from pathlib import Path

from fleetmark.analysis.runs import load_runs
from fleetmark.analysis.series import results_in
from fleetmark.prediction.answer import answers_for
from fleetmark.prediction.basis import bases
from fleetmark.prediction.question import Question
from loadgen.results.table import grid, number

RESULTS = Path(__file__).parent / "results"
LIMIT_S = 2.0
CASES = [
    ("resnet50_torch_fp16", {"latency_ms": 15.0}),
    ("resnet50_torch_fp16", {"latency_ms": 30.0, "arrival_cv": 3.0}),
    ("resnet50_torch_fp16", {"latency_ms": 30.0, "qps": 20_000.0}),
    ("dlrm_onnx_fp16", {"latency_ms": 60.0}),
    ("ncf_onnx_fp16", {"latency_ms": 20.0}),
]


def main() -> int:
    results = results_in(load_runs([RESULTS / "h200-onnx"], model=["dlrm", "ncf"]))
    results += results_in(load_runs([RESULTS / "h200-prediction/resnet-torch"]))
    rows, missed = [], False
    for model, load in CASES:
        own = [result for result in results if result.point.model == model and not result.point.shared_memory]
        wall_s, cpu_s = time.perf_counter(), time.process_time()
        (answer,) = answers_for(bases(own, Question(load))[:1])
        wall_s, cpu_s = time.perf_counter() - wall_s, time.process_time() - cpu_s
        missed |= cpu_s > LIMIT_S
        row = {"model": model, "asked": " ".join(f"{name}={value:g}" for name, value in load.items())}
        rows.append(
            row | {"QPS": number(answer["capacity_qps"]), "CPU s": f"{cpu_s:.2f}", "s": f"{wall_s:.2f}"}
        )
    print("\n".join(grid(rows, ("model", "asked"))))
    return missed


if __name__ == "__main__":
    sys.exit(main())
