"""Random pipelines, each of which can also run whole in one process."""

import copy
import functools
from dataclasses import dataclass

import torch
from hypothesis import strategies
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fusecomm.torch import DataParallel, Grid, Pipeline, ShardedOptimizer, parts_of

WIDTH = 3


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient * weight, (gradient * x).sum(0)


def hooked(linear, x, skip):
    y = linear(x)
    if y.requires_grad:
        y.register_hook(lambda gradient: gradient if gradient is None else gradient * 0.5)
    return y, skip


def into_a_slice(linear, x, skip):
    y = x.clone()
    y[:, 1:] *= linear.bias[1:]
    return y, skip


def same_tensor_twice(linear, x, skip):
    y = linear(x)
    return y, y


def overlapping_views(linear, x, skip):
    y = torch.cat([linear(x), skip], 1)
    return y[:, :WIDTH], y[:, 1 : WIDTH + 1]


def selectively(linear, x, skip):
    contexts = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
    )
    return checkpoint(lambda x: linear(x).sin(), x, use_reentrant=False, context_fn=contexts), skip


# Each takes its layer, the activation, and a second tensor that may pass it by.
KINDS = {
    "linear": lambda linear, x, skip: (linear(x).tanh() * 1, skip),
    "in_place": lambda linear, x, skip: (linear(x.mul_(0.5)) + skip, skip.clone()),
    "twice": lambda linear, x, skip: (linear(linear(x).tanh()), skip),
    "starts_skip": lambda linear, x, skip: (linear(x), x * 2),
    "ends_skip": lambda linear, x, skip: (x + linear(skip), torch.zeros_like(x)),
    "drops_skip": lambda linear, x, skip: (linear(x), x.detach() + 1),
    "detached": lambda linear, x, skip: (linear(x.detach()), skip),
    "weights_alone": lambda linear, x, skip: (x + 1, linear.bias.expand_as(x) * 2),
    "no_weights": lambda linear, x, skip: (x.sin(), skip),
    "derived_weights": lambda linear, x, skip: (x @ (linear.weight @ linear.weight).T, skip),
    "other_dtype": lambda linear, x, skip: (((x + 1j) * linear.bias).real * 1, skip),
    "function": lambda linear, x, skip: (Scale.apply(x, linear.bias), skip),
    "checkpoint": lambda linear, x, skip: (checkpoint(linear, x, use_reentrant=False), skip),
    "reentrant": lambda linear, x, skip: (checkpoint(linear, x, use_reentrant=True), skip),
    "hooked": hooked,
    "into_a_slice": into_a_slice,
    "same_tensor_twice": same_tensor_twice,
    "overlapping_views": overlapping_views,
    "selectively": selectively,
}


class Part(nn.Module):
    def __init__(self, kind, is_frozen):
        super().__init__()
        self.kind, self.linear = kind, nn.Linear(WIDTH, WIDTH, dtype=torch.float64)
        self.linear.weight.requires_grad_(not is_frozen)

    def forward(self, x, skip, order, shift=0):
        x, skip = KINDS[self.kind](self.linear, x, skip)
        return x if shift == 0 else x + shift, skip, order.flip(0)


def loss_of(output, target):
    x, skip, order = output
    return ((x + skip)[order] - target).square().mean()


