"""Registers the torch.distributed backend "fusecomm"."""

import copy
import functools
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from fusecomm import _abi, _log
from fusecomm.torch import _comm_buffers, _extension, _gpu, _step_guard

Sharp = Literal["off", "auto", "require"]


_NativeOptions: Any = _extension.load().Options


@dataclass(frozen=True)
class _Choices:
    sharp: Sharp = "off"
    reproducible: bool = False


# Only the choices are frozen: PyTorch writes the group's name and timeout into its options.
class Options(_Choices, _NativeOptions):  # type: ignore[misc]
    """The `pg_options` of a group. They concern CUDA tensors."""

    def __init__(self, sharp: Sharp = "off", reproducible: bool = False) -> None:
        _NativeOptions.__init__(self, _abi.sharp_mode(sharp), reproducible)
        _Choices.__init__(self, sharp, reproducible)

    def __reduce__(self) -> tuple[Any, ...]:
        return Options, (self.sharp, self.reproducible), (None, {"_timeout": self._timeout})

    def __deepcopy__(self, memo: dict[int, Any]) -> "Options":
        return copy.copy(self)


def _extend_monitored_barrier() -> None:
    """PyTorch refuses it for every backend but Gloo, though our barrier names the absent."""
    original = dist.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(
        group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
    ) -> None:
        if dist.get_rank(group) < 0 or dist.get_backend(group) != "fusecomm":
            return original(group, timeout, wait_all_ranks)  # type: ignore[no-any-return]
        options = dist.distributed_c10d.BarrierOptions()
        options.device = torch.device("cpu")
        if timeout is not None:
            options.timeout = (
                timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
            )
        (group or dist.distributed_c10d._get_default_group()).barrier(options).wait()

    dist.monitored_barrier = monitored_barrier


def _create(group: Any, options: Any) -> Any:
    if options is not None and not isinstance(options, torch._C._distributed_c10d.Backend.Options):
        raise TypeError(f"pg_options must be fusecomm.torch.Options, not {type(options).__name__}")
    return _extension.load().create(
        group.store,
        group.group_rank,
        group.group_size,
        max(1, int(group.timeout.total_seconds() * 1000)),
        options if isinstance(options, _NativeOptions) else Options(),
        _gpu.runtime.current_device() if _gpu.runtime.is_initialized() else -1,
        _gpu.runtime.device_count() > 0,
        _log.descriptor(),
    )


def register() -> None:
    _extend_monitored_barrier()
    _comm_buffers.install()
    if _gpu.IS_BUILT:
        _abi.api.fusecomm_offer_profiler()  # PyTorch's own NCCL backend may start first.
        _step_guard.install()
    devices = ["cpu", _gpu.TYPE] if _gpu.IS_BUILT else ["cpu"]
    dist.Backend.register_backend("fusecomm", _create, extended_api=True, devices=devices)
