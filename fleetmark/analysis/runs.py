"""Loads the results that a command was given."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fleetmark.analysis import schema
from loadgen import results
from loadgen.errors import FleetmarkError
from loadgen.records import Records
from loadgen.results import Json

Source = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Run:
    """One results folder or imported file. Its summary has every key of the schema."""

    name: str  # as the user typed it
    folder: Path
    summary: Json

    @property
    def points(self) -> list[Json]:
        return self.summary["points"]

    @property
    def system(self) -> Json:
        return self.summary["system"]

    def records(self, entry: Json) -> Records | None:
        return results.load_records(self.folder, entry)


def load_runs(sources: Iterable[Source]) -> list[Run]:
    """A folder of results folders stands for all of them. A run named twice counts once."""
    found = {path.resolve(): path for source in sources for path in _summaries(Path(source))}
    if not found:
        raise FleetmarkError("no results were named. Name a folder that `fleetmark run` wrote.")
    return [_load(path) for path in found.values()]


def _summaries(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / results.SUMMARY).exists():
        return [path / results.SUMMARY]
    return sorted(path.glob(f"*/{results.SUMMARY}")) or [path]


def _load(path: Path) -> Run:
    name = str(path.parent if path.name == results.SUMMARY else path)
    try:
        return Run(name, path.parent, schema.complete(results.read_summary(path)))
    except ValueError as error:
        raise FleetmarkError(f"{path}: {error}.") from None
