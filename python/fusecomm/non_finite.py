"""Who made a step's gradients infinite or NaN."""

from collections.abc import Sequence
from typing import NamedTuple

from fusecomm import _abi, _binding


class NonFinite(NamedTuple):
    rank: int | None  # None if every rank's gradients were finite, and their sum overflowed.
    name: str
    message: str


def of_last_step(sync: _abi.Handle, names: Sequence[str]) -> NonFinite | None:
    last = _abi.fill(_binding.NonFinite(), "sync_non_finite", sync)
    if not last.found:
        return None
    rank = last.rank if last.rank >= 0 else None
    return NonFinite(rank, names[last.tensor], last.message.decode(errors="replace"))
