"""The time from a rank's death to the next new step, and what commits cost without a fault.

Run it with "small" or "gpt2", and perhaps a number of runs; it prints JSON. The peers are
torchrun's restart on Gloo, and torchft.
"""

import contextlib
import functools
import itertools
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist


class Setting(NamedTuple):
    runs: int
    commit_every: int  # For the time to recover and for the cost alike.
    first_fatal_step: int  # By then a spare has done its imports.
    intervals: int  # Of `commit_every` steps, with and without commits.


RANKS = 2
SETTINGS = {"small": Setting(5, 15, 300, 20), "gpt2": Setting(3, 12, 12, 3)}
# Milliseconds for its join timeout, quorum tick and heartbeat timeout.
TORCHFT = {"torchft": (None, None, None), "torchft, with its timers cut short": (10, 10, 100)}


def make(model_name: str, wrap: Callable[[Any], Any]) -> tuple[Any, Any, Callable[[], Any]]:
    """A model, its optimizer, and what gives a loss."""
    if model_name == "gpt2":
        from torch.distributed.fsdp import fully_shard
        from transformers import GPT2Config, GPT2LMHeadModel

        with torch.device("meta"):
            model = GPT2LMHeadModel(GPT2Config())
        for each in (*model.transformer.h, model):
            fully_shard(each)
        model.to_empty(device="cpu").init_weights()
        words = torch.randint(50257, (1, 128))
        return (
            model,
            torch.optim.AdamW(model.parameters(), fused=True),
            lambda: model(words, labels=words).loss,
        )
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    from gpt import Config, Part, loss_of

    model, tokens = wrap(Part(Config(layers=2, width=128, context=64))), torch.randint(256, (3, 65))
    return (
        model,
        torch.optim.Adam(model.parameters()),
        lambda: loss_of(model(tokens[:, :-1]), tokens[:, 1:]),
    )


def take_step(optimizer: Any, loss: Callable[[], Any]) -> None:
    loss().backward()
    optimizer.step()
    optimizer.zero_grad()


def say(*words: object) -> None:
    os.write(1, f"{' '.join(map(str, words))} {time.monotonic()}\n".encode())


def perhaps_die(folder: Path, is_fatal: bool) -> None:
    if is_fatal and not (folder / "died").exists():
        (folder / "died").touch()
        say("died")
        os.kill(os.getpid(), signal.SIGKILL)


# ---- The ranks. ----


def under_torchrun(name: str, fatal: int, folder: Path) -> None:
    # The agent's store outlives an attempt, and would hand Gloo the addresses of the last.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    _, optimizer, loss = make(name, torch.nn.parallel.DistributedDataParallel)
    # At its best: it resumes at the very step, and is spared reading a checkpoint.
    for step in range(fatal if (folder / "died").exists() else fatal - 2, fatal + 1):
        perhaps_die(folder, (step, rank) == (fatal, 1))
        take_step(optimizer, loss)
        say("finished", step)
    os._exit(0)


def under_torchft(name: str, fatal: int, folder: Path) -> None:
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    rank, patience = int(os.environ["RANK"]), timedelta(seconds=10)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    group = torchft.ProcessGroupGloo(patience)
    manager = torchft.Manager(
        group,
        lambda _: None,
        dict,
        min_replica_size=RANKS - 1,
        timeout=patience,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        replica_id=str(rank),
        hostname="127.0.0.1",
        heartbeat_interval=timedelta(milliseconds=20),
        checkpoint_transport=PGTransport(group, patience, torch.device("cpu")),
    )
    _, inner, loss = make(name, functools.partial(torchft.DistributedDataParallel, manager))
    optimizer = torchft.Optimizer(manager, inner)
    steps_alone = 0
    while steps_alone < 2:
        step = manager.current_step()
        perhaps_die(folder, step >= fatal and rank == 1 and manager.num_participants() == RANKS)
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        if manager.current_step() > step:
            say("finished", step)
            steps_alone += (folder / "died").exists()
    os._exit(0)


def under_fusecomm(name: str, fatal: int, folder: Path) -> None:
    import fusecomm.torch

    if name == "gpt2":  # Where a script has its imports, so that a spare has done them.
        from torch.distributed.fsdp import fully_shard  # noqa: F401
        from transformers import GPT2LMHeadModel  # noqa: F401

    @fusecomm.torch.restartable
    def train() -> None:
        dist.init_process_group("fusecomm")
        model, optimizer, loss = make(name, torch.nn.parallel.DistributedDataParallel)
        every = SETTINGS[name].commit_every
        for step, rank, _ in fusecomm.torch.steps(fatal + 1, model, optimizer, commit_every=every):
            perhaps_die(folder, (step, rank) == (fatal, 1))
            take_step(optimizer, loss)
            say("finished", step)

    train()


