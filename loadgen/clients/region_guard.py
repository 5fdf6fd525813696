"""Takes back the shared memory that a worker could not: a server keeps a region until it is unregistered.

A guard process does it for a worker that is killed. It waits for its standard input to close, which even SIGKILL
brings about. What a frozen server could not be told, the next worker takes back.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from loadgen.clients.control import ServerClient
from loadgen.clients.shared_memory import SYSTEM_FOLDER, region_prefix
from loadgen.core.stored import Json
from loadgen.errors import FleetmarkError
from loadgen.wire.access import Access
from loadgen.wire.address import parse_url

# Nothing is imported while it waits, so it takes nothing from the measurement.
_WAIT = (
    "import json, sys; orders = json.load(sys.stdin); sys.path[:] = orders['path']; "
    f"from {__name__} import take_back; take_back(orders)"
)


@contextmanager
def guarding(urls: list[str], access: Access, kind: str) -> Iterator[None]:
    _unregister(urls, access, kind, _is_abandoned)
    # Through the pipe, because other users can read a command line, and the headers may be secret.
    path = [str(Path(__file__).parents[2]), *sys.path]  # Locust has put the working directory first
    orders: Json = {"path": path, "prefix": region_prefix(os.getpid()), "kind": kind}
    orders |= {"urls": urls, "access": asdict(access)}
    with subprocess.Popen(
        [sys.executable, "-I", "-c", _WAIT],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of reach of a signal to the worker's group
    ) as guard:
        assert guard.stdin
        try:
            guard.stdin.write(json.dumps(orders).encode())
            guard.stdin.flush()
            yield
        except BaseException as error:
            # Ctrl-C, or a killed greenlet, may have cut an unregistering short.
            if not isinstance(error, Exception):
                take_back(orders)
            raise
        finally:
            guard.kill()


def take_back(orders: Json) -> None:
    for file in SYSTEM_FOLDER.glob(f"{orders['prefix']}*"):  # the worker was killed while it filled this one
        file.unlink(missing_ok=True)
    access = Access(**orders["access"])
    _unregister(orders["urls"], access, orders["kind"], lambda region: region.startswith(orders["prefix"]))


def _unregister(urls: list[str], access: Access, kind: str, is_chosen: Callable[[str], bool]) -> None:
    for url in urls:
        server = ServerClient(parse_url(url), access)
        with suppress(FleetmarkError):
            for region in filter(is_chosen, server.regions(kind)):
                server.unregister_memory(kind, region)


def _is_abandoned(region: str) -> bool:
    """Whether a worker made it that has ended, or this one for an earlier job."""
    owner = re.match(r"fleetmark-([1-9]\d{0,6})-", region)
    if not owner or not region.startswith(region_prefix(pid := int(owner[1]))):
        return False
    try:
        os.kill(pid, 0)  # only asks
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return pid == os.getpid()
