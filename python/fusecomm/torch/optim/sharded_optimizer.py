"""An optimizer whose state and work are shared out among ranks."""

import functools
import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch.distributed.algorithms.join import Joinable, JoinHook

from fusecomm.torch import _compat
from fusecomm.torch.backend.errors import refusal
from fusecomm.torch.data_parallel import DataParallel, checkpointing
from fusecomm.torch.data_parallel.buckets import assign_shared
from fusecomm.torch.data_parallel.join import Event
from fusecomm.torch.data_parallel.join_hook import Follower, share_step
from fusecomm.torch.data_parallel.step_guard import ensure_reduced
from fusecomm.torch.data_parallel.sync import has_error_feedback
from fusecomm.torch.optim import clipping
from fusecomm.torch.optim.granularity import Factory, Granularity, granularity_of
from fusecomm.torch.optim.partition import (
    ParamGroup,
    Partition,
    Policy,
    local_parameters,
    trainable_parameters,
)
from fusecomm.torch.optim.shards import await_own_parameters
from fusecomm.torch.optim.stages import stages_of

_overlapping: "weakref.WeakSet[Partition]" = weakref.WeakSet()


def _before_fork() -> None:
    """A child must get whole parameters, and cannot wait for them itself."""
    for partition in _overlapping:
        partition.synchronize()


os.register_at_fork(before=_before_fork)


