import copy
import gc
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusecomm
from fusecomm.torch import DataParallel, ShardedOptimizer
from torch_ranks import on_ranks


class Awkward(nn.Module):
    """Tied, frozen, rarely used and unused parameters, and a checkpoint."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen, self.rare, self.unused, self.last = (
            nn.Linear(7, 7) for _ in range(6)
        )
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)

    def forward(self, x, use_rare):
        x = self.frozen(self.tied(self.first(x).tanh()))
        return {
            "loss": checkpoint(self.last, self.rare(x) if use_rare else x, use_reentrant=True)
            .square()
            .mean()
        }


def backward(model, step, rank, micro_batch, weight=1.0):
    batch = torch.randn(
        3, 7, generator=torch.Generator().manual_seed(100 * step + 10 * rank + micro_batch)
    )
    (model(batch, use_rare=(rank, micro_batch) == (1, step % 2))["loss"] * weight).backward()


def step_together(model, optimizer, clip, step, rank):
    optimizer.zero_grad(set_to_none=step != 1)
    with model.no_sync():
        backward(model, step, rank, 0)
    backward(model, step, rank, 1)
    norm = clip(0.1)
    optimizer.step()
    return float(norm)


def step_alone(model, optimizer, step, size):
    optimizer.zero_grad()
    for rank in range(size):
        for micro_batch in range(2):
            backward(model, step, rank, micro_batch, 1 / size)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    return pytest.approx(float(norm), rel=1e-4)


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


@pytest.mark.parametrize(
    ("backend", "bucket_size"), [("gloo", 1 << 20), ("fusecomm", 1), ("fusecomm", 300)]
)
def test_training_follows_one_process(backend, bucket_size):
    @on_ranks(3, backend=backend)
    def _(rank, size):
        reference = Awkward()
        torch.manual_seed(rank)
        model = DataParallel(Awkward(), bucket_size=bucket_size)
        optimizer, alone = (
            torch.optim.AdamW(each.parameters(), lr=0.01) for each in (model, reference)
        )
        for step in range(4):
            norm = step_together(
                model,
                optimizer,
                lambda most: nn.utils.clip_grad_norm_(model.parameters(), most),
                step,
                rank,
            )
            assert norm == step_alone(reference, alone, step, size)
        assert_close(model.module.state_dict(), reference.state_dict())
        assert model.module.unused.weight.grad is None


def offset_in_shared_memory(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, offset = line.split()[:3]
        start, stop = (int(each, 16) for each in span.split("-"))
        if start <= tensor.data_ptr() < stop:
            assert "fusecomm" in line
            return int(offset, 16) + tensor.data_ptr() - start


def test_gradients_lie_in_one_bucket_and_outlive_the_wrapper():
    @on_ranks(2)
    def _(rank, size):
        module = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)).to(
            memory_format=torch.channels_last
        )
        module[1].running_var += rank
        model = DataParallel(module)
        assert module[1].running_var.eq(1).all()
        for _ in range(2):
            module[1].num_batches_tracked += 10 * rank
            model(torch.randn(2, 2, 3, 3) + rank).sum().backward()
        assert module[1].num_batches_tracked == 2 and model.collectives == 2
        last_first = [p.grad for p in module.parameters()][::-1]
        assert all(
            offset_in_shared_memory(a) + a.nbytes == offset_in_shared_memory(b)
            for a, b in zip(last_first, last_first[1:], strict=False)
        )
        assert module[0].weight.grad.stride() == module[0].weight.stride()
        del model
        gc.collect()
        if rank == 0:
            module(torch.randn(2, 2, 3, 3)).sum().backward()
        assert module[1].bias.grad.tolist() == [24 if rank == 0 else 16] * 3


def test_a_bucket_too_large_for_the_cache_holds_the_right_gradients():
    @on_ranks(2)
    def _(rank, size):
        module = nn.ParameterList(torch.zeros(count) for count in (3, 10_000_001, 77))
        model = DataParallel(module, bucket_size=1 << 30)
        ramps = [(torch.arange(len(p)) % 1001).float() for p in module]
        sum((p * ramp).sum() for p, ramp in zip(module, ramps, strict=True)).mul(
            1 + 2 * rank
        ).backward()
        assert model.collectives == 1
        assert all(torch.equal(p.grad, 2 * ramp) for p, ramp in zip(module, ramps, strict=True))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sharding": 2, "overlap": True},
        {"whole_tensors": True},
        {"reduce_scatter": True},
        {"reduce_scatter": True, "sharding": 2, "whole_tensors": True, "overlap": True},
    ],
)
def test_a_sharded_optimizer_follows_one_process_and_resumes_on_other_ranks(options, tmp_path):
    def resume(size, steps):
        @on_ranks(size)
        def _(rank, size):
            reference = Awkward()
            alone = torch.optim.AdamW(trainable(reference), lr=0.01)
            model = DataParallel(copy.deepcopy(reference), bucket_size=300)
            optimizer = ShardedOptimizer(model, torch.optim.AdamW, lr=0.01, **options)
            if steps[0] > 0:
                for module, each in ((reference, alone), (model.module, optimizer)):
                    weights, state = torch.load(tmp_path / "saved.pt")
                    module.load_state_dict(weights)
                    each.load_state_dict(state)
            schedules = [
                torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (alone, optimizer)
            ]
            for step in steps:
                assert step_together(
                    model, optimizer, optimizer.clip_grad_norm_, step, rank
                ) == step_alone(reference, alone, step, size)
                for schedule in schedules:
                    schedule.step()
            weights, state = model.module.state_dict(), optimizer.state_dict()
            assert_close(
                [weights, state["state"]], [reference.state_dict(), alone.state_dict()["state"]]
            )
            if rank == 0:
                torch.save([weights, state], tmp_path / "saved.pt")

    resume(4, [0, 1])
    resume(2, [2, 3])


@pytest.mark.parametrize(
    "edit",
    [
        lambda p: nn.utils.clip_grad_norm_(p, 1e-3),
        lambda p: p.grad.mul_(2),
        lambda p: p.grad.data.clamp_(-1, 1),
        lambda p: setattr(p, "grad", p.grad * 2),
    ],
)
def test_with_reduce_scatter_what_would_be_lost_is_an_error(edit):
    @on_ranks(2)
    def _(rank, size):
        model = DataParallel(Awkward())
        optimizer = ShardedOptimizer(model, torch.optim.SGD, lr=0.1, reduce_scatter=True)
        backward(model, 0, rank, 0)
        with pytest.raises(RuntimeError, match="all of the model's optimizers"):
            torch.optim.SGD(model.parameters()).step()
        if rank == 0:
            edit(model.module.last.weight)
        with pytest.raises(RuntimeError, match="this optimizer's clip_grad_norm_"):
            optimizer.step()
        model.module.frozen.requires_grad_(True)
        with pytest.raises(RuntimeError, match="'frozen.weight' was frozen"):
            backward(model, 0, rank, 0)


def test_batch_arithmetic_and_grid():
    assert fusecomm.solve_batch(dp=8, global_batch=512, micro_batch=4).accumulation == 16
    assert fusecomm.grid_ranks("dp", 3, 16, tp=2, pp=2) == [1, 3, 5, 7]
    with pytest.raises(fusecomm.Error, match="96 or 128"):
        fusecomm.solve_batch(dp=8, global_batch=100, micro_batch=4)
    with pytest.raises(ValueError, match="out of range"):
        fusecomm.solve_batch(dp=2**64 + 8, global_batch=512, micro_batch=4)


@pytest.mark.parametrize("bucket_size", [32 << 20, "auto"])
def test_a_nan_is_traced_to_its_rank_and_parameter_and_training_goes_on(bucket_size):
    @on_ranks(3)
    def _(rank, size):
        layers = nn.Sequential(nn.Linear(400, 400), nn.Linear(400, 400), nn.Linear(400, 1))
        model = DataParallel(layers, bucket_size=bucket_size, find_non_finite=True)
        for step in range(5):
            spoiled = step % 2 == 1 and rank == 2
            hook = layers[1].weight.register_hook(lambda grad, bad=spoiled: grad / (not bad))
            model.zero_grad()
            model(torch.ones(2, 400)).sum().backward()
            hook.remove()
            assert (model.non_finite and model.non_finite[:2]) == [None, (2, "1.weight")][step % 2]
            assert layers[1].weight.grad.isfinite().all() == (step % 2 == 0)
