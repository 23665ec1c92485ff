"""The state of int8's error feedback, in a form that can be saved.

Version 1: {"version": 1, "hosts": H, "residuals": {host: {name: float32[rows, count]}}}. The first
row belongs to the host's partial sum; with over two hosts, a second has that of the sums that it
owns. Each host's first rank has that host's entry.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from fusecomm import _C

VERSION = 1
State = Mapping[str, Any]


class LackingHostError(ValueError):
    pass


def merged(states: Sequence[State]) -> dict[str, Any]:
    if (version := max((each["version"] for each in states), default=0)) > VERSION:
        raise ValueError(f"the error feedback has version {version}, from a later fusecomm")
    residuals = {int(host): named for each in states for host, named in each["residuals"].items()}
    return {
        "version": VERSION,
        "hosts": states[0]["hosts"] if states else 1,
        "residuals": residuals,
    }


class Residuals:
    """Of one sync. It works on NumPy's arrays or PyTorch's, by `zeros` and `address_of`."""

    def __init__(
        self,
        comm: _C.Comm,
        sync: _C.Sync,
        tensors: Mapping[str, tuple[int, int]],
        zeros: Callable[[tuple[int, int]], Any],
        address_of: Callable[[Any], int],
    ) -> None:
        """`tensors` has the index and the count of each that is quantised."""
        self._sync, self._tensors, self._zeros, self._address_of = sync, tensors, zeros, address_of
        self._hosts, self._host = comm.hosts, comm.host
        self._holds = comm.hosts > 1 and comm.local_rank == 0

    def get(self) -> dict[str, Any]:
        own = {}
        for name, (index, count) in self._tensors.items() if self._holds else ():
            rows = self._zeros((2, count))
            self._sync.get_residuals(index, *map(self._address_of, rows))
            own[name] = rows if self._hosts > 2 else rows[:1] + 0
        residuals = {self._host: own} if self._holds else {}
        return {"version": VERSION, "hosts": self._hosts, "residuals": residuals}

    def set(
        self,
        states: Sequence[State],
        only: Collection[str] | None = None,
        skips_resized: bool = False,
    ) -> None:
        """From other hosts than now, what they owed in all is shared out. No state means zeros."""
        state = merged(states)
        tensors = {
            name: each for name, each in self._tensors.items() if only is None or name in only
        }
        if not self._holds or not tensors:
            return
        hosts, saved = state["hosts"], state["residuals"]
        is_same = hosts == self._hosts
        needed = [self._host] if is_same else range(hosts if hosts > 1 else 0)
        if lacking := [host for host in needed if host not in saved]:
            raise LackingHostError(
                f"the error feedback lacks that of host {lacking[0]} of {hosts}; give a list of "
                "all ranks' states"
            )
        found = {
            name: [saved[host][name] for host in needed if name in saved[host]] for name in tensors
        }
        for name, (_, count) in tensors.items():
            if any(each.shape[-1] != count for each in found[name]):
                if not skips_resized:
                    raise ValueError(f"the saved error feedback of '{name}' has another size")
                found[name] = []
        for name, (index, count) in tensors.items():
            rows = self._zeros((2, count))
            for each in found[name]:
                if is_same:
                    rows[: len(each)] = each
                else:
                    rows[0] += each.sum(0) / self._hosts
            self._sync.set_residuals(index, *map(self._address_of, rows))
