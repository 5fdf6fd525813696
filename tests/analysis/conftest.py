import json
import signal
from dataclasses import dataclass
from itertools import count

import pytest

from fleetmark.cli import main
from tests.analysis.made_up import write_run


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        status = main(list(map(str, arguments)))
        return Ran(status, *capsys.readouterr())

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def saved(tmp_path):
    numbers = count()
    return lambda *points, **system: write_run(tmp_path / f"run{next(numbers)}", *points, **system)


@pytest.fixture
def size(cli):
    """The answers of `fleetmark size`, with no utilisation cap unless one is given."""
    return lambda *arguments: cli("size", "--max-utilization=1", "--format=json", *arguments).json


@pytest.fixture
def file(tmp_path):
    def write(text, name="file.csv", encoding="utf-8"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write
