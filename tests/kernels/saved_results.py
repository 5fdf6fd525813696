"""Results with round figures, so that a test can work its answers out by hand."""

import json
from pathlib import Path

from fleetmark.kernels import problems

PUBLISHED = Path(__file__).parents[2] / "benchmarks" / "results"


def row(kind, name, precision=None, **figures):
    return {"kind": kind, "name": name, "precision": precision, "status": "ok", "time_ms": 1.0} | figures


CEILINGS = [
    row("matrix", "large", "fp32", tflops=10),
    row("matrix", "large", "tf32", tflops=50),
    row("matrix", "large", "fp16", tflops=100),
    row("copy", problems.DEVICE_MEMORY, gb_per_s=1000),
    row("copy", problems.UPLOAD_PINNED, gb_per_s=20),
    row("copy", problems.UPLOAD_PAGEABLE, gb_per_s=5),
    row("copy", problems.DOWNLOAD_PINNED, gb_per_s=10),
    row("copy", problems.DOWNLOAD_PAGEABLE, gb_per_s=5),
]


def write(folder, points=(), kernels=None, device="gpu", **system):
    summary = {"format_version": 1, "system": {"gpu_name": "NVIDIA Card 1"} | system, "points": list(points)}
    if kernels is not None:
        summary["kernels"] = {"device": device, "planned": len(kernels), "measurements": kernels}
    folder.mkdir()
    (folder / "summary.json").write_text(json.dumps(summary))
    return folder


def point(mean_ms=40, server=None, **changes):
    """100 executions of 10 samples a second, each 10 ms in the model, at a fifth of the matrix rate."""
    times = {"queue_ms": 29, "compute_input_ms": 0.1, "compute_infer_ms": 9.8, "compute_output_ms": 0.1}
    return {
        "model": "net",
        "scenario": "offline",
        "verdict": "valid",
        "batch_size": 10,
        "qps": 100,
        "samples_per_s": 1000,
        "errors": 0,
        "latency_ms": {"mean": mean_ms},
        "precision": "fp16",
        "flops_per_sample": 20e9,
        "weight_bytes": 100e6,
        "request_bytes": 1000,
        "response_bytes": 1000,
        "transport": "http",
        "device": "gpu",
        "gpus": 1,
        "replicas": 1,
        "server": times | {"executed_batch_size": 10, "gpu_utilization": 0.95} | (server or {}),
    } | changes
