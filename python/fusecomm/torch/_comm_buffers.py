"""Has DDP and FSDP2 take their buffers from the backend, whose memory is reduced in place.

Both can, but only on request. The request is made here, for CPU models on this backend alone, and
not where the user has decided.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.nn.parallel import DistributedDataParallel

# DDP reads it whenever it makes buckets. Left set, it would change other backends too.
_VARIABLE = "DDP_DISABLE_COMM_MEM"


def _is_ours(group: Any, device_type: str) -> bool:
    if device_type != "cpu" or torch.device("cpu") not in getattr(group, "_device_types", ()):
        return False
    return hasattr(group._get_backend(torch.device("cpu")), "communicator")


def _asking_ddp(method: Callable[..., Any], makes_buckets: Callable[[Any], bool]) -> Any:
    @functools.wraps(method)
    def asking(ddp: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if (
            not makes_buckets(ddp)
            or _VARIABLE in os.environ
            or not _is_ours(ddp.process_group, ddp.device_type)
        ):
            return method(ddp, *arguments, **keywords)
        os.environ[_VARIABLE] = "0"
        try:
            return method(ddp, *arguments, **keywords)
        finally:
            os.environ.pop(_VARIABLE, None)

    return asking


def _may_rebuild(ddp: Any) -> bool:
    will = ddp.static_graph or not ddp.find_unused_parameters
    return will and not ddp._has_rebuilt_buckets and not torch.compiler.is_compiling()


def _ask_fsdp() -> None:
    groups: Any = FSDPParamGroup
    lazy_init, choose = (
        groups.lazy_init,
        groups.set_allocate_memory_from_process_group,
    )
    defaults = _fsdp_collectives.DefaultAllGather, _fsdp_collectives.DefaultReduceScatter

    @functools.wraps(choose)
    def noting_choice(self: Any, enable: bool) -> None:
        self._user_chose_memory = True
        choose(self, enable)

    @functools.wraps(lazy_init)
    def asking(self: Any) -> None:
        lazy_init(self)
        is_default = (type(self._all_gather_comm), type(self._reduce_scatter_comm)) == defaults
        group = getattr(self.mesh_info, "shard_process_group", None)
        if (
            is_default
            and not hasattr(self, "_user_chose_memory")
            and _is_ours(group, self.device.type)
        ):
            choose(self, True)

    groups.lazy_init, groups.set_allocate_memory_from_process_group = asking, noting_choice


def install() -> None:
    ddp: Any = DistributedDataParallel
    ddp._ddp_init_helper = _asking_ddp(ddp._ddp_init_helper, lambda _: True)
    ddp._pre_forward = _asking_ddp(ddp._pre_forward, _may_rebuild)
    _ask_fsdp()
