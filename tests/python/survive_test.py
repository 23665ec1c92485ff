"""survive=True, against a replay in one process. KILLS=75 kills that many ranks in each setting."""

import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from benchmarks.hosts import Hosts, why_not
from torch import nn, optim

import fusecomm
from fusecomm.torch import DataParallel, Pipeline, ShardedOptimizer
from survivors import Job
from torch_ranks import on_ranks


@contextlib.contextmanager
def job_on(host_count, size=4, **options):
    if host_count == 1:
        with Job(size, **options) as job:
            yield job, None
        return
    if reason := why_not():
        pytest.skip(reason)
    with Hosts(2) as hosts:
        # Each host's launcher vouches for its ranks' deaths, also when all of them die.
        launcher = ["fusecomm", "run", "-n", "1", "--", "sh", "-c"]
        launcher.append("echo $FUSECOMM_WITNESS; exec sleep 3600")
        witnesses = [hosts.start(host, launcher).stdout.readline().decode() for host in range(2)]
        places = [
            (hosts.namespace(host), hosts.address(host), witnesses[host].strip())
            for host in range(2)
            for _ in range(size // 2)
        ]
        with Job(size, places=places, **options) as job:
            yield job, hosts


def dropped_in(history):
    return list(history.values()).count(None)


@pytest.mark.parametrize("sharding", [None, 2])
@pytest.mark.parametrize("host_count", [1, 2])
def test_kills_at_random_moments_cost_a_step_at_most(host_count, sharding):
    kills, choose = int(os.environ.get("KILLS", 6)), random.Random(host_count)
    with job_on(host_count, sharding=sharding) as (job, _):

        def kill(slot):
            job.ranks[slot].kill()
            job.ranks[slot].join()
            job.ranks[slot] = job.start(slot)

        done = 0
        while done < kills:
            job.await_steps(3, members=4)
            first = 0 if done == 0 else choose.randrange(4)
            # More fall during the recovery or the joining, but each shard keeps one owner.
            others = [first] if sharding else choose.sample(range(4), 4)
            victims = [first, *[each for each in others if each != (first + 1) % 4][:2]]
            for slot in victims[: choose.randint(1, 3)]:
                time.sleep(choose.choice([0.01, 0.1, 0.4]) * choose.random())
                kill(slot)
                done += 1
            job.members.value = 0
            job.await_steps(3)
        job.await_steps(3, members=4)
        history = job.finish()
        print(f"{done} kills, {dropped_in(history)} of {len(history)} steps dropped")
        assert dropped_in(history) <= done and min(filter(None, history.values())) < 4


@pytest.mark.parametrize("fault", ["stop", "partition"])
def test_only_one_side_goes_on_without_the_other(fault):
    with job_on(2, timeout=3, keywords={"wait_seconds": 1}) as (job, hosts):
        job.await_steps(3)
        left_out = job.ranks[3:] if fault == "stop" else job.ranks[2:]
        job.ranks = job.ranks[: -len(left_out)]
        if fault == "stop":
            os.kill(left_out[0].pid, signal.SIGSTOP)
        else:
            hosts.ip(-1, "link set port1 nomaster")
        job.await_steps(3, members=len(job.ranks))
        if fault == "stop":
            os.kill(left_out[0].pid, signal.SIGCONT)
        assert all("shrink: " in job.result_of(each, 30) for each in left_out)
        assert dropped_in(job.finish()) <= 1


def test_a_joiner_with_other_terms_is_refused_and_costs_nothing():
    with Job(2) as job:
        job.await_steps()
        assert "FUSECOMM_SECRET" in job.result_of(
            job.start(0, variables={"FUSECOMM_SECRET": "x"}), 30
        )
        for change in ({"width": 100}, {"sharding": 1}):
            assert "another model" in job.result_of(job.start(0, **change), 30)
        assert "back end" in job.result_of(job.start(0, variables={"FUSECOMM_BACKEND": "shm"}), 30)
        assert set(job.finish().values()) == {2}


def test_too_few_ranks_wait_for_a_new_one():
    with Job(2, keywords={"min_ranks": 2}) as job:
        job.await_steps()
        job.ranks[0].kill()
        time.sleep(0.5)
        job.ranks[0] = job.start(0)
        job.await_steps()
        assert set(job.finish().values()) - {None} == {2}


def test_a_shard_that_nobody_else_has_needs_a_checkpoint():
    with Job(2, sharding=2) as job:
        job.await_steps()
        job.ranks[1].kill()
        assert "restart from a checkpoint" in job.result_of(job.ranks[0], 30)


def test_a_step_is_dropped_under_accumulation_and_a_grad_scaler():
    @on_ranks(3, may_die=0)
    def _(first_rank, size):
        model = DataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), survive=True)
        optimizer, scaler = optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
        seen = []
        for step, rank, size in model.steps(4, optimizer, scaler):
            seen.append(
                ({name: each.clone() for name, each in model.state_dict().items()}, rank, size)
            )
            optimizer.zero_grad()
            with model.no_sync():
                scaler.scale(model(torch.randn(5, 4)).pow(3).sum()).backward()
            if (step, first_rank) == (1, 0):
                os.kill(os.getpid(), signal.SIGKILL)
            scaler.scale(model(torch.randn(5, 4)).pow(3).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            assert model.is_step_dropped == (step == 1)
        torch.testing.assert_close(seen[2][0], seen[1][0], rtol=0, atol=0)
        assert not torch.equal(seen[3][0]["module.1.bias"], seen[2][0]["module.1.bias"])
        assert seen[3][1:] == (first_rank - 1, 2)


def test_what_could_not_survive_is_refused_by_name():
    @on_ranks(1)
    def _(rank, size):
        model = DataParallel(nn.Linear(2, 2), survive=True)
        with pytest.raises(ValueError, match="survive=True"):
            Pipeline([model], None, micro_batches=1, activation_shape=(1, 2), loss=nn.MSELoss())
        with pytest.raises(fusecomm.Error, match="overlap"):
            ShardedOptimizer(model, optim.Adam, overlap=True)
        with pytest.raises(TypeError, match="state_dict"):
            next(model.steps(1, object()))
        with pytest.raises(fusecomm.Error, match="every optimizer"):
            for _ in model.steps(1):
                optim.SGD(model.parameters()).step()


@pytest.mark.skipif(not hasattr(dist, "shrink_group"), reason="this PyTorch lacks it")
@pytest.mark.parametrize("dies", [False, True])
def test_shrink_group_leaves_out_the_living_and_the_dead(dies):
    @on_ranks(3, may_die=1)
    def _(rank, size):
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL if dies else signal.SIGSTOP)
        if dies:
            with pytest.raises(dist.DistBackendError, match="rank 1"):
                dist.all_reduce(torch.ones(1))
        flags = dist.distributed_c10d.SHRINK_ABORT if dies else dist.distributed_c10d.SHRINK_DEFAULT
        group = dist.shrink_group([1], shrink_flags=flags)
        value = torch.tensor([rank + 1.0])
        dist.all_reduce(value, group=group)
        dist.all_reduce(value)
        assert (value.item(), dist.get_rank(), dist.get_world_size()) == (8, rank // 2, 2)


def launch(ranks, respawns, *arguments):
    command = [
        "fusecomm",
        "run",
        "-n",
        str(ranks),
        "--respawn",
        str(respawns),
        "--",
        sys.executable,
    ]
    return subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=280)


