"""When Server queries are due: a Poisson schedule or a replayed file, and each worker's share of it."""

import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from loadgen.errors import FleetmarkError
from loadgen.textfile import Row, parse_number, read_rows

# Due times are made a chunk at a time, since a whole schedule would add a third to the records' memory.
CHUNK = 8192
MAX_REPLAY_S = 7 * 24 * 3600
UNITS_S = {"ms": 1e-3, "us": 1e-6, "ns": 1e-9}


def poisson(
    qps: float, seed: int, duration_s: float, min_queries: int, chunk: int = CHUNK
) -> Iterator[np.ndarray]:
    """Yield chunks of due times in ns, from 0 until both the duration and the count are reached.

    For the same seed this is the schedule of LoadGen's Linux build, to the nanosecond.
    """
    twister = np.random.RandomState(seed % 2**32)
    end_ns, made, next_ns = round(duration_s * 1e9), 0, 0
    while True:
        halves = twister.randint(0, 2**32, (chunk, 2), dtype=np.uint32)
        uniform = (halves[:, 0] + halves[:, 1] * 2.0**32) / 2.0**64
        gaps = (-np.log(1 - uniform) / qps * 1e9).astype(np.int64)
        due = next_ns + np.cumsum(gaps) - gaps
        last = max(int(np.searchsorted(due, end_ns)), min_queries - made - 1)
        yield due[: last + 1]
        if last < chunk:
            return
        made, next_ns = made + chunk, int(due[-1] + gaps[-1])


def share(schedule: Iterable[np.ndarray], worker: int, workers: int) -> Iterator[np.ndarray]:
    """Deal one schedule out in turn, so that the workers together send exactly that schedule."""
    dealt = 0
    for due in schedule:
        yield due[(worker - dealt) % workers :: workers]
        dealt += len(due)


def chunks(due: np.ndarray) -> Iterator[np.ndarray]:
    return (due[start : start + CHUNK] for start in range(0, len(due), CHUNK))


def read_arrivals(path: Path) -> np.ndarray:
    """Read the first column of a file as arrival times, and return them sorted, in ns from the first."""
    times: list[float] = []
    header: Row | None = None
    dated = False
    for row in read_rows(path):
        text = _time_cell(path, row, header)
        try:
            is_date, seconds = _seconds(text)
        except ValueError as error:
            # Below a header, only another header may come before the first time: the first was a title.
            if times or text[:1].isdigit() or (header and _is_header(header) and not _is_header(row)):
                raise FleetmarkError(
                    f"{path}, line {row.line}: {error}. An arrival time is a number of seconds, such as "
                    "12.5, or a date and time, such as 2026-01-31T12:00:00.250."
                ) from None
            header = row  # a title or the column's name
            continue
        if times and is_date != dated:
            raise FleetmarkError(f"{path}, line {row.line}: {text!r} mixes dates with numbers. Use one kind.")
        if seconds < 0:
            raise FleetmarkError(f"{path}, line {row.line}: the arrival time {text!r} is negative.")
        dated = is_date
        times.append(seconds)
    if len(set(times[:1] + times[-1:])) < 2:
        raise FleetmarkError(f"{path} needs at least two different arrival times, one a line, in seconds.")
    unit = "".join(c if c.isalpha() else " " for c in header.cells[0].lower()).split() if header else []
    due_s = np.sort(np.array(times)) * (1.0 if dated or not unit else UNITS_S.get(unit[-1], 1.0))
    if due_s[-1] - due_s[0] > MAX_REPLAY_S:
        raise FleetmarkError(
            f"{path} spans {due_s[-1] - due_s[0]:,.0f} s, and the limit is a week. If its times are not "
            "seconds, name the unit in a header: time_ms, time_us or time_ns."
        )
    return np.round((due_s - due_s[0]) * 1e9).astype(np.int64)


def _is_header(row: Row) -> bool:
    return bool(re.search(r"time|arriv|date|second|\b[mun]?s\b", row.cells[0], re.IGNORECASE))


def _time_cell(path: Path, row: Row, header: Row | None) -> str:
    cells = [cell for cell in row.cells if cell]
    if len(cells) == 2 and cells[0].isdigit() and cells[1].isdigit():
        columns = sum(map(bool, header.cells)) if header else None
        if columns == 1:  # one column, so the comma was a decimal comma
            return ".".join(cells)
        if columns is None:
            raise FleetmarkError(
                f"{path}, line {row.line}: {','.join(cells)!r} could be one number or two columns. "
                "Add a header line that names the columns."
            )
    return row.cells[0]


def _seconds(text: str) -> tuple[bool, float]:
    """Return whether the text is a date, and its time in seconds."""
    if ":" not in text:
        return False, parse_number(text)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a date and time in ISO 8601") from None
    # Counted from 2000, a float still holds every microsecond.
    since = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime(2000, 1, 1, tzinfo=UTC)
    return True, since / timedelta(seconds=1)


def at_rate(due: np.ndarray, qps: float) -> np.ndarray:
    """Stretch or squeeze a replay to a mean rate, keeping its bursts."""
    return (due * (mean_qps(due) / qps)).astype(np.int64)


def mean_qps(due: np.ndarray) -> float:
    return (len(due) - 1) / (int(due[-1]) / 1e9) if len(due) > 1 and due[-1] else 0.0
