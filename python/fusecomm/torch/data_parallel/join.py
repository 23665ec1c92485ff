"""Uneven inputs under torch.distributed.algorithms.Join.

A rank that has data announces each thing that needs the others, and those that have joined follow.
This is the announcing side; join_hook.py has the other.
"""

import enum
import weakref
from typing import Any, NamedTuple

from torch.distributed.algorithms.join import Join

from fusecomm.torch import _compat
from fusecomm.torch.backend.communicator import TensorCommunicator
from fusecomm.torch.backend.errors import refusal


class Event(enum.IntEnum):
    BUFFERS = 0
    AVERAGE = 1
    CHECK = 2
    STEP = 3
    SPARSE = 4
    LOCAL_NORM = 5


class Announcement(NamedTuple):
    root: int = 0  # A rank that has not joined.
    has_joined: bool = False  # Whether any has.


# What the latest Joins hold, numbered alike on all ranks. Each has a `reducer`.
members: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def exchange(leader: Any, *values: int) -> list[int]:
    return list(leader.reducer.comm.maximum(values, "Join"))


class Membership:
    """A model's part in a Join."""

    def __init__(self) -> None:
        self.number: int | None = None
        self.divides_by_all = True
        # Those whose steps are collective. Each has a follow_step(root).
        self.optimizers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()

    def announce(self, comm: TensorCommunicator, event: Event, detail: int = 0) -> Announcement:
        if self.number is None or not _compat.join_config(members[self.number]).enable:
            return Announcement()
        earlier = (each for number, each in sorted(members.items())[::-1] if number <= self.number)
        leader = next(
            (each for each in earlier if _compat.join_config(each).is_first_joinable), None
        )
        if leader is None:
            raise refusal("give Join a fusecomm DataParallel as its first member")
        Join.notify_join_context(leader)
        root, has_joined, *_ = exchange(leader, comm.rank, 0, self.number, event, detail)
        return Announcement(root, bool(has_joined))
