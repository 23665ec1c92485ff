"""What is saved of a model, an optimizer or any other object, and how it is put back."""

import random
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from fusecomm.torch.backend import gpu
from fusecomm.torch.backend.step_hooks import parameters_of
from fusecomm.torch.data_parallel.checkpointing import error_feedback_left_alone
from fusecomm.torch.data_parallel.reducer import Reducer, reducers_of
from fusecomm.torch.data_parallel.sync import has_error_feedback
from fusecomm.torch.optim.sharded_optimizer import ShardedOptimizer
from fusecomm.torch.pipeline.pipeline import Pipeline
from fusecomm.torch.recovery.commits import Reader, indivisible


class Part:
    """An object with state_dict() and load_state_dict(). With other ranks, each keeps its own."""

    is_divided = False  # No other rank's state can stand in for this one's.

    def __init__(self, subject: Any) -> None:
        self.subject = subject

    @property
    def kind(self) -> str:
        return type(self.subject).__name__

    def save(self) -> Any:
        return self.subject.state_dict()

    def fetch(self, reader: Reader, number: int) -> Any:
        return reader.state(number)

    def load(self, state: Any) -> None:
        self.subject.load_state_dict(state)


class RandomGenerators(Part):
    """The process's own. A rank that the job never had keeps those that its script has seeded."""

    kind = "random generators"

    def save(self) -> Any:
        numpy, has_gpu = sys.modules.get("numpy"), gpu.runtime.is_initialized()
        return {
            "threads": torch.get_num_threads(),  # They decide the last bits of sums.
            "python": random.getstate(),
            "numpy": numpy.random.get_state(legacy=False) if numpy else None,
            "torch": torch.get_rng_state(),
            "gpu": gpu.runtime.get_rng_state(self.subject() or gpu.TYPE) if has_gpu else None,
        }

    def fetch(self, reader: Reader, number: int) -> Any:
        return reader.state(number) if reader.has_own else None

    def load(self, state: Any) -> None:
        if state is None:
            return
        if state["threads"] != torch.get_num_threads():
            torch.set_num_threads(state["threads"])
        random.setstate(state["python"])
        if state["numpy"] is not None:
            sys.modules["numpy"].random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if state["gpu"] is not None:
            gpu.runtime.set_rng_state(state["gpu"], self.subject() or gpu.TYPE)


class Generator(Part):
    def save(self) -> Any:
        return self.subject.get_state()

    def load(self, state: Any) -> None:
        self.subject.set_state(state)


class Module(Part):
    """With what its state_dict() lacks: some buffers, the modes, and what is frozen."""

    def _replicated(self, state_dict: dict[str, Any]) -> dict[str, torch.Tensor]:
        """The weights that data parallelism keeps alike on all ranks."""
        module, parameters = self.subject, dict(self.subject.named_parameters())
        reducers = reducers_of(list(parameters.values()))
        local = {p for each in reducers for p in each.replicated.local_parameters()}
        ignored = {f"module.{name}" for name in getattr(module, "parameters_to_ignore", ())}
        return {
            name: state_dict[name]
            for name, each in parameters.items()
            if each.requires_grad
            and type(state_dict.get(name)) is torch.Tensor
            and each not in local
            and name not in ignored
        }

    def save(self) -> Any:
        module, state_dict = self.subject, self.subject.state_dict()
        return {
            "replicated": self._replicated(state_dict),  # First, for their fingerprints.
            "state_dict": state_dict,
            "buffers": dict(module.named_buffers()),
            "training": {name: each.training for name, each in module.named_modules()},
            "trainable": [name for name, each in module.named_parameters() if each.requires_grad],
            "shares_buffers": getattr(module, "require_forward_param_sync", None),
        }

    def fetch(self, reader: Reader, number: int) -> Any:
        state = reader.state(number)
        for rank in range(reader.ranks if reader.is_resized else 0):
            both = reader.fingerprints(number, reader.own), reader.fingerprints(number, rank)
            for name, own, theirs in zip(state["replicated"], *both, strict=False):
                if own != theirs:
                    raise indivisible(f"'{name}' differs between ranks {reader.own} and {rank}")
        return state

    @torch.no_grad()
    def load(self, state: Any) -> None:
        module = self.subject
        for name, saved in state["buffers"].items():
            path, _, leaf = name.rpartition(".")
            owner = module.get_submodule(path)
            now = getattr(owner, leaf, None)
            if now is not None and (now.shape, now.dtype) == (saved.shape, saved.dtype):
                now.copy_(saved)
            else:
                setattr(owner, leaf, saved)
        module.load_state_dict(state["state_dict"])
        for name, each in module.named_modules():
            each.training = state["training"].get(name, each.training)
        trainable = set(state["trainable"])
        for name, each in module.named_parameters():
            each.requires_grad_(name in trainable)
        if isinstance(module, DistributedDataParallel) and state["shares_buffers"] is not None:
            module.require_forward_param_sync = state["shares_buffers"]


class Gradients(Part):
    """Of a module. They may be accumulating over several steps of the loop."""

    kind = "gradients"

    def _reducers(self) -> list[Reducer]:
        return reducers_of(list(self.subject.parameters()))

    def save(self) -> Any:
        named = self.subject.named_parameters()
        gradients = {name: each.grad for name, each in named if each.grad is not None}
        return gradients, [each.state_between_steps() for each in self._reducers()]

    def fetch(self, reader: Reader, number: int) -> Any:
        """Other ranks than before all get the mean of what was yet to be averaged."""
        gradients, of_reducers = reader.state(number)
        ranks = range(reader.ranks if reader.is_resized else 0)
        marks = [tuple(reader.fingerprints(number, rank)) for rank in ranks]
        if len(set(marks)) < 2:
            return gradients, of_reducers
        means: dict[str, torch.Tensor] = {}
        for mark, count in Counter(marks).items():
            for name, each in reader.state(number, marks.index(mark))[0].items():
                share = each * (count / reader.ranks)
                means[name] = means[name] + share if name in means else share
        for each in of_reducers:
            each["gradients"] = {
                name: (is_local, None) for name, (is_local, _) in each["gradients"].items()
            }
        return means, of_reducers

    def load(self, state: Any) -> None:
        gradients, of_reducers = state
        for each in self._reducers():
            each.buckets.refresh()
        for name, each in self.subject.named_parameters():
            each.grad = gradients[name].to(each.device) if name in gradients else None
        for each, saved in zip(self._reducers(), of_reducers, strict=True):
            each.load_state_between_steps(saved)


