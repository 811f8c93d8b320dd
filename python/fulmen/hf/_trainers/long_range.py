"""Shows the teacher at long range in training on short sequences."""

import random
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..._format.config import LONGEST_CONTEXT, IndexerConfig, size_of

PASSAGE, PER_TOKENS = 24, 512  # `repeats` passages of 24 tokens, for each 512
JUMPING_SHARE = 0.75  # of the sequences


class LongRange:
    def __init__(self, model_config: Any, processor: Any) -> None:
        self.limit = size_of(model_config, "max_position_embeddings")
        self.vocabulary = size_of(model_config, "vocab_size")
        tokenizer = getattr(processor, "tokenizer", processor)
        encoded = [] if tokenizer is None else [tokenizer.tokenize(d) for d in "0123456789"]
        self.digits = [tokenizer.convert_tokens_to_ids(each[-1]) for each in encoded if each]

    def applied(self, inputs: Any, settings: IndexerConfig, seed: object) -> Any:
        """The inputs with repeated passages and a jump in the positions of each document. They
        depend on the tokens and the `seed` alone, so a run resumes on the same ones."""
        ids, positions = inputs.get("input_ids"), inputs.get("position_ids")
        is_text = all(
            not (isinstance(t, Tensor) and t.is_floating_point()) for t in inputs.values()
        )
        is_text = is_text and ids is not None and (positions is None or positions.dim() == 2)
        if not is_text or not (settings.repeats or settings.position_jump):
            return inputs
        # With no mask, transformers would take a jump for the start of a document.
        mask = inputs.get("attention_mask")
        mask = torch.ones_like(ids) if mask is None else mask
        positions = (mask.cumsum(1) - 1).clamp_min(0) if positions is None else positions
        new_ids, new_positions = ids.cpu().clone(), positions.expand_as(ids).cpu().clone()
        for row, places, real in zip(new_ids, new_positions, mask.bool().cpu(), strict=True):
            draw = random.Random(f"{seed} {row.tolist()}")
            for document in _documents(places, real):
                places[document] -= places[document][0].clone()
                self._repeat_passages(row[document], settings.repeats, draw)
                self._jump(places[document], settings.position_jump, draw)
        changed = {"input_ids": new_ids, "position_ids": new_positions, "attention_mask": mask}
        return {**inputs, **{name: t.to(ids.device) for name, t in changed.items()}}

    def _repeat_passages(self, ids: Tensor, repeats: int, draw: random.Random) -> None:
        """Plain text seldom asks for one distant key. Half of the passages become digits or random
        tokens, which only copying can predict."""
        count, slots = int(repeats * len(ids) / PER_TOKENS + draw.random()), len(ids) // PASSAGE
        chosen = sorted(
            draw.sample(range(1, slots), 2 * min(count, (slots - 1) // 2)) if slots else []
        )
        sources, copies = chosen[: len(chosen) // 2], chosen[len(chosen) // 2 :]
        draw.shuffle(copies)
        shift = draw.randint(0, len(ids) % PASSAGE)
        for source, copy in zip(sources, copies, strict=True):
            passage, kind = ids[shift + source * PASSAGE :][:PASSAGE], draw.random()
            if kind < 0.5:
                tokens = self.digits if kind < 0.25 and self.digits else range(self.vocabulary)
                passage.copy_(torch.tensor(draw.choices(tokens, k=PASSAGE)))
            ids[shift + copy * PASSAGE :][:PASSAGE] = passage

    def _jump(self, positions: Tensor, longest: int, draw: random.Random) -> None:
        if self.limit:
            longest = min(longest, self.limit - 1 - int(positions.max()))
        if longest > 0 and len(positions) >= 4 and draw.random() < JUMPING_SHARE:
            middle = draw.randint(len(positions) // 4, 3 * len(positions) // 4)
            if longest > LONGEST_CONTEXT and draw.random() < 0.5:  # or common ones would be rare
                longest = LONGEST_CONTEXT
            positions[middle:] += draw.randint(1, longest)


def _documents(positions: Tensor, real: Tensor) -> list[slice]:
    """Runs of real tokens whose positions rise."""
    begins = (positions.diff() <= 0) | (real[1:] != real[:-1])
    bounds = [0, *(begins.nonzero()[:, 0] + 1).tolist(), len(positions)]
    first = int(real.int().argmax())
    runs = [slice(start, end) for start, end in pairwise(bounds) if real[start]]
    # A run that goes on after padding is no document's start.
    return [run for run in runs if run.start == first or real[run.start - 1]]
