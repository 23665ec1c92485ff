"""Repairs PyTorch's process groups in place, since a script that goes on still holds them."""

import weakref
from typing import Any

import torch.distributed as dist

from fusecomm import _C
from fusecomm.torch import _compat
from fusecomm.torch.backend import gpu, origin
from fusecomm.torch.recovery.job import Job


def _our_backends(group: dist.ProcessGroup) -> list[Any]:
    backends = (each for each in _compat.backends_of(group) if hasattr(each, "reconnect"))
    return list({id(each): each for each in backends}.values())


def abort_all() -> None:
    for group in _compat.process_groups():
        for backend in _our_backends(group):
            backend.abort()


class ProcessGroups:
    def __init__(self) -> None:
        self._originals = list(range(dist.get_world_size()))  # By the ranks that PyTorch knows.
        # The original numbers of all members, the lost ones too, whose replacements come back in.
        self._members: weakref.WeakKeyDictionary[dist.ProcessGroup, list[int]] = (
            weakref.WeakKeyDictionary()
        )

    def repair(self, job: Job) -> None:
        """Collective. A group that one of its members lacks, as a new rank may, stays broken."""
        groups = {each.group_name: each for each in _compat.process_groups() if _our_backends(each)}
        for group in groups.values():
            if group not in self._members:
                ranks = _compat.global_ranks_of(group) or []
                self._members[group] = [self._originals[rank] for rank in ranks]
        offers = job.comm.all_gather({name: self._members[each] for name, each in groups.items()})
        self._originals = job.comm.native.original_ranks()
        rank_of = {original: rank for rank, original in enumerate(self._originals)}
        origin.current = job
        for name, group in sorted(groups.items()):
            ranks = [rank_of[each] for each in self._members[group] if each in rank_of]
            if group is dist.group.WORLD:
                ranks = list(range(job.comm.size))
            elif job.comm.rank not in ranks or any(
                offers[rank].get(name) != self._members[group] for rank in ranks
            ):
                continue
            ordinal = gpu.runtime.current_device() if gpu.runtime.is_initialized() else None
            for backend in _our_backends(group):
                timeout = _compat.timeout_of(backend.options).total_seconds()
                comm = job.create_group(
                    ranks, timeout, ordinal, _C.Sharp.OFF, backend.options.is_reproducible
                )
                backend.reconnect(group, comm.release())
            _compat.set_global_ranks(group, ranks)
