"""survive=True, against a replay in one process. KILLS=75 kills that many ranks in each setting."""

import contextlib
import os
import random
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler

import dying_job
import fusecomm
from dying_job import on_hosts
from fusecomm.torch import Batches, DataParallel, Pipeline, ShardedOptimizer
from survivors import History, Job
from torch_ranks import on_ranks


@pytest.mark.parametrize("sharding", [None, 2])
@pytest.mark.parametrize("host_count", [1, 2])
def test_kills_at_random_moments_lose_no_step(host_count, sharding):
    kills, choose = int(os.environ.get("KILLS", 6)), random.Random(host_count)
    with on_hosts(host_count) as (places, _), Job(4, places=places, sharding=sharding) as job:
        done = 0
        while done < kills:
            job.await_steps(3, members=4)
            first = 0 if done == 0 else choose.randrange(4)
            # More fall during the recovery or the joining, but each shard keeps one owner.
            others = [first] if sharding else choose.sample(range(4), 4)
            victims = [first, *[each for each in others if each != (first + 1) % 4][:2]]
            for slot in victims[: choose.randint(1, 3)]:
                time.sleep(choose.choice([0.01, 0.1, 0.4]) * choose.random())
                job.replace(slot)
                done += 1
            job.members.value = 0
            job.await_steps(3)
        job.await_steps(3, members=4)
        assert min(job.history().values()) < 4


@pytest.mark.parametrize("fault", ["stop", "partition"])
def test_only_one_side_goes_on_without_the_other(fault):
    with (
        on_hosts(2) as (places, hosts),
        Job(4, places=places, timeout=3, keywords={"wait_seconds": 1}) as job,
    ):
        job.await_steps(3)
        left_out = job.leave_out(fault, hosts)
        assert all("shrink: " in job.result_of(each, 30) for each in left_out)
        assert min(job.history().values()) == len(job.ranks)


def test_a_joiner_with_other_terms_is_refused_and_costs_nothing():
    with Job(2) as job:
        job.await_steps()
        assert "FUSECOMM_SECRET" in job.result_of(
            job.start(0, variables={"FUSECOMM_SECRET": "x"}), 30
        )
        for change in ({"width": 100}, {"sharding": 1}):
            assert "another model" in job.result_of(job.start(0, **change), 30)
        assert "back end" in job.result_of(job.start(0, variables={"FUSECOMM_BACKEND": "shm"}), 30)
        assert set(job.history().values()) == {2}


def test_too_few_ranks_wait_for_a_new_one():
    with Job(2, keywords={"min_ranks": 2}) as job:
        job.await_steps()
        job.ranks[0].kill()
        time.sleep(0.5)
        job.ranks[0] = job.start(0)
        job.await_steps()
        assert set(job.history().values()) == {2}


def test_a_shard_that_no_other_replica_has_comes_from_its_copy():
    with Job(2, sharding=2) as job:
        job.await_steps()
        job.kill(1)
        job.await_steps(members=1)
        assert min(job.history().values()) == 1


def script(job, sharded=False, deaths=()):
    """It has epochs, two updates in a step, accumulation, metrics, a subgroup and a loader."""
    job.init_process_group()
    dist.barrier()
    first_rank, ends = dist.get_rank(), dist.new_group([0, 2])
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    module[3].bias.data += first_rank
    module._ddp_params_and_buffers_to_ignore = ["3.bias"]
    model = DataParallel(module, survive=True)
    optimizers = [
        ShardedOptimizer(model, optim.Adam, each.parameters())
        if sharded
        else optim.Adam(each.parameters())
        for each in (module[:2], module[2:])
    ]
    scheduler, scaler = (
        optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5),
        torch.amp.GradScaler("cpu"),
    )
    data, metrics = torch.randn(48, 4), History()
    batches = Batches(DataLoader(data, 4, sampler=DistributedSampler(data)))
    torch.manual_seed(first_rank)
    for epoch in range(3):
        objects = *optimizers, scheduler, scaler, batches, metrics
        for step, rank, size in model.steps(4 * (epoch + 1), *objects, min_ranks=3, commit_every=3):
            assert (rank, size) == (first_rank, 3) == (dist.get_rank(), dist.get_world_size())
            x = next(batches)
            for number, optimizer in enumerate(optimizers):
                if (step, number, rank) in deaths:
                    job.die_once(step)
                with model.no_sync() if step % 2 == 0 else contextlib.nullcontext():
                    scaler.scale(loss := model(x).square().mean()).backward()
                if step % 2 == 1:
                    scaler.step(optimizer)
                    scaler.update()
                    model.zero_grad()
            dist.all_reduce(total := loss.detach())
            if rank != 1:
                dist.all_reduce(total, group=ends)
            assert total.isfinite() or model.is_step_dropped
            metrics[step] = total.item()
        scheduler.step()
        if (f"after {epoch}", first_rank) in deaths:
            job.die_once(f"after {epoch}")
    return {
        "metrics": dict(metrics),
        "state": {name: each.clone() for name, each in module.state_dict().items()},
    }


@pytest.mark.parametrize("sharded", [False, True])
def test_a_replaced_rank_leaves_the_bits_of_a_run_with_no_death(sharded):
    expected = dying_job.run(3, script, sharded=sharded)
    for deaths in ([(1, 1, 0), (6, 0, 2), (11, 1, 1)], [("after 0", 0), ("after 1", 2)]):
        assert_close(
            dying_job.run(3, script, sharded=sharded, deaths=deaths), expected, rtol=0, atol=0
        )


def test_accumulated_gradients_outlast_shrinking_and_the_groups_follow():
    @on_ranks(3, may_die=0)
    def _(first_rank, size):
        model, last = (
            DataParallel(nn.Linear(1, 1, bias=False), survive=True),
            dist.new_group([2, 0]),
        )
        optimizer, before, turns = (
            optim.SGD(model.parameters(), lr=1),
            model.module.weight.item(),
            [],
        )
        for step, *place in model.steps(3, optimizer, commit_every=1):
            if (step, first_rank) == (2, 0):
                os.kill(os.getpid(), signal.SIGKILL)
            with model.no_sync() if step < 2 else contextlib.nullcontext():
                model(torch.full((1,), first_rank * 1.0)).backward()
            if step == 2:
                optimizer.step()
            turns.append((step, *place, model.is_step_dropped))
        assert turns[-1] == (2, first_rank - 1, 2, False)
        assert before - model.module.weight.item() == pytest.approx(1 + 1 + 1.5)
        assert (dist.get_rank(), dist.get_world_size()) == (first_rank - 1, 2)
        dist.all_gather_object(both := [None] * 2, first_rank, group=dist.new_group([0, 1]))
        assert both == [1, 2] and (first_rank == 1 or dist.get_process_group_ranks(last) == [1])


def test_before_it_joins_a_new_rank_does_not_answer_for_the_job():
    def early(job):
        job.init_process_group()
        if "FUSECOMM_JOIN" in os.environ:
            dist.all_reduce(torch.ones(1))

    with dying_job.Job(2, early) as job:
        assert "yet to join" in job.result_of(job.start(1), 30)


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


def test_a_failure_that_no_shrinking_cures_ends_the_job():
    @on_ranks(2)
    def _(rank, size):
        model = DataParallel(nn.Linear(2, 2), survive=True)
        with pytest.raises(fusecomm.Error, match="again and again.*on purpose"):
            for _ in model.steps(100):
                model.communicator().native.abort("on purpose")
                model(torch.ones(2)).sum().backward()
