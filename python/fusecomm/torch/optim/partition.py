"""Which of an optimizer's parameters this rank steps, and the inner optimizer that does it."""

import copy
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from fusecomm.torch.backend import origin
from fusecomm.torch.backend.errors import refusal
from fusecomm.torch.backend.step_hooks import parameters_of
from fusecomm.torch.data_parallel import DataParallel
from fusecomm.torch.data_parallel.checkpointing import error_feedback_left_alone
from fusecomm.torch.data_parallel.sync import SyncOptions, TensorSync
from fusecomm.torch.optim import checkpoint
from fusecomm.torch.optim.granularity import Factory, Granularity
from fusecomm.torch.optim.shards import BucketShard, Shard, ShardGroup

ParamGroup = dict[str, Any]


def _settings_of(group: ParamGroup) -> ParamGroup:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def local_parameters(models: list[DataParallel]) -> dict[torch.Tensor, None]:
    """Each rank steps its own."""
    return {p: None for each in models for p in each.reducer.replicated.local_parameters()}


def trainable_parameters(models: list[DataParallel]) -> list[torch.Tensor]:
    for model in models:
        model.reducer.buckets.refresh()
    trainable = {p for each in models for p in each.reducer.buckets.gradients}
    trainable |= {p for p in local_parameters(models) if p.requires_grad}
    return list({p: None for each in models for p in each.parameters() if p in trainable})


@dataclass(frozen=True)
class Policy:
    granularity: Granularity
    sharding: int | None
    master_weights: bool
    reduce_scatter: bool
    overlap: bool
    takes_all: bool  # It follows the models' parameters, since it was given none.