def test_the_example_outlives_its_first_ranks():
    options = "--steps 30 --crash-at 5 20 --min-ranks 3"
    done = launch(3, 2, "examples/survive.py", *options.split())
    assert done.returncode == 0 and "28 of 30 steps counted" in done.stdout, done
    checksums = re.findall(r"checksum (\w+)", done.stdout)
    assert len(checksums) == 3 and len(set(checksums)) == 1
    assert done.stderr.count("it is started again") == 2


def test_a_script_that_cannot_join_does_not_train_alone():
    script = """
import os, time, torch, fusecomm.torch
torch.distributed.init_process_group("fusecomm")
if "FUSECOMM_JOIN" in os.environ:
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
else:
    time.sleep(int(os.environ["RANK"]))
    os._exit(3)
"""
    done = launch(2, 1, "-c", script)
    assert done.returncode == 1 and "would train alone" in done.stderr, done


def test_a_failure_that_no_shrinking_cures_ends_the_job():
    @on_ranks(2)
    def _(rank, size):
        model = DataParallel(nn.Linear(2, 2), survive=True)
        with pytest.raises(fusecomm.Error, match="again and again.*on purpose"):
            for _ in model.steps(100):
                model.communicator().native.abort("on purpose")
                model(torch.ones(2)).sum().backward()
