"""The errors of the training layer."""

import torch.distributed as dist

from fusecomm import _abi


class Error(_abi.Error, dist.DistBackendError):
    """Scripts may catch it as either."""


_abi.error_type = Error


def refusal(message: str) -> Error:
    return Error(message, "invalid argument")
