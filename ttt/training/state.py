"""Weights and optimiser state as plain tensors, whichever engine holds them.

The engines' own checkpoints are pickles, and DeepSpeed's cannot be opened safely, so none is used.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor


def named_weights(lm: Any) -> dict[str, Tensor]:
    """The parameters, perhaps sharded, by the names that they have in a checkpoint."""
    for module in lm.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # a pass with no backward leaves some as bf16 copies
    return {
        name.replace(".base_layer.", ".").replace(".default.", "."): parameter
        for name, parameter in lm.named_parameters()
    }


def whole(parameter: Tensor) -> Tensor:
    """A parameter's values. Every rank must ask for the same ones in the same order."""
    if isinstance(sharded := parameter.detach(), DTensor):
        return sharded.full_tensor()
    if hasattr(parameter, "ds_id"):
        from deepspeed import zero

        with zero.GatheredParameters(parameter):
            return parameter.detach().clone()
    return parameter.detach()


def optimiser_tensors(trainer: Any) -> dict[str, Tensor]:
    """This rank's share of AdamW's state, and of the fp32 copy of the weights that DeepSpeed keeps."""
    optimiser, parameters = _stepped(trainer)
    tensors = {}
    for index, parameter in enumerate(parameters):
        state = optimiser.state.get(parameter, {}) | ({"master": parameter} if trainer.is_deepspeed_enabled else {})
        for name, tensor in state.items():
            local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
            tensors[f"{index}.{name}"] = local.detach().cpu().contiguous()
    return tensors


@torch.no_grad()
def restore_optimiser(trainer: Any, tensors: Mapping[str, Tensor], step: int) -> None:
    """Put back `optimiser_tensors`, and move the schedule to `step`."""
    optimiser, parameters = _stepped(trainer)
    for index, parameter in enumerate(parameters):
        state = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        for name, tensor in (state | ({"master": parameter} if trainer.is_deepspeed_enabled else {})).items():
            (tensor.to_local() if isinstance(tensor, DTensor) else tensor).copy_(tensors[f"{index}.{name}"])
        optimiser.state[parameter] = state | {"step": tensors[f"{index}.step"].to(parameter.device, copy=True)}
    trainer.lr_scheduler.last_epoch = step - 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the schedule moves before the optimiser has
        trainer.lr_scheduler.step()


def _stepped(trainer: Any) -> tuple[Any, list[Tensor]]:
    """Torch's optimiser, and the tensors that it steps: under ZeRO, flat slices of all the weights."""
    if not trainer.is_deepspeed_enabled:
        return trainer.optimizer, [p for group in trainer.optimizer.param_groups for p in group["params"]]
    zero = trainer.model_wrapped.optimizer
    is_stage_3 = hasattr(zero, "fp32_partitioned_groups_flat")
    return zero.optimizer, zero.fp32_partitioned_groups_flat if is_stage_3 else zero.single_partition_of_fp32_groups
