"""Trains a small GPT while ranks die and come back.

    fusecomm run -n 4 --respawn 9 -- python examples/survive.py --crash-at 30 200

Kill any rank yourself, or let the one that is rank 0 do so at the given steps. In the end each
rank prints a checksum, and rank 0 compares its weights with a replay of all steps in one process.
"""

import argparse
import os
import signal
import zlib
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from gpt import Config, Part, loss_of

from fusecomm.torch import DataParallel, ShardedOptimizer

CONFIG = Config(layers=2, width=64, context=32)
BATCH = 12  # It divides among 1 to 4 ranks.
TEXT = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)
ADAM = {"lr": 1e-3, "eps": 1e-4}


class History:
    """How many ranks took part in each step that counted. New ranks get it with the model."""

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}

    def state_dict(self) -> dict[int, int]:
        return self.sizes

    def load_state_dict(self, state: dict[int, int]) -> None:
        self.sizes = state


def loss_at(model: torch.nn.Module, step: int, rank: int, size: int) -> torch.Tensor:
    random = torch.Generator().manual_seed(step)
    starts = torch.randint(len(TEXT) - CONFIG.context, (BATCH, 1), generator=random)
    samples = TEXT[starts[rank::size] + torch.arange(CONFIG.context + 1)].long()
    return loss_of(model(samples[:, :-1]), samples[:, 1:])


def weights_of(model: torch.nn.Module) -> torch.Tensor:
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def replay(history: History) -> torch.Tensor:
    model = Part(CONFIG).double()
    optimizer = torch.optim.Adam(model.parameters(), **ADAM)  # type: ignore[arg-type]
    for step, size in history.sizes.items():
        optimizer.zero_grad()
        for rank in range(size):
            (loss_at(model, step, rank, size) / size).backward()
        optimizer.step()
    return weights_of(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--crash-at", type=int, nargs="*", default=[], metavar="STEP")
    parser.add_argument("--sharding", type=int, help="shard the optimizer among this many ranks")
    parser.add_argument("--min-ranks", type=int, default=1, help="with fewer, wait for new ones")
    options = parser.parse_args()

    dist.init_process_group("fusecomm")
    model = DataParallel(Part(CONFIG).double(), survive=True)
    optimizer = (
        ShardedOptimizer(model, torch.optim.Adam, sharding=options.sharding, **ADAM)  # type: ignore[arg-type]
        if options.sharding
        else torch.optim.Adam(model.parameters(), **ADAM)  # type: ignore[arg-type]
    )
    history, rank = History(), -1
    for step, rank, size in model.steps(
        options.steps, optimizer, history, min_ranks=options.min_ranks
    ):
        optimizer.zero_grad()
        loss = loss_at(model, step, rank, size)
        if rank == 0 and step in options.crash_at:
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        optimizer.step()
        if not model.is_step_dropped:
            history.sizes[step] = size
        if rank == 0 and step % 50 == 0:
            print(f"step {step}: {size} ranks, loss {loss.item():.3f}", flush=True)

    weights = weights_of(model)
    print(f"pid {os.getpid()}: checksum {zlib.crc32(weights.numpy().tobytes()):08x}", flush=True)
    if rank == 0:
        error = float((weights - replay(history)).abs().max())
        print(
            f"{len(history.sizes)} of {options.steps} steps counted; off the replay by {error:.0e}"
        )
        if error > 1e-8:
            raise SystemExit("FAILED: the weights are not those of one process")


if __name__ == "__main__":
    main()
