"""What `convert --fsdp` needs beyond Trainer, which cannot resume a model loaded in shards."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import distribute_tensor

from .checkpoints import StageTrainer

SHARDS, SCHEDULE = "shards", "schedule.pt"


def reshard(model: Any) -> None:
    """After a forward pass alone, some modules still show their whole weights."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@torch.no_grad()
def merged(model: Any) -> Any:
    """PEFT cannot add its plain LoRA weights to sharded ones."""
    reshard(model)
    for layer in model.modules():
        if hasattr(layer, "lora_A"):
            weight, delta = layer.get_base_layer().weight, layer.get_delta_weight("default")
            shards = weight.device_mesh, weight.placements
            weight += distribute_tensor(delta.to(weight.dtype), *shards, src_data_rank=None)
    return model.unload()


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """It would hold the folder's path."""


class ShardedTrainer(StageTrainer):
    """Each rank writes its own part of what trains, and of the optimizer's state."""

    optimizer: Any
    lr_scheduler: Any

    def __init__(self, model: Any, arguments: Any, **options: Any) -> None:
        arguments.save_only_model = True  # or else Trainer refuses it
        super().__init__(model, arguments, **options)
        self.args.save_only_model = False

    def shards(self) -> dict[str, Any]:
        state = self.optimizer.state
        return {n: {"weight": p.detach(), **state.get(p, {})} for n, p in self.trained().items()}

    def _save(self, output_dir: Any = None, state_dict: Any = None) -> None:
        """The weights go with the optimizer."""

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """They come back with it."""

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        dcp.save(self.shards(), storage_writer=_Writer(Path(output_dir, SHARDS)))
        if self.args.should_save:
            rates = [group["lr"] for group in self.optimizer.param_groups]
            torch.save((rates, self.lr_scheduler.state_dict()), Path(output_dir, SCHEDULE))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        reader, trained = dcp.FileSystemReader(Path(checkpoint, SHARDS)), self.trained()
        saved: Any = reader.read_metadata().state_dict_metadata
        for key, tensor in saved.items():  # they load in place, so they must exist first
            name, _, part = key.rpartition(".")
            if part != "weight":
                parameter = trained[name]
                is_step = not tensor.size
                room = torch.zeros(()) if is_step else torch.zeros_like(parameter)
                is_fused = self.optimizer.defaults.get("fused")
                self.optimizer.state[parameter][part] = (
                    room.to(parameter.device) if is_fused else room
                )
        dcp.load(self.shards(), storage_reader=reader)
        rates, schedule = torch.load(Path(checkpoint, SCHEDULE))
        self.lr_scheduler.load_state_dict(schedule)
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
