"""Times training steps under several wrappers in turns, and prints their milliseconds as JSON.

Under `fusecomm run`: time_steps.py BACKEND SECONDS MODEL[,MODEL...] WRAPPER[,WRAPPER...]
Each model takes about SECONDS.
"""

import functools
import itertools
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from gpt import BYTES, HEAD_WIDTH, Config, Part, loss_of
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from fusecomm import Communicator
from fusecomm.torch import DataParallel
from time_torch import finish, in_turns

Wrapper = Callable[[nn.Module], nn.Module]
Step = Callable[[], object]


def fsdp2(model: nn.Module) -> nn.Module:
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
    return model


communicator = functools.cache(Communicator)


def bare_loop(model: nn.Module) -> nn.Module:
    """The least that a wrapper does: it copies each gradient into bucket memory, and averages."""
    parameters = list(model.parameters())
    counts = [each.numel() for each in parameters]
    bucket, arrivals = communicator().empty(sum(counts)), itertools.count(1)

    def arrive(view: torch.Tensor, parameter: torch.Tensor) -> None:
        assert parameter.grad is not None
        parameter.grad = view.copy_(parameter.grad)
        if next(arrivals) % len(parameters) == 0:
            communicator().all_reduce(bucket, "avg")

    for parameter, part in zip(parameters, torch.from_numpy(bucket).split(counts), strict=True):
        hook = functools.partial(arrive, part.view_as(parameter))
        parameter.register_post_accumulate_grad_hook(hook)
    return model


def linear(wrap: Wrapper) -> Step:
    """100 MiB of gradients, and as little compute as there can be."""
    layers, width = 25, 1024
    model = wrap(nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))))

    def step() -> None:
        model.zero_grad()
        model(torch.ones(1, width)).sum().backward()

    return step


def gpt(width: int, wrap: Wrapper) -> Step:
    """On few tokens, so that the noise of the compute does not drown what a wrapper adds."""
    config = Config(layers=8, width=width, context=16)
    model, tokens = wrap(Part(config)), torch.randint(BYTES, (1, config.context + 1))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        loss_of(model(tokens[:, :-1]), tokens[:, 1:]).backward()
        optimizer.step()

    return step


WRAPPERS: dict[str, Wrapper] = {
    "none": lambda model: model,
    "ddp": DistributedDataParallel,
    "ddp-views": functools.partial(DistributedDataParallel, gradient_as_bucket_view=True),
    "fsdp2": fsdp2,
    "bare-loop": bare_loop,
    "fused": DataParallel,
}
MODELS: dict[str, Callable[[Wrapper], Step]] = {
    "linear": linear,
    "gpt": functools.partial(gpt, 512),
    "narrow": functools.partial(gpt, HEAD_WIDTH),
}


def main(backend: str, seconds: str, models: str, wrappers: str) -> None:
    dist.init_process_group(backend)
    # The models are freed here. If DDP outlives a Gloo group, freeing it may hang.
    report = {
        model: in_turns(
            {name: MODELS[model](WRAPPERS[name]) for name in wrappers.split(",")},
            float(seconds),
            warmups=3,
        )
        for model in models.split(",")
    }
    finish(report)


if __name__ == "__main__":
    main(*sys.argv[1:])
