"""Text files and tables as editors and spreadsheets save them. Every file that users write is read here."""

import codecs
import csv
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from loadgen.errors import FleetmarkError

MAX_TEXT_BYTES = 512 * 2**20


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252, with or without a byte-order mark. Lines end in "\\n"."""
    try:
        size = path.stat().st_size
        if size > max_bytes:
            raise FleetmarkError(f"{path} has {size:,} bytes, and the limit is {max_bytes:,}.")
        data = path.read_bytes()
    except OSError as error:
        raise FleetmarkError(f"cannot read {path}: {error.strerror}.") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    elif b"\0" in data[:4096]:
        raise FleetmarkError(f"{path} is not a text file. Save it as UTF-8 text (CSV for a spreadsheet).")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: list[str]


def read_rows(path: Path) -> Iterator[Row]:
    """Yield the rows of a CSV file, trimmed, without blank rows and # comments. The delimiter is detected."""
    lines = read_text(path).split("\n")
    if declared := re.fullmatch(r"sep=(.)", lines[0].strip(" "), re.IGNORECASE):  # Excel's hint
        lines[0] = ""
    lines = ["" if line.lstrip().startswith("#") else line for line in lines]
    delimiter = declared[1] if declared else _delimiter(list(islice(filter(str.strip, lines), 50)))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells):
                yield Row(reader.line_num, cells)
    except csv.Error as error:
        raise FleetmarkError(f"{path}, line {reader.line_num}: {error}. Save the file as CSV.") from None


def _delimiter(lines: list[str]) -> str:
    # A comma comes last: beside any other delimiter it is a decimal comma or part of a name.
    votes = Counter(mark for line in lines for mark in "\t;|" if mark in re.sub(r'"[^"]*"', "", line))
    mark, count = votes.most_common(1)[0] if votes else (",", 0)
    return mark if 2 * count >= len(lines) else ","


def parse_number(text: str) -> float:
    """Read 1234.5, 1234,5, 1,234.5, 1.234,5 or 1 234,5. ValueError says what is wrong with anything else."""
    digits = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))", "", text.strip()).replace("\u2212", "-")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", digits):
        whole, decimal = digits.replace(",", ""), digits.replace(",", ".")
        raise ValueError(f"{text!r} could mean {whole} or {decimal}. Write one of those")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", digits):
        digits = digits.replace(",", "")
    elif re.fullmatch(r"[+-]?[1-9]\d{0,2}((\.\d{3})+,\d*|(\.\d{3}){2,})", digits):
        digits = digits.replace(".", "")
    try:
        number = float(digits.replace(",", "."))
    except ValueError:
        raise ValueError(f"{text!r} is not a number") from None
    if not math.isfinite(number):
        raise ValueError(f"{text!r} is not a finite number")
    return number


def printable(text: str) -> str:
    """Keep a name or a server's message from moving the cursor or starting a new line in a terminal."""
    return "".join(char if char.isprintable() else " " if char.isspace() else "?" for char in text)
