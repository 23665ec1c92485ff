"""The share of a GPT's steps that the check for drift takes. Run it under `fusecomm run`."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from gpt import BYTES, Config, Part, loss_of

from fusecomm.torch import DataParallel

STEPS, SAMPLES = 192, 2


def share_of(config: Config) -> float:
    model, spent = DataParallel(Part(config)), []

    def timed(method: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: Any, **keywords: Any) -> None:
            start = time.perf_counter()
            method(*arguments, **keywords)
            spent.append(time.perf_counter() - start)

        return call

    for name in ("before_step", "compare_if_due"):
        setattr(model.reducer.drift, name, timed(getattr(model.reducer.drift, name)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(BYTES, (SAMPLES, config.context + 1))
    start = time.perf_counter()
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_of(model(tokens[:, :-1]), tokens[:, 1:]).backward()
        optimizer.step()
    return sum(spent) / (time.perf_counter() - start)


if __name__ == "__main__":
    dist.init_process_group("fusecomm")
    share = share_of(Config(layers=2, width=64, context=64))
    if dist.get_rank() == 0:
        print(share)
    dist.destroy_process_group()
