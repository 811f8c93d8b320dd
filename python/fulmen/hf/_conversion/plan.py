"""Opens the model and reads the data, so that what is wrong shows before a file is written."""

import hashlib
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.utils import gather_object
from torch.distributed.tensor import DTensor

from ..._format.config import IndexerConfig
from .._attach import attach
from .._families import family_of
from .._indexers import Indexers, attached_to
from .._opening.pretrained import open_model
from . import folder, record, saving
from .data.corpus import Corpus
from .data.sequences import Sequences
from .data.sources import HELD_OUT_SPLITS, open_source, would_read
from .errors import one_line
from .loading import default_topk, for_short_sequences, hub_options, lengths_for, open_tokenizer
from .options import Options, flag

# For new indexers, and for those that have been trained before, under Muon or otherwise.
NEW_LR, TRAINED_MUON_LR, TRAINED_LR = 4e-3, 1e-3, 1e-4


class Plan:
    """Everything that a conversion works with."""

    def __init__(self, options: Options) -> None:
        self.options = options
        with one_line("cannot use these arguments"):
            self.engine = options.arguments(options.out / folder.WORK, 1)
            if options.fsdp and self.engine.world_size == 1:
                raise ValueError("--fsdp needs several processes: launch with torchrun")
            if self.engine.n_gpu > 1:
                raise ValueError("several GPUs need torchrun; or show one by CUDA_VISIBLE_DEVICES")
        if self.engine.should_save:
            with one_line(f"cannot write to {options.out}"):
                if any(would_read(data, options.out) for data in (options.data, options.eval_data)):
                    raise ValueError("it lies inside the data, which would then include its files")
                folder.check_usable(options.out)
        with one_line(f"cannot use {options.model}"):
            self._open_model()
        self._read_data()

    def open_original(self) -> Any:
        loading = hub_options(self.options) | {"dtype": self.options.dtype}
        if self.options.fsdp:
            loading["distributed_config"] = {"fsdp_size": self.engine.world_size}
        model = open_model(self.options.model, **loading)
        return getattr(model, "merge_and_unload", lambda: model)()

    def _open_model(self) -> None:
        options, engine = self.options, self.engine
        self.tokenizer = open_tokenizer(options)
        self.model = model = self.open_original()
        self.tokens, self.context = lengths_for(model.config, options.tokens, options.context)
        self.dtypes, self.model_digest = saving.dtypes_of(model), _digest_of(model)
        # Small updates would vanish in weights of 16 bits, and most CPUs are slow in them.
        is_tuned_in_full = options.tune_steps and not options.lora
        if model.dtype.itemsize < 4 and (is_tuned_in_full or engine.device.type == "cpu"):
            model.float()

        transformers.set_seed(engine.seed)
        indexers = self._indexers()
        is_new = not indexers.is_trained()
        if is_new and options.warmup_steps < 2:  # the rate starts at 0
            raise ValueError("new indexers need --warmup-steps of at least 2")
        if is_new and indexers.config.head_dim < 2:
            raise ValueError("--head-dim should be at least 2: a normalised key of 1 is constant")
        if indexers.topk_tokens >= self.context:
            size = indexers.topk_tokens
            raise ValueError(f"the top-k, {size} tokens, should be below --context, {self.context}")
        self.uses_muon = indexers.family.makes_indexers and not options.names_optimizer()
        self.trained_lr = TRAINED_MUON_LR if self.uses_muon else TRAINED_LR
        self.indexer_lr = options.indexer_lr or (NEW_LR if is_new else self.trained_lr)
        self.config, self.short_config = indexers.config, for_short_sequences(indexers, self.tokens)
        self.indexers, indexers.config = indexers, self.short_config
        (model if options.fsdp else model.to(engine.device)).requires_grad_(False)
        with torch.no_grad():  # some refusals come only with a call
            model(torch.zeros(1, 2, dtype=torch.long, device=engine.device), use_cache=False)

    def _indexers(self) -> Indexers:
        model, settings = self.model, self.options.indexer_settings
        if attached_to(model) is None and family_of(model).makes_indexers:
            defaults = {"topk": default_topk(self.context), "context": self.context}
            return attach(model, IndexerConfig.recommended(model.config, **defaults | settings))
        indexers = attached_to(model) or attach(model)
        with one_line("it has indexers already"):
            indexers.config = replace(indexers.config, **settings)
        return indexers

    def _read_data(self) -> None:
        options, engine, length = self.options, self.engine, self.tokens
        per_step = engine.train_batch_size * engine.gradient_accumulation_steps * engine.world_size
        counts = options.warmup_steps * per_step, options.tune_steps * per_step
        wanted = options.eval_sequences * self.context
        reading = {"column": options.column, "tokenizer": self.tokenizer, "length": length}
        reading |= {"seed": engine.seed, "held_out": wanted}
        with one_line(f"cannot use {name_of(options.data)}"):
            source = open_source(options.data, engine.seed)
            self.corpus = Corpus(source, training=(sum(counts) + 2) * length, **reading)
            if options.eval_data is None:
                self.held_out = self.corpus.hold_out(self._affordable(wanted))
        if options.eval_data is not None:
            with one_line(f"cannot use {name_of(options.eval_data)}"):
                source = open_source(options.eval_data, engine.seed, HELD_OUT_SPLITS)
                other = Corpus(source, training=0, **reading)
                self.held_out = other.hold_out(wanted, from_training=False)
                check_filled(self.held_out, length)
                self.corpus.held = other.held  # copies of them are not trained on
        with one_line(f"cannot use {name_of(options.data)}"):
            check_filled(self.held_out, length)
            first, second = self.corpus.for_training(*(count * length for count in counts))
            self.warm_up = Sequences(first, counts[0], engine.seed)
            self.tuning = Sequences(second, counts[1], engine.seed)

    def _affordable(self, wanted: int) -> int:
        """About a tenth of the data, or up to a quarter if one whole context then fits."""
        total = self.corpus.estimated_tokens()
        least = self.context if total >= 4 * self.context else self.tokens
        return min(max(total // 10 // self.tokens * self.tokens, least), wanted)

    def record(self) -> dict[str, Any]:
        options, given = self.options, self.options.decisive_arguments()
        kept = self.config.resolved()
        tuning = {
            "--tune-steps": options.tune_steps,
            "--lora": options.lora,
            "--learning_rate": given.pop("--learning_rate", None),
        }
        warm_up = {
            "the model": self.model_digest,
            "--tokens": self.tokens,
            "--context": self.context,
            "--eval-sequences": options.eval_sequences,
            "--warmup-steps": options.warmup_steps,
            "--indexer-lr": self.indexer_lr,
            **{flag(name): value for name, value in asdict(self.short_config).items()},
            "the keys that its loss skips": f"{kept.keep_first} {kept.loss_skips_last}",
            **given,
            "--fsdp": options.fsdp,
            "the number of processes": self.engine.world_size,
            "the data": self.warm_up.packed.checksum(),
        }
        tuning["the tuning's data"] = self.tuning.packed.checksum()
        report = {
            "the saved top-k": self.config.topk,
            "the saved settings": asdict(self.config),
            "the held-out text": hashlib.sha256(self.held_out.tobytes()).hexdigest(),
            # By these, `fulmen evaluate` finds the held-out part again.
            "the documents' checksum": self.corpus.checksum,
            "the held-out size": 0 if options.eval_data is not None else len(self.held_out),
        }
        return record.make(warm_up, tuning, report)


def name_of(data: Any) -> str:
    return "the data set" if hasattr(data, "column_names") else str(data)


def check_filled(held_out: np.ndarray, length: int) -> None:
    if len(held_out) < length:
        raise ValueError(
            f"it is too short: it has {len(held_out)} tokens to hold out, and --tokens is {length}"
        )


def _digest_of(model: Any) -> str:
    """Of what the model is, wherever it lies."""
    digest = hashlib.sha256()
    for t in model.state_dict().values():
        own = t.to_local() if isinstance(t, DTensor) else t
        digest.update(own.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    config = model.config.to_diff_dict()
    for name in ("transformers_version", "distributed_config"):
        config.pop(name, None)
    return record.digest([config, gather_object([digest.hexdigest()])])
