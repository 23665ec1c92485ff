"""Where a gradient or a parameter lies in a bucket."""

import torch

from fusecomm import _C
from fusecomm.torch import _compat
from fusecomm.torch.backend import extension
from fusecomm.torch.backend.tensors import tensor_at


class BucketView:
    def __init__(
        self, address: int, like: torch.Tensor, device: torch.device, owner: object, is_shared: bool
    ) -> None:
        self._in_bucket, self._like, self._device, self._owner = address, like, device, owner
        self._strides, self._is_shared = like.stride(), is_shared and device.type == "cpu"
        self._map()

    def _map(self) -> None:
        like, self._address, owner = self._like, self._in_bucket, self._owner
        self._mapping: _C.SecondMapping | None = None
        if self._is_shared and like.numel():
            owner = self._mapping = _C.SecondMapping(self._in_bucket, like.nbytes, owner)
            self._address = self._mapping.address
        with torch.inference_mode(False):
            flat = tensor_at(self._address, like.numel(), like.dtype, self._device, owner)
            # Detached, because PyTorch's own zero_grad refuses gradients that are views.
            self.tensor = flat.as_strided(like.shape, self._strides).data

    def holds(self, tensor: torch.Tensor) -> bool:
        return (
            tensor.layout == torch.strided
            and tensor.data_ptr() == self._address
            and tensor.stride() == self._strides
        )

    def detach_aliases(self) -> None:
        """Before it is overwritten: tensors and arrays that the user has kept get their own memory."""
        if _compat.alias_count(self.tensor) == 0:
            return
        if self._mapping is not None:
            self._mapping.make_private()
        else:
            extension.load().move_to_own_memory(self.tensor)
        self._map()
