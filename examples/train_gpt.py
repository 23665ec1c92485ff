"""Trains a small GPT on the bytes of a text, with data, sharded and pipeline parallelism.

    ./dev python examples/train_gpt.py --dp 4 --sharding 2 --plot loss.png

It starts its own ranks, or joins those of torchrun.
"""

import argparse
import json
import os
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from gpt import Config, Part, loss_of
from torch.distributed.run import main as torchrun

import fusecomm
from fusecomm.torch import DataParallel, Grid, Pipeline, ShardedOptimizer, parts_of


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def size(text: str) -> int:
    number = text.upper().removesuffix("B").removesuffix("I")
    shift = {"K": 10, "M": 20, "G": 30}.get(number[-1:], 0)
    return positive(number[:-1] if shift else number) << shift


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--text", type=Path, help="default: Python's own reference text")
    for flag, default, meaning in (
        ("--dp", 1, "ranks that see different data"),
        ("--sharding", 1, "of those, how many hold one replica between them"),
        ("--pp", 1, "pipeline stages"),
        ("--chunks", 1, "parts of the model on each stage"),
        ("--global-batch", 32, "samples in a step"),
        ("--micro-batch", 2, "samples in a forward pass"),
        ("--steps", 50, "optimizer steps"),
        ("--layers", 4, "transformer blocks"),
        ("--width", 128, "a multiple of 32"),
        ("--context", 64, "bytes in a sample"),
    ):
        parser.add_argument(
            flag, type=positive, default=default, help=f"{meaning} (default: {default})"
        )
    parser.add_argument(
        "--bucket-size", type=size, default="32M", help="1 turns fusion off (default: 32M)"
    )
    parser.add_argument(
        "--wire-dtype",
        choices=("float32", "bfloat16", "float16", "int8"),
        default="float32",
        help="how gradients travel; int8 only between hosts",
    )
    parser.add_argument(
        "--schedule",
        choices=("1f1b", "afab", "zb-h1", "zb-v"),
        default="1f1b",
        help="of the pipeline; zb-v needs --chunks 2",
    )
    parser.add_argument(
        "--overlap",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="of pipeline transfers",
    )
    parser.add_argument(
        "--batch", action="store_true", help="post a step's pipeline transfers as one group"
    )
    parser.add_argument("--plot", type=Path, help="draw the loss in this image file")
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object, and nothing else"
    )
    options = parser.parse_args()
    try:
        options.accumulation = fusecomm.solve_batch(
            dp=options.dp, global_batch=options.global_batch, micro_batch=options.micro_batch
        ).accumulation
        fusecomm.grid_ranks("sharding", 0, options.dp, sharding=options.sharding)
        options.bytes = (
            options.text.read_bytes() if options.text else "".join(topics.values()).encode()
        )
    except (fusecomm.Error, OSError) as error:
        parser.error(str(error))
    if options.layers % (options.pp * options.chunks) or options.width % 32:
        parser.error("pp x chunks must divide the layers, and 32 the width")
    if options.chunks > 1 and options.pp == 1:
        parser.error("--chunks needs --pp")
    if options.schedule == "zb-v" and options.chunks != 2:
        parser.error("--schedule zb-v needs --chunks 2")
    if len(options.bytes) <= options.context:
        parser.error(
            f"the text has {len(options.bytes)} bytes, too few for a context of {options.context}"
        )
    if options.plot and not options.plot.parent.is_dir():
        parser.error(f"there is no folder {options.plot.parent}")
    return options


class Trainer:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.grid = Grid(pp=options.pp)
        self.text = torch.frombuffer(bytearray(options.bytes), dtype=torch.uint8)
        config = Config(options.layers, options.width, options.context)
        parts = options.pp * options.chunks
        self.chunks = [
            DataParallel(
                Part(config, part, parts),
                self.grid.dp,
                bucket_size=options.bucket_size,
                wire_dtype=getattr(torch, options.wire_dtype),
            )
            for part in parts_of(self.grid.pp.rank, options.pp, options.chunks, options.schedule)
        ]
        self.optimizer = ShardedOptimizer(
            self.chunks, torch.optim.AdamW, sharding=options.sharding, lr=1e-3
        )
        self.pipeline = None
        if options.pp > 1:
            self.pipeline = Pipeline(
                self.chunks,
                self.grid.pp,
                schedule=options.schedule,
                loss=loss_of,
                overlap=options.overlap,
                batch=options.batch,
            )

    def samples(self, step: int) -> tuple[torch.Tensor, ...]:
        """This rank's micro-batches. The global batch does not depend on the layout."""
        options, random = self.options, torch.Generator().manual_seed(step)
        starts = torch.randint(
            len(self.text) - options.context, (options.global_batch, 1), generator=random
        )
        own = starts.chunk(options.dp)[self.grid.dp.rank]
        return self.text[own + torch.arange(options.context + 1)].long().chunk(options.accumulation)

    def accumulate(self, inputs: list[torch.Tensor], targets: list[torch.Tensor]) -> float:
        model, total = self.chunks[0], 0.0
        for number, (tokens, following) in enumerate(zip(inputs, targets, strict=True), 1):
            with nullcontext() if number == len(inputs) else model.no_sync():
                loss = loss_of(model(tokens), following)
                (loss / len(inputs)).backward()
            total += loss.item()
        return total / len(inputs)

    def step(self, step: int) -> float | None:
        """The mean loss over the global batch, on the first and the last stage."""
        samples = self.samples(step)
        inputs, targets = [each[:, :-1] for each in samples], [each[:, 1:] for each in samples]
        self.optimizer.zero_grad()
        loss = (
            self.pipeline.train(inputs, targets)
            if self.pipeline
            else self.accumulate(inputs, targets)
        )
        self.optimizer.step()
        return None if loss is None else float(sum(self.grid.dp.all_gather(loss))) / self.options.dp


def plot(losses: list[float | None], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(losses) + 1), losses)
    axes.set(xlabel="optimizer step", ylabel="loss (nats a byte)")
    figure.savefig(file)


def train(options: argparse.Namespace) -> None:
    if dist.get_world_size() != options.dp * options.pp:
        sys.exit(f"dp {options.dp} x pp {options.pp} is not the world size {dist.get_world_size()}")
    trainer, losses, start = Trainer(options), [], time.perf_counter()
    for step in range(options.steps):
        losses.append(trainer.step(step))
        if dist.get_rank() == 0 and not options.json and step % 10 == 0:
            print(f"step {step + 1:4}  loss {losses[-1]:.4f}", flush=True)
    speed = options.steps * options.global_batch * options.context / (time.perf_counter() - start)
    collectives = sum(chunk.collectives for chunk in trainer.chunks) // options.steps
    if dist.get_rank() != 0:
        return
    if options.json:
        print(
            json.dumps({"tokens_per_second": speed, "collectives": collectives, "losses": losses})
        )
    else:
        print(
            f"last loss {losses[-1]:.4f}; {speed:,.0f} tokens/s; "
            f"{collectives} collectives a step for gradients and parameters"
        )
    if options.plot:
        plot(losses, options.plot)


def main() -> None:
    options = parse_arguments()
    if "RANK" not in os.environ:
        ranks = options.dp * options.pp
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // ranks)))
        torchrun(
            ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "--", *sys.argv]
        )
        return
    dist.init_process_group("fusecomm")
    train(options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
