"""What a rank does under Join once its inputs have run out: it follows what others announce."""

import itertools
from collections.abc import Container
from typing import Any

import torch
from torch.distributed.algorithms.join import JoinHook

from fusecomm.torch import _compat
from fusecomm.torch.backend.communicator import TensorCommunicator
from fusecomm.torch.backend.errors import refusal
from fusecomm.torch.backend.step_hooks import parameters_of
from fusecomm.torch.data_parallel.catch_up import catch_up, settings_of, update_settings
from fusecomm.torch.data_parallel.join import Event, exchange, members

_numbers = itertools.count()


class Follower(JoinHook):
    """For a model, or with no work of its own for an optimizer that comes first."""

    def __init__(self, member: Any, divides_by_all: bool | None) -> None:
        self._member, self._is_model = member, divides_by_all is not None
        if member.reducer.buckets.sharding:
            raise refusal("Join needs whole gradients; leave reduce_scatter=True out")
        number = next(_numbers)
        members[number] = member
        if divides_by_all is not None:
            member.reducer.join.number = number
            member.reducer.join.divides_by_all = divides_by_all

    def main_hook(self) -> None:
        if not _compat.join_config(self._member).is_first_joinable:
            return
        root, _, number, event, detail = exchange(self._member, -1, 1, -1, -1, -1)
        reducer = members[number].reducer
        if event == Event.BUFFERS:
            reducer.share_buffers(root)
        elif event == Event.CHECK:
            if any(reducer.share_gradient_flags(False, False)):
                raise refusal("under Join, each step needs a backward pass outside no_sync()")
        elif event == Event.SPARSE:
            list(reducer.buckets.gradients.values())[detail].sparsity.restore(reducer.comm)
        elif event == Event.LOCAL_NORM:
            reducer.comm.total(0, "local gradients")
        elif event == Event.STEP:
            list(reducer.join.optimizers)[detail].follow_step(root)
        else:
            reducer.module.zero_grad()
            reducer.buckets.refresh()
            reducer.tokens = 0 if detail or not reducer.join.divides_by_all else None
            reducer.begin()
            reducer.end(joined_root=root)

    def post_hook(self, is_last_joiner: bool) -> None:
        """Ranks that joined early get the state of one that did not."""
        if not self._is_model:
            return
        reducer = self._member.reducer
        root, has_early = exchange(
            self._member, reducer.comm.rank if is_last_joiner else -1, not is_last_joiner
        )
        reducer.drift.reset()
        if has_early:
            reducer.comm.broadcast(reducer.replicated.tensors(), root)
            catch_up(reducer, root, is_behind=not is_last_joiner)
        for parameter in reducer.module.parameters() if not is_last_joiner else ():
            parameter.grad = None


def share_step(
    comm: TensorCommunicator,
    optimizer: torch.optim.Optimizer,
    root: int,
    local: Container[torch.Tensor],
) -> None:
    """Ranks that have joined run no scheduler and no clipping, but must step their shards alike."""
    parameters = [each for each in parameters_of(optimizer) if each not in local]
    own = settings_of(optimizer), [parameter.grad is not None for parameter in parameters]
    settings, present = comm.all_gather(own if comm.rank == root else None)[root]
    update_settings(optimizer, settings)
    for parameter, exists in zip(parameters, present, strict=True):
        if exists != (parameter.grad is not None):
            parameter.grad = torch.empty_like(parameter) if exists else None
    comm.broadcast([p.grad for p in parameters if p.grad is not None], root)