class ShardedOptimizer(torch.optim.Optimizer, Joinable):
    """Divides an optimizer's state and work among the ranks. Creating it is collective.

    Each rank updates only its share of the parameters, its shard, and then gathers the others. The
    inner optimizer's own methods, such as eval(), can be called here, by all ranks.

    Args:
        model: A DataParallel, or a list of all of this rank's chunks of a pipeline.
        optimizer_class: The optimizer to run on the shard, such as torch.optim.AdamW.
        params: The parameters or parameter groups. By default, all that are or become trainable.
        sharding: The number of ranks that hold one copy of the state between them. It must divide
            the number of ranks. By default all ranks share one copy.
        whole_tensors: True makes shards of whole tensors, and False of slices. By default it is
            what the class needs; a class from outside torch.optim is sharded only if you say which.
        overlap: step() returns without waiting for the other ranks' shards, and the first use of a
            parameter waits for it.
        master_weights: 16-bit parameters are updated in a float32 copy of the shard.
        reduce_scatter: Ranks get only their shard of the averaged gradients, which saves a third of
            the traffic. `parameter.grad` is then not the average, and changing it is an error.
        shard_state_dict: state_dict() gives what local_state_dict() does.
        **defaults: Passed to `optimizer_class`, such as `lr`.
    """

    checks_own_steps = True

    def __init__(
        self,
        model: DataParallel | Sequence[DataParallel],
        optimizer_class: Callable[..., torch.optim.Optimizer],
        params: Iterable[Any] | None = None,
        *,
        sharding: int | None = None,
        whole_tensors: bool | None = None,
        overlap: bool = False,
        master_weights: bool = False,
        reduce_scatter: bool = False,
        shard_state_dict: bool = False,
        **defaults: Any,
    ) -> None:
        self._models = [model] if isinstance(model, torch.nn.Module) else list(model)
        if not self._models or not all(isinstance(each, DataParallel) for each in self._models):
            raise TypeError("wrap the model in fusecomm.torch.DataParallel first")
        if sharding is not None and sharding < 1:
            raise ValueError(f"sharding is {sharding}; it must be at least 1")
        self.reducer = self._models[0].reducer
        if any(each.reducer.recovery.survives for each in self._models) and (
            overlap or reduce_scatter or len(self._models) > 1
        ):
            raise refusal(
                "survive=True takes one model, and neither overlap nor reduce_scatter; use "
                "fusecomm.torch.restartable instead"
            )
        if reduce_scatter:
            assign_shared([(each.module, each.reducer.buckets) for each in self._models])
        make: Factory = functools.partial(optimizer_class, **defaults)
        granularity = granularity_of(make, self.reducer.buckets.device(), whole_tensors)
        if granularity is Granularity.NONE and (master_weights or reduce_scatter):
            raise ValueError(
                "master_weights and reduce_scatter need an optimizer that can be sharded"
            )
        modules = [module for each in self._models for module in each.modules()]
        overlap = overlap and not any(isinstance(m, torch.jit.ScriptModule) for m in modules)
        for module in modules if overlap else ():
            if next(module.parameters(recurse=False), None) is not None:
                _compat.add_forward_pre_hook_once(module, await_own_parameters)
        self.shard_state_dict = shard_state_dict
        # GradScaler then leaves the gradients alone, and sets `grad_scale` and `found_inf`.
        self._step_supports_amp_scaling = master_weights or reduce_scatter
        policy = Policy(
            granularity, sharding, master_weights, reduce_scatter, overlap, params is None
        )
        self.partition = Partition(self, self._models, make, policy)
        if overlap:
            _overlapping.add(self.partition)
        checkpointing.consolidate_for_frameworks()
        Joinable.__init__(self)
        super().__init__(trainable_parameters(self._models) if params is None else params, {})
        self.partition.refresh()
        self.defaults = self.partition.inner.defaults
        self.reducer.join.optimizers[self] = None

    def __getattr__(self, name: str) -> Any:
        """The inner optimizer's own methods, such as eval(), are collective if it is sharded."""
        partition = vars(self).get("partition")
        if name.startswith("_") or partition is None or not hasattr(partition.inner, name):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        found = getattr(partition.inner, name)
        if not inspect.ismethod(found):
            return found

        @functools.wraps(found)
        def call(*arguments: Any, **keywords: Any) -> Any:
            return partition.call_inner(
                lambda: getattr(partition.inner, name)(*arguments, **keywords)
            )

        return call

    def zero_grad(self, *arguments: Any, **keywords: Any) -> None:
        """Resets the gradients, as any optimizer does.

        Args:
            *arguments: As for the inner optimizer's zero_grad().
            **keywords: Likewise, such as `set_to_none`.
        """
        kind = type(self.partition.inner)
        if kind.zero_grad is torch.optim.Optimizer.zero_grad or self.partition.groups:
            return super().zero_grad(*arguments, **keywords)
        self.partition.call_inner(lambda: self.partition.inner.zero_grad(*arguments, **keywords))

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Adds parameters to optimize. Collective.

        Args:
            param_group: A dict with "params" and their options, as for any optimizer.
        """
        super().add_param_group(param_group)
        if self.partition.inner is not None:
            try:
                self.partition.refresh()
            except (ValueError, RuntimeError):
                self.param_groups.pop()
                raise

    # ---- A step. ----

    def synchronize(self) -> None:
        """Waits until all parameters are gathered, which with `overlap` their use does anyway."""
        self.partition.synchronize()

    def clip_grad_norm_(self, max_norm: float) -> float:
        """Clips the model's averaged gradients, over all shards and pipeline stages. Collective.

        Args:
            max_norm: The largest 2-norm that they may have together.

        Returns:
            Their norm before clipping.
        """
        if (stages := stages_of.get(self._models[0])) is not None:
            return stages.clip(max_norm)
        return clipping.clip(self._models, max_norm, self)

    @_compat.not_compiled
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Updates this rank's shard, and gathers the other ranks' updates. Collective.

        Args:
            closure: A function that computes the gradients and returns the loss.

        Returns:
            The closure's loss, or None without one.
        """
        policy = self.partition.policy
        if policy.granularity is Granularity.NONE:
            arguments = [closure] if closure else []
            return cast(
                float | None,
                self.partition.call_inner(lambda: self.partition.inner.step(*arguments)),
            )
        with torch.enable_grad():
            loss = None if closure is None else closure()
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if found_inf is not None and policy.reduce_scatter:
            raise refusal("GradScaler needs whole gradients; leave reduce_scatter=True out")
        if found_inf is not None and found_inf.item():
            return loss
        for model in self._models:
            ensure_reduced(model.reducer, self)
            if model.reducer.buckets.sharding and not policy.reduce_scatter:
                raise refusal("all optimizers of a model need reduce_scatter=True, or none")
        if self.reducer.recovery.is_step_dropped:
            return loss
        join = self.reducer.join
        announced = join.announce(self.reducer.comm, Event.STEP, list(join.optimizers).index(self))
        if announced.has_joined:
            if scale is not None:
                raise refusal("under Join, call GradScaler's unscale_() before its step()")
            share_step(self.reducer.comm, self, announced.root, local_parameters(self._models))
        self.partition.step(scale)
        return loss

    def follow_step(self, root: int) -> None:
        """Under Join, on a rank whose inputs have run out."""
        share_step(self.reducer.comm, self, root, local_parameters(self._models))
        self.partition.step(None)

    # ---- Checkpoints. ----

    def local_state_dict(self) -> dict[str, Any]:
        """Returns this rank's shard of the state. It needs no other rank.

        Like any optimizer's state_dict(), it refers to the live tensors. Only int8's error feedback
        is copied.
        """
        return checkpointing.with_error_feedback(
            self, self.partition.own_state(), of_all_hosts=False
        )

    def whole_state_dict(self, *, wait_seconds: float = 60) -> dict[str, Any]:
        """Returns the whole state, in the plain optimizer's format. Collective.

        Args:
            wait_seconds: How long to wait for the other ranks to call it too, before failing.
        """
        self.reducer.comm.require_all("state_dict(), unlike local_state_dict(),", wait_seconds)
        return checkpointing.with_error_feedback(
            self, self.partition.whole_state(), of_all_hosts=True
        )

    def state_dict(self, *, wait_seconds: float = 60) -> dict[str, Any]:
        """Returns whole_state_dict(), so all ranks must call it, even if only one saves it.

        With the option `shard_state_dict`, it returns local_state_dict() instead.

        Args:
            wait_seconds: How long to wait for the other ranks to call it too, before failing.
        """
        if self.shard_state_dict:
            return self.local_state_dict()
        return self.whole_state_dict(wait_seconds=wait_seconds)

    def load_state_dict(self, state_dict: dict[str, Any] | Sequence[dict[str, Any]]) -> None:
        """Restores the state.

        Args:
            state_dict: The whole state, from this class or a plain optimizer; or this rank's own
                local_state_dict(); or, if the ranks or the sharding have changed, a list of all
                ranks'.
        """
        files = list(state_dict) if isinstance(state_dict, Sequence) else [state_dict]
        self.partition.load(list(map(checkpointing.without_error_feedback, files)))
        if checkpointing.load_error_feedback(self, files):
            return
        for number, model in enumerate(self._models):  # Version 1 lies beside the state.
            if has_error_feedback(model.reducer.buckets.options):
                saved = (file.get("error_feedback", {}).get(number) for file in files)
                model.load_error_feedback_state([each for each in saved if each is not None])

    def __getstate__(self) -> dict[str, Any]:
        raise refusal("a ShardedOptimizer cannot be copied or pickled; use its state_dict()")

    # ---- For Join, which may list it but need not. ----

    def join_hook(self, **_: Any) -> JoinHook:
        return Follower(self, None)

    @property
    def join_device(self) -> torch.device:
        return self._models[0].join_device

    @property
    def join_process_group(self) -> Any:
        return self._models[0].join_process_group
