"""restartable() and steps(), against the same script with no death.

KILLS=60 kills that many ranks at random moments in each setting.
"""

import os
import random
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from dying_job import Job, on_hosts, run
from fusecomm.torch import DataParallel, ShardedOptimizer, restartable, steps
from restarting import KINDS, SHARDED, train
from survivors import History


def assert_same_bits(got, expected):
    assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_replaced_ranks_leave_the_bits_of_a_run_with_no_death(kind):
    options = {"kind": kind, "stop": 18, "hosts": "aabb" if kind == "int8" else None}
    # With a commit every other step, some are made in the middle of an accumulation.
    got = run(4, train, deaths=[(0, 3), (5, 0), (10, 2), (17, 1)], commit_every=2, **options)
    assert_same_bits(got, run(4, train, **options))


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "int8", "sharded", "pipeline"])
@pytest.mark.parametrize("host_count", [1, 2])
def test_kills_at_random_moments_change_no_bit(host_count, kind):
    kills, choose = int(os.environ.get("KILLS", 4)), random.Random(f"{host_count} {kind}")
    with on_hosts(host_count) as (places, _):
        with Job(4, train, places=places, kind=kind) as job:
            done = furthest = 0
            while done < kills:
                job.await_steps(max(furthest - job.step.value, 0) + 3)
                # More fall during the recovery, among them those that have only just come.
                first = choose.randrange(4) if done else 0
                others = [each for each in range(4) if each != (first + 1) % 4]
                for slot in [first, *choose.choices(others, k=choose.randrange(3))]:
                    time.sleep(choose.choice([0.01, 0.1, 0.4]) * choose.random())
                    furthest = max(job.step.value, furthest)
                    job.replace(slot)
                    done += 1
            job.await_steps(max(furthest - job.step.value, 0) + 3)
            job.stop.value = stop = job.step.value + 30
            got = job.finish()
        print(f"{done} kills in {stop} steps")
        assert_same_bits(got, run(4, train, places=places, kind=kind, stop=stop))


@pytest.mark.parametrize(
    "kind", ["ddp", "fsdp", "data parallel", "sharded", "sharded in pairs", "reduce-scatter"]
)
def test_it_shrinks_and_grows_with_the_result_of_one_process(kind):
    options = {"kind": kind, "is_plain": True}
    with Job(4, train, min_ranks=2, commit_every=2, **options) as job:
        for slot, members in ((0, 4), (2, 3)):
            job.await_steps(4, members)
            job.kill(slot)
        for slot, members in ((2, 2), (0, 3)):
            job.await_steps(4, members)
            job.replace(slot)
        job.await_steps(4, members=4)
        job.stop.value = stop = job.step.value + 20
        got = job.finish()
    (alone,) = run(1, train, stop=stop, kind="sharded" if kind in SHARDED else kind, is_plain=True)
    for each in got:
        assert_close(each["state"], alone["state"], rtol=1e-7, atol=1e-9)


def test_by_default_it_goes_on_with_fewer_only_if_none_can_come():
    options = {"kind": "fsdp", "stop": 9, "is_plain": True, "deaths": [(4, 1)]}
    for variables in (
        {"FUSECOMM_RESPAWNS": "0", "FUSECOMM_LOCAL_SIZE": "3"},
        {"FUSECOMM_SECRET": ""},
    ):
        got = run(3, train, replaces=False, variables=variables, **options)
        assert [each["size"] for each in got] == [2, 2]


@pytest.mark.parametrize(("kind", "min_ranks"), [("ddp", 4), ("pipeline", 1)])
def test_too_few_ranks_end_with_an_error(kind, min_ranks):
    with Job(4, train, timeout=2, kind=kind, deaths=[(2, 1)], min_ranks=min_ranks) as job:
        assert all(
            "3 ranks are left, but it takes 4" in each for each in job.results(replaces=False)
        )


