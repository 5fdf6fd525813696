"""A CSV file with a header, as spreadsheets save it: columns are found by the words of their titles."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from loadgen.errors import FleetmarkError
from loadgen.textfile import Row, parse_number, read_rows, read_text

MAX_ROWS = 1_000_000
# A number whose last mark cannot be grouping thousands, with or without a currency beside it.
PLAIN_DECIMAL = re.compile(r"\D{0,4}(?:\d+|\d{1,3}(?:[.,' ]\d{3})+)([.,])(?:\d{1,2}|\d{4,})\D{0,4}")


def words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())


def rows_of(path: Path) -> list[Row]:
    rows = []
    for row in read_rows(path):
        rows.append(row)
        if len(rows) > MAX_ROWS:
            raise FleetmarkError(f"{path} has more than {MAX_ROWS:,} rows, which is the limit.")
    return rows


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: Row
    rows: list[Row]

    @classmethod
    def below(cls, path: Path, rows: list[Row], is_header: Callable[[list[str]], bool]) -> "Sheet | None":
        """The table under the first header. Titles above it and repeats of it are skipped."""
        for index, header in enumerate(rows[:50]):
            if is_header(header.cells):
                return cls(path, header, [row for row in rows[index + 1 :] if row.cells != header.cells])
        return None

    @contextmanager
    def reading(self, row: Row) -> Iterator[None]:
        """Turns a ValueError into a message that names the file and the line."""
        try:
            if any(row.cells[len(self.header.cells) :]):
                raise ValueError(
                    "this row has more cells than the header. Put a number that holds a comma in quotes"
                )
            yield
        except ValueError as error:
            raise FleetmarkError(f"{self.path}, line {row.line}: {error}.") from None

    def text(self, row: Row, column: int | None) -> str:
        return row.cells[column] if column is not None and column < len(row.cells) else ""

    def parse(self, text: str) -> float:
        """8.400 and 8,400 are read by the decimal mark that the file's other numbers use."""
        if not (match := re.fullmatch(r"[1-9]\d{0,2}([.,])\d{3}", text := text.strip())):
            return parse_number(text)
        if len(self._decimal_marks) == 1:
            return float(text.replace(match[1], "." if match[1] in self._decimal_marks else ""))
        if self._decimal_marks or self._has_semicolons:
            whole, decimal = text.replace(match[1], ""), text.replace(",", ".")
            raise ValueError(f"{text!r} could mean {whole} or {decimal}. Write {whole} or {decimal}0")
        return parse_number(text)

    @cached_property
    def _decimal_marks(self) -> set[str]:
        found = (PLAIN_DECIMAL.fullmatch(cell) for row in self.rows for cell in row.cells)
        return {match[1] for match in found if match}

    @cached_property
    def _has_semicolons(self) -> bool:
        """As spreadsheets save CSV where the comma is the decimal mark."""
        first_line = self.header.line or self.rows[0].line
        return ";" in read_text(self.path).split("\n", first_line)[first_line - 1]

    def number(self, row: Row, column: int) -> float:
        title, text = self.header.cells[column], self.text(row, column)
        if not text:
            raise ValueError(f"{title!r} is empty")
        if not 0 <= (value := self.parse(text)) < 1e15:
            raise ValueError(f"{title!r} is {text}, but must be from 0 to 1e15")
        return value


def column_of(titles: list[str], *choices: str, but: tuple[int | None, ...] = ()) -> int | None:
    """The first column whose title holds one of the words. Earlier words win."""
    matches = (n for word in choices for n, title in enumerate(titles) if word in words(title))
    return next((n for n in matches if n not in but), None)
