"""Times a GPT's pipeline steps on 2 stages, in turns with torch.distributed.pipelining on Gloo.

Start it with `fusecomm run -n 2 --no-bind`, as: time_pipeline.py SECONDS
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from gpt import BYTES, Config, Part, loss_of
from torch.distributed import pipelining

from fusecomm.torch import Pipeline, parts_of
from fusecomm.torch.pipeline.pipeline import Schedule
from time_torch import finish, in_turns, join

MICRO_BATCHES, SAMPLES, WIDTHS = 8, 2, (64, 192)
# Ours, its chunks, and PyTorch's class for the same order.
SCHEDULES: dict[str, tuple[Schedule, int, Any]] = {
    "1F1B": ("1f1b", 1, pipelining.Schedule1F1B),
    "Interleaved 1F1B": ("1f1b", 2, pipelining.ScheduleInterleaved1F1B),
    "ZB-H1": ("zb-h1", 1, pipelining.ScheduleInterleavedZeroBubble),
    "ZB-V": ("zb-v", 2, pipelining.ScheduleZBVZeroBubble),
}


def prepare(config: Config, title: str) -> dict[str, Callable[[], object]]:
    """A step of ours, one of PyTorch's, and this stage's compute with no pipeline."""
    schedule, chunks, peer_class = SCHEDULES[title]
    parts, last = parts_of(dist.get_rank(), 2, chunks, schedule), 2 * chunks - 1
    torch.manual_seed(0)
    tokens = torch.randint(BYTES, (MICRO_BATCHES * SAMPLES, config.context + 1))
    inputs, targets = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
    own, theirs = (torch.nn.ModuleList(Part(config, p, last + 1) for p in parts) for _ in range(2))
    pipeline = Pipeline(list(own), None, loss=loss_of, schedule=schedule)
    stages = [
        pipelining.PipelineStage(module, part, last + 1, torch.device("cpu"))
        for module, part in zip(theirs, parts, strict=True)
    ]
    peer = peer_class(stages[0] if title == "1F1B" else stages, MICRO_BATCHES, loss_fn=loss_of)

    def own_step() -> None:
        pipeline.train(inputs.chunk(MICRO_BATCHES), targets.chunk(MICRO_BATCHES))

    def peer_step() -> None:
        theirs.zero_grad()
        given = [inputs] if 0 in parts else []
        peer.step(*given, target=targets if last in parts else None, return_outputs=False)

    def compute_alone() -> None:
        own.zero_grad()
        hidden = torch.ones(SAMPLES, config.context, config.width)
        for _ in range(MICRO_BATCHES):
            for module, part in zip(own, parts, strict=True):
                output = module(hidden.clone().requires_grad_() if part else inputs[:SAMPLES])
                if part == last:
                    loss_of(output, targets[:SAMPLES]).backward()
                else:
                    output.backward(hidden)

    own_step()
    peer_step()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (own, theirs)))
    return {"fusecomm": own_step, "pytorch": peer_step, "alone": compute_alone}


def main() -> None:
    join("gloo")
    report = {}
    for width in WIDTHS:
        seconds = float(sys.argv[1]) * width / sum(WIDTHS) / len(SCHEDULES)
        for title in SCHEDULES:
            steps = prepare(Config(layers=4, width=width, context=64), title)
            report[f"{title}, width {width}"] = in_turns(steps, seconds, warmups=0)
    finish(report)


if __name__ == "__main__":
    main()
