"""Finding what a release may lack, and patching a module once it is imported."""

import contextlib
import importlib.util
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

from fusecomm.errors import Error


def find(name: str, fallback: Callable[..., Any] | None = None) -> Any:
    def missing(*_: Any, **__: Any) -> Any:
        raise Error(
            f"this needs torch.{name}, which PyTorch {torch.__version__} lacks; upgrade fusecomm",
            "unsupported",
        )

    try:
        return operator.attrgetter(name)(torch)
    except AttributeError:
        return fallback or missing


class _AfterImport:
    def __init__(self, name: str, patch: Callable[[], None]) -> None:
        self._name, self._patch = name, patch

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != self._name:
            return None
        self._name = ""
        spec: Any = importlib.util.find_spec(name)
        self._name = name  # Its caller may only be looking.
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self._patch())
        return spec


def once_imported(name: str, patch: Callable[[], None]) -> None:
    """Some modules take a second to import, which only their users should pay."""
    if name in sys.modules:
        return patch()
    sys.meta_path.insert(0, _AfterImport(name, patch))


@contextlib.contextmanager
def unless_renamed() -> Any:
    with contextlib.suppress(ImportError, AttributeError):
        yield
