"""The torch.distributed backend "fusecomm". Its C++ is in csrc/."""

import atexit
import copy
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, get_args

import torch.distributed as dist

from fusecomm import _C, _closing, _log
from fusecomm.torch import _compat
from fusecomm.torch.backend import errors, extension, gpu, origin, step_hooks  # noqa: F401

Sharp = Literal["off", "auto", "require"]
_NativeOptions: Any = extension.load().Options
# Groups that are never destroyed end with the interpreter, when they can no longer ask.
atexit.register(lambda: extension.load().fix_patience(_closing.patience()))


def sharp_mode(name: str) -> _C.Sharp:
    if name not in get_args(Sharp):
        raise ValueError(f"sharp is {name!r}; it must be one of {', '.join(get_args(Sharp))}")
    return _C.Sharp[name.upper()]


@dataclass(frozen=True)
class _Choices:
    sharp: Sharp = "off"
    reproducible: bool = False


# Only the choices are frozen: PyTorch writes the group's name and timeout into its options.
class Options(_Choices, _NativeOptions):  # type: ignore[misc]
    """The `pg_options` of init_process_group() or new_group(). They concern only CUDA tensors.

    Args:
        sharp: Whether to reduce in the InfiniBand switch. "auto" asks for that and does without if
            need be, and "require" fails unless it happens.
        reproducible: Reductions keep a fixed order, as they always do on CPUs. This excludes SHARP.
    """

    def __init__(self, sharp: Sharp = "off", reproducible: bool = False) -> None:
        _NativeOptions.__init__(self, sharp_mode(sharp), reproducible)
        _Choices.__init__(self, sharp, reproducible)

    def __reduce__(self) -> tuple[Any, ...]:
        return Options, (self.sharp, self.reproducible), _compat.state_with_timeout(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Options":
        return copy.copy(self)


def create_comm(
    store: dist.Store,
    rank: int,
    size: int,
    timeout: float,
    gpu: int | None,
    sharp: _C.Sharp,
    reproducible: bool = False,
    global_ranks: list[int] | None = None,
) -> _C.Comm:
    """Collective."""
    if origin.current is not None and global_ranks is not None:
        return origin.current.create_group(global_ranks, timeout, gpu, sharp, reproducible)
    # PyTorch's new_subgroups() gives groups of one rank the same name, and so the same keys.
    store = dist.HashStore() if size == 1 else store
    return _C.Comm.create(timeout, _log.descriptor(), store, rank, size, gpu, sharp, reproducible)


def create_backend(
    name: str,
    store: dist.Store,
    rank: int,
    size: int,
    timeout: timedelta,
    options: Any = None,
    global_ranks: list[int] | None = None,
) -> Any:
    """Collective. Under another name than its own, it stages CUDA tensors through the host."""
    _compat.allocate_from_our_groups()
    uses_gpu = name == "fusecomm" and gpu.runtime.device_count() > 0
    if uses_gpu:
        step_hooks.install()
    options = options if isinstance(options, _NativeOptions) else Options()
    timeout = max(timeout, timedelta(milliseconds=1))
    comm = create_comm(
        store,
        rank,
        size,
        timeout.total_seconds(),
        gpu.runtime.current_device() if gpu.runtime.is_initialized() else None,
        _C.Sharp(options.sharp_mode),
        options.is_reproducible,
        global_ranks,
    )
    return extension.load().Backend(
        name, comm.release(), rank, size, timeout, options.is_reproducible, uses_gpu
    )


def _create(group: Any, options: Any) -> Any:
    if options is not None and not _compat.is_backend_options(options):
        raise TypeError(f"pg_options must be fusecomm.torch.Options, not {type(options).__name__}")
    _compat.allow_monitored_barrier()
    ranks = list(group.global_ranks_in_group or range(group.group_size))
    return create_backend(
        "fusecomm", group.store, group.group_rank, group.group_size, group.timeout, options, ranks
    )


def register() -> None:
    """From 2.14 on, PyTorch calls it through an entry point when it meets the name."""
    if gpu.IS_BUILT:
        _C.offer_profiler()  # PyTorch's own NCCL backend may start first.
    devices = ["cpu", gpu.TYPE] if gpu.IS_BUILT else ["cpu"]
    dist.Backend.register_backend("fusecomm", _create, extended_api=True, devices=devices)
