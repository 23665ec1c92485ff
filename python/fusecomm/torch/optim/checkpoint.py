"""A sharded optimizer's state: whole, or as each rank's shard."""

import copy
from itertools import chain
from typing import Any

import torch

from fusecomm.torch import _compat
from fusecomm.torch._checkpoint import StateSlice
from fusecomm.torch.backend.communicator import TensorCommunicator
from fusecomm.torch.optim.shards import Shard

# Version 1, which has no number, is the plain optimizer's format. Version 2 is one rank's shard.
SHARD_VERSION = 2
OWN_KEYS = ("version", "owned", "error_feedback")  # Beside those of the inner optimizer.
MASTER = "master_weight"
Entries = dict[str, Any]


def _has_elements(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0


def own_entries(shard: Shard, entries: Entries) -> Entries:
    """Without a copy."""
    _compat.stage_by_values(StateSlice)
    if shard.has_master and shard.is_owned:
        entries = entries | {MASTER: shard.value.detach()}
    return {
        name: StateSlice(value, shard.start, shard.form[2])
        if shard.is_slice and _has_elements(value) and value.shape == shard.value.shape
        else value
        for name, value in entries.items()
    }


def gather(comm: TensorCommunicator, own: dict[int, Entries]) -> dict[int, Entries]:
    """Collective. Each tensor goes straight to its place in the result, on the CPU."""
    slices = {
        (number, name): value
        if isinstance(value, StateSlice)
        else StateSlice(value.reshape(-1), 0, value.shape)
        for number, entries in own.items()
        for name, value in entries.items()
        if _has_elements(value)
    }
    listed = {
        (number, name): ("slice", each.start, len(each.values), tuple(each.shape), each.dtype)
        if (each := slices.get((number, name))) is not None
        else ("value", value)
        for number, entries in own.items()
        for name, value in entries.items()
    }
    state: dict[int, Entries] = {}
    filled = set()
    for rank, theirs in enumerate(comm.all_gather(listed)):
        for (number, name), (kind, *described) in theirs.items():
            entries = state.setdefault(number, {})
            if kind == "value":
                entries[name] = described[0]
                continue
            start, count, shape, dtype = described
            if name not in entries:
                entries[name] = torch.zeros(shape, dtype=dtype, device="cpu")
            if (number, name, start) not in filled:
                filled.add((number, name, start))
                part = entries[name].view(-1)[start : start + count]
                if rank == comm.rank:
                    part.copy_(slices[number, name].values)
                comm.broadcast([part], rank)
    return dict(sorted(state.items()))


def _cut_tensor(shard: Shard, name: str, sources: list[Any]) -> torch.Tensor:
    shape = shard.parameter.shape
    if sources[0].shape != shape:
        raise ValueError(
            f"the saved '{name}' has the shape {tuple(sources[0].shape)}, but its parameter has "
            f"{tuple(shape)}; for an optimizer that is not elementwise, set whole_tensors=True"
        )
    parts, at, stop = [], shard.start, shard.start + shard.value.numel()
    for start, values in sorted(
        (
            (each.start, each.values) if isinstance(each, StateSlice) else (0, each.reshape(-1))
            for each in sources
        ),
        key=lambda source: source[0],
    ):
        if start <= at < min(stop, start + len(values)):
            parts.append(values[at - start : stop - start])
            at += len(parts[-1])
    if at < stop:
        raise _lacking_shards()
    return torch.cat(parts).view(shard.value.shape)


def _lacking_shards() -> ValueError:
    return ValueError(
        "the saved shard lacks part of this rank's state; to load on other ranks or with other "
        "options, give a list of all ranks' shards"
    )


def cut(shard: Shard, saved: list[Entries]) -> Entries:
    """A copy of the shard's state, out of whole state or any number of shards."""
    entries = {}
    for name in {name: None for each in saved for name in each} if shard.is_owned else ():
        sources = [each[name] for each in saved if name in each]
        is_cut = isinstance(sources[0], StateSlice) or shard.is_slice and _has_elements(sources[0])
        entries[name] = _cut_tensor(shard, name, sources) if is_cut else copy.deepcopy(sources[0])
    return entries


def _match(groups: list[Any], saved_groups: list[Any]) -> dict[torch.Tensor, Any]:
    """Each parameter's key in the saved state, which may have left out the frozen ones."""
    keys = [list(group["params"]) for group in saved_groups]
    listed = [group["params"] for group in groups]
    for parameters in (listed, [[p for p in each if p.requires_grad] for each in listed]):
        if list(map(len, parameters)) == list(map(len, keys)):
            return dict(zip(chain(*parameters), chain(*keys), strict=True))
    raise ValueError(
        f"the state's groups have {list(map(len, keys))} parameters, but the optimizer's have "
        f"{list(map(len, listed))}; give it the same `params`, frozen ones too"
    )


def entries_for(
    shards: dict[torch.Tensor, Shard], groups: list[Any], files: list[dict[str, Any]]
) -> dict[torch.Tensor, Entries]:
    """This rank's share of what is saved, for each parameter that has any."""
    if (version := max(file.get("version", 1) for file in files)) > SHARD_VERSION:
        raise ValueError(f"the state has version {version}, from a later fusecomm")
    owned = {key for file in files for key in file.get("owned", file["state"])}
    entries = {}
    for parameter, key in _match(groups, files[0]["param_groups"]).items():
        saved = [file["state"][key] for file in files if key in file["state"]]
        if saved and parameter in shards:
            if shards[parameter].is_owned and key not in owned:
                raise _lacking_shards()
            entries[parameter] = cut(shards[parameter], saved)
    return entries
