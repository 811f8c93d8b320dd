"""What fulmen knows about one kind of model, and the changes that it makes to an instance."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from ..._format import entry
from ..._format.config import IndexerConfig, size_of, states_rotation
from ...nn._candidates import Candidates
from ...nn._config import SelectionConfig
from ...nn._step import Index, KeyCache, Operands
from .. import _compat
from .._errors import refusal, refuse_where
from .._inputs.call import LayerCall
from .._inputs.masks import Padding, in_chunks, within
from .._model_config import make_plain, make_sparse
from .._parallel import head_group, is_sharded
from .quantized import widen

IMPLEMENTATION = "fulmen"  # its name in transformers' registries of attention
Finish = Callable[[Tensor], Tensor] | None  # turns the step's output into the layer's


class LayerPlan(NamedTuple):
    """What a family makes of a layer's call, for the sparse step."""

    operands: Operands
    candidates: Candidates
    cache: KeyCache | None = None
    finish: Finish = None
    shows_tokens: bool = False  # to observers, rather than the candidates' own numbers


def language_model(model: Any) -> Any:
    """The stack of layers, which in a vision-language model is the text's."""
    kind = model.config.get_text_config().model_type
    parts = (m for m in model.modules() if isinstance(m, PreTrainedModel))
    found = [m for m in parts if m.config.model_type == kind]
    if not found:
        raise refusal(f"{type(model).__name__}, whose language model is no model of its own,")
    # The innermost, as some models call that one past the forward of their base model.
    count = len(attention_layers(found[0].base_model))
    return [m for m in found if len(attention_layers(m)) == count][-1] if count else found[0]


def attention_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "is_causal")]


class Family:
    first_stage: str
    makes_indexers: bool  # or else the model has its own
    tokens_per_topk = 1  # how many tokens one of `indexers.topk` covers
    topk_unit = 1  # how much of `indexers.topk` one candidate takes
    takes_packing = True

    def __init__(self, model: Any) -> None:
        self.model, self.decoder = model, language_model(model)
        self.layers = {layer.layer_idx: layer for layer in attention_layers(self.decoder)}
        # For each layer that selects keys, the layer whose indexer it uses.
        self.owners: dict[int, int] = {}
        self.shared_owners: set[int] = set()
        kinds = enumerate(getattr(self.config, "layer_types", None) or ())
        self.chunked = {number for number, kind in kinds if kind == "chunked_attention"}
        self.is_installed = False
        self.replaced: list[tuple[nn.Module, str, Any]] = []
        # Enough to tell that saved indexers are for another model.
        sizes = ("hidden_size", "num_hidden_layers", "num_attention_heads")
        self.description = {"model_type": model.config.model_type} | {
            name: size_of(model.config, name) for name in sizes
        }

    @property
    def config(self) -> Any:
        return self.decoder.config

    @property
    def entrance(self) -> Any:
        """The model without its output layer."""
        is_text = self.model.config is self.config
        return self.decoder if is_text else self.model.base_model

    def config_with(self, config: IndexerConfig | None, changes: dict[str, Any]) -> IndexerConfig:
        """`config`, or else this model's default, with those changes."""
        raise NotImplementedError

    def selection(self, config: IndexerConfig) -> SelectionConfig:
        """Raises if this model cannot take those settings."""
        raise NotImplementedError

    def make_indexers(self, config: IndexerConfig) -> dict[int, nn.Module]:
        raise NotImplementedError

    def weight_shapes(self, config: IndexerConfig) -> dict[str, list[int]]:
        """Of Indexers' state dict, with nothing allocated."""
        raise NotImplementedError

    def reshape(self, indexers: nn.ModuleDict, config: IndexerConfig) -> None:
        """Gives the indexers the form that `config` says, ready for its weights."""

    def make_trainable(self, indexers: nn.ModuleDict) -> None:
        """Before an optimizer is made."""
        widen(indexers)

    def is_trained(self) -> bool:
        return True

    def opens_plainly(self, config: IndexerConfig, stage: str) -> bool:
        """Whether transformers alone would give the same logits."""
        return False

    def plan(self, layer: LayerCall, selection: SelectionConfig) -> LayerPlan:
        raise NotImplementedError

    def project(self, indexer: Any, layer: LayerCall, keys_only: bool) -> Index:
        """The new tokens' q, k and w, which the plan's cache then extends."""
        raise NotImplementedError

    def visible(self, layer: LayerCall, mask: Tensor | None) -> Tensor | None:
        """Each query's range of the layer's keys, under the model's `mask`. None is causal."""
        padding = layer.call.padding
        ranges = padding.key_range
        if ranges is not None and padding.is_packed is not None and layer.number in self.chunked:
            ranges = in_chunks(ranges, self.config.attention_chunk_size)
        else:
            ranges = within(ranges, mask)
        return None if ranges is None else (ranges - layer.dropped).to(layer.x.device)

    def absorbs(self, module: Any) -> bool:
        """Whether that layer attends to MLA's latent, rather than to expanded heads."""
        return False

    def layer_options(self, layer: LayerCall, options: dict[str, Any]) -> dict[str, Any]:
        """The keywords that the layer's own forward gets."""
        return options

    def check_batch(self, padding: Padding) -> None:
        if padding.is_packed is not None and not self.takes_packing:
            refuse_where(padding.is_packed, f"packed input to {self.config.model_type}")

    def holder(self, layer: int) -> Any:
        """The module that has that layer's indexer, as `indexer`."""
        return self.layers[layer]

    def head_group(self, layer: int, q: Tensor) -> ProcessGroup | None:
        """For a layer's queries [B,S,heads,dim], as its attention function gets them."""
        if not is_sharded(self.model):
            return None
        heads = getattr(self.layers[layer], "num_heads", None) or self.config.num_attention_heads
        return head_group(self.model, q.shape[2], heads)

    def own_parameters(self) -> list[Tensor]:
        return [p for name, p in self.decoder.named_parameters() if ".indexer." not in name]

    def indexer_parameters(self) -> list[Tensor]:
        return [p for name, p in self.decoder.named_parameters() if ".indexer." in name]

    def set_owners(self, owners: dict[int, int]) -> None:
        self.owners = owners
        self.shared_owners = {owner for layer, owner in owners.items() if owner != layer}

    def install(self, indexers: nn.ModuleDict) -> None:
        before = _compat.attention_of(self.config)
        self.implementation = "eager" if before == IMPLEMENTATION else before
        self.decoder.set_attn_implementation(IMPLEMENTATION)
        configs = (getattr(layer, "config", self.config) for layer in self.layers.values())
        if any(_compat.attention_of(config) != IMPLEMENTATION for config in configs):
            self.decoder.set_attn_implementation(self.implementation)
            raise refusal("a layer with its own copy of the config, as from layer_replication,")
        self.is_installed = True

    def publish(self, config: IndexerConfig, stage: str) -> None:
        """Puts the settings into the model's config."""
        saved = entry.written(config, stage, states_rotation(config))
        saved["opens_plainly"] = self.opens_plainly(config, stage)
        make_sparse(self.model.config, saved)
        make_sparse(self.config, saved)

    def replace(self, module: nn.Module, method: str, stand_in: Any) -> None:
        """On that instance, until `remove`."""
        self.replaced.append((module, method, vars(module).get(method)))
        vars(module)[method] = stand_in

    def remove(self) -> None:
        self.decoder.set_attn_implementation(self.implementation)
        make_plain(self.config)
        make_plain(self.model.config)
        for module, method, before in reversed(self.replaced):
            del vars(module)[method]
            if before is not None:
                vars(module)[method] = before
        self.is_installed, self.replaced = False, []
