"""Where a gradient or a parameter lies in a bucket."""

import weakref

import torch

from fusecomm import _C
from fusecomm.torch import _compat
from fusecomm.torch.backend import extension
from fusecomm.torch.backend.tensors import tensor_at

_MOST_MAPPINGS = 16_384  # A quarter of what Linux gives a process by default.
_mapped: "weakref.WeakSet[BucketView]" = weakref.WeakSet()


class BucketView:
    def __init__(
        self, address: int, like: torch.Tensor, device: torch.device, owner: object, is_shared: bool
    ) -> None:
        self._in_bucket, self._like, self._device, self._owner = address, like, device, owner
        self._strides, self._is_shared = like.stride(), is_shared and device.type == "cpu"
        # Without a mapping of its own, a NumPy array of it could not move out.
        self.is_for_users = not self._is_shared or len(_mapped) < _MOST_MAPPINGS
        self._is_shared &= self.is_for_users
        if self._is_shared:
            _mapped.add(self)
        self._map()

    def _map(self) -> None:
        like, self.address, owner = self._like, self._in_bucket, self._owner
        self._mapping: _C.SecondMapping | None = None
        if self._is_shared and like.numel():
            owner = self._mapping = _C.SecondMapping(self._in_bucket, like.nbytes, owner)
            self.address = self._mapping.address
        with torch.inference_mode(False):
            flat = tensor_at(self.address, like.numel(), like.dtype, self._device, owner)
            # Detached, because PyTorch's own zero_grad refuses gradients that are views.
            self.tensor = flat.as_strided(like.shape, self._strides).data
        # Some releases count it among the storage's users only while it is held.
        self._storage = self.tensor.untyped_storage()

    def holds(self, tensor: torch.Tensor) -> bool:
        return (
            tensor.layout == torch.strided
            and tensor.data_ptr() == self.address
            and tensor.stride() == self._strides
        )

    def detach_aliases(self) -> None:
        """Before it is overwritten: the tensors and arrays that the user has kept move out."""
        if _compat.alias_count(self.tensor) == 0:
            return
        if self._mapping is not None:
            self._mapping.make_private()
        else:
            extension.load().move_to_own_memory(self.tensor)
        self._map()
