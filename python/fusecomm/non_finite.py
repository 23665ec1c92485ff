"""Who made a step's gradients infinite or NaN."""

from collections.abc import Sequence
from typing import NamedTuple

from fusecomm import _C


class NonFinite(NamedTuple):
    rank: int | None  # None if every rank's gradients were finite, and their sum overflowed.
    name: str
    message: str


def of_last_step(sync: _C.Sync, names: Sequence[str]) -> NonFinite | None:
    if (last := sync.non_finite()) is None:
        return None
    rank, tensor, message = last
    return NonFinite(rank if rank >= 0 else None, names[tensor], message)
