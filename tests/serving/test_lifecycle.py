import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from fleetmark.cli import main
from fleetmark.embedded import embedded_triton, install
from loadgen.errors import FleetmarkError

FREE_PORTS = ["--http-port=0", "--grpc-port=0", "--metrics-port=0"]


@pytest.mark.parametrize(
    ("victim", "number", "status"),
    [
        ("serve", signal.SIGINT, 130),
        ("serve", signal.SIGTERM, 130),
        ("serve", signal.SIGKILL, -9),
        ("tritonserver", signal.SIGKILL, 2),
    ],
)
def test_nothing_is_left_however_serving_ends(victim, number, status, small_repo, tmp_path):
    command = [sys.executable, "-m", "fleetmark", "serve", f"--repo={small_repo}", "--gpus=none", *FREE_PORTS]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as serve:
        assert serve.stdout.readline() == "Triton is serving add_one (CPU)\n"
        family = psutil.Process(serve.pid).children(recursive=True)
        (scratch,) = tmp_path.glob("fleetmark-triton-*")
        assert len(family) == 3
        assert list(Path("/dev/shm").glob(f"{scratch.name}*"))
        os.kill(next((p.pid for p in family if p.name() == victim), serve.pid), number)
        assert serve.wait(30) == status
    for _ in range(300):
        if not (alive := [p for p in psutil.wait_procs(family, 0.1)[1] if p.status() != "zombie"]):
            break
    assert not alive
    assert not scratch.exists()
    assert not list(Path("/dev/shm").glob(f"{scratch.name}*"))


def test_triton_listens_on_loopback_only_and_may_hold_many_connections(triton):
    process = psutil.Process(triton.pid)
    listening = [each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"]
    assert [address.removeprefix("::ffff:") for address in listening] == ["127.0.0.1"] * 3
    soft, hard = process.rlimit(psutil.RLIMIT_NOFILE)
    assert soft == hard


def test_a_taken_port_is_named_with_the_way_out(small_repo):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(FleetmarkError, match=f"port {port}: Address already in use.*--grpc-port"):
            embedded_triton(small_repo, grpc_port=port).__enter__()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model=add_on"], "Did you mean add_one?"),
        (["--model=../add_one"], "has no model '../add_one'"),
        (["--http-port=70000"], "--http-port is 70000, but must be from 1 to 65535"),
        (["--repo=/no/such/repo"], "Make one with `fleetmark export`"),
    ],
)
def test_bad_input_is_refused_with_the_fix(arguments, message, small_repo, capsys):
    assert main(["serve", f"--repo={small_repo}", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_macos_is_told_the_other_ways_before_any_download(small_repo, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(FleetmarkError, match=r"(?s)needs Linux, and this is macOS.*docker compose.*--url"):
        embedded_triton(small_repo).__enter__()
    assert not list(tmp_path.iterdir())


def test_a_download_with_another_checksum_is_not_kept(monkeypatch, tmp_path):
    def download(verb, flag, folder, requirement):
        Path(folder, "nvidia_pytriton.whl").write_bytes(b"something else")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("FLEETMARK_TRITON", raising=False)
    monkeypatch.setattr(install, "_pip", download)
    with pytest.raises(FleetmarkError, match="has SHA-256"):
        install.find_server()
    assert not list((tmp_path / "fleetmark").iterdir())
