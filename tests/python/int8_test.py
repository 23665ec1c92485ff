"""int8 between hosts, from Python and the command. Without shared memory each rank is a host."""

import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fusecomm
from command import report
from fusecomm.sync import Sync
from fusecomm.torch import DataParallel, Grid, Pipeline, ShardedOptimizer
from fusecomm.torch.backend.communicator import TensorCommunicator
from torch_ranks import on_ranks

APART = {"FUSECOMM_BACKEND": "tcp"}


def make(wire=torch.int8, reduce_scatter=False, **options):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(20, 70), nn.Tanh(), nn.Linear(70, 3))
    model = DataParallel(layers, wire_dtype=wire, **options)
    return model, ShardedOptimizer(model, torch.optim.SGD, lr=0.1, reduce_scatter=reduce_scatter)


def train(model, optimizer, rank, steps):
    for step in steps:
        optimizer.zero_grad()
        random = torch.Generator().manual_seed(100 * step + rank)
        model(torch.randn(5, 20, generator=random)).square().mean().backward()
        optimizer.step()
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("size", [2, 3])
def test_the_bits_depend_on_neither_buckets_nor_sharding_nor_a_restart(size):
    @on_ranks(size, **APART)
    def _(rank, size):
        expected = train(*make(), rank, range(6))
        exact = train(*make(torch.float32), rank, range(6))
        assert_close(expected, exact, rtol=0, atol=1e-3)
        assert not expected.equal(exact)
        for options in ({"bucket_size": 1}, {"bucket_size": "auto"}, {"reduce_scatter": True}):
            assert train(*make(**options), rank, range(6)).equal(expected), options
        model, optimizer = make()
        train(model, optimizer, rank, range(3))
        whole = through_a_file(optimizer.state_dict())
        without = whole | {"state": {}}  # Plain SGD has none of its own.
        for state in (whole, through_a_file(optimizer.local_state_dict()), without):
            resumed = make(bucket_size=300) if state is whole else make()
            resumed[0].load_state_dict(model.state_dict())
            resumed[1].load_state_dict(state)
            assert train(*resumed, rank, range(3, 6)).equal(expected) == (state is not without)


def test_on_fewer_hosts_all_that_was_owed_is_kept():
    @on_ranks(3, **APART)
    def _(rank, size):
        def owed(states):
            hosts = [named for each in states for named in each["residuals"].values()]
            return sum(named["0.weight"].sum(0) for named in hosts)

        model, optimizer = make()
        train(model, optimizer, rank, range(2))
        saved = model.communicator().all_gather(model.error_feedback_state())
        pair = torch.distributed.new_group([0, 1])
        if rank < 2:
            smaller = DataParallel(model.module.cpu(), pair, wire_dtype=torch.int8)
            with pytest.raises(ValueError, match="lacks that of host"):
                smaller.load_error_feedback_state(saved[rank])
            with pytest.raises(ValueError, match="later fusecomm"):
                smaller.load_error_feedback_state(saved[rank] | {"version": 2})
            smaller.load_error_feedback_state(saved)
            now = smaller.communicator().all_gather(smaller.error_feedback_state())
            assert owed(saved).any() and torch.allclose(owed(now), owed(saved), atol=1e-9)
        torch.distributed.barrier()


def test_a_tied_weight_needs_one_rounding_at_both_ends():
    @on_ranks(2)
    def _(rank, size):
        grid = Grid(pp=2)
        own = DataParallel(nn.Linear(2, 2), grid.dp, wire_dtype=(torch.int8, torch.float32)[rank])
        with pytest.raises(fusecomm.Error, match="drift apart"):
            Pipeline([own], grid.pp, loss=max, tied=True, tied_parameter=own.module.weight)


def test_arrays_resume_from_a_saved_state():
    @on_ranks(2, **APART)
    def _(rank, size):
        comm = TensorCommunicator.of()
        gradient = np.random.default_rng(rank).normal(size=300).astype(np.float32)
        first, resumed = (Sync(comm, {"w": gradient}, wire_dtype="int8") for _ in "ab")

        def step(sync):
            sync.add("w", gradient)
            sync.finish()
            return sync.gradients["w"].tolist()

        before = step(first)
        resumed.load_state_dict(first.state_dict())
        assert step(resumed) == step(first) != before


@pytest.mark.parametrize("flags", ["--ranks 2", "--ranks 4 --sharding 2"])
def test_the_command_reports_the_bytes_and_the_error(flags, tmp_path):
    (table := tmp_path / "tensors.tsv").write_text("name\tshape\na\t700x300\nb\t77\n")
    arguments = f"sync {flags} --wire-dtype int8 --steps 2 --tensors"
    apart, together = report(arguments, table, env=APART), report(arguments, table)
    assert apart["verified"] and 0 < apart["relative_error"] < 0.01
    assert apart["wire_bytes"] / apart["unfused"]["wire_bytes"] < (
        0.27 if flags == "--ranks 2" else 0.4
    )
    assert (together["wire_bytes"], together["relative_error"]) == (0, 0)
