import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from fleetmark.embedded import embedded_triton
from tests.loadgen.conftest import known, spawn  # noqa: F401
from tests.loadgen.support import ROOT, is_alive, wait_until
from tests.loadgen.triton_models import ECHO, tensors

# Waits in its load for as long as a file named `hold` lies in its folder, and writes there that it does.
HOLDING = """
    def initialize(self, args):
        import pathlib
        hold = pathlib.Path(args["model_repository"], "hold")
        while hold.exists():
            hold.write_text("loading")
            time.sleep(0.05)
"""


def write_echo(repo):
    (repo / "echo/1").mkdir(parents=True)
    (repo / "echo/1/model.py").write_text(ECHO.format(sleep_s=0) + HOLDING)
    (repo / "echo/config.pbtxt").write_text(
        'backend: "python" max_batch_size: 8\n' + tensors(x=("UINT8", [-1]))
    )
    return repo


@pytest.fixture
def repo(tmp_path):
    return write_echo(tmp_path / "repo")


@pytest.fixture(scope="package")
def triton(tmp_path_factory):
    with embedded_triton(write_echo(tmp_path_factory.mktemp("faults")), gpus=[]) as server:
        yield server


class User:
    """Runs commands in a folder of their own, and knows every process and temporary file that they make."""

    def __init__(self, folder, spawn):  # noqa: F811
        self.folder, self._spawn = folder, spawn
        self.temporary = folder / "tmp"
        self.temporary.mkdir()

    def start(self, *command, **settings):
        return self._spawn(
            *command,
            cwd=self.folder,
            env=os.environ | {"TMPDIR": str(self.temporary), "PYTHONPATH": str(ROOT)},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **settings,
        )

    def fleetmark(self, *arguments, prefix=()):
        return self.start(*prefix, sys.executable, "-m", "fleetmark", *arguments)

    def processes(self):
        """Found by their environment, which even an orphan keeps."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TMPDIR") == str(self.temporary) and is_alive(process):
                    found.append(process)
        return found

    def ends_cleanly(self, process, status, but=()):
        """Return what the command said on stderr."""
        said = process.communicate(timeout=120)[1]
        assert process.returncode == status, said
        assert "Traceback" not in said and "KeyboardInterrupt" not in said
        wait_until(lambda: not self.processes(), 30)
        assert [path.name for path in self.temporary.iterdir() if not path.name.startswith(but)] == []
        return said


@pytest.fixture
def user(tmp_path, spawn):  # noqa: F811
    user = User(tmp_path, spawn)
    yield user
    for process in user.processes():
        with suppress(psutil.Error):
            process.kill()


@pytest.fixture(scope="package")
def unshared():
    """The start of a command that runs with mounts of its own, and without root's power over the machine."""
    prefix = ["unshare", "--map-root-user", "--mount"]
    with suppress(FileNotFoundError):
        if subprocess.run([*prefix, "mount", "-t", "tmpfs", "small", "/dev/shm"]).returncode == 0:
            return prefix
    pytest.skip("needs user and mount namespaces")


@pytest.fixture
def mounted(unshared):
    """The start of a command that sees a new tmpfs, with these options, at that place."""

    def prefix(place, options):
        return [*unshared, "sh", "-c", f'mount -t tmpfs -o {options} small "$0" && exec "$@"', place]

    return prefix


@pytest.fixture
def disk(mounted, spawn, tmp_path):  # noqa: F811
    """A real file system that is small or read-only, which binds root too. A process holds it, and lends its view."""

    def make(options):
        (tmp_path / "disk").mkdir()
        holder = spawn(*mounted(tmp_path / "disk", options), "sh", "-c", "echo; exec sleep 600")
        assert holder.stdout.readline()
        return Path(f"/proc/{holder.pid}/root{tmp_path}/disk")

    return make
