"""Reads the rows of one file, each with its place for an error message.

`datasets` fixes the columns of JSON and CSV from a file's start, and names no line in its errors.
So those go through the standard library's parsers.
"""

import csv
import glob
import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import datasets
import fsspec

from ..errors import one_line

Rows = Iterator[tuple[str, Any]]
TEXT = (".txt", ".text", ".md")
LONGEST_FIELD = 1 << 28  # the csv module's own limit is 128K characters
FIRST_LINE = "its first line should be the header, with no title above it"
COMMAS = "a CSV file needs commas between its fields, and quotes around a field that holds one"


def suffix_of(path: Path) -> str:
    """That of the format, before any compression's."""
    name = path.name.lower()
    return Path(Path(name).stem if fsspec.utils.infer_compression(name) else name).suffix


def rows_of(path: Path, name: str) -> Rows:
    """A text file is one row, which is the open file."""
    with one_line(name):
        for place, row in READERS[suffix_of(path)](path):
            yield f"{name}, {place}" if place else name, row


def _open(path: Path, newline: str | None = None) -> TextIO:
    compression = fsspec.utils.infer_compression(path.name.lower())
    if compression == "zip" and len(members := zipfile.ZipFile(path).namelist()) > 1:
        raise ValueError(f"it holds {len(members)} files, and only one would be read: unpack it")
    return fsspec.filesystem("file").open(
        str(path), "rt", compression=compression, encoding="utf-8-sig", newline=newline
    )


def _text(path: Path) -> Rows:
    with _open(path) as file:
        yield "", file


def _json_lines(path: Path) -> Rows:
    with _open(path) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                try:
                    yield f"line {number}", json.loads(line)
                except json.JSONDecodeError as error:
                    raise ValueError(f"line {number} is not JSON: {error.msg}") from None


def _json(path: Path) -> Rows:
    """JSON Lines, or one value, which is read whole. People use each suffix for both."""
    with _open(path) as file:
        first, *more = [*islice(filter(None, map(str.strip, file)), 2)] or [""]
    if more and first.startswith("{") and not first.endswith(("{", "[")):
        yield from _json_lines(path)
    elif first:
        with _open(path) as file:
            value = json.load(file)
        rows = _rows_in(value)
        yield from [("line 1", value)] if rows is None else numbered(rows)


def _rows_in(value: Any) -> list[Any] | None:
    """Of an array, of {"data": [...]}, or of what pandas writes. None if the value is one row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    if isinstance(rows := value.get("data"), list) and "text" not in value:
        names = value.get("columns")
        return [dict(zip(names, row, strict=True)) for row in rows] if names else rows
    if not value or not all(isinstance(column, dict) for column in value.values()):
        return None
    return [{name: value[name].get(row) for name in value} for row in next(iter(value.values()))]


def _delimited(path: Path) -> Rows:
    delimiter = "\t" if suffix_of(path) == ".tsv" else ","
    with _open(path, newline="") as file, ExitStack() as stack:
        stack.callback(csv.field_size_limit, csv.field_size_limit(LONGEST_FIELD))  # it is global
        reader, line = csv.reader(file, delimiter=delimiter, strict=True), 1
        header: list[str] = []
        try:
            for fields in reader:
                if delimiter == "\t" and any("\t" in x and "\n" in x for x in fields):
                    raise csv.Error("a quote that opens there takes in the next rows")
                is_blank = not any(map(str.strip, fields))
                if not (is_blank or header):
                    header = fields
                elif not is_blank:
                    if any(fields[len(header) :]) or len(fields) < len(header):
                        raise csv.Error(f"it has {len(fields)} fields, the header {len(header)}")
                    yield f"line {line}", dict(zip(header, fields, strict=False))
                line = reader.line_num + 1
        except csv.Error as error:
            advice = COMMAS if delimiter == "," else "a quote must enclose a whole field"
            advice += f"; {FIRST_LINE}" if len(header) == 1 else ""
            raise ValueError(f"cannot read line {line} ({advice}): {error}") from None


def _columnar(path: Path) -> Rows:
    files = glob.escape(str(path))
    kind = suffix_of(path).removeprefix(".")
    yield from numbered(
        datasets.load_dataset(kind, data_files=files, split="train", streaming=True)
    )


def numbered(rows: Any) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


READERS: dict[str, Callable[[Path], Rows]] = {
    **dict.fromkeys(TEXT, _text),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json),
    **dict.fromkeys((".csv", ".tsv"), _delimited),
    **dict.fromkeys((".parquet", ".arrow"), _columnar),
}
