"""Patches of PyTorch's process groups, wrappers and clipping."""

import functools
import math
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fusecomm.torch._compat.lookup import find, once_imported, unless_renamed
from fusecomm.torch._compat.names import not_compiled

_CPU = torch.device("cpu")


def _allocates_for(group: Any, device_type: str) -> bool:
    if device_type != "cpu" or _CPU not in getattr(group, "_device_types", ()):
        return False
    return hasattr(group._get_backend(_CPU), "communicator")


def _asking_ddp(method: Callable[..., Any], makes_buckets: Callable[[Any], bool]) -> Any:
    # DDP reads it whenever it makes buckets. Left set, it would change other backends too.
    variable = "DDP_DISABLE_COMM_MEM"

    @functools.wraps(method)
    def asking(ddp: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if (
            not makes_buckets(ddp)
            or variable in os.environ
            or not _allocates_for(ddp.process_group, ddp.device_type)
        ):
            return method(ddp, *arguments, **keywords)
        os.environ[variable] = "0"
        try:
            return method(ddp, *arguments, **keywords)
        finally:
            os.environ.pop(variable, None)

    return asking


def _may_rebuild(ddp: Any) -> bool:
    will = ddp.static_graph or not ddp.find_unused_parameters
    has = getattr(ddp, "_has_rebuilt_buckets", True)
    return will and not has and not torch.compiler.is_compiling()


@unless_renamed()
def _patch_fsdp_allocation() -> None:
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group

    groups: Any = _fsdp_param_group.FSDPParamGroup
    lazy_init, choose = groups.lazy_init, groups.set_allocate_memory_from_process_group
    defaults = _fsdp_collectives.DefaultAllGather, _fsdp_collectives.DefaultReduceScatter

    @functools.wraps(choose)
    def noting_choice(self: Any, enable: bool) -> None:
        self._user_chose_memory = True
        choose(self, enable)

    @functools.wraps(lazy_init)
    def asking(self: Any) -> None:
        lazy_init(self)
        with unless_renamed():
            if (
                (type(self._all_gather_comm), type(self._reduce_scatter_comm)) == defaults
                and not hasattr(self, "_user_chose_memory")
                and _allocates_for(self.mesh_info.shard_process_group, self.device.type)
            ):
                choose(self, True)

    groups.lazy_init, groups.set_allocate_memory_from_process_group = asking, noting_choice


@functools.cache
def allocate_from_our_groups() -> None:
    """Has DDP and FSDP2 take their buffers from the backend, whose memory is reduced in place.

    Both can, but only on request. The request is made for CPU models on this backend alone, and not
    where the user has decided.
    """
    once_imported("torch.distributed.fsdp", _patch_fsdp_allocation)
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    with unless_renamed():
        ddp._ddp_init_helper = _asking_ddp(ddp._ddp_init_helper, lambda _: True)
        ddp._pre_forward = _asking_ddp(ddp._pre_forward, _may_rebuild)


@functools.cache
def allow_monitored_barrier() -> None:
    """Before 2.14, PyTorch refuses it for every backend but Gloo."""
    if torch.__version__ >= "2.14.0.dev0":
        return
    original = dist.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(
        group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
    ) -> None:
        if dist.get_rank(group) < 0 or dist.get_backend(group) != "fusecomm":
            return original(group, timeout, wait_all_ranks)  # type: ignore[no-any-return]
        if not isinstance(timeout, timedelta):
            timeout = timedelta(seconds=timeout or 0)
        group = group or dist.group.WORLD
        group.monitored_barrier(timeout, wait_all_ranks)

    dist.monitored_barrier = monitored_barrier


Place = tuple[dist.Store, int, int]  # With a rank and a size.


def take_over_start_up(
    known_place: Callable[[int, int], Place | None],
    on_default_group: Callable[[Place, str, timedelta], Place],
) -> Callable[[], None]:
    """init_process_group() has no rendezvous if there is a `known_place`, which gets its rank and
    size. It then makes its group where `on_default_group` says. Returns what undoes this."""
    c10d: Any = dist.distributed_c10d
    rendezvous, create = c10d.rendezvous, c10d._new_process_group_helper

    def meeting(url: str, rank: int = -1, size: int = -1, **named: Any) -> Any:
        place = known_place(rank, size)
        return rendezvous(url, rank, size, **named) if place is None else iter([place])

    def creating(
        size: int, rank: int, ranks: Any, backend: str, store: Any, *rest: Any, **named: Any
    ) -> Any:
        if not dist.is_initialized():
            store, rank, size = on_default_group((store, rank, size), backend, named["timeout"])
        return create(size, rank, ranks, backend, store, *rest, **named)

    def undo() -> None:
        c10d.rendezvous, c10d._new_process_group_helper = rendezvous, create

    c10d.rendezvous, c10d._new_process_group_helper = meeting, creating
    return undo


def around_all_reduce(
    wrapper: Callable[[dist.ProcessGroup, torch.Tensor, bool, Callable[[], Any]], Any],
) -> Callable[[], None]:
    """`wrapper` gets the group, the tensor, whether the call is asynchronous, and what starts it.
    Returns what undoes this."""
    kind: Any = dist.ProcessGroup
    original = vars(kind)["allreduce"]

    def allreduce(group: Any, *arguments: Any, **keywords: Any) -> Any:
        start = functools.partial(original.__get__(group), *arguments, **keywords)
        match arguments:
            case [tensor], dist.AllreduceOptions() as options:  # As all_reduce() calls it.
                return wrapper(group, tensor, options.asyncOp, start)
        return start()

    def undo() -> None:
        if vars(kind)["allreduce"] is allreduce:
            kind.allreduce = original

    kind.allreduce = allreduce
    return undo


def replace_gloo_class(create: Callable[..., Any], is_replacement: Callable[[Any], bool]) -> None:
    """Every release makes its Gloo groups, as some programs do, by calling ProcessGroupGloo."""
    modules = dist, dist.distributed_c10d, torch._C._distributed_c10d
    original: Any = dist.distributed_c10d.ProcessGroupGloo

    class Replacing(type(original)):  # type: ignore[misc]
        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            return create(*arguments, **keywords)

        def __instancecheck__(cls, instance: object) -> bool:
            return is_replacement(instance) or isinstance(instance, original)

    replacement = Replacing(original.__name__, (original,), {"__module__": original.__module__})
    for module in modules:
        module.ProcessGroupGloo = replacement  # type: ignore[attr-defined]


def override_norm_for_clipping(norm_of: Callable[[Any, float], torch.Tensor | None]) -> None:
    """clip_grad_norm_() asks `norm_of` first, however it is imported. get_total_norm() does not."""
    original = find("nn.utils.clip_grad._get_total_norm")
    original([])  # Without it, clipping would be wrong.

    @functools.wraps(original)
    def get_total_norm(
        tensors: Any,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        *rest: Any,
        **named: Any,
    ) -> Any:
        norm = ask(tensors, float(norm_type)) if isinstance(tensors, list) else None
        if norm is None:
            return original(tensors, norm_type, error_if_nonfinite, *rest, **named)
        return original([norm], math.inf, error_if_nonfinite)

    ask = not_compiled(norm_of)
    torch.nn.utils.clip_grad._get_total_norm = get_total_norm
