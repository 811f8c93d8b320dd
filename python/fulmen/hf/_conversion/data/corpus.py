"""Draws what a run needs from all of the data, in one pass, and holds some documents out.

Each piece gets a random key, and those with the lowest keys are trained on. Documents are held out
in the order of their digests, so copies stay together, and the seed plays no part. Only what may
be needed is kept, in temporary files, and only what is needed is tokenised.
"""

import hashlib
import heapq
import json
import pickle
import random
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from tqdm.auto import tqdm

from ..errors import one_line
from .conversations import rendered
from .documents import Content, pieces_of
from .sequences import Packed, Span
from .sources import Source

CHARACTERS_PER_TOKEN = 8  # about twice what prose has, so that enough is kept
STREAM_HEAD = 1 << 24  # characters at a stream's start, from which documents are held out
FEWEST_CANDIDATES = 8  # to hold out, since one may be too large a part of the data
Item = TypeVar("Item")


@dataclass(eq=False)
class Document:
    digest: int = 0
    size: int = 0  # in characters
    copies: int = 1
    end: list["Piece"] = field(default_factory=list)  # as much as may be held out


class Piece(NamedTuple):
    document: Document
    number: int  # in its document
    size: int
    offset: int  # in the file of kept pieces


class Lowest(Generic[Item]):
    """The items with the lowest keys, as few as fill a budget."""

    def __init__(self, budget: int) -> None:
        self.budget, self.size = budget, 0
        self.items: dict[int, Item] = {}
        self.heap: list[tuple[int, int]] = []

    def admits(self, key: int) -> bool:
        return self.size < self.budget or (bool(self.heap) and key < -self.heap[0][0])

    def add(self, key: int, size: int, item: Item) -> None:
        heapq.heappush(self.heap, (-key, size))
        self.items[key], self.size = item, self.size + size
        while self.size - self.heap[0][1] >= self.budget:
            highest, size = heapq.heappop(self.heap)
            self.size -= size
            del self.items[-highest]

    def in_order(self) -> list[Item]:
        return [self.items[key] for key in sorted(self.items)]


