"""With FUSECOMM_REPLACE_GLOO=1, every group that asks for Gloo is ours, under Gloo's name."""

import functools
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from fusecomm.torch import _compat
from fusecomm.torch.backend import create_backend, extension


def _create(
    store: dist.Store,
    rank: int,
    size: int,
    timeout: Any = dist.constants.default_pg_timeout,
    enable_reconfigure: bool = False,
    options: Any = None,
) -> Any:
    """Takes the arguments of ProcessGroupGloo, whose fourth may be its options too."""
    if enable_reconfigure:
        raise ValueError("enable_reconfigure needs Gloo itself; unset FUSECOMM_REPLACE_GLOO")
    if options is not None or not isinstance(timeout, timedelta):
        timeout = _compat.timeout_of(options or timeout)
    return create_backend("gloo", store, rank, size, timeout)


@functools.cache
def replace() -> None:
    ours = extension.load().Backend
    _compat.replace_gloo_class(_create, lambda each: type(each) is ours and each.name() == "gloo")
