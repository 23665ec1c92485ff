"""What must be alike on all ranks stays so, or is named. What DDP keeps local stays local."""

import copy
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fusecomm
from fusecomm.torch import DataParallel, ShardedOptimizer
from torch_ranks import on_ranks
from training import make, train

OPTIMIZERS = {
    "plain": lambda model: optim.SGD(model.parameters(), lr=0.01, momentum=0.5),
    "sharded": lambda model: ShardedOptimizer(model, optim.SGD, lr=0.01, momentum=0.5),
    "overlapped": lambda model: ShardedOptimizer(model, optim.SGD, lr=0.01, overlap=True),
}


@pytest.mark.parametrize("start", [0, 95, 97])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_learning_rate_that_differs_for_one_step_is_named_within_100(kind, start):
    @on_ranks(3)
    def _(rank, size):
        model = DataParallel(make())
        optimizer = OPTIMIZERS[kind](model)
        train(model, optimizer, rank, size, range(start))
        optimizer.param_groups[0]["lr"] *= 2 if rank == 2 else 1
        train(model, optimizer, rank, size, range(1))
        optimizer.param_groups[0]["lr"] = 0.01
        with pytest.raises(fusecomm.Error, match="learning rates .* rank 0 and rank 2"):
            train(model, optimizer, rank, size, range(99))


@pytest.mark.parametrize("culprit", [0, 2])
def test_one_flipped_bit_is_traced_to_its_tensor_and_rank(culprit):
    @on_ranks(3)
    def _(rank, size):
        module = make()
        model = DataParallel(module)
        optimizer = OPTIMIZERS["plain"](model)
        train(model, optimizer, rank, size, range(250))
        if rank == culprit:
            module[2].weight.data.view(torch.int32)[1, 7] ^= 1 << 12
        words = re.escape("'2.weight' differs between rank ") + rf"\d and rank {culprit}\b"
        with pytest.raises(fusecomm.Error, match=words):
            train(model, optimizer, rank, size, range(100))


def test_weights_that_are_frozen_or_differ_only_during_the_passes_are_no_drift():
    @on_ranks(2)
    def _(rank, size):
        module = make()
        module.average = nn.Parameter(torch.zeros(20, 20), requires_grad=False)
        model = DataParallel(module)
        optimizer, weight = OPTIMIZERS["plain"](model), model.module[0].weight
        for _ in range(200):  # As SAM does.
            optimizer.zero_grad()
            before = weight.detach().clone()
            weight.data += 0.01 * rank
            model(torch.randn(2, 20)).sum().backward()
            weight.data.copy_(before)
            optimizer.step()
            if rank == 0:
                module.average.lerp_(weight.detach(), 0.1)
        assert_close(*model.communicator().all_gather(weight.detach()), rtol=0, atol=0)


def with_an_expert(rank):
    module = make()
    module[2].weight.data += rank
    module.register_buffer("own", torch.tensor(10.0 * rank))
    module.register_buffer("common", torch.tensor(10.0 * rank))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["2.weight", "own"])
    return module


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_ignored_parameters_and_buffers_stay_local_as_under_ddp(kind):
    @on_ranks(2)
    def _(rank, size):
        theirs = DistributedDataParallel(with_an_expert(rank))
        ours = DataParallel(with_an_expert(rank))
        optimizer = OPTIMIZERS[kind](ours)
        their_optimizer = optim.SGD(theirs.parameters(), **optimizer.defaults)
        train(theirs, their_optimizer, rank, size, range(120))
        train(ours, optimizer, rank, size, range(60))
        save = getattr(optimizer, "local_state_dict", optimizer.state_dict)
        state, optimizer = copy.deepcopy(save()), OPTIMIZERS[kind](ours)
        optimizer.load_state_dict(state)
        train(ours, optimizer, rank, size, range(60, 120))
        assert_close(ours.state_dict(), theirs.state_dict())
        assert (ours.module.own, ours.module.common) == (10 * rank, 0)


def test_buffers_stay_local_without_broadcast_buffers():
    @on_ranks(2)
    def _(rank, size):
        module = nn.Sequential(make(), nn.BatchNorm1d(3))
        module[1].running_mean += 10 * rank
        theirs = DistributedDataParallel(copy.deepcopy(module), broadcast_buffers=False)
        ours = DataParallel(module, broadcast_buffers=False)
        assert module[1].running_mean[0] == 10 * rank
        for model in (theirs, ours):
            train(model, OPTIMIZERS["plain"](model), rank, size)
        assert_close(ours.state_dict(), theirs.state_dict())
        dist.barrier()
