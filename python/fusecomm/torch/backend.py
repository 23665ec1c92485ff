"""Registers the torch.distributed backend "fusecomm"."""

from dataclasses import dataclass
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


def register() -> None:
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
