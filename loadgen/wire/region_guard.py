"""A process that takes a worker's shared memory back from the servers if the worker is killed.

A server keeps a region, and so its memory, until someone unregisters it. The guard waits for its standard input
to close, which even SIGKILL brings about. A worker that ends in order does the job itself, and ends the guard.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict

from loadgen.access import Access
from loadgen.address import parse_url
from loadgen.control import Control
from loadgen.errors import FleetmarkError
from loadgen.job import Job, Json
from loadgen.wire.shared_memory import SYSTEM_FOLDER, region_prefix

# Nothing is imported while it waits, so it takes nothing from the measurement.
_WAIT = (
    "import json, sys; orders = json.load(sys.stdin); sys.path[:] = orders['path']; "
    f"from {__name__} import take_back; take_back(orders)"
)


@contextmanager
def guarding(job: Job) -> Iterator[None]:
    # Through the pipe, because other users can read a command line, and the headers may be secret.
    orders: Json = {"path": sys.path, "prefix": region_prefix(), "kind": job.shared_memory}
    orders |= {"urls": job.urls, "access": asdict(job.access)}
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
        finally:
            guard.kill()


def take_back(orders: Json) -> None:
    for file in SYSTEM_FOLDER.glob(f"{orders['prefix']}*"):  # the worker was killed while it filled this one
        file.unlink(missing_ok=True)
    for url in orders["urls"]:
        server = Control(parse_url(url), Access(**orders["access"]))
        with suppress(FleetmarkError):
            for region in server.regions(orders["kind"]):
                if region.startswith(orders["prefix"]):
                    server.unregister_memory(orders["kind"], region)
