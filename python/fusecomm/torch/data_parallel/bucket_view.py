"""Where a gradient or a parameter lies in a bucket."""

import torch

from fusecomm.torch import _compat
from fusecomm.torch.backend import extension
from fusecomm.torch.backend.tensors import tensor_at


class BucketView:
    def __init__(
        self, address: int, like: torch.Tensor, device: torch.device, owner: object
    ) -> None:
        self._address, self._like, self._device, self._owner = address, like, device, owner
        self._strides = like.stride()
        self._map()

    def _map(self) -> None:
        like = self._like
        with torch.inference_mode(False):
            flat = tensor_at(self._address, like.numel(), like.dtype, self._device, self._owner)
            # Detached, because PyTorch's own zero_grad refuses gradients that are views.
            self.tensor = flat.as_strided(like.shape, self._strides).data

    def holds(self, tensor: torch.Tensor) -> bool:
        return (
            tensor.layout == torch.strided
            and tensor.data_ptr() == self._address
            and tensor.stride() == self._strides
        )

    def detach_aliases(self) -> None:
        """Before it is overwritten: tensors that the user has kept move out, with their values."""
        if _compat.alias_count(self.tensor) > 0:
            extension.load().move_to_own_memory(self.tensor)
            self._map()
