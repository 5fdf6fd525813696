"""The `tritonserver` process: its ports, its flags, its start and its end."""

import contextlib
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from fleetmark.embedded import supervisor
from loadgen.errors import FleetmarkError
from loadgen.options import Options

LOOPBACK = "127.0.0.1"
START_TIMEOUT_S = 120
METRICS_INTERVAL_MS = 250


def claim_ports(wanted: dict[str, int]) -> dict[str, int]:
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


def server_flags(ports: dict[str, int], scratch: Path, complete_configs: bool) -> list[str]:
    return [
        f"--model-repository={scratch / 'models'}",
        f"--backend-directory={scratch / 'backends'}",
        f"--backend-config=python,shm-region-prefix-name={scratch.name}-",
        # Untouched pages cost nothing, and growing the region stalls a batch.
        f"--backend-config=python,shm-default-byte-size={64 * 2**20}",
        "--model-control-mode=explicit",
        # A model that once failed to load must not leave the whole server unready.
        "--strict-readiness=false",
        # Completing a config starts one more process at every load, which takes over a second.
        *([] if complete_configs else ["--disable-auto-complete-config"]),
        # Reading large bodies is slow, and the default of 8 threads would limit images over HTTP.
        f"--http-thread-count={max(8, len(os.sched_getaffinity(0)))}",
        f"--metrics-interval-ms={METRICS_INTERVAL_MS}",
        *(f"--{service}-address={LOOPBACK}" for service in ports),
        *(f"--{service}-port={port}" for service, port in ports.items()),
    ]


@contextlib.contextmanager
def supervised(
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
                try:
                    process.wait(30)
                except subprocess.TimeoutExpired:
                    process.kill()
                    process.wait()
    finally:
        if pid and process.returncode == -signal.SIGKILL:  # The supervisor had no chance to clear up.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            supervisor.remove_leftovers(scratch)


def warn_of_few_connections(pid: int) -> None:
    limit = resource.prlimit(pid, resource.RLIMIT_NOFILE)[0]
    if limit <= Options.max_in_flight:
        print(
            f"Triton may open only {limit:,} files, so queries in flight beyond that would time out. "
            f"Raise the hard limit (`ulimit -Hn`), or measure with --max-in-flight {limit // 2}.",
            file=sys.stderr,
        )


def await_ports(process: subprocess.Popen[bytes], ports: dict[str, int], log_path: Path) -> None:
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
