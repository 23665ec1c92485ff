"""The variables of the function that loops over steps().

A past call gives no steps after a restart. But the code after it reads what the loop has set, such
as its `rank` and the last loss, and may write that to a file. So such variables are saved at the
end of a call, and put back.
"""

import contextlib
import ctypes
import dis
import inspect
import itertools
import numbers
import operator
import pickle
import sys
from collections.abc import Iterator
from types import FrameType, SimpleNamespace
from typing import Any

import torch

from fusecomm.torch import _compat

_MOST_VALUES = 100_000  # In one variable.
_MOST_ELEMENTS = 4096  # A tensor with more is a batch or an activation, and not a result.
_MOST_BYTES = 1 << 20  # Of all variables.
_SCALARS = (numbers.Number, str, bytes, type(None))


def _frame() -> FrameType:
    """Past ours, and past generators such as a progress bar's."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back is not None and (
        frame.f_globals.get("__name__", "").startswith("fusecomm.")
        or frame.f_code.co_flags & inspect.CO_GENERATOR
    ):
        frame = frame.f_back
    return frame


def _is_a_copy(frame: FrameType) -> bool:
    """Whether its f_locals are, as in functions before Python 3.13."""
    return sys.version_info < (3, 13) and bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def _variables_of(frame: FrameType) -> dict[str, Any]:
    code = frame.f_code
    if _is_a_copy(frame) and "locals" in code.co_names:  # It may have kept that very dict.
        return {}
    view = frame.f_locals
    variables = {name: each for name, each in view.items() if name not in code.co_freevars}
    if _is_a_copy(frame):
        view.clear()  # Or what the function deletes would stay alive.
    return variables


def _assign(frame: FrameType, variables: dict[str, Any]) -> None:
    if variables:
        (view := frame.f_locals).update(variables)
        if _is_a_copy(frame):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
            view.clear()


def _targets_of(frame: FrameType) -> list[str]:
    """The names in `for step, rank, size in`, which the frame is about to assign."""
    following = itertools.takewhile(
        lambda each: each.opname.startswith(("UNPACK_", "STORE_", "EXTENDED_")),
        (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti),
    )
    names: list[str] = []
    for each in itertools.dropwhile(lambda each: each.argval != 3, following):
        if each.opname.startswith("STORE_"):
            names += each.argval if isinstance(each.argval, tuple) else [each.argval]
    return names[:3]


def _parts_of(value: Any) -> Iterator[Any]:
    yield value
    if type(value) in (list, tuple, dict):
        inner = itertools.chain.from_iterable(value.items()) if type(value) is dict else value
        for each in inner:
            yield from _parts_of(each)


def _is_plain(part: Any) -> bool:
    if type(part) is torch.Tensor:
        is_dense = part.layout == torch.strided and not (part.is_nested or part.is_meta)
        # FSDP2 frees the storage of tensors that still have a shape.
        return is_dense and part.numel() <= min(_MOST_ELEMENTS, part.untyped_storage().nbytes())
    return isinstance(part, _SCALARS) or type(part) in (list, tuple, dict)


def _contents_of(value: Any) -> list[Any] | None:
    """All that is in it, unless it is large or has anything but plain values."""
    parts = _parts_of(dict(value) if isinstance(value, dict) else value)
    try:
        contents = list(itertools.islice(itertools.takewhile(_is_plain, parts), _MOST_VALUES))
    except RecursionError:
        return None
    is_whole = inspect.getgeneratorstate(parts) == inspect.GEN_CLOSED  # type: ignore[arg-type]
    return contents[1:] if is_whole else None


def _mark_of(value: Any) -> Any:
    """What tells whether it is changed in place."""
    if type(value) is torch.Tensor and _is_plain(value):
        return value.detach().clone()
    return _contents_of(value)


def _has_changed(value: Any, mark: Any) -> bool:
    if torch.is_tensor(mark):
        return not torch.equal(value, mark)
    now = _contents_of(value) or []
    return len(now) != len(mark) or any(map(operator.is_not, now, mark))


def _portable(value: Any) -> Any:
    """Its tensors leave their devices, their graphs and any larger storage."""
    return _compat.tree_map_only(
        torch.Tensor,
        lambda each: SimpleNamespace(values=each.detach().to("cpu", copy=True), device=each.device),
        dict(value) if isinstance(value, dict) else value,
    )


class Caller:
    """It is made as a call of steps() begins. It keeps no frame, which would keep that call."""

    def __init__(self) -> None:
        frame = _frame()
        self._code = frame.f_code
        self._before = {
            name: (value, mark)
            for name, value in _variables_of(frame).items()
            if (mark := _mark_of(value)) is not None
        }

    def is_leaving_loop(self) -> bool:
        """Whether it drops the iterator by `break`, and not by an exception or at a later time."""
        frame = _frame()
        instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        is_in_loop = instruction.startswith(("POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR"))
        return frame.f_code is self._code and is_in_loop

    def save(self) -> bytes:
        """The plain variables that have changed since, the smallest first."""
        frame, changed = _frame(), []
        arguments = inspect.getargs(self._code).args
        for name, value in _variables_of(frame).items() if frame.f_code is self._code else ():
            before, mark = self._before.get(name, (self, None))
            is_same = value is before
            if is_same and (name in arguments or not _has_changed(value, mark)):
                continue
            is_other_dict = isinstance(value, dict) and type(value) is not dict
            if _contents_of(value) is not None and (is_same or not is_other_dict):
                with contextlib.suppress(pickle.PickleError, AttributeError):  # A local enum.
                    changed.append(pickle.dumps((name, is_same, _portable(value))))
        changed.sort(key=len)
        totals = itertools.accumulate(map(len, changed))
        return pickle.dumps(changed[: sum(total <= _MOST_BYTES for total in totals)])

    def load(self, saved: bytes, rank: int, size: int, device: torch.device | None) -> None:
        """`device` is for tensors that were on another of its type."""

        def placed(each: SimpleNamespace) -> Any:
            return each.values.to(
                device if device and device.type == each.device.type else each.device
            )

        frame = _frame()
        now, assigned = _variables_of(frame), {}
        for name, is_same, portable in map(pickle.loads, pickle.loads(saved)):
            value, old = _compat.tree_map_only(SimpleNamespace, placed, portable), now.get(name)
            if is_same and isinstance(old, list):
                old[:] = value
            elif is_same and isinstance(old, dict):
                old.clear()
                dict.update(old, value)
            elif is_same and torch.is_tensor(old) and old.shape == value.shape:
                old.data.copy_(value)
            else:
                assigned[name] = value
        if assigned or now:  # The job may have other ranks by now.
            assigned.update(zip(_targets_of(frame)[1:], (rank, size), strict=False))
        _assign(frame, assigned)
