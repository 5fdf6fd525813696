"""What this machine has to serve with. Imports no model runtime."""

import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from loadgen.errors import FleetmarkError

OLDEST_GLIBC = (2, 35)
OTHER_SERVERS = (
    "Serve from NVIDIA's container, or measure a server on another machine:\n"
    "  make export && docker compose -f compose.yaml -f compose.cpu.yaml up   (with a GPU: docker "
    "compose up)\n"
    "  fleetmark run --url http://HOST:8000"
)


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    uuid: str
    driver: str


def require_linux() -> None:
    """Refuse, before any download, a machine on which the embedded server cannot run."""
    if sys.platform != "linux":
        system = {"darwin": "macOS", "win32": "Windows"}.get(sys.platform, sys.platform)
        raise FleetmarkError(f"the embedded Triton server needs Linux, and this is {system}. {OTHER_SERVERS}")
    library, version = platform.libc_ver()
    if library != "glibc" or tuple(map(int, version.split(".")[:2])) < OLDEST_GLIBC:
        raise FleetmarkError(
            "the embedded Triton server needs glibc 2.35 or later (Ubuntu 22.04, Debian 12), "
            f"and this machine has {version or 'another C library'}. {OTHER_SERVERS}"
        )


def detect_gpus() -> list[Gpu]:
    """List the NVIDIA GPUs that CUDA_VISIBLE_DEVICES leaves visible, in its order."""
    command = ["nvidia-smi", "--query-gpu=name,uuid,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    gpus = [Gpu(*line.rsplit(", ", 2)) for line in listing.splitlines() if line.count(", ") >= 2]
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if wanted is None or not gpus:
        return gpus
    visible = []
    for entry in map(str.strip, wanted.split(",")):
        if entry.startswith("MIG-"):
            matches = [Gpu(f"{gpus[0].name} (MIG slice)", entry, gpus[0].driver)]
        else:
            matches = [
                gpu
                for index, gpu in enumerate(gpus)
                if entry == str(index) or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))
            ]
        if not matches:
            break  # As in CUDA, an unknown entry hides itself and all after it.
        visible.append(matches[0])
    return visible


def choose_gpus(indices: Sequence[int] | None) -> list[Gpu]:
    """Pick from the visible GPUs by number. None takes them all."""
    gpus = detect_gpus()
    if indices is None:
        return gpus
    if indices and not gpus:
        raise FleetmarkError(
            f"--gpus asks for GPU {indices[0]}, but nvidia-smi shows no visible GPU. "
            "Check the driver and CUDA_VISIBLE_DEVICES, or leave out --gpus to serve on the CPU."
        )
    if len(set(indices)) < len(indices) or not all(0 <= index < len(gpus) for index in indices):
        choices = ", ".join(f"{index} ({gpu.name})" for index, gpu in enumerate(gpus))
        raise FleetmarkError(
            f"--gpus is {','.join(map(str, indices))}, but must name each GPU at most once, from: {choices}."
        )
    return [gpus[index] for index in indices]


def onnx_runs_on_gpu() -> bool:
    return any(metadata.distributions(name="onnxruntime-gpu"))


def default_runtime() -> str:
    """Name the runtime that uses this machine best: `onnx`, unless that would leave a GPU idle."""
    return "torch" if detect_gpus() and not onnx_runs_on_gpu() else "onnx"


def describe_system(gpus: Sequence[Gpu]) -> dict[str, Any]:
    """Give the value of the `fleetmark.system` parameter."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpus = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "gpu_name": " + ".join(dict.fromkeys(gpu.name for gpu in gpus)) or None,
        "gpu_count": len(gpus),
        "driver": gpus[0].driver if gpus else None,
        "cpu": cpus[0] if cpus else None,
        "cpu_cores": len(os.sched_getaffinity(0)),
        "embedded": True,
    }
