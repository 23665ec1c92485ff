import copy
import gc
import math

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusecomm
from fusecomm.torch import DataParallel, Grid, Pipeline, ShardedOptimizer, relay_loss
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


@pytest.mark.parametrize("frozen", [False, True])
def test_sharded_stages_with_a_tied_weight_clip_and_skip_as_one_process(frozen):
    @on_ranks(4)
    def _(rank, size):
        grid = Grid(pp=2)
        reference = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
        reference[1].weight = reference[0].weight.requires_grad_(not frozen)
        own = DataParallel(copy.deepcopy(reference)[grid.pp.rank], grid.dp)
        optimizer = ShardedOptimizer(own, torch.optim.AdamW, lr=0.1, weight_decay=0.5)
        alone = torch.optim.AdamW(reference.parameters(), lr=0.1, weight_decay=0.5)
        options = {"activation_shape": (3, 5), "tied": True, "tied_parameter": own.module.weight}
        pipeline = Pipeline([own], grid.pp, micro_batches=2, loss=mse_loss, **options)
        scaler = torch.amp.GradScaler("cpu")
        for step in range(4):
            inputs, targets = torch.randn(2, 2, 2, 3, 5)
            overflow = own.module.bias.register_hook(
                lambda g, bad=(step, rank) == (1, 0): g / 0 if bad else g
            )
            pipeline.train(inputs[grid.dp.rank], targets[grid.dp.rank], scaler=scaler)
            overflow.remove()
            scaler.unscale_(optimizer)
            norm = optimizer.clip_grad_norm_(0.1)
            scaler.step(optimizer)
            scaler.update()
            if step != 1:
                alone.zero_grad()
                mse_loss(reference(inputs), targets).backward()
                assert norm == pytest.approx(
                    nn.utils.clip_grad_norm_(reference.parameters(), 0.1).item(), rel=1e-5
                )
                alone.step()
        assert_close(own.module.state_dict(), reference[grid.pp.rank].state_dict())


def test_replicas_of_a_stage_share_their_buffers():
    @on_ranks(2)
    def _(rank, size):
        grid, reference, batch = Grid(), nn.BatchNorm1d(4), torch.randn(3, 4)
        own = DataParallel(nn.BatchNorm1d(4), grid.dp)
        pipeline = Pipeline([own], grid.pp, micro_batches=1, activation_shape=(), loss=mse_loss)
        pipeline.train([batch + rank], [batch])
        reference(batch)
        assert_close(own.module.state_dict(), reference.state_dict())


def test_stages_that_disagree_on_what_the_bytes_are_fail():
    @on_ranks(2)
    def _(rank, size):
        options = {"micro_batches": 1, "loss": lambda output, _: output.sum()}
        dtype = (torch.float16, torch.bfloat16)[rank]
        with pytest.raises(fusecomm.Error, match="activation_dtype is torch.*, but torch"):
            Pipeline([nn.Tanh()], None, activation_shape=(2,), activation_dtype=dtype, **options)
        pipeline = Pipeline([nn.Tanh()], None, activation_shape=((2, 3), (3, 2))[rank], **options)
        with pytest.raises(fusecomm.Error, match="activation_shape"):
            pipeline.train([torch.ones(2, 3)], [None])


@pytest.mark.parametrize("how", ["pytorch", "infinity", "optimizer"])
def test_every_way_to_clip_takes_the_norm_of_all_stages(how):
    @on_ranks(2)
    def _(rank, size):
        grid = Grid(pp=2)
        reference = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
        own = DataParallel(copy.deepcopy(reference)[rank], grid.dp)
        optimizer = ShardedOptimizer(own, torch.optim.SGD)
        x, y = torch.randn(2, 3, 5)
        Pipeline([own], grid.pp, loss=mse_loss).train([x], [y])
        gc.collect()
        mse_loss(reference(x), y).backward()
        order = math.inf if how == "infinity" else 2
        expected = clip_grad_norm_(reference.parameters(), 0.1, order)
        if how == "optimizer":
            norm = optimizer.clip_grad_norm_(0.1)
        else:
            norm = clip_grad_norm_(own.parameters(), 0.1, order)
        assert float(norm) == pytest.approx(expected.item())
        assert_close(own.module.weight.grad, reference[rank].weight.grad)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
def test_a_checkpointed_forward_pass_runs_twice_as_in_one_process(schedule):
    @on_ranks(2)
    def _(rank, size):
        reference = nn.Sequential(
            *(Checkpointed(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Tanh()) for _ in "ab")
        )
        own = copy.deepcopy(reference[rank])
        inputs, targets = torch.randn(2, 4, 3, 5)
        for x, y in zip(inputs, targets, strict=True):
            (mse_loss(reference(x), y) / 4).backward()
        Pipeline([own], None, loss=mse_loss, schedule=schedule).train(list(inputs), list(targets))
        assert own[1].num_batches_tracked == reference[rank][1].num_batches_tracked == 8
        assert_close(own[0].weight.grad, reference[rank][0].weight.grad)
