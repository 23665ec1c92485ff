"""Fast, reproducible communication for distributed training. See also fusecomm.torch."""

from fusecomm import _abi
from fusecomm._abi import Error
from fusecomm.arithmetic import Batch, grid_ranks, solve_batch

__all__ = ["Batch", "Error", "grid_ranks", "solve_batch"]
__version__: str = _abi.api.fusecomm_version().decode()