def without_a_fault(name: str, *_: object) -> None:
    """Intervals with and without steps(), in turns. Each of the former has one commit."""
    import fusecomm.torch
    from fusecomm.torch.recovery import restart

    @fusecomm.torch.restartable
    def train() -> None:
        dist.init_process_group("fusecomm")
        model, optimizer, loss = make(name, torch.nn.parallel.DistributedDataParallel)
        every, warm_up = SETTINGS[name].commit_every, 3
        steps = fusecomm.torch.steps(1 << 60, model, optimizer, commit_every=every)
        inside: list[float] = []
        times: dict[bool, list[float]] = {True: [], False: []}
        for interval in range(warm_up + SETTINGS[name].intervals):
            for survives in (True, False) if interval >= warm_up else (True,):
                began, in_steps = time.perf_counter(), 0.0
                for _ in range(every):
                    before = time.perf_counter()
                    if survives:
                        next(steps)
                    in_steps += time.perf_counter() - before
                    if interval >= warm_up or _ == 0:
                        take_step(optimizer, loss)
                if interval >= warm_up:
                    times[survives].append(time.perf_counter() - began)
                    inside += [in_steps] * survives
        assert restart.current is not None and restart.current.job is not None
        held = restart.current.job.snapshots.info(restart.current.job.comm.native)[2]
        tensors = [
            *model.parameters(),
            *itertools.chain(*(each.values() for each in optimizer.state.values())),
        ]
        own = sum(getattr(each, "to_local", each.detach)().nbytes for each in tensors)
        with_it, without = (statistics.median(times[each]) for each in (True, False))
        if dist.get_rank() == 0:
            cost = {
                "step_ms": without / every * 1e3,
                "commit_every": every,
                "added": with_it / without - 1,
                "share_in_steps": statistics.median(inside) / without,
                "copies_mib": held / 2**20,
                "state_mib": own / 2**20,
            }
            print(json.dumps(cost))

    train()


# ---- The comparison. ----


@contextlib.contextmanager
def lighthouse(timers: tuple[int | None, ...]) -> Iterator[dict[str, str]]:
    from torchft.coordination import LighthouseServer

    server = LighthouseServer("127.0.0.1:0", RANKS - 1, *timers)
    try:
        yield {"TORCHFT_LIGHTHOUSE": f"http://127.0.0.1:{server.address().rpartition(':')[2]}"}
    finally:
        server.shutdown()


def seconds_to_recover(
    launcher: str, role: str, name: str, fatal: int, variables: dict[str, str]
) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [*launcher.split(), __file__, name, role, str(fatal), folder]
        printed = subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True
        )
    (died,) = map(float, re.findall(r"died ([\d.]+)", printed.stdout))
    finished = [
        (int(step), float(at))
        for step, at in re.findall(r"finished (\d+) ([\d.]+)", printed.stdout)
    ]
    latest = max(step for step, at in finished if at < died)
    return min(at for step, at in finished if step > max(latest, fatal - 1)) - died


def main(name: str, runs: int) -> None:
    setting, python = SETTINGS[name], sys.executable
    ours = f"fusecomm run -n {RANKS}"
    torchrun = (
        f"{python} -m torch.distributed.run --standalone --local-addr 127.0.0.1 --max-restarts 1"
    )
    times: dict[str, list[float]] = {}
    contestants: dict[str, tuple[str, str]] = {
        "fusecomm with a spare": (f"{ours} --spares 1 -- {python}", "under_fusecomm"),
        "torchrun": (
            f"{torchrun} --nproc-per-node {RANKS} --monitor-interval 0.01",
            "under_torchrun",
        ),
    }
    if name == "small":  # Under FSDP2 the ranks are one replica, which torchft could only restart.
        contestants["fusecomm, starting a new process"] = (
            f"{ours} --respawn 1 -- {python}",
            "under_fusecomm",
        )
        contestants |= dict.fromkeys(TORCHFT, (f"{ours} --respawn 0 -- {python}", "under_torchft"))
    for run, (title, how) in itertools.product(range(runs), contestants.items()):
        # Deaths are spread evenly between two commits, and the steps that are done again count.
        offset = setting.commit_every * (2 * run + 1) // (2 * runs)
        first = setting.first_fatal_step if "spare" in title else setting.commit_every
        with contextlib.ExitStack() as stack:
            variables = stack.enter_context(lighthouse(TORCHFT[title])) if title in TORCHFT else {}
            seconds = seconds_to_recover(*how, name, first + offset, variables)
        times.setdefault(title, []).append(seconds)
    command = [*ours.split(), "--", python, __file__, name, "without_a_fault", "0", "."]
    print(json.dumps({"seconds": times, **json.loads(subprocess.check_output(command))}))


if __name__ == "__main__":
    if len(sys.argv) > 3:
        globals()[sys.argv[2]](sys.argv[1], int(sys.argv[3]), Path(sys.argv[4]))
    else:
        chosen = sys.argv[1] if sys.argv[1:] else "small"
        main(chosen, int(sys.argv[2]) if sys.argv[2:] else SETTINGS[chosen].runs)
