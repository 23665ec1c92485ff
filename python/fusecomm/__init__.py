"""Fast, reproducible communication for distributed training. See also fusecomm.torch."""

import importlib
from typing import TYPE_CHECKING, Any

from fusecomm import _abi
from fusecomm._abi import Error
from fusecomm.arithmetic import Batch, grid_ranks, solve_batch

if TYPE_CHECKING:
    from fusecomm.communicator import Communicator, Request, Sync

__all__ = ["Batch", "Communicator", "Error", "Request", "Sync", "grid_ranks", "solve_batch"]
__version__: str = _abi.api.fusecomm_version().decode()


def __getattr__(name: str) -> Any:
    """Only these need NumPy."""
    if name in ("Communicator", "Request", "Sync"):
        return getattr(importlib.import_module("fusecomm.communicator"), name)
    raise AttributeError(f"module 'fusecomm' has no attribute {name!r}")
