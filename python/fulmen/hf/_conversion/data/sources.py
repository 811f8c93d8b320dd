"""Finds what DATA names: a file, a folder, a glob, a hub name or a data set."""

import glob
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import datasets
from datasets.data_files import EmptyDatasetError, get_data_patterns, resolve_pattern

from .formats import READERS, TEXT, Rows, numbered, rows_of, suffix_of

TRAINING_SPLITS, HELD_OUT_SPLITS = ("train",), ("validation", "test", "train")
SHUFFLED_ROWS = 10_000
SAVED_TO_DISK = (["dataset_dict.json"], ["dataset_info.json", "state.json"])
HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


class Source(NamedTuple):
    rows: Rows
    is_stream: bool = False  # which may be too large to go through
    files: int = 0
    left_out: dict[str, list[str]] = {}  # names of files, by the reason


def open_source(data: Any, seed: int, splits: Sequence[str] = TRAINING_SPLITS) -> Source:
    """Where the data has splits, this is the first of `splits` that it has."""
    if not isinstance(data, str | os.PathLike):
        return _data_set(data, seed, splits)
    name, path = os.fspath(data), Path(data)
    if path.is_file():
        return _files([path], path.parent, {})
    if any(all((path / file).exists() for file in files) for files in SAVED_TO_DISK):
        return _data_set(datasets.load_from_disk(name), seed, splits)
    if path.is_dir():
        return _folder(path.resolve(), splits)
    if matches := [Path(p).absolute() for p in glob.glob(name, recursive=True)]:
        root = Path(os.path.commonpath([p.parent for p in matches]))
        return _files(sorted(filter(Path.is_file, matches)), root, {})
    if suffix_of(path) in READERS or not HUB_NAME.fullmatch(name):
        raise ValueError("no such file or folder")
    return _data_set(datasets.load_dataset(name, streaming=True), seed, splits)


def would_read(data: Any, folder: Path) -> bool:
    """Whether files that are written to the folder would become part of the data."""
    if not isinstance(data, str | os.PathLike):
        return False
    if Path(data).is_dir():
        return folder.resolve().is_relative_to(Path(data).resolve())
    matches = (Path(p).resolve() for p in glob.iglob(os.fspath(data), recursive=True))
    return any(path.is_relative_to(folder.resolve()) for path in matches)


def _data_set(data: Any, seed: int, splits: Sequence[str]) -> Source:
    if isinstance(data, dict):
        if not (found := [name for name in splits if name in data]):
            raise ValueError(f"it has no split {splits[0]!r}, only {list(data)}")
        data = data[found[0]]
    if isinstance(data, datasets.IterableDataset):
        return Source(numbered(data.shuffle(seed, buffer_size=SHUFFLED_ROWS)), is_stream=True)
    if not isinstance(data, datasets.Dataset):
        raise TypeError(f"data should be a path, a name or a data set, got {type(data).__name__}")
    return Source(numbered(data.with_format(None)))


def _folder(root: Path, splits: Sequence[str]) -> Source:
    base = glob.escape(str(root))
    patterns = {"train": ["**"]}
    with suppress(EmptyDatasetError):
        patterns = {str(split): each for split, each in get_data_patterns(base).items()}
    split = next((name for name in splits if name in patterns), None)
    every, chosen = _matching(["**"], base), _matching(patterns[split] if split else ["**"], base)
    # datasets hides every README.md, and takes a name such as training-guide.md for a split's.
    every |= {path for path in root.rglob("README.md") if "/." not in f"/{path.relative_to(root)}"}
    texts = {path for path in every if suffix_of(path) in TEXT}
    in_splits = _matching([pattern for each in patterns.values() for pattern in each], base)
    has_tables = any(suffix_of(path) in READERS for path in every - texts)
    if patterns.get(str(split)) == ["**"] or (
        not has_tables and texts - in_splits - {root / "README.md"}
    ):
        chosen = every
    links = [path for path in root.rglob("*") if path.is_symlink() and path.is_dir()]
    left_out = {
        f"not in the {split} split": sorted(every - chosen),
        "a linked folder": [link for link in links if not any(link in p.parents for p in every)],
    }
    return _files(sorted(chosen), root, left_out)


def _matching(patterns: list[str], base: str) -> set[Path]:
    paths: set[Path] = set()
    for pattern in patterns:
        with suppress(FileNotFoundError):
            paths.update(map(Path, resolve_pattern(pattern, base)))
    return paths


def _files(paths: list[Path], root: Path, left_out: dict[str, list[Path]]) -> Source:
    known = [path for path in paths if suffix_of(path) in READERS]
    if not known:
        raise ValueError(f"expected files that end in {', '.join(READERS)}")
    # Text beside a data set's tables describes them.
    files = [path for path in known if suffix_of(path) not in TEXT] or known
    left_out = left_out | {
        "an unknown format": sorted({*paths} - {*known}),
        "text beside tables": sorted({*known} - {*files}),
    }
    names = {
        why: [str(p.relative_to(root)) for p in each] for why, each in left_out.items() if each
    }
    rows = (row for path in files for row in rows_of(path, str(path.relative_to(root))))
    return Source(rows, files=len(files), left_out=names)