class Corpus:
    """`training` and `held_out` are the most tokens that will be asked for."""

    def __init__(
        self,
        source: Source,
        column: str | None,
        tokenizer: Any,
        *,
        length: int,
        seed: int,
        training: int,
        held_out: int,
    ) -> None:
        self.source, self.tokenizer, self.length = source, tokenizer, length
        self.kept = tempfile.TemporaryFile()  # noqa: SIM115
        self.pieces: Lowest[Piece] = Lowest((training + held_out) * CHARACTERS_PER_TOKEN)
        self.candidates: Lowest[Document] = Lowest(held_out * CHARACTERS_PER_TOKEN)
        self.documents = self.empty_rows = self.size = self.head_size = self.digest_sum = 0
        self.drawn_size = self.drawn_tokens = 0
        self.held: set[int] = set()  # digests of documents
        self.cuts: dict[tuple[int, int], int] = {}  # tokens held out at a piece's end

        draw, piece_size = random.Random(seed), max(16 * length, 1 << 14)
        for place, row in tqdm(source.rows, "reading", unit=" rows", delay=2, leave=False):
            with one_line(place):
                self._add(place, pieces_of(row, column, piece_size), draw)
            if source.is_stream and self.size >= max(STREAM_HEAD, self.pieces.budget):
                break

    @property
    def checksum(self) -> int:
        """Of the documents, in any order and any format."""
        return self.digest_sum % (1 << 52)  # JSON readers keep that many bits

    def _add(self, place: str, contents: Iterator[Content], draw: random.Random) -> None:
        document, digest = Document(), hashlib.sha256()
        end: deque[tuple[int, int, Content]] = deque()
        end_size, is_in_head = 0, not self.source.is_stream or self.size < STREAM_HEAD
        for number, content in enumerate(contents):
            text = content if isinstance(content, str) else _as_text(content)
            digest.update(text.encode(errors="replace"))
            size = len(text)
            document.size, self.size = document.size + size, self.size + size
            # A stream is shuffled already.
            key = self.size if self.source.is_stream else draw.getrandbits(128)
            if self.pieces.admits(key):
                self.pieces.add(
                    key, size, Piece(document, number, size, self._keep(place, content))
                )
            end.append((number, size, content))
            end_size += size
            while len(end) > 1 and end_size - end[0][1] >= self.candidates.budget:
                end_size -= end.popleft()[1]
        if not end:
            self.empty_rows += 1
            return
        self.documents += 1
        document.digest = int.from_bytes(digest.digest(), "big")
        if not is_in_head:
            return
        self.digest_sum, self.head_size = self.digest_sum + document.digest, self.size
        if original := self.candidates.items.get(document.digest):
            original.copies += 1
        elif self.candidates.admits(document.digest):
            document.end = [Piece(document, n, size, self._keep(place, x)) for n, size, x in end]
            weight = min(end_size, max(self.candidates.budget // FEWEST_CANDIDATES, 1))
            self.candidates.add(document.digest, weight, document)

    def _keep(self, place: str, content: Content) -> int:
        offset = self.kept.tell()
        pickle.dump((place, content), self.kept)
        return offset

    def _tokens(self, piece: Piece) -> np.ndarray:
        self.kept.seek(piece.offset)
        place, content = pickle.load(self.kept)
        with one_line(place):
            is_text = isinstance(content, str)
            text = content if is_text else rendered(content, self.tokenizer)
        text = text.encode(errors="replace").decode()  # JSON may hold half of a surrogate pair
        begins = self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token)
        is_plain = (
            piece.number == 0 and not begins and (is_text or not self.tokenizer.chat_template)
        )
        encoded = self.tokenizer(text, add_special_tokens=is_plain, verbose=False)
        return np.array(encoded["input_ids"], np.int32)

    def estimated_tokens(self) -> int:
        """Of the part that documents are held out from."""
        pieces = [document.end[-1] for document in self.candidates.in_order()[:64]]
        tokens, size = sum(len(self._tokens(p)) for p in pieces), sum(p.size for p in pieces)
        return self.head_size * tokens // max(size, 1)

    def hold_out(self, wanted: int, *, from_training: bool = True) -> np.ndarray:
        """Up to so many tokens, end to end. `from_training` leaves at least half of the data."""
        parts: list[np.ndarray] = []
        size, too_large = 0, []
        for document in self.candidates.in_order():
            if (missing := wanted - sum(map(len, parts))) <= 0:
                break
            if from_training and 2 * (size + document.size * document.copies) > self.head_size:
                too_large.append(document)
                continue
            self.held.add(document.digest)
            size += document.size * document.copies
            parts.append(self._end_of(document, missing))
        if too_large and (count := sum(map(len, parts))) < self.length:
            parts.append(self._end_of(max(too_large, key=lambda x: x.size), wanted - count))
        return np.concatenate([*parts, np.empty(0, np.int32)])

    def _end_of(self, document: Document, count: int) -> np.ndarray:
        parts: list[np.ndarray] = []
        for piece in reversed(document.end):
            if (missing := count - sum(map(len, parts))) > 0:
                parts.append(self._tokens(piece)[-missing:])
                self.cuts[document.digest, piece.number] = len(parts[-1])
        return np.concatenate(parts[::-1])

    def for_training(self, warm_up: int, tuning: int) -> tuple[Packed, Packed]:
        """So many tokens for each stage, as far as there are any. The warm-up's come first, and
        so do not depend on the tuning's."""
        spans: list[Span] = []
        end, ready = 0, None  # how many spans the warm-up takes
        warm_up, tuning = max(warm_up, self.length), max(tuning, self.length)
        with tempfile.TemporaryFile() as file:
            for piece in tqdm(self.pieces.in_order(), "tokenising", delay=2, leave=False):
                if piece.document.digest in self.held:
                    continue
                whole = self._tokens(piece)
                ids = whole[: len(whole) - self.cuts.get((piece.document.digest, piece.number), 0)]
                if len(ids):
                    file.write(ids.tobytes())
                    spans.append((end, end + len(ids)))
                    end += len(ids)
                    self.drawn_size += piece.size * len(ids) // len(whole)
                if ready is None and end >= warm_up:
                    ready = len(spans)
                elif ready is not None and end - spans[ready - 1][1] >= tuning:
                    break
            if end < self.length:
                raise ValueError(
                    f"it is too short: beside the held-out part it has {end} tokens, and --tokens "
                    f"is {self.length}"
                )
            self.drawn_tokens = end
            file.flush()
            tokens = np.memmap(file, np.int32, "r")
        first, rest = spans[:ready], spans[ready or len(spans) :]
        if end - first[-1][1] < tuning:
            rest += first
        return Packed(tokens, first, self.length), Packed(tokens, rest, self.length)


def _as_text(conversation: dict[str, Any]) -> str:
    return json.dumps(conversation, sort_keys=True, ensure_ascii=False, default=str)