@dataclass(frozen=True)
class PipelineProgram:
    stages: int
    schedule: str
    chunks: int
    parts: list[tuple[str, bool]]
    steps: list[list[int]]  # The rows of each micro-batch.
    wrapper: str
    tied: bool
    weighs_tokens: bool
    overlap: bool
    batch: bool
    clips_by_pytorch: bool

    def _batches(self, rows, replicas):
        def one(count):
            x, skip, target = torch.randn(3, count, WIDTH, dtype=torch.float64)
            return (x, skip, torch.randperm(count)), target

        extra = range(replicas) if self.weighs_tokens else [0] * replicas
        return [[one(count + more) for count in rows] for more in extra]

    def _step_alone(self, whole, batches):
        losses, weights = [], []
        for replica in copy.deepcopy(batches):
            weights.append([len(target) if self.weighs_tokens else 1 for _, target in replica])
            losses.append(0)
            for number, (value, target) in enumerate(replica):
                for part in whole:
                    value = part(*value, shift=number % 2)
                losses[-1] += loss_of(value, target) * weights[-1][number]
        whole.zero_grad()
        total = sum(losses) / sum(map(sum, weights))
        if total.requires_grad:
            total.backward()
        return [loss.item() / sum(each) for loss, each in zip(losses, weights, strict=True)]

    def check(self, grids):
        torch.manual_seed(0)
        grid = grids[self.stages] = grids.get(self.stages) or Grid(pp=self.stages)
        chunks = 2 if self.schedule == "zb-v" else self.chunks
        whole = nn.ModuleList(Part(*each) for each in self.parts[: self.stages * chunks])
        if self.tied:
            whole[-1].linear.weight = whole[0].linear.weight
        twin = copy.deepcopy(whole)
        numbers = parts_of(grid.pp.rank, self.stages, chunks, self.schedule)
        own = nn.ModuleList(twin[number] for number in numbers)
        wrapped = [DataParallel(each, grid.dp, bucket_size=40) for each in own]
        settings = {"lr": 0.05, "momentum": 0.5, "weight_decay": 0.1}
        alone = torch.optim.SGD(whole.parameters(), **settings)
        if self.wrapper == "plain":
            optimizer = torch.optim.SGD(own.parameters(), **settings)
        else:
            scatters = self.wrapper == "scattered"
            optimizer = ShardedOptimizer(
                wrapped, torch.optim.SGD, reduce_scatter=scatters, **settings
            )
        options = {"schedule": self.schedule, "overlap": self.overlap, "batch": self.batch}
        tied = {"tied": True, "tied_parameter": twin[0].linear.weight} if self.tied else {}
        pipeline = Pipeline(wrapped, grid.pp, loss=loss_of, **options, **tied)
        for rows in self.steps:
            batches = self._batches(rows, grid.dp.size)
            expected = self._step_alone(whole, batches)[grid.dp.rank]
            inputs, targets = zip(*batches[grid.dp.rank], strict=True)
            loss = pipeline.train(
                [tuple(map(torch.clone, each)) for each in inputs],
                targets,
                keywords=[{"shift": number % 2} for number in range(len(rows))],
                tokens=list(map(len, targets)) if self.weighs_tokens else (),
            )
            if grid.pp.rank in (0, self.stages - 1):
                assert_close(loss, expected)
            norm = nn.utils.clip_grad_norm_(whole.parameters(), 1).item()
            if self.clips_by_pytorch and self.wrapper != "scattered":
                got = nn.utils.clip_grad_norm_(own.parameters(), 1).item()
            else:
                got = pipeline.clip_grad_norm_(1)
            assert_close(got, norm, rtol=1e-6, atol=1e-9)
            optimizer.step()
            alone.step()
        assert_close([each.state_dict() for each in own], [whole[n].state_dict() for n in numbers])


PIPELINES = strategies.builds(
    PipelineProgram,
    stages=strategies.sampled_from([2, 2, 4, 1]),
    schedule=strategies.sampled_from(["zb-v", "zb-h1", "1f1b", "afab"]),
    chunks=strategies.integers(1, 2),
    parts=strategies.lists(
        strategies.tuples(strategies.sampled_from(list(KINDS)), strategies.booleans()),
        min_size=8,
        max_size=8,
    ),
    steps=strategies.lists(
        strategies.lists(strategies.integers(1, 3), min_size=1, max_size=9), min_size=2, max_size=3
    ),
    wrapper=strategies.sampled_from(["plain", "sharded", "scattered"]),
    **dict.fromkeys(
        ("tied", "weighs_tokens", "overlap", "batch", "clips_by_pytorch"), strategies.booleans()
    ),
)
