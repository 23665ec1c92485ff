"""Registers the torch.distributed backend "fusecomm"."""

import functools
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from fusecomm import _abi
from fusecomm.torch import _extension

Sharp = Literal["off", "auto", "require"]


@dataclass(frozen=True)
class Options:
    """The `pg_options` of a group. They concern CUDA tensors."""

    sharp: Sharp = "off"
    reproducible: bool = False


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


def register() -> None:
    _extend_monitored_barrier()
    extension = _extension.load()

    def create(group: Any, options: Options | None) -> Any:
        options = options or Options()
        if not isinstance(options, Options):
            raise TypeError(
                f"pg_options must be fusecomm.torch.Options, not {type(options).__name__}"
            )
        in_use = torch.cuda.is_initialized()
        return extension.create(
            group.store,
            group.group_rank,
            group.group_size,
            max(1, int(group.timeout.total_seconds() * 1000)),
            _abi.sharp_mode(options.sharp),
            options.reproducible,
            torch.cuda.current_device() if in_use else -1,
            torch.cuda.device_count() > 0,
        )

    devices = ["cpu", "cuda"] if torch.backends.cuda.is_built() else ["cpu"]
    dist.Backend.register_backend("fusecomm", create, extended_api=True, devices=devices)
