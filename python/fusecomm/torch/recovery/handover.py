"""Gives a rank that is new, or a step behind, the state of one that is not."""

import pickle
from collections.abc import Sequence
from typing import Any

import torch

from fusecomm.torch.backend.communicator import deserialised, serialised
from fusecomm.torch.backend.errors import refusal
from fusecomm.torch.data_parallel.checkpointing import error_feedback_left_alone
from fusecomm.torch.data_parallel.reducer import Reducer
from fusecomm.torch.optim.sharded_optimizer import ShardedOptimizer


def optimizers_among(registered: Sequence[Any]) -> list[torch.optim.Optimizer]:
    return [each for each in registered if isinstance(each, torch.optim.Optimizer)]


def check(module: torch.nn.Module, registered: Sequence[Any]) -> None:
    """So that what could not be handed over is known before a rank has died."""
    optimizers, parameters = optimizers_among(registered), set(module.parameters())
    for each in optimizers:
        inner = each.partition.inner if isinstance(each, ShardedOptimizer) else each
        if isinstance(inner, torch.optim.LBFGS):
            raise refusal("survive=True cannot drop a step of LBFGS halfway")
        if any(p not in parameters for group in each.param_groups for p in group["params"]):
            raise refusal(
                "with survive=True, all that is trained must be in the one wrapped module"
            )
    for each in registered:
        name = type(each).__name__
        if not hasattr(each, "state_dict") or not hasattr(each, "load_state_dict"):
            raise TypeError(
                f"{name} needs state_dict() and load_state_dict() to be given to steps()"
            )
        try:
            if each not in optimizers and not isinstance(each, torch.nn.Module):
                deserialised(serialised(each.state_dict()).getvalue())
        except (pickle.PickleError, AttributeError) as error:
            raise TypeError(
                f"the state of {name} must be tensors and plain Python types"
            ) from error


def describe(each: Any) -> object:
    """What a new rank must have alike, so that it is refused before it can harm the job."""
    if isinstance(each, ShardedOptimizer):
        return type(each.partition.inner).__name__, each.partition.policy
    return type(each).__name__


def _state_of(each: Any) -> Any:
    """A sharded optimizer's own state comes from all ranks, when it is sharded anew."""
    if isinstance(each, ShardedOptimizer):
        return each.partition.own_state()["param_groups"]
    return each.state_dict()


def _load(each: Any, state: Any) -> None:
    if not isinstance(each, ShardedOptimizer):
        return each.load_state_dict(state)  # type: ignore[no-any-return]
    for group, theirs in zip(each.param_groups, state, strict=True):
        group.update(theirs | {"params": group["params"]})


@error_feedback_left_alone()
def copy_state(
    reducer: Reducer, registered: Sequence[Any], source: int, wanted: bool, is_new: bool
) -> None:
    """Collective. Nothing is overwritten before all of it has arrived."""
    comm, module = reducer.comm, reducer.module
    own = None
    if comm.rank == source:
        trainable = [parameter.requires_grad for parameter in module.parameters()]
        own = trainable, module.state_dict(), list(map(_state_of, registered))
    encoded = serialised(own).getbuffer()
    (size,) = comm.maximum([len(encoded) if own else 0], "the size of the state")
    encoded = encoded if own else memoryview(bytearray(size))
    comm.broadcast([torch.frombuffer(encoded, dtype=torch.uint8)], source)
    if not wanted:
        return
    trainable, weights, states = deserialised(encoded)
    own_weights = module.state_dict()  # For its metadata, which has the layers' versions.
    shared = set(map(id, reducer.replicated.buffers()))
    local = {
        n for n, each in module.named_buffers(remove_duplicate=False) if id(each) not in shared
    }
    own_weights.update(
        {name: each for name, each in weights.items() if is_new or name not in local}
    )
    module.load_state_dict(own_weights)
    for parameter, is_trainable in zip(module.parameters(), trainable, strict=True):
        parameter.requires_grad_(is_trainable)
    for each, state in zip(registered, states, strict=True):
        _load(each, state)