class ErrorFeedback(Part):
    """Of a reducer. Each host's first rank holds that host's."""

    kind, is_divided = "error feedback", True

    def save(self) -> Any:
        return self.subject.buckets.residuals()

    def fetch(self, reader: Reader, number: int) -> Any:
        comm, own = self.subject.comm.native, reader.state(number)
        if comm.local_rank != 0 or own["hosts"] == comm.hosts and comm.host in own["residuals"]:
            return [own]
        return [reader.state(number, rank) for rank in range(reader.ranks)]

    def load(self, state: Any) -> None:
        self.subject.buckets.load_residuals(state)


class Optimizer(Part):
    """With those of its parameters that are in none of the `modules`."""

    def __init__(self, optimizer: torch.optim.Optimizer, modules: list[torch.nn.Module]) -> None:
        super().__init__(optimizer)
        known = {p for module in modules for p in module.parameters()}
        self._loose = [p for p in parameters_of(optimizer) if p not in known]

    def save(self) -> Any:
        with error_feedback_left_alone():
            return self.subject.state_dict(), [(p.detach(), p.grad) for p in self._loose]

    @torch.no_grad()
    def load(self, state: Any) -> None:
        saved, loose = state
        for parameter, (values, gradient) in zip(self._loose, loose, strict=True):
            parameter.copy_(values).grad = gradient
        with error_feedback_left_alone():
            self.subject.load_state_dict(saved)
        # PyTorch rounds all state to its parameter's dtype, even a float32 copy of that.
        keys = [key for group in saved.get("param_groups", ()) for key in group["params"]]
        for key, parameter in zip(keys, parameters_of(self.subject), strict=False):
            entries, now = saved["state"].get(key), self.subject.state.get(parameter)
            for name, each in entries.items() if isinstance(entries, dict) and now else ():
                if (
                    torch.is_tensor(each)
                    and torch.is_tensor(now.get(name))
                    and now[name].dtype != each.dtype
                ):
                    now[name] = each.to(now[name].device)


class Shards(Part):
    """Of a ShardedOptimizer."""

    is_divided = True

    def __init__(self, optimizer: ShardedOptimizer) -> None:
        super().__init__(optimizer)
        self.has_new_communicator = False

    def save(self) -> Any:
        partition = self.subject.partition
        # Parameters that were added later are cut apart from the others, but not after a restart.
        return partition.own_state(), len(partition.groups) > len(partition.models)

    def fetch(self, reader: Reader, number: int) -> Any:
        own, is_cut_otherwise = reader.state(number, on_cpu=True)
        others = range(reader.ranks if reader.is_resized or is_cut_otherwise else 0)
        return [
            own,
            *(reader.state(number, rank, on_cpu=True)[0] for rank in others if rank != reader.own),
        ]

    def load(self, state: Any) -> None:
        partition = self.subject.partition
        partition.shard_anew(state) if self.has_new_communicator else partition.load(state)


class ZeroRedundancy(Part):
    """PyTorch's ZeroRedundancyOptimizer, whose own state_dict() needs all ranks' state at once."""

    def save(self) -> Any:
        groups = [group | {"params": None} for group in self.subject.param_groups]
        return self.subject.optim.state_dict(), groups

    def fetch(self, reader: Reader, number: int) -> Any:
        if reader.is_resized:
            raise indivisible("it has a ZeroRedundancyOptimizer")
        return reader.state(number)

    def load(self, state: Any) -> None:
        self.subject.optim.load_state_dict(state[0])
        for group, saved in zip(self.subject.param_groups, state[1], strict=True):
            group.update(saved | {"params": group["params"]})


def flattened(objects: Iterable[Any]) -> Iterator[Any]:
    for each in objects:
        if isinstance(each, Pipeline):
            yield from each.chunks
        elif type(each) in (list, tuple):
            yield from flattened(each)
        elif type(each).__name__ == "AcceleratedOptimizer":
            yield each.optimizer
        elif each is not None:
            yield each


def parts_of(subject: Any, modules: list[torch.nn.Module]) -> list[Part]:
    if isinstance(subject, torch.nn.Module):
        reducers = reducers_of(list(subject.parameters()))
        feedback = [
            ErrorFeedback(each) for each in reducers if has_error_feedback(each.buckets.options)
        ]
        return [Module(subject), Gradients(subject), *feedback]
    if isinstance(subject, ShardedOptimizer):
        return [Shards(subject)]
    if type(subject).__name__ == "ZeroRedundancyOptimizer":  # Importing it takes a second.
        return [ZeroRedundancy(subject)]
    if isinstance(subject, torch.optim.Optimizer):
        return [Optimizer(subject, modules)]
    if isinstance(subject, torch.Generator):
        return [Generator(subject)]
    if not hasattr(subject, "state_dict") or not hasattr(subject, "load_state_dict"):
        raise TypeError(
            f"{type(subject).__name__} needs state_dict() and load_state_dict() for steps()"
        )
    return [Part(subject)]
