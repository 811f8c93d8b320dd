"""Reads the rows of one file, each with its place for an error message.

`datasets` fixes the columns of JSON and CSV from a file's start, and names no line in its errors.
So those go through the standard library's parsers.
"""

import csv
import glob
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import datasets
import fsspec

from ..errors import one_line

Rows = Iterator[tuple[str, Any]]
TEXT = (".txt", ".text", ".md")
LONGEST_FIELD = 1 << 28  # the csv module's own limit is 128K characters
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
    """An array, which is read whole, or JSON Lines. People use each suffix for both."""
    with _open(path) as file:
        is_array = file.read(4096).lstrip().startswith("[")
    if not is_array:
        yield from _json_lines(path)
        return
    with _open(path) as file:
        yield from numbered(json.load(file))


def _delimited(path: Path) -> Rows:
    delimiter = "\t" if suffix_of(path) == ".tsv" else ","
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_FIELD))
    with _open(path, newline="") as file:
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
