"""Batches, against PyTorch's sampler and against a run with no death."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from dying_job import run
from fusecomm.torch import Batches, restartable, steps
from survivors import History


class Noisy(Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return index, torch.randn(4) + random.random()


def through_epochs(job, deaths=(), workers=0, **options):
    @restartable(**options)
    def function():
        job.init_process_group()
        torch.manual_seed(0)
        random.seed(0)
        model = DistributedDataParallel(nn.Linear(4, 1))
        optimizer, seen = optim.SGD(model.parameters(), lr=0.1), History()
        batches = Batches(
            DataLoader(Noisy(), 4, sampler=DistributedSampler(Noisy()), num_workers=workers)
        )
        for step, rank, size in steps(
            lambda: batches.epoch == 3, model, optimizer, batches, seen, commit_every=2
        ):
            epoch, (indices, x) = batches.epoch, next(batches)
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            if (step, rank) in deaths:
                job.die_once(step)
            dist.all_gather_object(everyones := [None] * size, indices.tolist())
            seen[epoch] = seen.get(epoch, []) + sum(everyones, [])
        return {"seen": dict(seen), "state": model.state_dict()}

    return function()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_with_random_samples_goes_on_where_it_was(workers):
    got = run(3, through_epochs, workers=workers, deaths=[(3, 0), (4, 1), (11, 2)])
    assert_close(got, run(3, through_epochs, workers=workers), rtol=0, atol=0)


def test_each_sample_comes_once_in_an_epoch_while_the_job_shrinks():
    got = run(4, through_epochs, replaces=False, min_ranks=1, deaths=[(3, 0), (7, 1)])
    assert [sorted(each) for each in got[0]["seen"].values()] == [list(range(50))] * 3


def test_batches_are_the_samplers_but_for_its_padding():
    choose = random.Random(0)
    for _ in range(300):
        size, batch = choose.randint(1, 5), choose.randint(1, 5)
        data = range(choose.randint(size * batch, 60))
        drops = choose.choice(["", "sampler", "loader"])
        ours, theirs = [], []
        for rank in range(size):
            sampler = DistributedSampler(data, size, rank, seed=3, drop_last=drops == "sampler")
            batches = Batches(
                loader := DataLoader(data, batch, sampler=sampler, drop_last=drops == "loader")
            )
            while batches.epoch == 0:
                next(batches)
            ours.append([next(batches).tolist()])
            while not batches.ends_epoch:
                ours[-1].append(next(batches).tolist())
            sampler.set_epoch(1)
            theirs.append([each.tolist() for each in loader])
        samples = sum(sum(ours, []), [])
        assert (
            len(set(map(len, ours))) == 1
            and all(sum(ours, []))
            and len(set(samples)) == len(samples)
        )
        assert drops or sorted(samples) == list(data)
        alike = None if drops == "sampler" or len(data) % size == 0 else max(len(ours[0]) - 2, 0)
        assert [each[:alike] for each in ours] == [each[:alike] for each in theirs]
