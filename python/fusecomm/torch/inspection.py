"""Looking into the communicator behind a process group or a model."""

from ctypes import c_void_p
from typing import Any

from fusecomm._inspection import Inspectable
from fusecomm.torch.communicator import Communicator, Group, process_group_of
from fusecomm.torch.data_parallel import DataParallel


class _OfProcessGroup(Inspectable):
    def __init__(self, group: Any) -> None:
        backends = (group._get_backend(device) for device in group._device_types)
        self._backend = next((each for each in backends if hasattr(each, "communicator")), None)
        if self._backend is None:
            raise ValueError("the group's backend is not fusecomm")

    @property
    def _as_parameter_(self) -> c_void_p:  # type: ignore[override]
        assert self._backend is not None
        return c_void_p(self._backend.communicator)


def inspect(target: Group | DataParallel = None) -> Inspectable:
    """Its last_calls(), counters() and sharp_status(). By default, those of the default group."""
    if isinstance(target, DataParallel):
        return target._reducer.comm
    return target if isinstance(target, Communicator) else _OfProcessGroup(process_group_of(target))
