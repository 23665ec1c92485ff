"""For accelerate and the transformers Trainer. Importing this lets them take the backend's name."""

import functools
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, PartialState

from fusecomm.torch.data_parallel import DataParallel

_choose_backend = PartialState._prepare_backend


@functools.wraps(_choose_backend)
def _keep_our_name(
    state: Any, cpu: bool = False, sagemaker_dp: bool = False, backend: str | None = None
) -> Any:
    """On CPUs accelerate refuses all but Gloo and MPI."""
    chosen, kind = _choose_backend(state, cpu, sagemaker_dp, backend)
    return "fusecomm" if backend == "fusecomm" and chosen == "gloo" else chosen, kind


PartialState._prepare_backend = _keep_our_name


def use_data_parallel(accelerator: Accelerator, **options: Any) -> None:
    """Its prepare() then wraps models in DataParallel(**options), where it would use DDP."""
    if accelerator.distributed_type == DistributedType.NO:
        return
    if accelerator.distributed_type not in (DistributedType.MULTI_CPU, DistributedType.MULTI_GPU):
        raise ValueError(
            f"DataParallel takes the place of DDP, not of {accelerator.distributed_type}"
        )
    prepare = accelerator.prepare_model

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
        return DataParallel(model, **options)

    accelerator.prepare_model = prepare_model