@pytest.mark.parametrize(
    ("host_count", "lost", "survives"), [(1, (1, 2), False), (1, (1, 3), True), (2, (0, 1), True)]
)
def test_large_shards_need_one_copy_that_lives(host_count, lost, survives):
    options = {"kind": "fsdp", "width": 600}
    with (
        on_hosts(host_count) as (places, _),
        Job(4, train, places=places, commit_every=1, **options) as job,
    ):
        job.await_steps(7)
        for sent in (signal.SIGSTOP, signal.SIGKILL):
            for slot in lost:
                os.kill(job.ranks[slot].pid, sent)
        job.stop.value = stop = job.step.value + 6
        if survives:
            assert_same_bits(job.finish(), run(4, train, places=places, stop=stop, **options))
        else:
            errors = job.results(replaces=False)
            assert all("rank 1 was lost" in each and "from a checkpoint" in each for each in errors)


@pytest.mark.parametrize("fault", ["stop", "partition"])
def test_only_one_side_goes_on_without_the_other(fault):
    options = {"timeout": 3, "kind": "sharded", "is_plain": True}
    with (
        on_hosts(2) as (places, hosts),
        Job(4, train, places=places, min_ranks=1, wait_seconds=1, **options) as job,
    ):
        job.await_steps(3)
        left_out = job.leave_out(fault, hosts)
        job.stop.value = stop = job.step.value + 50
        got = job.finish()
        assert all("shrink: " in job.result_of(each, 30) for each in left_out)
    assert_close(
        got[0]["state"], run(1, train, stop=stop, **options)[0]["state"], rtol=1e-7, atol=1e-9
    )


# ---- What scripts do around their steps. ----


