"""Fast, reproducible communication for distributed training. See also fusecomm.torch."""

import importlib
from typing import TYPE_CHECKING, Any

from fusecomm import _library  # noqa: F401

# isort: split
from fusecomm import _C
from fusecomm.arithmetic import Batch, grid_ranks, solve_batch
from fusecomm.errors import Error

if TYPE_CHECKING:
    from fusecomm.communicator import Communicator, Request, Sync

__all__ = ["Batch", "Communicator", "Error", "Request", "Sync", "grid_ranks", "solve_batch"]
__version__: str = _C.version()


def __getattr__(name: str) -> Any:
    """Only these need NumPy."""
    if name in ("Communicator", "Request", "Sync"):
        return getattr(importlib.import_module("fusecomm.communicator"), name)
    raise AttributeError(f"module 'fusecomm' has no attribute {name!r}")
