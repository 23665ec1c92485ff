"""An optimizer whose state and work are shared out among ranks."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from fusecomm.torch.data_parallel import DataParallel


class _Shard:
    """This rank's elements of one parameter."""

    def __init__(self, model: DataParallel, index: int, whole: bool) -> None:
        self.model, self.index = model, index
        self.shape = model._sync.parameters[index].shape
        self.start, self.value, self.gradient = model._sync.shard(index)
        self.whole = whole
        if whole and self.value.numel() > 0:
            self.value, self.gradient = self.value.view(self.shape), self.gradient.view(self.shape)

    def is_elementwise(self, state: object, shape: torch.Size) -> bool:
        return not self.whole and isinstance(state, torch.Tensor) and state.shape == shape

    def cut(self, name: str, state: Any) -> Any:
        if name == "step" or not self.is_elementwise(state, self.shape):
            return state
        return state.reshape(-1)[self.start : self.start + self.value.numel()].clone()


class ShardedOptimizer(torch.optim.Optimizer):
    """Runs `optimizer_class` on this rank's shard of the parameters, and then gathers them.

    Creating it is collective, and moves the parameters into the library's memory. `sharding` ranks
    hold one replica between them; by default all do. Shards are slices, which suits optimizers that
    work element by element; others need `whole_tensors`. With `overlap`, step() returns at once and
    each module waits for its own parameters, so the model must read them only inside their modules.

    From then on `parameter.grad` is this rank's own gradient: clip with clip_grad_norm_() here.
    """

    def __init__(
        self,
        model: DataParallel | Sequence[DataParallel],
        optimizer_class: Callable[..., torch.optim.Optimizer],
        params: Iterable[Any] | None = None,
        *,
        sharding: int | None = None,
        whole_tensors: bool = False,
        overlap: bool = False,
        **defaults: Any,
    ) -> None:
        self._models = [model] if isinstance(model, torch.nn.Module) else list(model)
        if not all(isinstance(each, DataParallel) for each in self._models):
            raise TypeError("wrap the model in fusecomm.torch.DataParallel first")
        if sharding is not None and sharding < 1:
            raise ValueError(f"sharding is {sharding}; it must be at least 1")
        self._overlap = overlap
        shards: dict[torch.Tensor, _Shard] = {}
        for each in self._models:
            self._shard(each, sharding or each._comm.size, whole_tensors)
            shards |= {
                p: _Shard(each, i, whole_tensors) for i, p in enumerate(each._sync.parameters)
            }

        given = list(shards if params is None else params)
        groups = (
            [dict(group) for group in given]
            if given and isinstance(given[0], dict)
            else [{"params": given}]
        )
        self._shards: list[_Shard] = []
        for group in groups:
            listed = (
                [group["params"]] if isinstance(group["params"], torch.Tensor) else group["params"]
            )
            trainable = [p for p in listed if p.requires_grad]
            if any(p not in shards for p in trainable):
                raise ValueError("a parameter does not belong to the wrapped model")
            self._shards += [shards[p] for p in trainable]
            group["params"] = [shards[p].value for p in trainable]
        self._inner = optimizer_class(groups, **defaults)
        super().__init__(self._inner.param_groups, self._inner.defaults)
        self._share_state()

    def _share_state(self) -> None:
        self.param_groups, self.state = self._inner.param_groups, self._inner.state

    def _shard(self, model: DataParallel, sharding: int, whole_tensors: bool) -> None:
        for parameter in model._named.values():
            parameter.grad = None
            parameter.data = parameter.data.contiguous()
        model._plan(sharding=sharding, whole_tensors=whole_tensors)
        sync = model._sync
        for index, parameter in enumerate(sync.parameters):
            parameter.data = sync.view("parameter_view", index).copy_(parameter.data)
        if not self._overlap:
            return
        bucket_of = {p: sync.bucket_of(index) for index, p in enumerate(sync.parameters)}
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is None:
                continue

            def wait(
                *_: object,
                buckets: frozenset[int] = frozenset(
                    bucket_of[p] for p in module.parameters() if p in bucket_of
                ),
            ) -> None:
                for bucket in buckets:
                    sync.await_parameters(bucket)

            module.register_forward_pre_hook(wait)
            module.register_state_dict_pre_hook(wait)

    def synchronize(self) -> None:
        """Waits until all parameters are gathered. Only needed with `overlap`."""
        for model in self._models:
            for bucket in reversed(range(model._sync.buckets)):
                model._sync.await_parameters(bucket)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for model in self._models:
            model.zero_grad(set_to_none)
            model._unused = None

    def clip_grad_norm_(self, max_norm: float) -> float:
        """Collective. Clips by the 2-norm of all averaged gradients, and returns that norm."""
        norm = float(sum(model._sync.norm() ** 2 for model in self._models) ** 0.5)
        factor = min(max_norm / (norm + 1e-6), 1.0)
        for shard in self._shards if factor != 1 else ():
            shard.gradient.mul_(factor)
        return norm

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Collective."""
        loss = None if closure is None else closure()
        for model in self._models:
            if model._unused is not None and model._versions != [
                view._version for view in model._views
            ]:
                raise RuntimeError(
                    "gradients have changed since they were averaged, which would be lost: clip "
                    "with this optimizer's clip_grad_norm_(), and end no_sync() "
                    "before the last micro-batch"
                )
        self.synchronize()
        for shard in self._shards:
            unused = shard.model._unused
            has_gradient = (
                unused is not None and not unused[shard.index] and shard.value.numel() > 0
            )
            shard.value.grad = shard.gradient if has_gradient else None
        self._inner.step()
        for model in self._models:
            model._sync.call("gather_parameters")
        if not self._overlap:
            self.synchronize()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Collective. The whole state, on the CPU, as the plain optimizer would give it."""
        own = self._inner.state_dict()
        pieces = {
            index: (self._shards[index].start, self._shards[index].value.shape, state)
            for index, state in own["state"].items()
        }
        state: dict[int, dict[str, Any]] = {}
        for theirs in self._models[0]._comm.all_gather(pieces):
            for index, (start, shape, entries) in theirs.items():
                shard, merged = self._shards[index], state.setdefault(index, {})
                for name, value in entries.items():
                    if not shard.is_elementwise(value, shape):
                        merged[name] = value
                        continue
                    if name not in merged:
                        merged[name] = value.new_zeros(shard.shape)
                    merged[name].view(-1)[start : start + len(value)] = value
        return {"state": dict(sorted(state.items())), "param_groups": own["param_groups"]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state of this or the plain optimizer, from any number of ranks."""
        saved = sum(len(group["params"]) for group in state_dict["param_groups"])
        if saved != len(self._shards):
            raise ValueError(
                f"the state has {saved} parameters, "
                f"but the optimizer has {len(self._shards)} trainable ones"
            )
        state = {
            index: {name: self._shards[index].cut(name, value) for name, value in entries.items()}
            for index, entries in state_dict["state"].items()
            if self._shards[index].value.numel() > 0
        }
        self._inner.load_state_dict({"state": state, "param_groups": state_dict["param_groups"]})
        self._share_state()