def with_checkpoints(job, death=None, resumes=False):
    """A steps() for each epoch, and between them what a script does with a disk and with groups."""

    @restartable
    def function():
        job.init_process_group()
        rank = dist.get_rank()
        pairs = [dist.new_group(each) for each in ([0, 1], [2, 3])]
        gloo = dist.new_group(backend="gloo")
        torch.manual_seed(0)
        model = fully_shard(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)))
        optimizer = optim.Adam(model.parameters(), lr=0.1)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        done = [int(each.parent.name) for each in job.folder.glob("*/.metadata") if resumes]
        if done:
            state = dict(zip("mo", get_state_dict(model, optimizer), strict=True), s=scheduler)
            dcp.load(state, checkpoint_id=job.folder / str(max(done)))
            set_state_dict(
                model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
            )
        for epoch in range(max(done, default=0), 3):
            for step, _, _ in steps(
                (epoch + 1) * 4, model, optimizer, scheduler, start=epoch * 4, commit_every=3
            ):
                optimizer.zero_grad()
                model(torch.full((2, 4), step + rank / 4)).square().mean().backward()
                optimizer.step()
                if (step, rank) == death:
                    job.die_once(death)
            scheduler.step()
            dist.all_reduce(in_pair := torch.tensor(rank), group=pairs[rank // 2])
            dist.all_reduce(count := torch.ones(1), group=gloo)
            assert (in_pair, count) == (1 + rank // 2 * 4, 4)
            state = dict(zip("mo", get_state_dict(model, optimizer), strict=True), s=scheduler)
            dcp.save(state, checkpoint_id=job.folder / str(epoch + 1))
            if (f"after {epoch}", rank) == death:
                job.die_once(death)
        if ("at the end", rank) == death:
            job.die_once(death)
        return [each.to_local().detach() for each in model.parameters()]

    return function()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("resumes", [False, True])
def test_epochs_with_subgroups_and_distributed_checkpoints(resumes):
    expected = run(4, with_checkpoints)
    for death in ((4, 0), (10, 3), ("after 1", 0), ("at the end", 2)):
        assert_same_bits(run(4, with_checkpoints, death=death, resumes=resumes), expected)


def test_a_rank_that_waits_in_a_group_without_the_dead_one_restarts_too():
    @restartable
    def function(job):
        job.init_process_group()
        first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
        rank, value = dist.get_rank(), torch.ones(1)
        if rank == 2:
            time.sleep(0.3)
            job.die_once("")
        for group in [[first], [second, first], [second]][rank]:
            dist.all_reduce(value, group=group)
        return value.item()

    assert run(3, function, timeout=1000) == [3, 3, 2]


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_stop_may_depend_on_the_number_of_ranks(epochs):
    @restartable(min_ranks=1)
    def function(job):
        job.init_process_group()
        per_epoch, sizes = 12 // dist.get_world_size(), History()
        for epoch in range(epochs):
            for step, rank, size in steps((epoch + 1) * per_epoch, sizes, commit_every=1):
                if (step, rank) == (3 * epochs - 1, 3):
                    job.die_once("")
                sizes[step] = size
        return list(sizes.values())

    sizes, *_ = run(4, function, replaces=False)
    assert sizes == [4] * (3 * epochs - 1) + [3] * (epochs + 1)


def test_a_function_that_would_drop_its_commit_is_refused():
    @restartable(min_ranks=1)
    def function(job):
        job.init_process_group()
        list(steps(1))
        for _, rank, _ in steps(2) if dist.get_world_size() == 2 else ():
            if rank == 1:
                job.die_once("")

    with Job(2, function) as job:
        assert "without coming to the call" in job.results(replaces=False)[0]


def test_a_child_of_a_replacement_is_no_newcomer():
    @restartable
    def function(job):
        job.init_process_group()
        if dist.get_rank() == 1:
            job.die_once("")
        dist.barrier()
        script = "from fusecomm.torch.recovery import newcomer; exit(newcomer.is_outside())"
        return subprocess.run([sys.executable, "-c", script]).returncode

    assert run(2, function) == [0, 0]


def test_the_function_draws_the_same_numbers_each_time():
    def script(job):
        for seed in (torch.manual_seed, random.seed):
            seed(5)

        @restartable
        def function():
            job.init_process_group()
            drawn = torch.rand(1).item(), random.random()
            if dist.get_rank() == 1:
                job.die_once("")
            dist.barrier()
            return drawn

        return function()

    survivor, replacement = run(2, script)
    assert survivor == replacement


def test_a_parameter_that_is_unfrozen_later_stays_so():
    @restartable
    def function(job, death=None):
        job.init_process_group()
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(9, 9).requires_grad_(False), nn.Linear(9, 9), nn.Dropout())
        module[1].bias.data += dist.get_rank()
        module._ddp_params_and_buffers_to_ignore = ["1.bias"]
        optimizer = ShardedOptimizer(model := DataParallel(module), optim.Adam)
        for step, rank, _ in steps(8, optimizer, commit_every=1):
            if step == 2:
                module.requires_grad_(True).eval()
            if (step, rank) == death:
                job.die_once(death)
            optimizer.zero_grad()
            model(torch.randn(2, 9) + rank).square().sum().backward()
            optimizer.step()
        return {name: each.clone() for name, each in module.state_dict().items()}

    assert_same_bits(run(3, function, death=(5, 1)), run(3, function))


def unusual(job, kind, deaths=(), **options):
    @restartable(**options)
    def function():
        job.init_process_group()
        torch.manual_seed(0)
        model, inputs = (
            nn.Sequential(nn.Linear(8, 16), nn.Dropout(), nn.Linear(16, 8)),
            torch.ones(4, 8),
        )
        make = optim.Adam
        if kind == "tensor parallel":
            mesh = init_device_mesh(
                "cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp")
            )
            parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
            fully_shard(model, mesh=mesh["dp"])
        elif kind == "stateful":
            fully_shard(model)
        elif kind == "sparse":
            model, make = DataParallel(nn.Embedding(9, 8, sparse=True)), optim.SparseAdam
            inputs = torch.tensor([dist.get_rank(), 8])
        elif kind == "zero":
            model, make = (
                DistributedDataParallel(model),
                lambda each: ZeroRedundancyOptimizer(each, optim.Adam),
            )
        elif kind == "by hand":  # Each rank has a part of the model that is its own.
            model[0].bias.data += dist.get_rank()
        optimizer = make(list(model.parameters()))

        class Stateful:
            def state_dict(self):
                return get_state_dict(model, optimizer)

            def load_state_dict(self, state):
                set_state_dict(
                    model, optimizer, model_state_dict=state[0], optim_state_dict=state[1]
                )

        for step, rank, _ in steps(
            6, Stateful() if kind == "stateful" else [model, optimizer], commit_every=2
        ):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
            if (step, rank) in deaths:
                job.die_once(step)
        return [getattr(each, "full_tensor", each.clone)().detach() for each in model.parameters()]

    return function()


@pytest.mark.parametrize("kind", ["tensor parallel", "stateful", "sparse", "zero", "by hand"])
def test_other_kinds_of_state(kind):
    assert_same_bits(
        run(4, unusual, kind=kind, deaths=[(1, 0), (5, 2)]), run(4, unusual, kind=kind)
    )
    if kind == "tensor parallel":
        return
    with Job(3, unusual, kind=kind, deaths=[(3, 0)], min_ranks=1) as job:
        first, second = job.results(replaces=False)
    if kind in ("zero", "by hand"):
        assert "cannot be divided among another number of ranks" in first
    else:
        assert_same_bits(first, second)


# ---- What is not survived. ----


@pytest.mark.parametrize("fault", ["own", "mismatch"])
def test_an_error_of_the_script_ends_the_job_at_once(fault):
    @restartable
    def function(job):
        job.init_process_group()
        assert job.once(dist.get_rank()), "it was tried again"
        try:
            if fault == "own" and dist.get_rank() == 1:
                raise ValueError("a typo")
            dist.all_reduce(torch.ones(1 + (fault == "mismatch") * dist.get_rank()))
        finally:
            dist.destroy_process_group()

    with Job(3, function) as job:
        errors = job.results()
    assert not any("tried again" in each for each in errors)
    assert all(("ValueError: a typo" if fault == "own" else "disagree") in each for each in errors)
    assert fault != "own" or "rank 1 has failed" in errors[0] and "has failed" not in errors[1]


def test_a_deadlock_is_tried_once_more():
    @restartable
    def function(job):
        job.init_process_group()
        with (job.folder / "attempts").open("a") as attempts:
            attempts.write(str(dist.get_rank()))
        dist.recv(torch.ones(1), 1 - dist.get_rank())

    with Job(2, function, timeout=1) as job:
        assert all("again and again" in each for each in job.results())
        assert sorted((job.folder / "attempts").read_text()) == list("0011")


def test_a_step_that_kills_its_rank_every_time_ends_the_job():
    @restartable
    def function(job):
        job.init_process_group()
        for step, rank, _ in steps(5):
            if (step, rank) == (3, 1):
                os.kill(os.getpid(), signal.SIGKILL)

    with Job(2, function) as job:
        while job.ranks[0].is_alive():
            job.ranks[1].join(0.01)
            if not job.ranks[1].is_alive():
                job.replace(1)
        assert "again and again" in job.result_of(job.ranks[0])


def test_what_would_not_be_rolled_back_is_refused_by_name():
    class Closure:
        def state_dict(self):
            return {"f": lambda: 0}

        load_state_dict = None

    @restartable
    def function(job, objects):
        job.init_process_group()
        model = nn.Linear(2, 2)
        optimizer = optim.SGD(model.parameters())
        _scheduler = optim.lr_scheduler.LinearLR(optimizer)
        for _ in steps(2, *objects(model, optimizer)):
            optimizer.step()

    for objects, words in {
        (lambda model, optimizer: [model]): "every optimizer",
        (lambda model, optimizer: [model, optimizer]): "scheduler too",
        (lambda *_: [object()]): "object needs state_dict()",
        (lambda *_: [Closure()]): "Closure cannot be pickled",
    }.items():
        with Job(1, function, objects=objects) as job:
            assert words in job.results()[0]
    with pytest.raises(RuntimeError, match="restartable"):
        steps(1)


def test_without_a_process_group_it_only_counts():
    function = restartable(lambda: [list(steps(3, start=1)), list(steps(4))])
    assert function() == [[(1, 0, 1), (2, 0, 1)], [(3, 0, 1)]]
