"""The first download of Triton and of weights, from an index and a hub that the tests make."""

import os
import socket
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from fleetmark.embedded import install
from loadgen.errors import FleetmarkError


@pytest.fixture
def nowhere():
    with socket.socket() as unlistened:
        unlistened.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unlistened.getsockname()[1]}"


@pytest.fixture(autouse=True)
def first_use(monkeypatch, tmp_path, nowhere):
    for name in os.environ:
        if name.upper().startswith(("PIP_", "HF_", "FLEETMARK_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    monkeypatch.setenv("PIP_INDEX_URL", nowhere)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def wheel(tmp_path):
    path = tmp_path / "nvidia_pytriton-0.7.0-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(install.SERVER_IN_WHEEL, bytes(10**6))
        information = "nvidia_pytriton-0.7.0.dist-info"
        archive.writestr(
            f"{information}/METADATA", "Metadata-Version: 2.1\nName: nvidia-pytriton\nVersion: 0.7.0"
        )
        archive.writestr(f"{information}/WHEEL", "Wheel-Version: 1.0")
    return path


def test_no_network_for_triton():
    with pytest.raises(
        FleetmarkError, match=r"(?s)cannot reach its package index \(Connection refused\).*FLEETMARK_"
    ):
        install.find_server()
    assert list(install.cache_dir().iterdir()) == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("size=256k", "No space left on device. Free some space, or set XDG"),
        ("ro", "Read-only file system. Set XDG"),
    ],
)
def test_a_cache_that_cannot_take_triton(wheel, repo, user, mounted, monkeypatch, options, words):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheel.parent))
    (cache := user.folder / "cache").mkdir()
    run = user.fleetmark("run", f"--repo={repo}", prefix=mounted(cache, options))
    assert words in user.ends_cleanly(run, 2)


def test_two_first_runs_fill_the_cache_once_and_clear_what_a_killed_one_left(wheel, monkeypatch):
    waiting, unpack, unpacked = threading.Event(), install._unpack, []

    def unpack_when_the_other_waits(*arguments):
        unpacked.append(waiting.wait(30))
        unpack(*arguments)

    monkeypatch.setattr(install, "_unpack", unpack_when_the_other_waits)
    monkeypatch.setattr(install, "print", lambda *_, **__: waiting.set(), raising=False)
    monkeypatch.setenv("FLEETMARK_TRITON", str(wheel))
    (install.cache_dir() / ".partial-killed/triton").mkdir(parents=True)
    with ThreadPoolExecutor(2) as pool:
        (server,) = set(pool.map(install.find_server, [True, True]))
    assert (unpacked, server.stat().st_size) == ([True], 10**6)
    assert len(list(install.cache_dir().iterdir())) == 1


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        for name, value in {"X-Repo-Commit": "a" * 40, "ETag": "b" * 40, "Content-Length": 10**6}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(bytes(10**6))


FETCH_FOR_EACH_LINE = """
import sys
from exporters.weights import CheckpointUnavailable, fetch_checkpoint
for _ in sys.stdin:
    try:
        print(fetch_checkpoint("timm/resnet50.a1_in1k"), flush=True)
    except CheckpointUnavailable as error:
        print(error, flush=True)
"""


def test_weights_without_a_network_and_without_room(user, mounted, monkeypatch):
    def fetched():
        print(file=fetcher.stdin, flush=True)
        return fetcher.stdout.readline()

    with HTTPServer(("127.0.0.1", 0), Hub, bind_and_activate=False) as hub:
        hub.server_bind()
        (cache := user.folder / "cache").mkdir()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        command = [*mounted(cache, "size=256k"), sys.executable, "-c", FETCH_FOR_EACH_LINE]
        fetcher = user.start(*command, stdin=subprocess.PIPE)
        assert "Connection refused" in fetched()

        hub.server_activate()
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            assert "No space left on device; HF_HOME" in fetched()
        finally:
            hub.shutdown()
    assert "disk space" not in user.ends_cleanly(fetcher, 0)
