"""Uses that work under DistributedDataParallel, which is the oracle."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fusecomm.torch import DataParallel, ShardedOptimizer
from fusecomm.torch.data_parallel import bucket_view
from torch_ranks import on_ranks
from training import assert_same_weights, loss_of, make, train


@pytest.fixture(params=["few tensors", "more tensors than mappings"])
def mappings(request, monkeypatch):
    if request.param != "few tensors":
        monkeypatch.setattr(bucket_view, "_MOST_MAPPINGS", 0)


def adam(model, sharded=False):
    if sharded:
        return ShardedOptimizer(model, optim.Adam, lr=0.01, eps=1e-4)
    return optim.Adam(model.parameters(), lr=0.01, eps=1e-4)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("empty", [0, 1])
def test_join_with_a_rank_that_has_no_batch(sharded, empty):
    @on_ranks(2)
    def _(rank, size):
        reference, model = make(), DataParallel(make())
        alone, optimizer = adam(reference), adam(model, sharded)
        schedulers = [optim.lr_scheduler.StepLR(each, 1, 0.5) for each in (alone, optimizer)]
        for step in range(3):
            train(reference, alone, steps=[step])
            schedulers[0].step()
        with Join([model], divide_by_initial_world_size=False):
            for step in range(0 if rank == empty else 3):
                train(model, optimizer, steps=[step])
                schedulers[1].step()
        train(reference, alone)
        train(model, optimizer, rank, size)
        assert_same_weights(model, reference)


@pytest.mark.parametrize("accumulates", [False, True])
def test_sparse_adam_moves_rows_whose_gradient_is_zero(accumulates, mappings):
    @on_ranks(2)
    def _(rank, size):
        table = nn.Embedding(10, 3, sparse=True)
        theirs = DistributedDataParallel(copy.deepcopy(table))
        ours = DataParallel(table)
        for model in (theirs, ours):
            optimizer = optim.SparseAdam(model.parameters(), lr=0.1)
            # Row 1 cancels between the ranks in one step, and row 2 is masked in another.
            for factors in ([1, 1, 1], [1 - 2 * rank, 1, 1], [1, 0, 1], [0, 0, 0]):
                optimizer.zero_grad()
                if accumulates:
                    with model.no_sync():
                        (model(torch.tensor([7 + rank])).sum() * factors[1]).backward()
                rows = model(torch.tensor([1, 2, 3 + rank]))
                (rows.sum(1) * torch.tensor(factors)).sum().backward()
                optimizer.step()
        assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("bucket_size", [1, "auto"])
def test_a_numpy_array_of_a_gradient_keeps_its_values_and_its_edits_count(bucket_size, mappings):
    @on_ranks(2)
    def _(rank, size):
        kept = []
        ours = DataParallel(make(), bucket_size=bucket_size)
        for model in (theirs := DistributedDataParallel(make()), ours):
            optimizer = adam(model)
            kept.append([])
            for step in range(12):
                optimizer.zero_grad()
                loss_of(model, step, rank, size).backward()
                kept[-1].append(model.module[0].weight.grad.numpy()[3:])
                kept[-1][-1] *= 0.5
                optimizer.step()
        assert_close(*kept)
        assert_close(ours.state_dict(), theirs.state_dict())


class Quantised(torch.Tensor):
    """A wrapper subclass, as torchao's weights are."""

    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Quantised(**inner)

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, keywords=None):
        if function is torch.ops.aten.detach.default:
            return Quantised(arguments[0].codes, arguments[0].scale)
        assert not function._schema.is_mutable, function
        plain = torch.utils._pytree.tree_map_only(cls, lambda t: t.codes * t.scale, arguments)
        return function(*plain, **keywords or {})


class Adapted(nn.Module):
    def __init__(self, width, seed):
        super().__init__()
        torch.manual_seed(seed)
        codes = torch.randint(-127, 128, (width, 20), dtype=torch.int8)
        self.base = nn.Parameter(Quantised(codes, torch.rand(width, 1) / 500), requires_grad=False)
        self.adapter = nn.Sequential(nn.Linear(20, 2), nn.Linear(2, width))

    def forward(self, x):
        return nn.functional.linear(x, self.base) + self.adapter(x)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("width", [8, 20_000])
