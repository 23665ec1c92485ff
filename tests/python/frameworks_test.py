"""PyTorch's own parallel layers, unchanged, against one process on the whole batch."""

import copy
import os
import time
from pathlib import Path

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

from fusecomm.torch import DataParallel, Grid, ShardedOptimizer, inspect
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


def is_shared_memory(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < stop:
            return "fusecomm" in line


@pytest.mark.parametrize(
    ("backend", "setting"), [("fusecomm", None), ("fusecomm", "1"), ("gloo", None)]
)
def test_ddps_buckets_are_in_bucket_memory_unless_the_user_says_otherwise(backend, setting):
    @on_ranks(2, backend=backend, **({"DDP_DISABLE_COMM_MEM": setting} if setting else {}))
    def _(rank, size):
        reference = nn.Sequential(nn.Linear(8, 2000), nn.Linear(2000, 200))
        model = DistributedDataParallel(copy.deepcopy(reference), gradient_as_bucket_view=True)
        train(reference, sgd(reference))
        train(model, sgd(model), rank)
        gradient = model.module[1].weight.grad
        assert is_shared_memory(gradient) == ((backend, setting) == ("fusecomm", None))
        assert os.environ.get("DDP_DISABLE_COMM_MEM") == setting
        assert len(list(torch.utils.data.DataLoader(range(2), num_workers=1))) == 2
        dist.destroy_process_group()
        assert_close(gradient, reference[1].weight.grad, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("declines", [False, True])
def test_fsdp2s_buffers_come_from_a_pool_unless_the_user_declines(declines):
    @on_ranks(2)
    def _(rank, size):
        reference = nn.Sequential(nn.Linear(8, 2000), nn.Tanh())
        model = fully_shard(copy.deepcopy(reference), mesh=dist.init_device_mesh("cpu", (size,)))
        if declines:
            model.set_allocate_memory_from_process_group_for_comm(False)
        train(reference, sgd(reference))
        train(model, sgd(model), rank)
        assert_close(model[0].weight.full_tensor(), reference[0].weight)
        addresses, kept = set(), []
        for _ in range(5):
            train(model, sgd(model), rank)
            gradient = model[0].weight.grad.to_local()
            assert is_shared_memory(gradient) != declines
            addresses.add(gradient.data_ptr())
            kept += [gradient] if rank == 1 else []
        assert declines or rank == 1 or len(addresses) <= 2


@pytest.mark.parametrize("order", ["tp-dp-pp", "pp-dp-tp"])
def test_a_grid_gives_process_groups_and_a_mesh(order):
    @on_ranks(4)
    def _(rank, size):
        grid = Grid(tp=2, order=order)
        for axis in ("tp", "dp", "pp"):
            assert dist.get_process_group_ranks(grid.process_group(axis)) == getattr(
                grid, axis
            ).all_gather(rank)
        model, reference = model_and_reference()
        fully_shard(model, mesh=grid.device_mesh()["dp"])
        train(model, sgd(model), grid.dp.rank)
        train(reference, sgd(reference))
        assert_close([p.full_tensor() for p in model.parameters()], list(reference.parameters()))


def test_the_profiler_and_the_accessors_show_collectives_and_buckets():
    @on_ranks(2)
    def _(rank, size):
        model = DataParallel(model_and_reference()[0], bucket_size=300)
        with torch.profiler.profile(record_shapes=True) as profile:
            time.sleep(0.2 * rank)
            dist.all_reduce(torch.ones(7), async_op=True).wait()
            dist.barrier()
            train(model, ShardedOptimizer(model, torch.optim.SGD), rank)
        events = {each.name: each for each in profile.events()}
        assert {
            "fusecomm:barrier",
            "fusecomm:gradients, bucket 1",
            "fusecomm:parameters, bucket 0",
        } <= set(events)
        assert events["fusecomm:all_reduce"].input_shapes == [[7]]
        assert rank == 1 or events["fusecomm:all_reduce"].time_range.elapsed_us() > 50_000
        assert "barrier" in inspect().last_calls()[-1]
        assert inspect(model).counters()["fused_tensors"] == 12
        assert inspect(dist.group.WORLD).sharp_status()["active"] is False
