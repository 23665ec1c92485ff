"""An ordinary training script with the decorator, in each kind of parallelism."""

import contextlib
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import fusecomm.torch
from dying_job import NEVER
from fusecomm.torch import DataParallel, Grid, Pipeline, ShardedOptimizer

ACCUMULATION = 3
SHARDED = {
    "sharded": {},
    "sharded in pairs": {"sharding": 2, "overlap": True},
    "reduce-scatter": {"reduce_scatter": True},
    "bfloat16": {"master_weights": True},
}
KINDS = ["ddp", "ddp with views", "fsdp", "hsdp", "data parallel", "int8", *SHARDED, "pipeline"]


def layers(width, is_plain):
    noisy = [] if is_plain else [nn.BatchNorm1d(width), nn.Dropout(0.2)]
    return nn.Sequential(
        nn.Sequential(nn.Linear(10, width), *noisy),
        nn.Sequential(nn.Tanh(), nn.Linear(width, width), *noisy[1:], nn.Linear(width, 3)),
    )


def wrapped(kind, module, device):
    if kind.startswith("ddp"):
        return DistributedDataParallel(module, gradient_as_bucket_view=kind != "ddp")
    if kind in ("fsdp", "hsdp"):
        shape, names = (
            ((2, 2), ("replica", "shard")) if kind == "hsdp" else ((dist.get_world_size(),), None)
        )
        mesh = init_device_mesh(torch.device(device).type, shape, mesh_dim_names=names)
        for each in (*module, module):
            fully_shard(each, mesh=mesh)
        return module
    options = {"int8": {"wire_dtype": torch.int8}, "bfloat16": {"accumulate_in_float32": True}}
    return DataParallel(module, bucket_size=5000, **options.get(kind, {}))


@contextlib.contextmanager
def accumulating(model, is_last):
    if hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(is_last)
    with contextlib.nullcontext() if is_last or not hasattr(model, "no_sync") else model.no_sync():
        yield


def train(
    job,
    kind,
    stop=NEVER,
    deaths=(),
    width=40,
    device="cpu",
    is_plain=False,
    commit_every=None,
    **options,
):
    """`deaths` has steps with ranks. A run that `is_plain` is the same on any number of ranks."""

    @fusecomm.torch.restartable(**options)
    def function():
        job.init_process_group()
        dtype = (
            torch.float64 if is_plain else torch.bfloat16 if kind == "bfloat16" else torch.float32
        )
        torch.manual_seed(0)
        module = layers(width, is_plain).to(device, dtype)
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(dist.get_rank())
        if kind == "pipeline":
            grid = Grid(pp=2)
            model = DataParallel(module[grid.pp.rank], grid.dp)
            pipeline = Pipeline([model], grid.pp, loss=nn.functional.mse_loss)
        else:
            model, pipeline = wrapped(kind, module, device), None
        if kind in SHARDED:
            optimizers = [ShardedOptimizer(model, optim.AdamW, lr=0.01, eps=1e-3, **SHARDED[kind])]
        else:
            first, *rest = model.parameters()
            optimizers = [
                optim.AdamW(rest, lr=0.01, eps=1e-3),
                optim.SGD([first], lr=0.01, momentum=0.9),
            ]
        schedulers = [optim.lr_scheduler.CosineAnnealingLR(each, 50) for each in optimizers]
        scales = kind in ("ddp", "data parallel", "sharded") and device == "cpu"
        scaler = torch.amp.GradScaler(
            "cpu", init_scale=2, growth_interval=40, growth_factor=1.01, enabled=scales
        )
        generator = torch.Generator().manual_seed(1)
        objects = pipeline or model, optimizers, schedulers, scaler, generator
        for step, rank, size in fusecomm.torch.steps(stop, *objects, commit_every=commit_every):
            assert (rank, size) == (dist.get_rank(), dist.get_world_size())
            if not job.goes_on(step, size):
                break
            x = torch.randn(12, 10, generator=generator)[rank::size]
            if not is_plain:
                x = x + torch.randn(10) + random.random() + np.random.rand()
            x = x.to(device, dtype)
            is_last = pipeline is not None or step % ACCUMULATION == ACCUMULATION - 1
            if pipeline is not None:
                pipeline.train([x, -x], [x[:, :3], x[:, 3:6]])
            else:
                with accumulating(model, is_last):
                    scaler.scale((model(x) - x[:, :3]).square().mean()).backward()
            if (step, rank) in deaths:
                job.die_once((step, rank))
            if is_last:
                for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                    scaler.step(optimizer)
                    optimizer.zero_grad()
                    scheduler.step()
                scaler.update()
        state = {
            name: each.full_tensor() if isinstance(each, DTensor) else each
            for name, each in model.state_dict().items()
        }
        size = dist.get_world_size()
        dist.destroy_process_group()
        return {
            "size": size,
            "scale": scaler.get_scale(),
            "state": {name: each.cpu().clone() for name, each in state.items()},
        }

    return function()