def test_adapters_train_on_a_frozen_quantised_weight(sharded, width):
    @on_ranks(2)
    def _(rank, size):
        reference, model = Adapted(width, 0), DataParallel(Adapted(width, rank))
        steps = range(100 if width == 8 else 3)  # Past a comparison of the replicas.
        train(reference, adam(reference), steps=steps)
        train(model, adam(model, sharded), rank, size, steps)
        assert model.module.base.codes.equal(reference.base.codes)
        assert_same_weights(model.module.adapter, reference.adapter, rtol=0, atol=1e-4)


class Selective(nn.Sequential):
    def forward(self, x):
        saved = [torch.ops.aten.addmm.default, torch.ops.aten.mm.default]
        contexts = functools.partial(create_selective_checkpoint_contexts, saved)
        return checkpoint(super().forward, x, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("options", [None, {}, {"overlap": True}])
@pytest.mark.parametrize("around", ["layers", "wrapper"])
def test_selective_checkpoints(options, around):
    @on_ranks(2)
    def _(rank, size):
        reference = make()
        wrapper = DataParallel(Selective(*make()) if around == "layers" else make())
        model = wrapper if around == "layers" else Selective(wrapper)
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        if options is not None:
            optimizer = ShardedOptimizer(wrapper, optim.SGD, lr=0.1, **options)
        train(reference, optim.SGD(reference.parameters(), lr=0.1))
        train(model, optimizer, rank, size)
        assert_same_weights(model, reference)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_whole_step_can_be_compiled(sharded):
    @on_ranks(2)
    def _(rank, size):
        def step(model, optimizer, batches):
            optimizer.zero_grad()
            with model.no_sync():
                model(batches[0]).square().mean().backward()
            model(batches[1]).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

        theirs, ours = DistributedDataParallel(make()), DataParallel(make())
        runs = (
            (step, theirs, adam(theirs)),
            (
                torch.compile(step, backend="aot_eager"),
                ours,
                adam(ours, sharded),
            ),
        )
        torch.manual_seed(rank)
        for batches in torch.randn(4, 2, 5, 20):
            for function, *arguments in runs:
                function(*arguments, batches)
        assert_close(ours.state_dict(), theirs.state_dict())


def test_a_rank_that_has_joined_gets_a_learning_rate_from_a_numpy_table():
    @on_ranks(2)
    def _(rank, size):
        model, rates = DataParallel(make()), np.linspace(0.1, 0.01, 3)
        optimizer = optim.SGD(model.parameters())
        with Join([model]):
            for step in range(1 + 2 * rank):
                optimizer.param_groups[0]["lr"] = rates[step]
                train(model, optimizer, steps=[step])
        assert optimizer.param_groups[0]["lr"] == rates[-1]


@pytest.mark.parametrize("change", ["replace", "thaw", "convert", "transpose", "add"])
def test_a_parameter_that_changes_after_many_steps_is_followed(change):
    @on_ranks(2)
    def _(rank, size):
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
        module[0].bias.requires_grad_(False)
        alone, model = copy.deepcopy(module), DataParallel(module)
        for step in range(8):
            for each in (alone, module) if step == 4 else ():
                if change == "replace":
                    each[1].weight = nn.Parameter(torch.eye(4))
                elif change == "thaw":
                    each[0].bias.requires_grad_(True)
                elif change == "convert":
                    each.double()
                elif change == "transpose":
                    each[1].weight.data = each[1].weight.data.t()
                else:
                    torch.manual_seed(1)
                    each.append(nn.Linear(4, 4))
            x = torch.arange(8 * step, 8 * step + 8, dtype=module[1].weight.dtype).view(2, 4).sin()
            for each, inputs in ((alone, x), (model, x[rank])):
                each.zero_grad()
                each(inputs).square().mean().backward()
            assert_close(*([p.grad for p in each.parameters()] for each in (module, alone)))
