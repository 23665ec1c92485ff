"""PyTorch's own parallel layers, unchanged, against one process on the whole batch."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from torch_ranks import on_ranks


def model_and_reference():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    return model, copy.deepcopy(model)


def train(model, optimizer, rank=None):
    for step in range(3):
        batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(batch if rank is None else batch.chunk(2)[rank]).square().mean().backward()
        optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


@pytest.mark.parametrize("kind", ["plain", "unused", "hook", "zero"])
def test_ddp(kind):
    @on_ranks(2)
    def _(rank, size):
        model, reference = model_and_reference()
        if kind == "unused":
            model.spare, reference.spare = (nn.Parameter(torch.ones(3)) for _ in "ab")
        ddp = DistributedDataParallel(model, find_unused_parameters=kind == "unused")
        if kind == "hook":
            ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
        zero = kind == "zero" and ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9
        )
        train(ddp, zero or sgd(model), rank)
        train(reference, sgd(reference))
        assert_close(
            model.state_dict(),
            reference.state_dict(),
            rtol=0,
            atol=1e-3 if kind == "hook" else 1e-6,
        )
        with ddp.no_sync():
            if rank == 0:
                ddp(torch.ones(8)).sum().backward()
        dist.barrier()


def test_a_hook_may_wait_for_collectives_inside_its_callbacks():
    @on_ranks(2)
    def _(rank, size):
        model, reference = model_and_reference()
        ddp = DistributedDataParallel(model)
        state = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=8, start_powerSGD_iter=2, min_compression_rate=0.1
        )
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        train(ddp, sgd(model), rank)
        train(reference, sgd(reference))
        assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0.02)


def test_fsdp2():
    @on_ranks(2)
    def _(rank, size):
        model, reference = model_and_reference()
        for module in (model[0], model):
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (size,)))
        train(model, sgd(model), rank)
        train(reference, sgd(reference))
        assert_close([p.full_tensor() for p in model.parameters()], list(reference.parameters()))


def test_pipelining():
    @on_ranks(2)
    def _(rank, size):
        model, reference = model_and_reference()
        batch, target = torch.randn(2, 8, 8)
        stage = PipelineStage(model[:2] if rank == 0 else model[2], rank, size, torch.device("cpu"))
        schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
        schedule.step(batch) if rank == 0 else schedule.step(target=target)
        nn.functional.mse_loss(reference(batch), target).backward()
        assert_close(model[2 * rank].weight.grad, reference[2 * rank].weight.grad)
