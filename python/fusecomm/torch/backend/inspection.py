"""Looking into the communicator behind a process group or a model."""

from typing import Protocol, runtime_checkable

import torch.distributed as dist

from fusecomm import _C
from fusecomm.inspection import Inspectable
from fusecomm.torch.backend.communicator import Group, native_of, process_group_of


@runtime_checkable
class Communicating(Protocol):
    def communicator(self) -> Inspectable: ...


class _OfProcessGroup(Inspectable):
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if group is None or native_of(group) is None:
            raise ValueError("the group's backend is not fusecomm")
        self._group = group

    @property
    def native(self) -> _C.Comm | None:  # type: ignore[override]
        return native_of(self._group)


def inspect(target: Group | Communicating = None) -> Inspectable:
    """Returns an object with the last_calls(), counters() and sharp_status() of a group.

    Args:
        target: A process group, a mesh of one dimension, a Grid's group or a DataParallel. By
            default, the default process group.

    Raises:
        ValueError: The process group's backend is not fusecomm.
    """
    if isinstance(target, Communicating):
        return target.communicator()
    return target if isinstance(target, Inspectable) else _OfProcessGroup(process_group_of(target))
