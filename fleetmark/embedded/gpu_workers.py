"""Starts and stops the processes that hold a `torch` model on its GPUs (see backends/gpu_worker.py)."""

import contextlib
import json
import math
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fleetmark.backends.gpu_channel import worker_dir
from fleetmark.embedded.host import Gpu
from fleetmark.embedded.install import cache_dir
from fleetmark.embedded.placement import get_parameter, set_parameter
from fleetmark.embedded.repository import Config
from loadgen.errors import FleetmarkError

# What a batch costs an instance, roughly, on the hosts of docs/gpu-results.md: its copies, and each query in it.
COPIED_BYTES_PER_S, QUERY_S = 1.5e9, 1e-4
MOST_INSTANCES = 8


class GpuWorkers:
    """One model's workers. They start at once and prepare in the background."""

    def __init__(
        self, model_dir: Path, config: Config, gpus: Sequence[Gpu], scratch: Path, log_path: Path
    ) -> None:
        self._name = name = config["name"]
        versions = [path for path in model_dir.resolve().iterdir() if path.name.isdigit()]
        if not versions or not config.get("max_batch_size"):
            raise FleetmarkError(f"{model_dir} lacks a version folder or a max_batch_size. Export it again.")
        version_dir = max(versions, key=lambda path: int(path.name))
        options = [f"--max-batch-size={config['max_batch_size']}"]
        options += ["--tf32"] if get_parameter(config, "fleetmark.tf32") else []
        groups = [group for group in config["instance_group"] if group["kind"] == "KIND_GPU"]
        used = {index for group in groups for index in group.get("gpus", range(len(gpus)))}

        print(f"{name}: compiling for the {gpus[0].name} and measuring its bare speed ...", file=sys.stderr)
        self._processes = []
        cache_dir().mkdir(parents=True, exist_ok=True)
        # Triton itself reports a GPU that does not exist.
        for index in sorted(used & set(range(len(gpus)))):
            folder = worker_dir(scratch, name, version_dir.name, index)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            # torch's own place for compiled code is under /tmp, which a restart empties.
            environment = {"TORCHINDUCTOR_CACHE_DIR": str(cache_dir() / "inductor"), **os.environ}
            # -P keeps a user's own `exporters/` in the working directory from being imported.
            command = [
                sys.executable,
                "-P",
                "-m",
                "fleetmark.backends.gpu_worker",
                str(version_dir),
                str(folder),
            ]
            with log_path.open("ab") as log:
                process = subprocess.Popen(
                    [*command, *options, f"--gpu-lock={cache_dir()}/{gpus[index].uuid}.lock"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env=environment | {"CUDA_VISIBLE_DEVICES": gpus[index].uuid},
                    start_new_session=True,
                )
            self._processes.append(process)

    def complete(self, config: Config) -> None:
        """Wait until the workers are ready, and add what they found to the config."""
        reports = [self._report(process) for process in self._processes]
        if found := [report["bare_samples_per_s"] for report in reports]:
            # The bare speed is that of one GPU, so that it holds for any number of GPUs and replicas.
            sizes = [size for size in found[0] if all(size in each for each in found)]
            speeds = {size: sum(each[size] for each in found) / len(found) for size in sizes}
            set_parameter(config, "fleetmark.bare_samples_per_s", speeds)
            cores = len(os.sched_getaffinity(0)) // len(found)
            for group in config["instance_group"]:
                group.setdefault("count", instances_for(found[0], reports[0]["sample_bytes"], cores))

    def stop(self) -> None:
        for process in self._processes:
            with process, contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def _report(self, process: subprocess.Popen[bytes]) -> dict[str, Any]:
        assert process.stdout is not None
        report = json.loads(process.stdout.readline() or '{"error": "its worker ended without a word"}')
        if "error" in report:
            raise FleetmarkError(
                f"{self._name} could not be prepared for the GPU: {report['error'].rstrip('.')}.\n"
                "`fleetmark serve --log FILE` keeps the details, and --gpus none serves it on the CPU."
            )
        return report


def instances_for(samples_per_s: dict[str, float], sample_bytes: int, cores: int) -> int:
    """Enough instances to keep a GPU fed, and no more: a query waits for one batch of each."""
    smallest, largest = min(map(int, samples_per_s)), max(map(int, samples_per_s))
    gpu_s = largest / samples_per_s[str(largest)]
    host_s = largest * sample_bytes / COPIED_BYTES_PER_S + largest / smallest * QUERY_S
    # One has its batch on the GPU, while the others unpack and answer theirs with half their time to spare.
    return max(2, min(1 + math.ceil(1.5 * host_s / gpu_s), cores // 2, MOST_INSTANCES))
