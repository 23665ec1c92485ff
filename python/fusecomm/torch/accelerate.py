"""For accelerate and the transformers Trainer. Importing this lets them take the backend's name."""

from typing import Any

import torch
from accelerate import Accelerator, DistributedType, PartialState

from fusecomm.torch import DataParallel, _compat
from fusecomm.torch.data_parallel.checkpointing import consolidated

_compat.let_accelerate_take_our_name(PartialState)
# The Trainer resumes onto accelerate's device "cpu:0", which torch.load() does not know.
torch.serialization.register_package(
    99, lambda _: None, lambda storage, place: storage if place.startswith("cpu:") else None
)


def use_data_parallel(accelerator: Accelerator, **options: Any) -> None:
    """Makes an Accelerator's prepare() wrap models in DataParallel, where it would use DDP.

    In a job of one process it does nothing.

    Args:
        accelerator: The Accelerator, such as a Trainer's `accelerator`.
        **options: The keyword arguments of DataParallel.

    Raises:
        ValueError: The Accelerator is set up for something other than DDP, such as FSDP.
    """
    if accelerator.distributed_type == DistributedType.NO:
        return
    if accelerator.distributed_type not in (DistributedType.MULTI_CPU, DistributedType.MULTI_GPU):
        raise ValueError(
            f"DataParallel takes the place of DDP, not of {accelerator.distributed_type}"
        )
    prepare, save = accelerator.prepare_model, accelerator.save_state

    def prepare_model(
        model: torch.nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> torch.nn.Module:
        model = prepare(model, device_placement, evaluation_mode=True)
        if (
            evaluation_mode
            or isinstance(model, DataParallel)
            or not any(p.requires_grad for p in model.parameters())
        ):
            return model
        # The Trainer sets this handler only now, from its own arguments.
        shares = getattr(accelerator.ddp_handler, "broadcast_buffers", None) is not False
        return DataParallel(model, **{"broadcast_buffers": shares} | options)

    def save_state(*arguments: Any, **keywords: Any) -> Any:
        with consolidated(*_compat.optimizers_of(accelerator)):
            return save(*arguments, **keywords)

    accelerator.prepare_model, accelerator.save_state = prepare_model, save_state
