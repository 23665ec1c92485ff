"""Checks before every optimizer's step, from the moment that something needs them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fusecomm import _C
from fusecomm.torch import _compat
from fusecomm.torch.backend import gpu
from fusecomm.torch.backend.tensors import tensor_at

# It gets the optimizer and its closure's loss, if any, and returns the loss to go on with.
Check = Callable[[torch.optim.Optimizer, Any], Any]
_checks: dict[Check, None] = {}
_AS_GIVEN = "_found_inf_as_given"


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _gate_on_gpu(optimizer: Any) -> None:
    """An aborted collective lets its stream go on, with garbage. A fused optimizer skips its step
    on a flag, as it does for GradScaler; any other has to wait for the stream."""
    stepping = (p.device for p in parameters_of(optimizer) if p.grad is not None)
    device = next((each for each in stepping if each.type == gpu.TYPE), None)
    if device is None or not (flag := _C.gpu_check(device.index)):
        return
    if all(group.get("fused") for group in optimizer.param_groups):
        failed = tensor_at(flag, 1, torch.float32, device, None)[0]
        given = vars(optimizer).get("found_inf")
        vars(optimizer).setdefault(_AS_GIVEN, given)
        optimizer.found_inf = failed.clone() if given is None else failed.maximum(given.to(device))
    elif not gpu.runtime.is_current_stream_capturing():
        gpu.check(device)


@_compat.not_compiled
def _run_checks(optimizer: torch.optim.Optimizer, loss: Any = None) -> Any:
    for check in _checks:
        loss = check(optimizer, loss)
    if gpu.IS_BUILT:
        _gate_on_gpu(optimizer)
    return loss


def _before_step(
    optimizer: torch.optim.Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if getattr(optimizer, "checks_own_steps", False):
        return None
    closure = arguments[1] if len(arguments) > 1 else keywords.get("closure")
    if not callable(closure):
        _run_checks(optimizer)
        return None

    def checked() -> Any:
        return _run_checks(optimizer, closure())

    if len(arguments) > 1:
        return (arguments[0], checked, *arguments[2:]), keywords
    return arguments, keywords | {"closure": checked}


@_compat.not_compiled
def _after_step(optimizer: Any, *_: object) -> None:
    if _AS_GIVEN in vars(optimizer):
        optimizer.found_inf = vars(optimizer).pop(_AS_GIVEN)
        if optimizer.found_inf is None:
            del optimizer.found_inf


@functools.cache
def install() -> None:
    """From now on, no optimizer steps on what a failed collective has left on a GPU."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def add(check: Check) -> None:
    """It runs once the gradients are there, so after a closure, and before the GPU is checked."""
    install()
    _checks[check] = None
