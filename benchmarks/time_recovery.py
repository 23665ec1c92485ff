"""The time from a rank's death to the next finished step, beside torchrun's restart on Gloo, and
what survive=True costs a step without a fault. Run it with no arguments."""

import itertools
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RANKS, FATAL_STEP, RUNS = 4, 10, 3


def train(kind: str, folder: Path) -> None:
    import torch
    import torch.distributed as dist

    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    from gpt import Config, Part, loss_of

    if kind != "gloo":
        from fusecomm.torch import DataParallel

    config = Config(layers=2, width=128, context=64)
    tokens = torch.randint(256, (3, config.context + 1))

    def take_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        loss_of(model(tokens[:, :-1]), tokens[:, 1:]).backward()
        optimizer.step()

    def perhaps_die(step: int, rank: int) -> None:
        if (step, rank) == (FATAL_STEP, 1) and not (folder / "died").exists():
            (folder / "died").touch()
            print(f"died {time.monotonic()}", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    if kind == "gloo":
        # The agent's store outlives an attempt, and would hand Gloo the addresses of the last.
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        ddp = torch.nn.parallel.DistributedDataParallel(Part(config))
        optimizer = torch.optim.Adam(ddp.parameters())
        # At its best: it resumes at the very step, and is spared reading a checkpoint.
        for step in range(FATAL_STEP if (folder / "died").exists() else 0, FATAL_STEP + 3):
            perhaps_die(step, rank)
            take_step(ddp, optimizer)
            print(f"finished {step} {time.monotonic()}", flush=True)
        return

    dist.init_process_group("fusecomm")
    model = DataParallel(Part(config), survive=True)
    optimizer = torch.optim.Adam(model.parameters())
    if kind == "survive":
        for step, rank, _ in model.steps(FATAL_STEP + 3, optimizer):
            perhaps_die(step, rank)
            take_step(model, optimizer)
            if not model.is_step_dropped:
                print(f"finished {step} {time.monotonic()}", flush=True)
        return

    plain = DataParallel(Part(config))
    plain_optimizer = torch.optim.Adam(plain.parameters())
    on: list[float] = []
    off: list[float] = []
    for block in range(100):
        for times in (on, off):
            steps = model.steps(10 * (block + 1), optimizer) if times is on else range(10)
            marks = []
            for _ in steps:
                marks.append(time.perf_counter())
                take_step(*((model, optimizer) if times is on else (plain, plain_optimizer)))
            times += [later - earlier for earlier, later in itertools.pairwise(marks)]
    if dist.get_rank() == 0:
        with_it, without = statistics.median(on), statistics.median(off)
        print(f"a step of {without * 1e3:.2f} ms on 2 ranks: {with_it / without - 1:+.1%}")


def seconds_to_recover(launcher: str, kind: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [*launcher.split(), __file__, kind, folder]
        printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    (died,) = re.findall(r"died ([\d.]+)", printed)
    finished = re.findall(r"finished (\d+) ([\d.]+)", printed)
    return min(float(at) for step, at in finished if int(step) >= FATAL_STEP) - float(died)


def main() -> None:
    python = sys.executable
    torchrun = f"{python} -m torch.distributed.run --standalone --local-addr 127.0.0.1"
    launchers = {
        "gloo": f"{torchrun} --nproc-per-node {RANKS} --max-restarts 1 --monitor-interval 0.01",
        "survive": f"fusecomm run -n {RANKS} --respawn 1 -- {python}",
    }
    runs = [[seconds_to_recover(launchers[kind], kind) for kind in launchers] for _ in range(RUNS)]
    theirs, ours = map(statistics.median, zip(*runs, strict=True))
    print(f"torchrun {theirs:.2f} s, fusecomm {ours:.3f} s: {theirs / ours:.0f}x", flush=True)
    subprocess.run(
        ["fusecomm", "run", "-n", "2", "--", python, __file__, "steady", "."], check=True
    )


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2])) if sys.argv[1:] else main()
