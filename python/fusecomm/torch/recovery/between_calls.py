"""Recovering in place from a loss between two calls of steps().

The script has run code since the last commit that it cannot run again, such as a scheduler's step.
So the survivors keep their state. A new rank gets the lost one's from the commit, with the changes
that a survivor has seen since.
"""

import copy
import pickle
from typing import Any

import torch

from fusecomm.torch.backend.communicator import TensorCommunicator
from fusecomm.torch.backend.errors import Error
from fusecomm.torch.recovery.commits import Reader
from fusecomm.torch.recovery.loop import Loop
from fusecomm.torch.recovery.parts import Shards

Settings = list[list[dict[str, Any]]]


def _with_changes(own: Any, before: Any, now: Any) -> Any:
    """`own`, but for the values in which `now` differs from `before`."""
    three = own, before, now
    if all(isinstance(each, dict) for each in three):
        merged = copy.copy(now)
        for key in now.keys() & own.keys() & before.keys():
            merged[key] = _with_changes(own[key], before[key], now[key])
        return merged
    if all(type(each) in (list, tuple) and len(each) == len(now) for each in three[::-1]):
        return type(now)(map(_with_changes, *three))
    if torch.is_tensor(before) and torch.is_tensor(now):
        return own if before.shape == now.shape and torch.equal(before.cpu(), now.cpu()) else now
    return own if pickle.dumps(before) == pickle.dumps(now) else now


def _broadcast(comm: TensorCommunicator, value: Any, source: int) -> bytearray:
    own = pickle.dumps(value) if comm.rank == source else b""
    (size,) = comm.maximum([len(own)], "the size of the state")
    comm.broadcast([torch.frombuffer(data := bytearray(own or size), dtype=torch.uint8)], source)
    return data


def _settings_of(loop: Loop) -> Settings:
    return [
        [
            {key: each for key, each in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]
        for optimizer in loop.state.optimizers
    ]


def _set_settings(loop: Loop, settings: Settings) -> None:
    for optimizer, groups in zip(loop.state.optimizers, settings, strict=True):
        for group, theirs in zip(optimizer.param_groups, groups, strict=True):
            group.update(theirs)


def go_on_from_now(loop: Loop, reader: Reader, is_new: bool, has_replayed: bool) -> None:
    """Collective. A new rank that `has_replayed` that code has drawn the lost one's numbers."""
    comm, parts = loop.job.comm, loop.state.parts
    ranks = comm.all_gather((is_new, reader.own, loop.step))
    source = [each[0] for each in ranks].index(False)
    _, sources_former_rank, loop.step = ranks[source]
    is_whole = reader.ranks and reader.header.step == loop.step and len(reader.kinds) == len(parts)
    if not is_whole and any(isinstance(part, Shards) for part in parts):
        raise Error(
            "a rank was lost outside steps(), with a shard of the optimizer that has no copy; "
            "restart from a checkpoint",
            "state lost",
        )

    undivided = [part for part in parts[1:] if not part.is_divided]
    states = dict(loop.state.fetch(reader, lambda part: part.is_divided or is_new))
    before = {
        part: reader.state(parts.index(part), sources_former_rank)
        for part in undivided
        if part in states
    }
    reader.finish()
    settings = _settings_of(loop)
    if any(each[0] for each in ranks):
        data = _broadcast(comm, (settings, [part.save() for part in undivided]), source)
        if is_new:
            settings, now = pickle.loads(data)
            for part, state in zip(undivided, now, strict=True):
                states[part] = (
                    _with_changes(states[part], before[part], state) if part in before else state
                )
    try:
        for part in parts[1:] if has_replayed else parts[1:] + parts[:1]:
            if states.get(part) is not None:
                part.load(states[part])
    finally:
        _set_settings(loop, settings)
