"""Patches of how PyTorch saves and loads state."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusecomm.torch._compat.lookup import once_imported, unless_renamed

_StateFilter = Callable[[torch.optim.Optimizer, dict[str, Any]], dict[str, Any]]


def filter_optimizer_state(on_saving: _StateFilter, on_loading: _StateFilter) -> None:
    """PyTorch has such hooks only for one optimizer, which is not known before its first step."""
    kind: Any = torch.optim.Optimizer
    save, load = kind.state_dict, kind.load_state_dict

    @functools.wraps(save)
    def state_dict(self: Any) -> Any:
        return on_saving(self, save(self))

    @functools.wraps(load)
    def load_state_dict(self: Any, state_dict: Any) -> Any:
        return load(self, on_loading(self, state_dict))

    kind.state_dict, kind.load_state_dict = state_dict, load_state_dict


def make_checkpoint_entries_optional(is_needed: Callable[[str], bool | None]) -> None:
    """torch.distributed.checkpoint loads exactly the entries that the state already has. For those
    of which `is_needed` has an opinion, it then loads the needed ones that the checkpoint has."""

    def drop(state: Any) -> None:
        for key, value in list(state.items()) if isinstance(state, dict) else ():
            if is_needed(str(key)) is not None:
                del state[key]
            for each in value if isinstance(value, list) else [value]:
                drop(each)

    def add(state: Any, path: Sequence[Any], stored: Any) -> None:
        for depth, name in enumerate(path[:-1], 2):
            if isinstance(state, dict):
                name = next((key for key in state if str(key) == name), name)
                if name not in state and (depth < len(path) or path[-3:-2] != ("state",)):
                    return  # The caller does not load that optimizer.
                state.setdefault(name, {})
            state = state[name]
        state[path[-1]] = torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")

    def patch() -> None:
        from torch.distributed.checkpoint import DefaultLoadPlanner
        from torch.distributed.checkpoint import state_dict as conversions

        planner: Any = DefaultLoadPlanner
        set_up = planner.set_up_planner

        @functools.wraps(set_up)
        def set_up_planner(
            self: Any, state_dict: Any, metadata: Any = None, *rest: Any, **named: Any
        ) -> None:
            if isinstance(getattr(metadata, "planner_data", None), dict):
                drop(state_dict)
                for key, path in metadata.planner_data.items():
                    if is_needed(key):
                        add(state_dict, tuple(path), metadata.state_dict_metadata[key])
            set_up(self, state_dict, metadata, *rest, **named)

        planner.set_up_planner = set_up_planner
        with unless_renamed():
            unflatten = conversions._unflatten_optim_state_dict

            @functools.wraps(unflatten)
            def with_optional_entries(optim: Any, state_dict: Any, *rest: Any, **named: Any) -> Any:
                nested: Any = unflatten(optim, state_dict, *rest, **named)
                for key in filter(is_needed, state_dict):
                    name, _, entry = key.removeprefix("state.").rpartition(".")
                    nested["state"].setdefault(name, {})[entry] = state_dict[key]
                return nested

            conversions._unflatten_optim_state_dict = with_optional_entries

    once_imported("torch.distributed.checkpoint", patch)


@functools.cache
def stage_by_values(kind: Any) -> None:
    """With a FileSystemWriter, async_save() would copy a tensor of this kind into a whole one."""

    def convert_all(state: Any, other: Any, one: Callable[[Any, Any], Any]) -> Any:
        if isinstance(state, dict):
            return {key: convert_all(each, other[key], one) for key, each in state.items()}
        if isinstance(state, list):
            return [convert_all(*pair, one) for pair in zip(state, other, strict=True)]
        return one(state, other) if isinstance(state, kind) else other

    def patch() -> None:
        from torch.distributed.checkpoint.staging import BlockingAsyncStager

        stager: Any = BlockingAsyncStager
        stage = stager.stage

        @functools.wraps(stage)
        def staging(self: Any, state_dict: Any) -> Any:
            values = convert_all(state_dict, state_dict, lambda each, _: each.values)
            return convert_all(state_dict, stage(self, values), kind.holding)

        stager.stage = staging

    once_imported("torch.distributed.checkpoint", patch)


def around_full_state_dicts(
    context: Callable[..., contextlib.AbstractContextManager[None]],
) -> None:
    """With full_state_dict=True, get_state_dict() is collective, and one rank's result is kept."""

    @unless_renamed()
    def patch() -> None:
        from torch.distributed.checkpoint import state_dict as conversions

        get = conversions._get_optim_state_dict

        @functools.wraps(get)
        def getting(model: Any, optimizers: Any, info: Any) -> Any:
            if not info.full_state_dict:
                return get(model, optimizers, info)
            for each in optimizers:
                conversions._init_optim_state(each)
            with context(*optimizers):
                return get(model, optimizers, info)

        conversions._get_optim_state_dict = getting

    once_imported("torch.distributed.checkpoint", patch)
