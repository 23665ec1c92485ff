"""Who made a step's gradients infinite or NaN."""

from collections.abc import Sequence
from typing import NamedTuple

from fusecomm import _C


class NonFinite(NamedTuple):
    """Where a step's infinity or NaN came from.

    Attributes:
        rank: The lowest rank whose gradients were not finite. It is None if every rank's were
            finite, and their sum overflowed.
        name: The first such tensor that the backward pass reaches.
        message: The finding as text, which also names any other such ranks.
    """

    rank: int | None
    name: str
    message: str


def of_last_step(sync: _C.Sync, names: Sequence[str]) -> NonFinite | None:
    if (last := sync.non_finite()) is None:
        return None
    rank, tensor, message = last
    return NonFinite(rank if rank >= 0 else None, names[tensor], message)
