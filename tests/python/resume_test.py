"""A run that resumes from any ordinary checkpoint ends with the bits of one that went on.

Each rank is a host and the wire is int8, so that there is error feedback to keep.
"""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import optim
from torch.distributed.checkpoint import state_dict as conversions
from torch.testing import assert_close

from fusecomm.torch import DataParallel, ShardedOptimizer
from torch_ranks import on_ranks
from training import make, train

APART = {"FUSECOMM_BACKEND": "tcp"}
OPTIMIZERS = {
    "plain": lambda model: optim.AdamW(model.parameters(), lr=0.01),
    "stateless": lambda model: optim.SGD(model.parameters(), lr=0.1),
    "sharded": lambda model: ShardedOptimizer(model, optim.AdamW, lr=0.01),
    "shards": lambda model: ShardedOptimizer(model, optim.AdamW, lr=0.01, shard_state_dict=True),
}
SAVERS = {
    "save": lambda state, path: dcp.save(state, checkpoint_id=path),
    "async_save": lambda state, path: dcp.async_save(state, checkpoint_id=path),
    "async_save with a writer": lambda state, path: dcp.async_save(
        state, storage_writer=dcp.FileSystemWriter(path)
    ),
}


def assert_same_bits(model, other):
    assert_close(list(model.parameters()), list(other.parameters()), rtol=0, atol=0)


def state_of(model, optimizer, options=None):
    parts = conversions.get_state_dict(model, optimizer, options=options)
    return dict(zip("mo", parts, strict=True))


def resume(kind, path, wire=torch.int8, options=None):
    model = DataParallel(make(), wire_dtype=wire)
    optimizer = OPTIMIZERS[kind](model)
    dcp.load(state := state_of(model, optimizer, options), checkpoint_id=path)
    conversions.set_state_dict(
        model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"], options=options
    )
    return model, optimizer


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("way", [*SAVERS, "flattened"])
def test_distributed_checkpoints(kind, way, tmp_path):
    @on_ranks(2, **APART)
    def _(rank, size):
        options = conversions.StateDictOptions(flatten_optimizer_state_dict=way == "flattened")
        model = DataParallel(make(), wire_dtype=torch.int8)
        optimizer = OPTIMIZERS[kind](model)
        train(model, optimizer, rank, size)
        saving = SAVERS.get(way, SAVERS["save"])(state_of(model, optimizer, options), tmp_path)
        train(model, optimizer, rank, size, range(3, 30))
        if way.startswith("async"):
            saving.result()
        resumed = resume(kind, tmp_path, options=options)
        train(*resumed, rank, size, range(3, 30))
        assert_same_bits(resumed[0], model)


@pytest.mark.parametrize("kind", ["plain", "sharded"])
@pytest.mark.parametrize("broadcasts", [False, True])
def test_a_full_state_dict_that_one_rank_saves(kind, broadcasts, tmp_path):
    @on_ranks(2, **APART)
    def _(rank, size):
        def fresh():
            model = DataParallel(make(), wire_dtype=torch.int8)
            return model, OPTIMIZERS[kind](model)

        options = conversions.StateDictOptions(full_state_dict=True, cpu_offload=True)
        train(*(unbroken := fresh()), rank, size)
        state = state_of(*unbroken, options)
        if rank == 0:
            torch.save(state, tmp_path / "full")
        train(*unbroken, rank, size)
        options.broadcast_from_rank0 = broadcasts
        state = {"m": {}, "o": {}} if broadcasts and rank else torch.load(tmp_path / "full")
        conversions.set_model_state_dict((resumed := fresh())[0], state["m"], options=options)
        conversions.set_optimizer_state_dict(*resumed, state["o"], options=options)
        train(*resumed, rank, size)
        assert_same_bits(resumed[0], unbroken[0])


@pytest.mark.parametrize("kind", ["plain", "sharded"])
@pytest.mark.parametrize("wires", [(torch.float32, torch.int8), (torch.int8, torch.float32)])
def test_int8_can_be_switched_on_or_off_at_a_checkpoint(kind, wires, tmp_path):
    @on_ranks(2, **APART)
    def _(rank, size):
        model = DataParallel(make(), wire_dtype=wires[0])
        optimizer = OPTIMIZERS[kind](model)
        train(model, optimizer, rank, size)
        dcp.save(state_of(model, optimizer), checkpoint_id=tmp_path)
        resumed, other = resume(kind, tmp_path, wires[1])
        assert_same_bits(resumed, model)
        entries = (each.state_dict()["state"][0]["exp_avg"] for each in (optimizer, other))
        assert_close(*entries, rtol=0, atol=0)


def test_error_feedback_of_version_1_resumes():
    @on_ranks(2, **APART)
    def _(rank, size):
        model = DataParallel(make(), wire_dtype=torch.int8)
        optimizer = OPTIMIZERS["sharded"](model)
        train(model, optimizer, rank, size)
        resumed = DataParallel(copy.deepcopy(model.module), wire_dtype=torch.int8)
        other = OPTIMIZERS["sharded"](resumed)
        other.load_state_dict(torch.load("tests/data/error_feedback_v1.pt"))
        owed, loaded = (each.error_feedback_state()["residuals"] for each in (model, resumed))
        assert owed[rank]["0.weight"].abs().max() > 1e-5
        assert_close(loaded, owed, rtol=0, atol=1e-6)
