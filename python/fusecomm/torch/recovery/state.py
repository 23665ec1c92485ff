"""The objects that a script has given to steps(), and all their parts."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from fusecomm.torch import _compat
from fusecomm.torch.backend import gpu
from fusecomm.torch.backend.errors import refusal
from fusecomm.torch.backend.step_hooks import parameters_of
from fusecomm.torch.optim.sharded_optimizer import ShardedOptimizer
from fusecomm.torch.optim.stages import stages_of
from fusecomm.torch.recovery.commits import Reader
from fusecomm.torch.recovery.parts import Part, RandomGenerators, flattened, parts_of


def _is_of_scheduler(state: Any) -> bool:
    inner = (
        state.values()
        if isinstance(state, dict)
        else state
        if isinstance(state, list | tuple)
        else ()
    )
    return isinstance(state, dict) and "last_epoch" in state or any(map(_is_of_scheduler, inner))


def _gpu_of(modules: list[torch.nn.Module]) -> torch.device | None:
    first = (next(module.parameters(), None) for module in modules)
    return next((p.device for p in first if p is not None and p.device.type == gpu.TYPE), None)


class State:
    """It keeps those of earlier calls too, which a restart would otherwise lose."""

    def __init__(self) -> None:
        self.modules: list[torch.nn.Module] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.generators = RandomGenerators(functools.partial(_gpu_of, self.modules))
        self.parts: list[Part] = [self.generators]

    def register(self, objects: Iterable[Any]) -> None:
        given = list(flattened(objects))
        sharded = [each for each in given if isinstance(each, ShardedOptimizer)]
        inside = {
            id(inner)
            for each in given
            if isinstance(each, torch.nn.Module)
            for inner in each.modules()
        }
        given += [
            model
            for each in sharded
            for model in each.partition.models
            if id(model.module) not in inside
        ]
        # Modules first, since an optimizer loads against its parameters as they then are.
        for each in sorted(given, key=lambda each: not isinstance(each, torch.nn.Module)):
            if any(part.subject is each for part in self.parts):
                continue
            self.modules += [each] if isinstance(each, torch.nn.Module) else []
            self.optimizers += [each] if isinstance(each, torch.optim.Optimizer) else []
            self.parts += parts_of(each, self.modules)

    def replace(self, objects: Iterable[Any]) -> None:
        """For a framework whose checkpoint is all that it needs."""
        self.modules[:], self.optimizers, self.parts = [], [], [self.generators]
        self.register(objects)

    def gpu(self) -> torch.device | None:
        return _gpu_of(self.modules)

    def is_pipeline(self) -> bool:
        return any(each in stages_of and stages_of[each].count > 1 for each in self.modules)

    def can_be_saved(self) -> bool:
        inner = (each for module in self.modules for each in module.modules())
        return not any(map(_compat.holds_unreduced_gradients, inner))

    def save(self) -> Iterator[tuple[str, Any]]:
        for each in self.optimizers:
            if isinstance(each, ShardedOptimizer):
                each.synchronize()
        gpu.check(self.gpu())  # A failed collective lets its stream go on, with garbage.
        return ((part.kind, part.save()) for part in self.parts)

    def fetch(
        self, reader: Reader, is_wanted: Callable[[Part], bool] = bool
    ) -> list[tuple[Part, Any]]:
        """For the parts that the commit has too, with the random generators last."""
        if not reader.ranks or not any(map(is_wanted, self.parts)):
            return []
        kinds = [part.kind for part in self.parts]
        if any(ours != theirs for ours, theirs in zip(kinds, reader.kinds, strict=False)):
            raise refusal(
                f"steps() was given {', '.join(kinds[1:])}, but the last commit has "
                f"{', '.join(reader.kinds[1:])}"
            )
        reader.device, reader.live_states = self.gpu(), lambda: (part.save() for part in self.parts)
        parts = list(enumerate(self.parts[: len(reader.kinds)]))
        return [
            (part, part.fetch(reader, n)) for n, part in parts[1:] + parts[:1] if is_wanted(part)
        ]

    def restore(self, reader: Reader, is_wanted: Callable[[Part], bool] = bool) -> None:
        """Collective."""
        states = self.fetch(reader, is_wanted)
        reader.finish()
        for part, state in states:
            part.load(state)

    # ---- What was forgotten would be wrong after a death, so it is refused at once. ----

    def check_schedulers(self) -> None:
        others = (part.save() for part in self.parts if type(part) is Part)
        if any(map(_compat.has_scheduler, self.optimizers)) and not any(
            map(_is_of_scheduler, others)
        ):
            raise refusal(
                "give steps() the optimizer's scheduler too, or a restart would begin it anew"
            )

    def watch_optimizers(self) -> RemovableHandle:
        known = set(map(id, self.optimizers))

        @_compat.not_compiled
        def check(optimizer: torch.optim.Optimizer, *_: object) -> None:
            if id(optimizer) in known:
                return
            trained = {p for module in self.modules for p in module.parameters()}
            trained -= {p for each in self.optimizers for p in parameters_of(each)}
            if not trained.isdisjoint(parameters_of(optimizer)):
                raise refusal("give steps() every optimizer, or its state would not be rolled back")
            known.add(id(optimizer))

        return register_optimizer_step_pre_hook(check)
