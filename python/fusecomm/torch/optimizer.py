"""An optimizer whose state and work are shared out among ranks."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch.distributed.algorithms.join import Joinable, JoinHook, _JoinConfig

from fusecomm.torch import _checkpoint, _clipping, _salvage, _step_guard, _tied
from fusecomm.torch._errors import refusal
from fusecomm.torch._granularity import Factory, Granularity, granularity_of
from fusecomm.torch._join import Event, Follower, share_step
from fusecomm.torch._shards import Layout, Shard, SharedOut, await_own_parameters
from fusecomm.torch._sync import Sync, has_error_feedback
from fusecomm.torch.data_parallel import DataParallel

_ParamGroup = dict[str, Any]


def _settings_of(group: _ParamGroup) -> _ParamGroup:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


class ShardedOptimizer(torch.optim.Optimizer, Joinable):
    """Runs `optimizer_class` on this rank's shard of the parameters, and then gathers them.

    Creating it is collective. `params` are as for any optimizer; by default, all that are or become
    trainable. `sharding` ranks hold one replica of the state between them; by default all do.

    - `whole_tensors`: whether shards are whole tensors or slices. By default, what the class needs.
    - `overlap`: step() returns at once, and the first use of a parameter waits for it.
    - `master_weights`: 16-bit parameters are updated in a float32 copy of the shard.
    - `reduce_scatter`: ranks get only their shard of the averaged gradients, which saves a third of
      the traffic. `parameter.grad` is then this rank's own, and changing it is an error.
    - `shard_state_dict`: state_dict() gives what local_state_dict() does.
    """

    _guards_itself = True
    _inner: Any = None
    _is_gathering = False
    _salvaged: dict[int, _checkpoint.Entries] | None = None  # Whole, while it is sharded anew.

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
        self._reducer = self._models[0]._reducer
        self._survival = self._reducer.survival
        # In a process that has yet to get the job's state.
        self._is_stand_in = self._survival is not None and self._survival.is_outside
        if any(each._reducer.survival for each in self._models) and (
            overlap or reduce_scatter or len(self._models) > 1
        ):
            raise refusal("survive=True takes one model, and neither overlap nor reduce_scatter")
        if reduce_scatter:
            _tied.assign_shared(self._models)
        self._make: Factory = functools.partial(optimizer_class, **defaults)
        device = self._reducer.buckets.device()
        self._granularity = granularity_of(self._make, device, whole_tensors)
        self._is_eager = bool(
            self._make([torch.zeros(2, 2, device=device, requires_grad=True)]).state
        )
        if self._granularity is Granularity.NONE and (master_weights or reduce_scatter):
            raise ValueError(
                "master_weights and reduce_scatter need an optimizer that can be sharded"
            )
        modules = [module for each in self._models for module in each.modules()]
        self._overlap = overlap and not any(isinstance(m, torch.jit.ScriptModule) for m in modules)
        for module in modules if self._overlap else ():
            if (
                module._parameters
                and await_own_parameters not in module._forward_pre_hooks.values()
            ):
                module.register_forward_pre_hook(await_own_parameters)
        self._sharding, self._master_weights = sharding, master_weights
        self._reduce_scatter, self.shard_state_dict = reduce_scatter, shard_state_dict
        # GradScaler then leaves the gradients alone, and sets `grad_scale` and `found_inf`.
        self._step_supports_amp_scaling = master_weights or reduce_scatter
        self._takes_all = params is None
        self._shards: dict[torch.Tensor, Shard] = {}
        self._layouts: list[Layout] = []
        self._join_config = _JoinConfig.construct_disabled_join_config()
        super().__init__(self._trainable() if params is None else params, {})
        self._reconcile()
        self.defaults = self._inner.defaults
        self._reducer.join.optimizers[self] = None

    # ---- `param_groups` and `state` are the user's; the inner optimizer follows them. ----

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _trainable(self) -> list[torch.Tensor]:
        for model in self._models:
            model._reducer.buckets.refresh()
        return list({p: None for each in self._models for p in each._reducer.buckets.gradients})

    def add_param_group(self, param_group: _ParamGroup) -> None:
        """Collective."""
        super().add_param_group(param_group)
        if self._inner is not None:
            try:
                self._reconcile()
            except (ValueError, RuntimeError):
                self.param_groups.pop()
                raise

    def _reconcile(self) -> None:
        """Collective if parameters have been added, unfrozen or converted."""
        self.synchronize()
        if any(shard.is_converted() for shard in self._shards.values()):
            saved = self._whole_state_dict()
            self._shards, self._layouts, self._inner = {}, [], None
            self.state.clear()
            return self._load([saved])
        in_models = {p: each for each in self._models for p in each._reducer.buckets.gradients}
        parameters = self._parameters()
        if self._takes_all and not in_models.keys() <= set(parameters):
            first, others = (
                self.param_groups[0],
                set(parameters[len(self.param_groups[0]["params"]) :]),
            )
            first["params"] = list(
                dict.fromkeys([p for p in in_models if p not in others] + first["params"])
            )
            parameters = self._parameters()
        if any(p.requires_grad and p not in in_models for p in parameters):
            self._check_owned(parameters)
            return self._reconcile()
        sharded = self._shardable(in_models)
        new = [
            p
            for p in parameters
            if p not in self._shards or p in sharded and type(self._shards[p]) is Shard
        ]
        if new:
            self._add_shards(new, {p: in_models[p] for p in new if p in sharded})
        inner_groups = self._inner.param_groups
        inner_groups[:] = [*inner_groups, *({} for _ in self.param_groups)][
            : len(self.param_groups)
        ]
        for inner, group in zip(inner_groups, self.param_groups, strict=True):
            inner.update(self._inner_group(group))

    def _shardable(self, trainable: Iterable[torch.Tensor]) -> set[torch.Tensor]:
        """Two parameters in one memory, as load_state_dict(assign=True) makes of a tied one, are
        stepped whole on every rank."""
        if self._granularity is Granularity.NONE:
            return set()
        sharded = {p for p, shard in self._shards.items() if isinstance(shard, SharedOut)}
        addresses = {p: p.data_ptr() for p in trainable if p not in sharded}
        counts = Counter(addresses.values())
        return sharded | {p for p, address in addresses.items() if counts[address] == 1}

    def _check_owned(self, parameters: list[torch.Tensor]) -> None:
        trainable = set(self._trainable())
        if any(p.requires_grad and p not in trainable for p in parameters):
            if self._inner is None:
                raise ValueError("a parameter does not belong to the wrapped model")
            raise refusal(
                "a parameter of the optimizer is not in the wrapped model; if it was replaced, "
                "as by load_state_dict(assign=True), make the optimizer after that"
            )

    def _inner_group(self, group: _ParamGroup, among: Any = None) -> _ParamGroup:
        shards = (self._shards[p] for p in group["params"] if among is None or p in among)
        return _settings_of(group) | {"params": [each.value for each in shards if each.is_owned]}

    def _add_shards(
        self, new: list[torch.Tensor], models: dict[torch.Tensor, DataParallel]
    ) -> None:
        self._shards |= {parameter: Shard(parameter) for parameter in new}
        whole = self._granularity is Granularity.TENSORS
        for model in self._models:
            own = [parameter for parameter in models if models[parameter] is model]
            if not own:
                continue
            buckets, comm = model._reducer.buckets, model._reducer.comm
            sharding = self._sharding or comm.size
            while self._survival and comm.size % sharding:
                sharding -= 1
            options = {"sharding": sharding, "whole_tensors": whole}
            if self._reduce_scatter:
                sync = buckets.scatter(comm, **options)
            else:
                named = {
                    gradient.name: gradient.parameter
                    for p, gradient in buckets.gradients.items()
                    if models.get(p) is model
                }
                size = model._options["bucket_bytes"]
                sync = Sync(comm, named, bucket_bytes=size, parameters_only=True, **options)
            layout = next((each for each in self._layouts if each.sync is sync), None)
            if layout is None:
                self._layouts.append(layout := Layout(model, sync, whole, self._master_weights))
            self._shards |= {s.parameter: s for s in layout.shards if s.parameter in models}
        # A new optimizer checks them, and some make their state at once.
        fresh = self._make([self._inner_group(group, set(new)) for group in self.param_groups])
        for group, theirs in zip(self.param_groups, fresh.param_groups, strict=True):
            group.update(_settings_of(theirs) | group)
        for shard in map(self._shards.__getitem__, new):
            if shard.parameter in self.state:
                self.state[shard.parameter] = _checkpoint.cut(shard, [self.state[shard.parameter]])
            elif self._is_eager:
                self.state[shard.parameter] = fresh.state.get(shard.value, {})
        self._inner = self._inner or fresh

    def _take_from_inner(self) -> None:
        parameters = {shard.value: parameter for parameter, shard in self._shards.items()}
        self.state.update(
            {parameters.get(key, key): each for key, each in self._inner.state.items()}
        )
        for group, inner in zip(self.param_groups, self._inner.param_groups, strict=True):
            group.update(_settings_of(inner))

    # ---- A step. ----

    def synchronize(self) -> None:
        """Waits until all parameters are gathered, which with `overlap` their use does anyway."""
        for layout in self._layouts if self._overlap else ():
            layout.await_all()

    def clip_grad_norm_(self, max_norm: float) -> float:
        """Collective. Clips by the 2-norm of all the model's averaged gradients, over all stages
        of a pipeline, and returns that norm."""
        pipeline = self._models[0]._pipeline
        if pipeline is not None and pipeline() is not None:
            return float(pipeline().clip_grad_norm_(max_norm))
        return _clipping.clip(self._models, max_norm, self)

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Collective."""
        _step_guard.check_registered(self)
        if self._granularity is Granularity.NONE:
            self._reconcile()
            return cast(float | None, self._step_inner(*([closure] if closure else [])))
        with torch.enable_grad():
            loss = None if closure is None else closure()
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if found_inf is not None and self._reduce_scatter:
            raise refusal("GradScaler needs whole gradients; leave reduce_scatter=True out")
        if found_inf is not None and found_inf.item():
            return loss
        for model in self._models:
            model._reducer.agree(self)
            if model._reducer.buckets.scattering and not self._reduce_scatter:
                raise refusal("all optimizers of a model need reduce_scatter=True, or none")
        if self._survival and self._survival.is_dropped:
            return loss
        join = self._reducer.join
        announced = join.announce(self._reducer, Event.STEP, list(join.optimizers).index(self))
        if announced.has_joined:
            if scale is not None:
                raise refusal("under Join, call GradScaler's unscale_() before its step()")
            share_step(self._reducer, self, announced.root)
        self._update(scale)
        return loss

    def _follow_step(self, root: int) -> None:
        share_step(self._reducer, self, root)
        self._update(None)

    @torch.no_grad()
    def _update(self, scale: torch.Tensor | None) -> None:
        self._reconcile()
        gradients = {
            p: each for m in self._models for p, each in m._reducer.buckets.gradients.items()
        }
        stepping = {p for p in self._parameters() if p.grad is not None and p in gradients}
        layouts = [each for each in self._layouts if not stepping.isdisjoint(each.sync.parameters)]
        for layout in layouts:
            layout.take_in()
        shards = [
            s for s in map(self._shards.get, stepping) if isinstance(s, SharedOut) and s.is_owned
        ]
        for shard in shards:
            if self._reduce_scatter:
                gradient = shard.scattered_gradient.view(shard.value.shape)
            else:
                whole = (
                    gradients[shard.parameter].precise()
                    if shard.has_master
                    else shard.parameter.grad
                )
                assert whole is not None
                gradient = shard.cut(whole.to_dense())
            gradient = gradient.to(shard.value.dtype)
            shard.value.grad = gradient if scale is None else gradient / scale
        self._step_inner()
        for shard in shards:
            shard.value.grad = None
            shard.round_master()
        for parameter in stepping:
            self.state.setdefault(parameter, {})  # So that no rank takes the optimizer for new.
        self._is_gathering = True
        # On a GPU, a gathering that fails may spoil even the shard that this rank has sent.
        at_risk = [s.elements for s in shards if self._survival and not s.elements.is_cpu]
        copies = [each.clone() for each in at_risk]
        self._reducer.with_peers(lambda: self._gather(layouts))
        for elements, copy in zip(at_risk, copies, strict=True) if self._is_gathering else ():
            elements.copy_(copy)

    def _gather(self, layouts: list[Layout]) -> None:
        for layout in layouts:
            before = layout.sync.collectives
            layout.gather(self._overlap)
            if not self._reduce_scatter:
                layout.model._reducer.buckets.other_collectives += layout.sync.collectives - before
        if self._survival:
            self._survival.check_gpu()
        self._is_gathering = False

    @torch.no_grad()
    def _reshard(self) -> None:
        """Collective, on the model's new communicator."""
        parameters, own, sizes = self._parameters(), self._salvaged or {}, {}
        if self._salvaged is None and not self._is_stand_in:
            for layout in () if self._is_gathering else self._layouts:
                layout.take_in()
            shards = [self._shards.get(p) or Shard(p) for p in parameters]
            sizes = {
                n: each.parameter.numel()
                for n, each in enumerate(shards)
                if isinstance(each, SharedOut)
            }
            own = _salvage.with_weights(self._own_state()["state"], shards)
        whole = _salvage.gather(self._reducer.comm, own, self._salvaged is not None, sizes)
        groups = self._own_state()["param_groups"]
        self._salvaged, state = whole, {number: dict(each) for number, each in whole.items()}
        for number, entries in state.items():
            parameters[number].copy_(entries.pop(_salvage.WEIGHT, parameters[number]))
        self._shards, self._layouts, self._inner = {}, [], None
        self.state.clear()
        self._load([{"state": state, "param_groups": groups}])
        self._salvaged, self._is_gathering, self._is_stand_in = None, False, False

    def _step_inner(self, *arguments: Any) -> Any:
        shards = self._shards
        self._inner.state = defaultdict(
            dict, {shards[p].value if p in shards else p: each for p, each in self.state.items()}
        )
        loss = self._inner.step(*arguments)
        self._take_from_inner()
        return loss

    # ---- Checkpoints. ----

    def _error_feedback(self, is_whole: bool) -> dict[str, Any]:
        states = {}
        for number, model in enumerate(self._models):
            if has_error_feedback(model._options):
                states[number] = state = dict(model.error_feedback_state())
                if is_whole:
                    state["residuals"] = _checkpoint.gather(model._reducer.comm, state["residuals"])
        return {"error_feedback": states} if states else {}

    def local_state_dict(self) -> dict[str, Any]:
        """This rank's shard of the state, without the others. Only error feedback is copied."""
        return self._own_state() | self._error_feedback(is_whole=False)

    def _own_state(self) -> dict[str, Any]:
        numbers = {parameter: number for number, parameter in enumerate(self._parameters())}
        state = {
            number: _checkpoint.own_entries(self._shards.get(p) or Shard(p), self.state[p])
            for p, number in numbers.items()
            if p in self.state
        }
        return {
            "version": _checkpoint.SHARD_VERSION,
            "state": state,
            "owned": [
                n for p, n in numbers.items() if p not in self._shards or self._shards[p].is_owned
            ],
            "param_groups": [
                group | {"params": [numbers[p] for p in group["params"]]}
                for group in self.param_groups
            ],
        }

    def _whole_state_dict(self) -> dict[str, Any]:
        own = self._own_state()
        state = _checkpoint.gather(self._reducer.comm, own["state"])
        return {"state": state, "param_groups": own["param_groups"]}

    def state_dict(self, *, wait_seconds: float = 60) -> dict[str, Any]:
        """Collective. The whole state, on the CPU, as the plain optimizer would give it."""
        if self.shard_state_dict:
            return self.local_state_dict()
        self._reducer.comm._require_all("state_dict(), unlike local_state_dict(),", wait_seconds)
        return self._whole_state_dict() | self._error_feedback(is_whole=True)

    def load_state_dict(self, state_dict: dict[str, Any] | Sequence[dict[str, Any]]) -> None:
        """Takes whole state, as from a plain optimizer; this rank's shard; or a list of all."""
        files = list(state_dict) if isinstance(state_dict, Sequence) else [state_dict]
        self._load(files)
        for number, model in enumerate(self._models):
            if has_error_feedback(model._options):
                saved = (file.get("error_feedback", {}).get(number) for file in files)
                model.load_error_feedback_state([each for each in saved if each is not None])

    def _load(self, files: list[dict[str, Any]]) -> None:
        self._reconcile()
        groups = files[0]["param_groups"]
        entries = _checkpoint.entries_for(self._shards, self._groups_as_saved(groups), files)
        masters = {p: each.pop(_checkpoint.MASTER, None) for p, each in entries.items()}
        inner_groups = [
            _settings_of(saved) | {"params": [id(value) for value in inner["params"]]}
            for saved, inner in zip(groups, self._inner.param_groups, strict=True)
        ]
        state = {id(self._shards[p].value): each for p, each in entries.items() if each}
        self._inner.load_state_dict({"state": state, "param_groups": inner_groups})
        self.state = defaultdict(dict, {parameter: {} for parameter in entries})
        self._take_from_inner()
        for parameter, master in masters.items():
            if master is not None and self._shards[parameter].has_master:
                self._shards[parameter].value.data.copy_(master)

    def _groups_as_saved(self, saved: list[_ParamGroup]) -> list[_ParamGroup]:
        """Without `params` it lists no frozen parameters, where a plain optimizer does."""
        every = list({p: None for model in self._models for p in model.parameters()})
        if self._takes_all and [len(group["params"]) for group in saved] == [len(every)]:
            return [{"params": every}]
        return self.param_groups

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
