import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.testing import assert_close

import fusecomm
from fusecomm.torch import DataParallel, Grid, Pipeline, relay_loss
from torch_ranks import on_ranks


@pytest.mark.parametrize("replicas", [1, 2])
def test_gradients_and_loss_are_those_of_one_process(replicas):
    @on_ranks(2 * replicas)
    def _(rank, size):
        grid = Grid(pp=2)
        reference = nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(4)))
        reference[3][0].weight = reference[0][0].weight
        own = list(copy.deepcopy(reference)[grid.pp.rank :: 2])
        # Micro-batches of different sizes.
        data = [[torch.randn(2, rows, 5) for rows in (1, 2, 3)] for _ in range(replicas)]
        losses = [sum(mse_loss(reference(x), y) for x, y in batches) / 3 for batches in data]
        (sum(losses) / replicas).backward()

        pipeline = Pipeline(
            own if replicas == 1 else [DataParallel(chunk, grid.dp) for chunk in own],
            grid.pp,
            micro_batches=3,
            activation_shape=lambda micro_batch, part: (micro_batch + 1, 5),
            loss=mse_loss,
            tied=True,
            tied_parameter=own[grid.pp.rank][0].weight,
        )
        inputs, targets = zip(*data[grid.dp.rank], strict=True)
        for run in (pipeline.train, pipeline.evaluate, pipeline.train):
            assert run(inputs, targets) == pytest.approx(losses[grid.dp.rank].item())
        assert_close(
            [p.grad for chunk in own for p in chunk.parameters()],
            [p.grad for p in reference[grid.pp.rank :: 2].parameters()],
        )
        assert relay_loss(grid.pp, grid.pp.rank + 0.5) == 1.5


def test_an_exception_in_one_stage_reaches_its_caller_and_ends_the_others():
    @on_ranks(2)
    def _(rank, size):
        pipeline = Pipeline(
            [nn.Linear(5, 4)], None, micro_batches=1, activation_shape=(1, 5), loss=mse_loss
        )
        torch.distributed.barrier()
        with pytest.raises(
            (ValueError, fusecomm.Error)[rank], match=(r"returns \(1, 4\)", "rank 0")[rank]
        ):
            pipeline.train([torch.ones(1, 5)], [torch.ones(1, 4)])
