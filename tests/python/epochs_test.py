"""A call of steps() for each epoch, with files written in between, against a run with no death."""

import itertools
import os
import random
import re
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from dying_job import Job, on_hosts, run
from fusecomm.torch import DataParallel, ShardedOptimizer, restartable, steps
from survivors import History

EPOCHS, STEPS = 4, 3
WRAPPERS = {
    "ddp": DistributedDataParallel,
    "fsdp": fully_shard,
    "fsdp, accumulating": fully_shard,
    "sharded": DataParallel,
    "in place": lambda module: DataParallel(module, survive=True),
}


def weights_of(module):
    named = module.state_dict().items()
    return {name: getattr(each, "full_tensor", each.clone)() for name, each in named}


def save(state, path):
    torch.save(state, part := path.with_suffix(".part"))
    part.rename(path)


def files_in(folder):
    return {path.name: torch.load(path) for path in sorted(folder.glob("*.pt"))}


def epochs(job, into, kind="ddp", ending="number", deaths=(), width=8, **options):
    def function():
        job.init_process_group()
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(4, width), nn.Dropout(), nn.Linear(width, width))
        model, done = WRAPPERS[kind](module), History()
        optimizer = (
            ShardedOptimizer(model, optim.Adam)
            if kind == "sharded"
            else optim.Adam(model.parameters())
        )
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        torch.manual_seed(dist.get_rank())
        keywords = {"commit_every": 2} | ({"min_ranks": job.size} if kind == "in place" else {})
        loop = model.steps if kind == "in place" else steps
        for epoch in range(EPOCHS):
            end, total, losses = (epoch + 1) * STEPS, torch.zeros(()), []
            stop = {"number": end, "function": lambda end=end: len(done) == end}.get(ending, 99)
            turns = None if ending != "kept" else loop(stop, model, optimizer, scheduler, done)
            for step, rank, size in turns or loop(
                stop, model, optimizer, scheduler, done, **keywords
            ):
                if (step, rank) in deaths:
                    job.die_once(step)
                is_due = kind != "fsdp, accumulating" or step % 2 == 1
                if kind == "fsdp, accumulating":
                    model.set_requires_gradient_sync(is_due)
                (loss := model(torch.randn(2, 4)).square().mean()).backward()
                if is_due:
                    optimizer.step()
                    optimizer.zero_grad()
                total += loss.detach()
                losses.append(loss.item())
                done[step] = size
                is_dropped = kind == "in place" and model.is_step_dropped
                if ending in ("break", "kept") and step + 1 == end and not is_dropped:
                    break
            scheduler.step()
            with torch.no_grad():
                error = model(torch.randn(2, 4)).square().sum()
            dist.all_reduce(error)
            assert (rank, size) == (dist.get_rank(), dist.get_world_size())
            if (f"after {epoch}", rank) in deaths:
                job.die_once(f"after {epoch}")
            state = {"model": weights_of(module), "rate": scheduler.get_last_lr(), "loss": loss}
            if rank == 0:
                save(state | {"error": error}, into / f"epoch{epoch}.pt")
                save(state, into / "last.pt")
                if epoch == 0:  # A sum over an epoch in which a rank dies would begin anew.
                    save([total, losses], into / "sums.pt")
        return weights_of(module)

    into.mkdir(exist_ok=True)
    return function() if kind == "in place" else restartable(**options)(function)()


def assert_as_without_deaths(folder, size, deaths, **options):
    expected = run(size, epochs, into=folder / "expected", **options)
    got = run(size, epochs, into=folder / "got", deaths=deaths, **options)
    assert len(files := files_in(folder / "expected")) == EPOCHS + 2
    assert_close((got, files_in(folder / "got")), (expected, files), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "ending"),
    [(kind, "number") for kind in WRAPPERS]
    + list(itertools.product(["ddp", "in place"], ["function", "break"])),
)
def test_the_files_of_past_epochs_keep_their_bits(kind, ending, tmp_path):
    # Every rank is replaced, so in the end none has seen the first epoch.
    deaths = [(4, 0), (6, 1), (10, 2), (11, 0)]
    assert_as_without_deaths(tmp_path, 3, deaths, kind=kind, ending=ending)


@pytest.mark.parametrize("kind", ["ddp", "in place"])
def test_a_file_that_its_writer_did_not_live_to_write_is_written(kind, tmp_path):
    assert_as_without_deaths(tmp_path, 2, [("after 1", 0), ("after 2", 0)], kind=kind)


def test_large_shards_of_past_epochs_are_copied_again_after_each_death(tmp_path):
    assert_as_without_deaths(tmp_path, 3, [(4, 0), (7, 1), (10, 2)], kind="fsdp", width=400)


