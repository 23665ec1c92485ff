"""Uneven inputs under torch.distributed.algorithms.Join.

A rank that has data announces each thing that needs the others, and those that have joined follow.
"""

import enum
import itertools
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.distributed.algorithms.join import Join, JoinHook

from fusecomm.torch._errors import refusal

if TYPE_CHECKING:
    from fusecomm.torch._reducer import Reducer


class Event(enum.IntEnum):
    BUFFERS = 0
    AVERAGE = 1
    AGREE = 2
    STEP = 3


class Announcement(NamedTuple):
    root: int = 0  # A rank that has not joined.
    has_joined: bool = False  # Whether any has.


_numbers = itertools.count()
# What the latest Joins hold, numbered alike on all ranks.
_members: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def _exchange(leader: Any, *values: int) -> list[int]:
    return list(leader._reducer.comm._maximum(values, "Join"))


class Membership:
    """A model's part in a Join."""

    def __init__(self) -> None:
        self.number: int | None = None
        self.divides_by_all = True
        self.optimizers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()

    def announce(self, reducer: "Reducer", event: Event, detail: int = 0) -> Announcement:
        if self.number is None or not _members[self.number]._join_config.enable:
            return Announcement()
        earlier = (each for number, each in sorted(_members.items())[::-1] if number <= self.number)
        leader = next((each for each in earlier if each._join_config.is_first_joinable), None)
        if leader is None:
            raise refusal("give Join a fusecomm DataParallel as its first member")
        Join.notify_join_context(leader)
        root, has_joined, *_ = _exchange(leader, reducer.comm.rank, 0, self.number, event, detail)
        return Announcement(root, bool(has_joined))


class Follower(JoinHook):
    """For a model, or with no work of its own for an optimizer that comes first."""

    def __init__(self, member: Any, divides_by_all: bool | None) -> None:
        self._member, self._is_model = member, divides_by_all is not None
        if member._reducer.buckets.scattering:
            raise refusal("Join needs whole gradients; leave reduce_scatter=True out")
        number = next(_numbers)
        _members[number] = member
        if divides_by_all is not None:
            member._reducer.join.number = number
            member._reducer.join.divides_by_all = divides_by_all

    def main_hook(self) -> None:
        if not self._member._join_config.is_first_joinable:
            return
        root, _, number, event, detail = _exchange(self._member, -1, 1, -1, -1, -1)
        reducer = _members[number]._reducer
        if event == Event.BUFFERS:
            reducer.share_buffers(root)
        elif event == Event.AGREE:
            if any(reducer.exchange_doubts(False, False)):
                raise refusal("under Join, each step needs a backward pass outside no_sync()")
        elif event == Event.STEP:
            list(reducer.join.optimizers)[detail]._follow_step(root)
        else:
            reducer.module.zero_grad()
            reducer.buckets.refresh()
            reducer.tokens = 0 if detail or not reducer.join.divides_by_all else None
            reducer.begin()
            reducer.end(joined_root=root)

    def post_hook(self, is_last_joiner: bool) -> None:
        """Plain optimizers have stood still on ranks that joined early, so they get a copy too."""
        if not self._is_model:
            return
        reducer = self._member._reducer
        comm, module = reducer.comm, reducer.module
        plain = [each for each in reducer.stepped if each not in reducer.join.optimizers]
        root, most, least = _exchange(
            self._member, comm.rank if is_last_joiner else -1, len(plain), -len(plain)
        )
        comm.broadcast([*module.parameters(), *module.buffers()], root)
        for optimizer in plain if most == -least else ():
            state = comm.all_gather(optimizer.state_dict() if comm.rank == root else None)[root]
            if comm.rank != root:
                optimizer.load_state_dict(state)
        for parameter in module.parameters() if not is_last_joiner else ():
            parameter.grad = None


def share_step(reducer: "Reducer", optimizer: torch.optim.Optimizer, root: int) -> None:
    """Ranks that have joined run no scheduler and no clipping, but must step their shards alike."""
    groups = optimizer.param_groups
    parameters = [parameter for group in groups for parameter in group["params"]]
    settings = [{key: value for key, value in group.items() if key != "params"} for group in groups]
    own = settings, [parameter.grad is not None for parameter in parameters]
    settings, present = reducer.comm.all_gather(own if reducer.comm.rank == root else None)[root]
    for group, theirs in zip(groups, settings, strict=True):
        group.update(theirs)
    for parameter, exists in zip(parameters, present, strict=True):
        if exists != (parameter.grad is not None):
            parameter.grad = torch.empty_like(parameter) if exists else None
    reducer.comm.broadcast([p.grad for p in parameters if p.grad is not None], root)