class Partition:
    """The outer optimizer's `param_groups` and `state` are the user's; the inner one follows."""

    def __init__(
        self,
        outer: torch.optim.Optimizer,
        models: list[DataParallel],
        make: Factory,
        policy: Policy,
    ) -> None:
        self._outer: torch.optim.Optimizer = weakref.proxy(outer)
        self.models, self._make, self.policy = models, make, policy
        device = models[0].reducer.buckets.device()
        self._is_eager = bool(make([torch.zeros(2, 2, device=device, requires_grad=True)]).state)
        self.shards: dict[torch.Tensor, Shard] = {}
        self.groups: list[ShardGroup] = []
        self.inner: Any = None

    def parameters(self) -> list[torch.Tensor]:
        return parameters_of(self._outer)

    def synchronize(self) -> None:
        for group in self.groups if self.policy.overlap else ():
            group.await_all()

    # ---- Following the user's groups. ----

    def refresh(self) -> None:
        """Collective if parameters have been added, unfrozen or converted."""
        self.synchronize()
        if any(shard.is_converted() for shard in self.shards.values()):
            return self.shard_anew([self.whole_state()])
        groups, parameters = self._outer.param_groups, self.parameters()
        in_models = {p: each for each in self.models for p in each.reducer.buckets.gradients}
        known = in_models | {p: None for p in local_parameters(self.models) if p.requires_grad}
        if self.policy.takes_all and not known.keys() <= set(parameters):
            first, others = groups[0], set(parameters[len(groups[0]["params"]) :])
            listed = [p for p in trainable_parameters(self.models) if p not in others]
            first["params"] = list(dict.fromkeys(listed + first["params"]))
            return self.refresh()
        if any(p.requires_grad and p not in known for p in parameters):
            self._check_owned(parameters)
            return self.refresh()
        sharded = self._shardable(in_models)
        new = [
            p
            for p in parameters
            if p not in self.shards or p in sharded and type(self.shards[p]) is Shard
        ]
        if new:
            self._add_shards(new, {p: in_models[p] for p in new if p in sharded})
        self._follow_groups()

    def _follow_groups(self) -> None:
        groups, inner_groups = self._outer.param_groups, self.inner.param_groups
        inner_groups[:] = [*inner_groups, *({} for _ in groups)][: len(groups)]
        for inner, group in zip(inner_groups, groups, strict=True):
            inner.update(self._inner_group(group))

    def _shardable(self, trainable: Iterable[torch.Tensor]) -> set[torch.Tensor]:
        """Two parameters in one memory, as load_state_dict(assign=True) makes of a tied one, are
        stepped whole on every rank."""
        if self.policy.granularity is Granularity.NONE:
            return set()
        sharded = {p for p, shard in self.shards.items() if isinstance(shard, BucketShard)}
        addresses = {p: p.data_ptr() for p in trainable if p not in sharded}
        counts = Counter(addresses.values())
        return sharded | {p for p, address in addresses.items() if counts[address] == 1}

    def _check_owned(self, parameters: list[torch.Tensor]) -> None:
        trainable = set(trainable_parameters(self.models))
        if any(p.requires_grad and p not in trainable for p in parameters):
            if self.inner is None:
                raise ValueError("a parameter does not belong to the wrapped model")
            raise refusal(
                "a parameter of the optimizer is not in the wrapped model; if it was replaced, "
                "as by load_state_dict(assign=True), make the optimizer after that"
            )

    def _inner_group(self, group: ParamGroup, among: Any = None) -> ParamGroup:
        shards = (
            self.shards.get(p) or Shard(p) for p in group["params"] if among is None or p in among
        )
        return _settings_of(group) | {"params": [each.value for each in shards if each.is_owned]}

    def _group_of(self, model: DataParallel, parameters: set[torch.Tensor]) -> ShardGroup:
        policy, reducer = self.policy, model.reducer
        sharding = policy.sharding or reducer.comm.size
        is_elastic = reducer.recovery.survives or origin.current and origin.current.has_changed_size
        while is_elastic and reducer.comm.size % sharding:
            sharding -= 1
        whole = policy.granularity is Granularity.TENSORS
        options = SyncOptions(sharding=sharding, whole_tensors=whole)
        if policy.reduce_scatter:
            sync = reducer.buckets.shard(reducer.comm, options)
        else:
            named = {
                g.name: g.parameter for p, g in reducer.buckets.gradients.items() if p in parameters
            }
            options |= {
                "bucket_bytes": reducer.buckets.options["bucket_bytes"],
                "parameters_only": True,
            }
            sync = TensorSync(reducer.comm, named, options)
        if not any(each.sync is sync for each in self.groups):
            self.groups.append(ShardGroup(reducer.buckets, sync, whole, policy.master_weights))
        return next(each for each in self.groups if each.sync is sync)

    def _add_shards(
        self, new: list[torch.Tensor], models: dict[torch.Tensor, DataParallel]
    ) -> None:
        self.shards |= {parameter: Shard(parameter) for parameter in new}
        for model in self.models:
            if own := {parameter for parameter in models if models[parameter] is model}:
                shards = self._group_of(model, own).shards
                self.shards |= {each.parameter: each for each in shards if each.parameter in models}
        groups, state = self._outer.param_groups, self._outer.state
        # A new optimizer checks them, and some make their state at once.
        fresh = self._make([self._inner_group(group, set(new)) for group in groups])
        for group, theirs in zip(groups, fresh.param_groups, strict=True):
            group.update(_settings_of(theirs) | group)
        for shard in map(self.shards.__getitem__, new):
            if shard.parameter in state:
                state[shard.parameter] = checkpoint.cut(shard, [state[shard.parameter]])
            elif self._is_eager:
                state[shard.parameter] = fresh.state.get(shard.value, {})
        self.inner = self.inner or fresh

    def _take_from_inner(self) -> None:
        parameters = {shard.value: parameter for parameter, shard in self.shards.items()}
        state = {parameters.get(key, key): each for key, each in self.inner.state.items()}
        self._outer.state.update(state)
        for group, inner in zip(self._outer.param_groups, self.inner.param_groups, strict=True):
            group.update(_settings_of(inner))

    # ---- A step. ----

    def _give_to_inner(self) -> None:
        shards, state = self.shards, self._outer.state
        self.inner.state.clear()
        self.inner.state.update(
            {shards[p].value if p in shards else p: each for p, each in state.items()}
        )

    def call_inner(self, method: Callable[[], Any]) -> Any:
        """Collective, unless nothing is sharded. It may change any parameter."""
        self.refresh()
        if self.groups:
            return self.step(None, method)
        self._give_to_inner()
        result = method()
        self._take_from_inner()
        return result

    @torch.no_grad()
    def step(
        self, scale: torch.Tensor | None, other_method: Callable[[], Any] | None = None
    ) -> Any:
        """Collective. The gradients are averaged, and yet to be divided by `scale`."""
        self.refresh()
        gradients = {p: g for m in self.models for p, g in m.reducer.buckets.gradients.items()}
        stepping = {p for p in self.parameters() if p.grad is not None and p in gradients}
        groups = [
            each
            for each in self.groups
            if other_method or not stepping.isdisjoint(each.sync.parameters)
        ]
        for group in groups:
            group.take_in()
        shards = [
            s for s in map(self.shards.get, stepping) if isinstance(s, BucketShard) and s.is_owned
        ]
        for shard in shards:
            if self.policy.reduce_scatter:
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
        if scale is not None:
            for whole_shard in self.shards.values():
                if type(whole_shard) is Shard and whole_shard.value.grad is not None:
                    whole_shard.value.grad.div_(scale)
        self._give_to_inner()
        result = (other_method or self.inner.step)()
        self._take_from_inner()
        if other_method:
            shards = [shard for group in groups for shard in group.shards if shard.is_owned]
        for shard in shards:
            shard.value.grad = None
            shard.round_master()
        for parameter in stepping:
            self._outer.state.setdefault(parameter, {})  # So that no rank takes it for new.

        def gather() -> None:
            for group in groups:
                group.gather(self.policy.overlap)

        self.models[0].reducer.recovery.run(gather)
        return result

    # ---- Its state. ----

    def _inner_state(self) -> dict[str, Any]:
        """Unsharded, it is the inner optimizer's own, with whatever its class adds."""
        with error_feedback_left_alone():
            self._follow_groups()
            self._give_to_inner()
            saved: dict[str, Any] = self.inner.state_dict()
        groups = zip(self._outer.param_groups, saved["param_groups"], strict=True)
        return saved | {"param_groups": [own | theirs for own, theirs in groups]}

    def own_state(self) -> dict[str, Any]:
        """In the format of a shard. Nothing is copied."""
        numbers = {parameter: number for number, parameter in enumerate(self.parameters())}
        state, shards = self._outer.state, self.shards
        if self.policy.granularity is Granularity.NONE:
            return self._inner_state() | {
                "version": checkpoint.SHARD_VERSION,
                "owned": list(numbers.values()),
            }
        return {
            "version": checkpoint.SHARD_VERSION,
            "state": {key: each for key, each in state.items() if isinstance(key, str)}
            | {
                number: checkpoint.own_entries(shards.get(p) or Shard(p), state[p])
                for p, number in numbers.items()
                if p in state
            },
            "owned": [n for p, n in numbers.items() if p not in shards or shards[p].is_owned],
            "param_groups": [
                group | {"params": [numbers[p] for p in group["params"]]}
                for group in self._outer.param_groups
            ],
        }

    def whole_state(self) -> dict[str, Any]:
        """Collective. In the plain optimizer's format."""
        own, local = self.own_state(), local_parameters(self.models)
        shared = {n for n, p in enumerate(self.parameters()) if p not in local} & own[
            "state"
        ].keys()
        if self.policy.granularity is not Granularity.NONE:
            comm = self.models[0].reducer.comm
            gathered = checkpoint.gather(comm, {n: own["state"][n] for n in sorted(shared)})
            own["state"] = gathered | {k: v for k, v in own["state"].items() if k not in shared}
        return {key: each for key, each in own.items() if key not in ("version", "owned")}

    def shard_anew(self, files: list[dict[str, Any]]) -> None:
        """Collective."""
        self.shards, self.groups, self.inner = {}, [], None
        self._outer.state.clear()
        self.load(files)

    def load(self, files: list[dict[str, Any]]) -> None:
        self.refresh()
        groups = files[0]["param_groups"]
        entries = checkpoint.entries_for(self.shards, self._groups_as_saved(groups), files)
        masters = {p: each.pop(checkpoint.MASTER, None) for p, each in entries.items()}
        inner_groups = [
            _settings_of(saved) | {"params": [id(value) for value in inner["params"]]}
            for saved, inner in zip(groups, self.inner.param_groups, strict=True)
        ]
        state = {id(self.shards[p].value): each for p, each in entries.items() if each}
        keys = {key for group in groups for key in group["params"]}
        state |= {
            key: copy.deepcopy(each) for key, each in files[0]["state"].items() if key not in keys
        }
        added = {key: each for key, each in files[0].items() if key not in checkpoint.OWN_KEYS}
        with error_feedback_left_alone():
            self.inner.load_state_dict(added | {"state": state, "param_groups": inner_groups})
        self._outer.state = defaultdict(dict, {parameter: {} for parameter in entries})
        self._take_from_inner()
        for parameter, master in masters.items():
            if master is not None and self.shards[parameter].has_master:
                self.shards[parameter].value.data.copy_(master)

    def _groups_as_saved(self, saved: list[ParamGroup]) -> list[ParamGroup]:
        """Without `params` it lists no frozen parameters, where a plain optimizer does."""
        every = list({p: None for model in self.models for p in model.parameters()})
        if self.policy.takes_all and [len(group["params"]) for group in saved] == [len(every)]:
            return [{"params": every}]
        return self._outer.param_groups