def test_past_epochs_outlast_a_host(tmp_path):
    def script(job, **options):
        die_once = job.die_once

        def with_its_neighbour(name):
            if not (job.folder / f"once {name}").exists():
                os.kill(int((job.folder / "neighbour").read_text()), signal.SIGKILL)
            die_once(name)

        if os.environ["RANK"] == "1":
            (job.folder / "neighbour").write_text(str(os.getpid()))
        job.die_once = with_its_neighbour
        return epochs(job, **options)

    with on_hosts(2) as (places, _):
        options = {"kind": "fsdp", "width": 400, "places": places}
        run(4, epochs, into=tmp_path / "expected", **options)
        run(4, script, into=tmp_path / "got", deaths=[(7, 0)], **options)
    assert_close(files_in(tmp_path / "got"), files_in(tmp_path / "expected"), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "sharded"])
def test_fewer_ranks_write_the_same_weights_for_past_epochs(kind, tmp_path):
    run(3, epochs, into=tmp_path / "expected", kind=kind)
    options = {"kind": kind, "deaths": [(7, 0), (10, 1)], "min_ranks": 1}
    run(3, epochs, into=tmp_path / "got", replaces=False, **options)
    got, expected = files_in(tmp_path / "got"), files_in(tmp_path / "expected")
    for name in ("epoch0.pt", "epoch1.pt"):
        assert_close(got[name]["model"], expected[name]["model"], rtol=0, atol=0)


def test_deaths_at_random_steps(tmp_path):
    choose = random.Random(0)
    for trial in range(3):
        (folder := tmp_path / str(trial)).mkdir()
        deaths = [(step, choose.randrange(2)) for step in choose.sample(range(3, 12), 3)]
        ending = choose.choice(["number", "function", "break"])
        assert_as_without_deaths(folder, 2, deaths, ending=ending)


@pytest.mark.parametrize("cause", ["no folder", "full disk", "kept"])
def test_without_the_state_of_a_past_epoch_it_raises_before_any_file_changes(cause, tmp_path):
    def script(job, **options):
        if cause == "full disk":  # It has room for the last epoch, but not for all.
            shutil.disk_usage = lambda _: SimpleNamespace(free=1_200_000)
        return epochs(job, **options)

    options = {"ending": cause if cause == "kept" else "number", "width": 80}
    variables = {"TMPDIR": str(tmp_path / "missing")} if cause == "no folder" else {}
    run(2, epochs, into=tmp_path / "expected", **options)
    with Job(
        2, script, into=tmp_path / "got", deaths=[(10, 1)], variables=variables, **options
    ) as job:
        for error in job.results():
            assert "would overwrite" in error
    got, expected = files_in(tmp_path / "got"), files_in(tmp_path / "expected")
    assert_close(got.pop("last.pt")["model"], expected["epoch2.pt"]["model"], rtol=0, atol=0)
    assert_close(got, {name: expected[name] for name in got}, rtol=0, atol=0)


@pytest.mark.parametrize("has_start", [False, True])
@pytest.mark.parametrize("death", [5, "after 0", "after 1"])
def test_a_resumed_script_is_not_taken_for_an_earlier_epoch(death, has_start):
    @restartable
    def function(job):
        job.init_process_group()
        path = job.folder / "done.pt"
        done = History(torch.load(path) if path.exists() else {})
        for epoch in range(len(done) // 3, 3):
            for step, rank, _ in steps(
                lambda epoch=epoch: len(done) >= 3 * epoch + 2, done, start=2 * epoch * has_start
            ):
                if (step, rank) == (death, 1):
                    job.die_once("")
                done[step] = epoch
                dist.barrier()
            done[f"after {epoch}"] = epoch
            if dist.get_rank() == 0:
                save(dict(done), path)
            dist.barrier()
            if (f"after {epoch}", dist.get_rank()) == (death, 1):
                job.die_once("")
        return dict(done)

    expected = {step: step // 2 for step in range(6)} | {f"after {n}": n for n in range(3)}
    with Job(2, function) as job:
        for result in job.results():
            assert result == expected if has_start else "pass start=" in result
        assert torch.load(job.folder / "done.pt").items() <= expected.items()


def test_a_new_rank_in_place_refuses_a_reduction_whose_result_it_cannot_know():
    def script(job):
        job.init_process_group()
        model = DataParallel(nn.Linear(1, 1), survive=True)
        for epoch in range(2):
            for step, rank, _ in model.steps(2 * epoch + 2, min_ranks=2):
                if (step, rank) == (3, 0):
                    job.die_once("")
            dist.reduce(torch.ones(1), 0)

    with Job(2, script, timeout=2) as job:
        assert "yet to join" in job.results()[0]


def test_memory_does_not_grow_with_the_epochs(tmp_path):
    def resident():
        return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    @restartable
    def function(job):
        job.init_process_group()
        model, sizes = nn.Linear(512, 512, bias=False), []
        nn.init.zeros_(model.weight)
        for epoch in range(80):
            for step, rank, _ in steps(epoch + 1, model):
                model.weight.data += 1 + rank
                if (step, rank) == (70, 1):
                    job.die_once("")
            assert model.weight.eq((epoch + 1) * (1 + dist.get_rank())).all()
            sizes.append(resident())
        return max(sizes[10:]) - sizes[10]

    assert max(run(2, function, variables={"TMPDIR": str(tmp_path)})) < 20 << 20
    assert not list(tmp_path.iterdir())
