"""What fulmen knows about one kind of model, and the changes that it makes to an instance."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ...nn._inference import Index
from .. import _compat
from .._config import IndexerConfig, size_of
from .._errors import refusal, refuse_where
from .._inference.layer import IMPLEMENTATION, LayerCall
from .._inference.masks import Padding
from .._parallel import head_group, is_sharded
from .._saving import entry
from .._saving.model_config import make_plain, make_sparse
from .quantized import widen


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
    takes_packing = True

    def __init__(self, model: Any) -> None:
        self.model, self.decoder = model, language_model(model)
        self.layers = {layer.layer_idx: layer for layer in attention_layers(self.decoder)}
        self.first_layer = next(iter(self.layers))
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

    def check(self, config: IndexerConfig) -> None:
        """Raises if this model cannot take those settings."""
        raise NotImplementedError

    def make_indexers(self, config: IndexerConfig) -> dict[int, Any]:
        raise NotImplementedError

    def weight_shapes(self, config: IndexerConfig) -> dict[str, list[int]]:
        """Of Indexers' state dict, with nothing allocated."""
        raise NotImplementedError

    def reshape(self, indexers: Any, config: IndexerConfig) -> None:
        """Gives the indexers the form that `config` says, ready for its weights."""

    def make_trainable(self, indexers: Any) -> None:
        """Before an optimizer is made."""
        widen(indexers)

    def is_trained(self) -> bool:
        return True

    def opens_plainly(self, config: IndexerConfig, stage: str) -> bool:
        """Whether transformers alone would give the same logits."""
        return False

    def attend(self, layer: LayerCall) -> Tensor:
        raise NotImplementedError

    def project(self, indexer: Any, layer: LayerCall) -> Index:
        """The indexer's q, a key for each candidate (those in the cache too), and w."""
        raise NotImplementedError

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

    def head_group(self, layer: int, q: Tensor) -> Any:
        """For a layer's queries [B,S,heads,dim], as its attention function gets them."""
        if not is_sharded(self.model):
            return None
        heads = getattr(self.layers[layer], "num_heads", None) or self.config.num_attention_heads
        return head_group(self.model, q.shape[2], heads)

    def own_weights_train(self) -> bool:
        named = self.decoder.named_parameters()
        return any(p.requires_grad and ".indexer." not in name for name, p in named)

    def set_owners(self, owners: dict[int, int]) -> None:
        self.owners = owners
        self.shared_owners = {owner for layer, owner in owners.items() if owner != layer}

    def install(self, indexers: Any) -> None:
        before = _compat.attention_of(self.config)
        self.implementation = "eager" if before == IMPLEMENTATION else before
        self.decoder.set_attn_implementation(IMPLEMENTATION)
        self.is_installed = True

    def publish(self, config: IndexerConfig, stage: str) -> None:
        """Puts the settings into the model's config."""
        saved = entry.written(config, stage) | {"opens_plainly": self.opens_plainly(config, stage)}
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
