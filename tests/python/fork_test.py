"""Forked children, such as checkpoint writers and the workers of data loaders."""

import copy
import multiprocessing

import pytest
import torch
import torch.distributed as dist
from torch import optim
from torch.testing import assert_close

from fusecomm.torch import DataParallel, ShardedOptimizer
from torch_ranks import on_ranks
from training import make, train

FORK = multiprocessing.get_context("fork")


@pytest.mark.parametrize(
    "options", [{}, {"overlap": True}, {"reduce_scatter": True}, {"whole_tensors": True}]
)
def test_a_writer_saves_the_weights_as_they_were_at_the_fork(options, tmp_path):
    @on_ranks(2)
    def _(rank, size):
        reference, model = make(), DataParallel(make())
        train(reference, optim.Adam(reference.parameters(), lr=0.1))
        optimizer = ShardedOptimizer(model, optim.Adam, lr=0.1, **options)
        train(model, optimizer, rank, size)
        has_moved_on = FORK.Event()

        def write():
            has_moved_on.wait()
            torch.save(model.module.state_dict(), tmp_path / str(rank))
            next(model.parameters()).data.zero_()

        writer = FORK.Process(target=write)
        writer.start()
        train(model, optimizer, rank, size)
        later = copy.deepcopy(model.state_dict())
        has_moved_on.set()
        writer.join()
        assert_close(torch.load(tmp_path / str(rank)), reference.state_dict(), rtol=0, atol=1e-4)
        assert_close(model.state_dict(), later, rtol=0, atol=0)


def test_a_child_that_waits_for_its_parents_work_is_refused_and_harms_nothing():
    @on_ranks(2)
    def _(rank, size):
        def wait(work):
            with pytest.raises(RuntimeError, match="fork"):
                work.wait()

        gate = dist.new_group()
        for _ in range(8):
            if rank == 1:
                dist.barrier(gate)
            data = torch.ones(1 << 20)
            work = dist.all_reduce(data, async_op=True)
            if rank == 0:
                child = FORK.Process(target=wait, args=(work,))
                child.start()
                child.join(20)
                assert child.exitcode == 0
                dist.barrier(gate)
            work.wait()
            assert data.eq(2).all()
