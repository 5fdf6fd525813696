"""Starts the embedded Triton, loads models into it, and stops it."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fleetmark.backends import MODULE_OF_BACKEND
from fleetmark.embedded import supervisor
from fleetmark.embedded.backend_dir import backend_environment, give_numpy_1, write_backend_dir
from fleetmark.embedded.host import Gpu, choose_gpus, describe_system, require_linux
from fleetmark.embedded.install import find_server
from fleetmark.embedded.placement import on_gpu, place, set_parameter
from fleetmark.embedded.repository import (
    Config,
    list_models,
    needs_completion,
    read_config,
    require_runnable,
    stage,
    steps_of,
)
from loadgen.address import parse_url
from loadgen.control import Control
from loadgen.errors import FleetmarkError

LOOPBACK = "127.0.0.1"
START_TIMEOUT_S = 120
METRICS_INTERVAL_MS = 250
NO_COMPLETION = "--disable-auto-complete-config"


class EmbeddedTriton:
    """A running server. Get one from `embedded_triton`."""

    def __init__(
        self, repo: Path, ports: dict[str, int], pid: int, gpus: list[Gpu], gpu_required: bool, scratch: Path
    ) -> None:
        self.http_url = f"http://{LOOPBACK}:{ports['http']}"
        self.grpc_url = f"grpc://{LOOPBACK}:{ports['grpc']}"
        self.metrics_url = f"http://{LOOPBACK}:{ports['metrics']}/metrics"
        self.pid = pid
        self.devices: dict[str, str] = {}  # loaded model -> "GPU" or "CPU"
        self._repo = repo
        self._gpus = gpus
        self._gpu_required = gpu_required
        self._scratch = scratch
        self._control = Control(parse_url(self.http_url))

    def load(self, name: str) -> None:
        """Load a model as it now is on disk, after the models that it is made of."""
        require_runnable(self._repo, name, bool(self._gpus))
        config = read_config(self._repo, name)
        steps = steps_of(config)
        for step in steps:
            if step not in self.devices:
                self.load(step)
        place(config, bool(self._gpus), self._gpu_required)
        self._describe(config)
        if _has_bytes(config) and not np.__version__.startswith("1."):
            give_numpy_1(self._scratch / "backends", name)
        stage(self._repo / name, config, self._scratch / "models" / name)
        try:
            self._control.load(name)
        except FleetmarkError as error:
            raise FleetmarkError(
                f"{name} failed to load: {self._load_failure(name) or error}\n"
                f"Mend {self._repo / name} or export it again, or choose other models with --model."
            ) from error
        uses_gpu = on_gpu(config) or any(self.devices[step] == "GPU" for step in steps)
        self.devices[name] = "GPU" if uses_gpu else "CPU"

    def unload(self, name: str) -> None:
        """Unload a model, and wait until its memory is free."""
        self._control.unload(name)
        self.devices.pop(name, None)
        deadline = time.monotonic() + START_TIMEOUT_S
        while time.monotonic() < deadline and any(
            entry["name"] == name and entry.get("state") in ("READY", "UNLOADING")
            for entry in self._control.index()
        ):
            time.sleep(0.05)

    def _describe(self, config: Config) -> None:
        set_parameter(config, "fleetmark.system", describe_system(self._gpus))
        # A Python model does its own arithmetic, so nothing can be said about it.
        if config.get("backend") in MODULE_OF_BACKEND and (
            not on_gpu(config) or "fleetmark.tf32" not in config["parameters"]
        ):
            set_parameter(config, "fleetmark.tf32", on_gpu(config))

    def _load_failure(self, name: str) -> str | None:
        with contextlib.suppress(FleetmarkError):
            for entry in self._control.index():
                if entry["name"] == name and entry.get("reason") not in (None, "", "unloaded"):
                    # A Python error comes with its stack, of which the first line is the place that matters.
                    cause, _, stack = entry["reason"].removeprefix("Internal: ").partition("\n\nAt:\n")
                    where = stack.strip().partition("\n")[0]
                    scratch_repo = str(self._scratch / "models")
                    mine = where.startswith(scratch_repo)
                    return (cause.strip() + (f" (at {where})" if mine else "")).replace(
                        scratch_repo, str(self._repo)
                    )
        return None


@contextlib.contextmanager
def embedded_triton(
    repo: Path,
    models: Sequence[str] | None = None,
    *,
    http_port: int = 0,
    grpc_port: int = 0,
    metrics_port: int = 0,
    gpus: Sequence[int] | None = None,
    log_path: Path | None = None,
) -> Iterator[EmbeddedTriton]:
    """Serve a repository on loopback for the length of the `with` block.

    Port 0 takes a free port. `models` None loads all that this machine can run. `gpus` None uses all
    visible GPUs, and an empty list none. Nothing outlives the block, or this process if it is killed.
    """
    require_linux()
    devices = choose_gpus(gpus)
    names = _choose_models(repo, models, bool(devices))
    wanted_ports = {"http": http_port, "grpc": grpc_port, "metrics": metrics_port}
    _claim_ports(wanted_ports)  # Say so before the download, not after.
    program = find_server()

    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fleetmark-triton-")))
        backends = scratch / "backends"
        log_path = log_path or scratch / "triton.log"
        try:
            write_backend_dir(program, backends)
            (scratch / "models").mkdir()
            log_path.write_bytes(b"")
        except OSError as error:
            raise FleetmarkError(f"cannot write {error.filename or scratch}: {error.strerror}.") from error
        environment = os.environ | backend_environment(program, backends)
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in devices)
        ports = _claim_ports(wanted_ports)
        # Completing a config starts one more process at every load, which takes over a second.
        complete = any(needs_completion(repo, name) for name in list_models(repo))
        command = [str(program), *_flags(ports, scratch), *([] if complete else [NO_COMPLETION])]
        process, pid = stack.enter_context(_supervised(command, scratch, environment, log_path))
        _await_ports(process, ports, log_path)

        server = EmbeddedTriton(repo, ports, pid, devices, bool(gpus), scratch)
        for name in names:
            if name not in server.devices:
                server.load(name)
        yield server


def _choose_models(repo: Path, models: Sequence[str] | None, has_gpu: bool) -> list[str]:
    found = list_models(repo)
    if models is not None:
        for name in models:
            require_runnable(repo, name, has_gpu)
        return list(models)
    runnable = []
    for name in found:
        try:
            require_runnable(repo, name, has_gpu)
            runnable.append(name)
        except FleetmarkError as error:
            print(f"Leaving out {name}: {error}", file=sys.stderr)
    if not runnable:
        raise FleetmarkError(
            f"{repo} holds no model that can run here. Add one with `fleetmark export resnet50`."
        )
    return runnable


def _has_bytes(config: Config) -> bool:
    tensors = config.get("input", []) + config.get("output", [])
    return "backend" in config and any(tensor.get("data_type") == "TYPE_STRING" for tensor in tensors)


def _claim_ports(wanted: dict[str, int]) -> dict[str, int]:
    """Check that the ports are free, and choose one for each 0."""
    ports: dict[str, int] = {}
    with contextlib.ExitStack() as stack:
        for service, port in wanted.items():
            flag = f"--{service}-port"
            if not 0 <= port <= 65535:
                raise FleetmarkError(
                    f"{flag} is {port}, but must be from 1 to 65535, or 0 for any free port."
                )
            if port in ports.values():
                raise FleetmarkError(
                    f"{flag} is {port}, but HTTP, gRPC and metrics each need their own port."
                )
            probe = stack.enter_context(socket.socket())
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind((LOOPBACK, port))
                probe.listen()
            except OSError as error:
                raise FleetmarkError(
                    f"cannot listen on port {port}: {error.strerror}. Stop what is using it "
                    f"(`ss -ltnp 'sport = {port}'` shows what), or choose another port with {flag}."
                ) from error
            ports[service] = probe.getsockname()[1]
    return ports


def _flags(ports: dict[str, int], scratch: Path) -> list[str]:
    return [
        f"--model-repository={scratch / 'models'}",
        f"--backend-directory={scratch / 'backends'}",
        f"--backend-config=python,shm-region-prefix-name={scratch.name}-",
        "--model-control-mode=explicit",
        # A model that once failed to load must not leave the whole server unready.
        "--strict-readiness=false",
        f"--metrics-interval-ms={METRICS_INTERVAL_MS}",
        *(f"--{service}-address={LOOPBACK}" for service in ports),
        *(f"--{service}-port={port}" for service, port in ports.items()),
    ]


@contextlib.contextmanager
def _supervised(
    command: list[str], scratch: Path, environment: dict[str, str], log_path: Path
) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    """Run Triton under the supervisor. Yields the supervisor, and Triton's process id."""
    with log_path.open("ab") as log:
        # A session of its own keeps Ctrl-C from reaching Triton while a run is still saving its results.
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", supervisor.__file__, str(scratch), *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment,
            start_new_session=True,
        )
    pid = 0
    try:
        with process:
            assert process.stdout is not None
            pid = int(process.stdout.readline() or 0)
            try:
                yield process, pid
            finally:
                process.terminate()
                process.wait()
    finally:
        if pid and process.returncode == -signal.SIGKILL:  # The supervisor had no chance to clear up.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            supervisor.remove_leftovers(scratch)


def _await_ports(process: subprocess.Popen[bytes], ports: dict[str, int], log_path: Path) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    closed = list(ports.values())
    # Opened now, because the supervisor removes the scratch folder when Triton ends.
    with log_path.open(errors="replace") as log:
        while closed:
            with socket.socket() as probe:
                if probe.connect_ex((LOOPBACK, closed[0])) == 0:
                    closed.pop(0)
                    continue
            if process.poll() is not None or time.monotonic() > deadline:
                lines = [line for line in log.read().splitlines() if not re.match(r"I\d{4} |[+|]|$", line)]
                raise FleetmarkError("Triton did not start. Its log ends:\n  " + "\n  ".join(lines[-8:]))
            time.sleep(0.02)
