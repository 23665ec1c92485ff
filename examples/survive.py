"""Trains a small GPT through epochs while ranks die, and ends with the same bits all the same.

    fusecomm run -n 4 --spares 1 -- python examples/survive.py --crash-at 30 200

Kill any rank yourself, or let ranks 0, 1 and so on die at the given steps. The checksum at the
end is that of a run in which nothing dies.
"""

import argparse
import os
import signal
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from gpt import Config, Part, loss_of
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import fusecomm.torch

CONFIG = Config(layers=2, width=64, context=32)
TEXT = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8).long()
WINDOWS = TEXT.unfold(0, CONFIG.context + 1, CONFIG.context)


def loss_on(model: torch.nn.Module, windows: torch.Tensor) -> torch.Tensor:
    return loss_of(model(windows[:, :-1]), windows[:, 1:])


@torch.no_grad()
def validate(model: torch.nn.Module, rank: int, size: int) -> float:
    own = WINDOWS[-240:][rank::size]
    dist.all_reduce(total := loss_on(model, own) * len(own))
    return total.item() / 240


@fusecomm.torch.restartable
def train(options: argparse.Namespace) -> None:
    dist.init_process_group("fusecomm")
    model = fusecomm.torch.DataParallel(Part(CONFIG))
    optimizer = fusecomm.torch.ShardedOptimizer(model, torch.optim.AdamW, lr=3e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=20)
    data = TensorDataset(WINDOWS[: options.samples])
    batches = fusecomm.torch.Batches(DataLoader(data, 8, sampler=DistributedSampler(data)))

    state = model, optimizer, scheduler, batches
    for step, rank, size in fusecomm.torch.steps(lambda: batches.epoch == options.epochs, *state):
        if step in options.crash_at:
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        loss_on(model, *next(batches)).backward()
        optimizer.step()
        scheduler.step()
        if batches.ends_epoch:
            loss, saved = validate(model, rank, size), [each.state_dict() for each in state]
            if rank == 0:
                print(f"epoch {batches.epoch}: {size} ranks, validation loss {loss:.3f}")
            if rank == 0 and options.checkpoint:
                torch.save(saved, unfinished := options.checkpoint.with_suffix(".part"))
                unfinished.replace(options.checkpoint)

    if dist.get_rank() == 0:
        weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        print(f"checksum {zlib.crc32(weights.numpy().tobytes()):08x}")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--samples", type=int, default=4000)
    parser.add_argument("--checkpoint", type=Path, help="a file to save to after each epoch")
    parser.add_argument("--crash-at", type=int, nargs="*", default=[], metavar="STEP")
    options = parser.parse_args()
    if "FUSECOMM_JOIN" in os.environ:  # This process replaces one that has died.
        options.crash_at = []
    else:
        options.crash_at = options.crash_at[int(os.environ["RANK"]) :][:1]
    train(options)


if __name__ == "__main__":
    main()
