"""One parameter's gradient, on its way through a bucket."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from fusecomm import _C
from fusecomm.torch import _compat
from fusecomm.torch.backend import extension, gpu
from fusecomm.torch.backend.tensors import HALVES, abi_dtype
from fusecomm.torch.data_parallel.bucket_view import BucketView
from fusecomm.torch.data_parallel.sparse import Sparsity
from fusecomm.torch.data_parallel.sync import TensorSync

_native = extension.load()


class _Watched(torch.Tensor):
    """A gradient that is this rank's own, so that edits of it matter, even through `.data`."""

    __torch_function__ = _compat.no_torch_function
    watched_version: int
    may_be_scaled: bool

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.watched_version = -1
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    def _scaling(name: Any) -> Any:
        """It commutes with averaging, so it is no edit."""

        def scale(self: "_Watched", factor: Any, **keywords: Any) -> Any:
            commutes = self.watched_version == _compat.version_of(self) and isinstance(
                factor, int | float
            )
            getattr(torch.Tensor, name)(self, factor, **keywords)
            if commutes and self.may_be_scaled and not keywords:
                self.watched_version = _compat.version_of(self)
            return self

        return scale

    mul_ = __imul__ = _scaling("mul_")
    div_ = __itruediv__ = _scaling("div_")

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self.detach(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def form_of(parameter: torch.Tensor) -> tuple[object, ...]:
    """What a plan depends on."""
    return (
        _compat.identity_of(parameter),
        parameter.dtype,
        parameter.device,
        parameter.shape,
        parameter.stride(),
    )


def merge_precise(rounded: torch.Tensor, precise: torch.Tensor) -> torch.Tensor:
    """The float32 values behind 16-bit ones, except where the user has changed those."""
    return torch.where(rounded == precise.to(rounded.dtype), precise, rounded)


class Gradient:
    """`parameter.grad` is always the truth. It is a view of the bucket, unless the user could tell
    the difference."""

    def __init__(
        self,
        name: str,
        parameter: torch.nn.Parameter,
        in_float32: bool,
        on_arrival: Callable[["Gradient"], None],
    ) -> None:
        self.name, self.parameter, self.form = name, parameter, form_of(parameter)
        self.is_local = False  # Backward has added to it since it was averaged.
        self.comes_last = False  # It may change until backward ends.
        self._given: int | None = None  # The identity of a tensor that the user has put there.
        self._view: BucketView | None = None
        self._may_be_plain = False
        self._edit_hook: Any = None
        self._was_edited = False  # Before backward last added to it, which hides that.
        self._is_watched = False  # As it always is while it is local.
        self._precise: torch.Tensor | None = None
        self.sparsity, self._on_arrival = Sparsity(parameter), on_arrival
        self._hooks = [parameter.register_post_accumulate_grad_hook(self._after_accumulating)]
        self._widens = in_float32 and parameter.dtype in HALVES
        if self._widens:
            self._accumulator = torch.autograd.graph.get_gradient_edge(parameter).node
            self._hooks.append(self._accumulator.register_prehook(self._accumulate))

    @_compat.not_compiled
    def _after_accumulating(self, _: torch.Tensor) -> None:
        self._on_arrival(self)

    def release(self) -> None:
        self.sparsity.release()
        for hook in self._hooks:
            hook.remove()
        self.leave_bucket()
        self.set_averaged()

    # ---- The bucket. ----

    def leave_bucket(self) -> None:
        self._view, self._may_be_plain = None, False
        self.__dict__.pop("_sync", None)

    def enter_bucket(self, sync: TensorSync, index: int) -> None:
        self._sync, self._index, self._view = sync, index, sync.gradient_view(index)
        is_ordinary = type(self.parameter) is torch.nn.Parameter and self.parameter.is_cpu
        self._may_be_plain = is_ordinary and self._view.is_for_users and not self._widens
        if self._precise is not None:
            self._precise = self._view.tensor.copy_(self._precise)

    def has_other_hooks(self) -> bool:
        return _compat.has_several_hooks_after_accumulating(self.parameter)

    def note_given(self) -> None:
        """The user may go on using such a tensor, or its storage, so it stays."""
        gradient = self.parameter.grad
        is_ours = gradient is None or isinstance(gradient, _Watched) or self._is_in_bucket(gradient)
        if not is_ours or id(gradient) != self._given:
            self._given = None if is_ours else id(gradient)

    def _is_in_bucket(self, gradient: torch.Tensor) -> bool:
        return self._view is not None and self._view.holds(gradient)

    def _stays(self, gradient: torch.Tensor) -> bool:
        is_given = id(gradient) == self._given and not gradient.is_sparse
        is_hidden = self._view is not None and not self._view.is_for_users
        return self._widens or gradient.requires_grad or is_given or is_hidden

    def move_to_bucket(self) -> None:
        gradient = self.parameter.grad
        if self._view and gradient is not None and not self._stays(gradient):
            self._copy_to_bucket(gradient)
            self.sparsity.note_dense()

    def _copy_to_bucket(self, gradient: torch.Tensor) -> None:
        assert self._view is not None
        if self._view.holds(gradient):
            return
        self._view.detach_aliases()
        self._view.tensor.copy_(self.precise().detach().to_dense())
        if not self._stays(gradient):
            self.parameter.grad = self._view.tensor.detach()

    def send(self) -> None:
        """Without a gradient, the sync will put zeros in its place."""
        gradient, view = self.parameter.grad, self._view
        assert view is not None
        if gradient is None:
            self.sparsity.note_dense()
            return view.detach_aliases()
        self.sparsity.before_densifying()
        if self._stays(gradient) or view.holds(gradient) or not _is_bytewise(gradient, view):
            self._copy_to_bucket(gradient)
            return self._sync.mark_ready(self._index)
        view.detach_aliases()
        # The library's copy goes around the cache, which is twice as fast as PyTorch's.
        self._sync.add(self._index, gradient)
        self.parameter.grad = view.tensor.detach()

    def send_if_plain(self) -> bool:
        """What send() does for nearly all gradients on the CPU, with few calls of PyTorch."""
        parameter, view = self.parameter, self._view
        if (
            view is None
            or not self._may_be_plain
            or self.comes_last
            or self._given is not None
            or self.sparsity.is_listing
            or _compat.has_several_hooks_after_accumulating(parameter)
        ):
            return False
        address = _native.address_to_send(parameter, view.tensor, _compat.USES_WITHOUT_ALIASES)
        if address == 0:
            return False
        if address == view.address:
            self._sync.native.mark_ready(self._index)
        else:
            self._sync.native.add(self._index, address)
            _native.set_gradient(parameter, view.tensor)
        return True

    def mark_stale(self) -> None:
        self._sync.native.mark_stale(self._index)

    def receive(self) -> None:
        assert self._view is not None
        if (
            self._may_be_plain
            and not self.sparsity.is_listing
            and _native.has_as_gradient(self.parameter, self._view.tensor)
        ):
            return self.set_averaged() if self._is_watched else None
        gradient, averaged = self.parameter.grad, self._view.tensor
        is_hidden = not self._view.is_for_users
        if gradient is None:
            self.parameter.grad = averaged.detach().to(self.parameter.dtype, copy=is_hidden)
        elif gradient.is_sparse and is_hidden:
            self.parameter.grad = averaged.to(self.parameter.dtype, copy=True)
        elif not self._view.holds(gradient):
            gradient.data.copy_(averaged)
        if self._widens:
            self._precise = averaged
        self.sparsity.note_dense()
        self.set_averaged()

    # ---- Whether it is local, and has been edited. ----

    def watch(self) -> None:
        self._is_watched = True
        gradient: Any = self.parameter.grad
        if type(gradient) in (torch.Tensor, _Watched):
            gradient.__class__, gradient.may_be_scaled = _Watched, self.is_local
            gradient.watched_version = -1 if self._was_edited else _compat.version_of(gradient)
        if self.is_local and self._edit_hook is None and self.parameter.requires_grad:

            @_compat.not_compiled
            def note_edit(_: torch.Tensor) -> None:
                self._was_edited = self.is_edited() and not self.is_zeroed()

            hook = torch.utils.hooks.unserializable_hook(note_edit)
            self._edit_hook = self.parameter.register_hook(hook)

    def is_edited(self) -> bool:
        """Since it was watched."""
        gradient = self.parameter.grad
        return gradient is not None and not (
            isinstance(gradient, _Watched)
            and gradient.watched_version == _compat.version_of(gradient)
        )

    def is_zeroed(self) -> bool:
        gradient = self.parameter.grad
        return gradient is None or self.is_edited() and not gradient.to_dense().any()

    def set_averaged(self) -> None:
        self.is_local = self._was_edited = self._is_watched = False
        if self._edit_hook is not None:
            self._edit_hook.remove()
            self._edit_hook = None
        if isinstance(gradient := self.parameter.grad, _Watched):
            del gradient.watched_version, gradient.may_be_scaled
            gradient.__class__ = torch.Tensor  # type: ignore[assignment]

    def forget(self) -> None:
        self._precise = None
        self.set_averaged()

    def state(self) -> tuple[bool, torch.Tensor | None]:
        if self.parameter.grad is None:
            return False, None
        return self.is_local, self._precise

    def load_state(self, is_local: bool, precise: torch.Tensor | None) -> None:
        self.forget()
        self.is_local, self._given = is_local, None
        self._precise = None if precise is None else precise.to(self.parameter.device)
        self.sparsity.note_dense()
        self.watch()
        if not is_local and not (self._view and self._sync.is_sharded):
            self.set_averaged()

    # ---- Accumulating in float32. ----

    def precise(self) -> torch.Tensor:
        gradient = self.parameter.grad
        assert gradient is not None
        return gradient if self._precise is None else merge_precise(gradient, self._precise)

    @_compat.not_compiled
    def _accumulate(self, incoming: tuple[torch.Tensor | None, ...]) -> None:
        if incoming[0] is None:
            return
        parameter, is_first = self.parameter, self.parameter.grad is None
        total = (
            self._view.tensor if self._view else torch.empty_like(parameter, dtype=torch.float32)
        )
        if not is_first:
            total.copy_(self.precise().detach().to_dense())
        given = incoming[0].detach().to_dense()
        if given.stride() != total.stride() or given.is_neg():
            given = torch.empty_like(total, dtype=given.dtype).copy_(given)
        at, device = (given.data_ptr(), total.data_ptr()), total.device
        dtype, where = abi_dtype(given.dtype), (gpu.ordinal_of(device), gpu.stream_of(device))
        _C.accumulate(*at, total.numel(), dtype, is_first, *where)
        self._precise = total

    def round_sum(self) -> None:
        if self._precise is not None and self.parameter.grad is not None:
            self.parameter.grad = self.parameter.grad.to_dense()
            self.parameter.grad.data.copy_(self._precise)

    def scale(self, factor: float) -> None:
        gradient = self.parameter.grad
        if gradient is not None and self._precise is not None:
            gradient.data.copy_(self._precise.copy_(self.precise().detach()).mul_(factor))
        elif gradient is not None:
            gradient.data.mul_(factor)


def _is_bytewise(source: torch.Tensor, target: BucketView) -> bool:
    return (
        type(source) in (torch.Tensor, _Watched)
        and source.is_cpu
        and source.layout == torch.strided
        and source.dtype == target.tensor.dtype
        and source.stride() == target.tensor.stride()
        and not (source.is_conj() or source.is_neg())
    )
