"""Errors that are both the library's and PyTorch's."""

import torch.distributed as dist

from fusecomm import _C, errors


class Error(errors.Error, dist.DistBackendError):
    """Scripts may catch it as either."""


_C.set_error_type(Error)


def refusal(message: str) -> Error:
    return Error(message, "invalid argument")
