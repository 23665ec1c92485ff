"""What scripts do beside the usual loop, against one process or PyTorch's own classes."""

import contextlib
import copy
import dataclasses
import inspect
import io
import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.algorithms.join import Join
from torch.distributed.tensor import Replicate, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusecomm
from fusecomm.torch import DataParallel, ShardedOptimizer
from torch_ranks import on_ranks
from training import assert_same_weights, loss_of, make, train


def sgd(model, sharded=False, **options):
    if sharded:
        return ShardedOptimizer(model, optim.SGD, lr=0.1, momentum=0.9, **options)
    return optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def test_copies_are_local_and_can_train():
    @on_ranks(2)
    def _(rank, size):
        reference, model = make(), DataParallel(make(), dist.init_device_mesh("cpu", (2,)))
        train(reference, sgd(reference))
        optimizer = sgd(model, True, overlap=True)
        train(model, optimizer, rank, size)
        if rank == 0:
            average = optim.swa_utils.AveragedModel(model)
            average.update_parameters(model)
            assert_close(loss_of(average, 0), loss_of(reference, 0))
        file = io.BytesIO()
        torch.save(model, file)
        train(reference, sgd(reference))
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        with pytest.raises(fusecomm.Error, match="wrap its .module anew"):
            train(loaded, sgd(loaded), rank, size)
        for twin in (copy.deepcopy(model), DataParallel(loaded.module)):
            train(twin, sgd(twin), rank, size)
            assert_same_weights(twin, reference)
        assert inspect.signature(model.forward) == inspect.signature(reference.forward)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("divide_by_all", [False, True])
def test_join_with_clipping_and_a_schedule_over_two_epochs(sharded, divide_by_all):
    @on_ranks(3)
    def _(rank, size):
        reference, model = make(), DataParallel(make())
        model.module.register_buffer("count", torch.zeros(1))
        alone, optimizer = sgd(reference), sgd(model, sharded)
        for lengths in ((1, 4, 2), (3, 1, 3)):
            for step in range(max(lengths)):
                active = [each for each in range(size) if step < lengths[each]]
                alone.zero_grad()
                total = sum(loss_of(reference, step, each, size) for each in active)
                (total / (size if divide_by_all else len(active))).backward()
                nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
                alone.param_groups[0]["lr"] = 0.1 / (step + 1)
                alone.step()
            with Join(
                [model, optimizer][: 1 + sharded], divide_by_initial_world_size=divide_by_all
            ):
                for step in range(lengths[rank]):
                    optimizer.zero_grad()
                    loss_of(model, step, rank, size).backward()
                    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                    optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
                    optimizer.step()
            assert_same_weights(model, reference)


@pytest.mark.parametrize(("bucket_size", "goes_on"), [(1 << 20, True), (1, False)])
def test_after_an_error_in_backward_it_goes_on_if_nothing_was_sent(bucket_size, goes_on):
    @on_ranks(2)
    def _(rank, size):
        reference, model = make(), DataParallel(make(), bucket_size=bucket_size)
        alone, optimizer = sgd(reference), sgd(model)
        train(reference, alone, steps=range(2))
        train(model, optimizer, rank, size, range(1))
        if rank == 0:
            with (
                model.module[0].bias.register_hook(lambda _: 1 / 0),
                pytest.raises(ZeroDivisionError),
            ):
                loss_of(model, 9).backward()
        with (
            contextlib.nullcontext()
            if goes_on
            else pytest.raises(dist.DistError, match="had been sent")
        ):
            train(model, optimizer, rank, size, [1])
            assert_same_weights(model, reference)


@pytest.mark.parametrize("bucket_size", [32 << 10, "auto"])
def test_buckets_start_in_backward_whatever_the_order_of_declaration(bucket_size):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))
            self.embedding, self.pooler = nn.Embedding(9, 64), nn.Linear(64, 64)

        def forward(self, tokens):
            return self.body(self.embedding(tokens)).sum()

    @on_ranks(2)
    def _(rank, size):
        reference = Model()
        model, counts = DataParallel(copy.deepcopy(reference), bucket_size=bucket_size), []
        model.module.embedding.weight.register_hook(lambda _: counts.append(model.collectives))
        for _ in range(4):
            before = model.collectives
            model(torch.tensor([rank])).backward()
            (reference(torch.arange(2)) / 2).backward()
        assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
        assert bucket_size == "auto" or counts[-1] - before >= 7


def test_buffers_are_rank_0s_in_evaluation_even_on_one_rank():
    @on_ranks(2)
    def _(rank, size):
        outputs, batch = [], torch.arange(16.0).view(4, 4)
        for wrap in (DistributedDataParallel, DataParallel):
            model = wrap(nn.BatchNorm1d(4))
            for _ in range(3):
                model(batch * (1 + rank)).sum().backward()
            if wrap is DistributedDataParallel or rank == 1:
                with torch.no_grad():
                    outputs.append(model.eval()(batch))
        assert rank == 0 or torch.equal(*outputs)


def test_token_counts_weigh_the_ranks():
    @on_ranks(2)
    def _(rank, size):
        reference, model = make(), DataParallel(make())
        for step in range(3):
            batch = torch.randn(7, 20, generator=torch.Generator().manual_seed(step))
            own = batch.split([2, 5])[rank]
            model.zero_grad(), reference.zero_grad()
            model.set_token_count(len(own))
            with model.no_sync():
                model(own[:1]).sum().backward()
            model(own[1:]).sum().backward()
            (reference(batch).sum() / 7).backward()
            assert_close(model.module[0].weight.grad, reference[0].weight.grad)


def test_float32_accumulation_and_master_weights_keep_what_bfloat16_drops():
    @on_ranks(2)
    def _(rank, size):
        module = nn.Linear(300, 1, bias=False, dtype=torch.bfloat16)
        nn.init.ones_(module.weight)
        model = DataParallel(module, accumulate_in_float32=True)
        optimizer = ShardedOptimizer(model, optim.SGD, lr=2**-19, master_weights=True)
        ones = torch.ones(300, dtype=torch.bfloat16)
        for step in range(8):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            with model.no_sync():
                for factor in (508, 1, 1, 1):
                    model(ones * factor).backward()
            model(ones).backward()
            assert module.weight.grad.eq(512).all()
            optimizer.step()
            if step == 0:
                optimizer.load_state_dict(optimizer.state_dict())
        assert module.weight.eq(1 - 2**-7).all()
        module.weight.data.fill_(3)
        optimizer.step()
        assert module.weight.eq(3).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_grad_scaler_skips_on_all_ranks_when_one_overflows(dtype):
    @on_ranks(2)
    def _(rank, size):
        reference, model = make(), DataParallel(make().to(dtype))
        train(reference, sgd(reference), steps=[0, 2])
        optimizer = sgd(model, True, master_weights=dtype == torch.float16)
        scaler = torch.amp.GradScaler("cpu", init_scale=256)
        for step in range(3):
            optimizer.zero_grad()
            factor = float("inf") if (step, rank) == (1, 1) else 1
            scaler.scale(loss_of(model, step, rank, size) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 128
        assert_same_weights(
            model.float(), reference, rtol=0, atol=2e-3 if dtype == torch.float16 else 1e-6
        )


class Normalised(optim.SGD):
    """By the norm of each gradient, or of all."""

    def __init__(self, params, jointly):
        super().__init__(params, lr=0.1)
        self.jointly = jointly

    @torch.no_grad()
    def step(self):
        parameters = [p for p in self.param_groups[0]["params"] if p.requires_grad]
        total = nn.utils.get_total_norm([p.grad for p in parameters])
        for p in parameters:
            p -= 0.1 * p.grad / (total if self.jointly else p.grad.norm())


@pytest.mark.parametrize("jointly", [False, True])
def test_an_unknown_optimizer_is_sharded_no_further_than_it_allows(jointly):
    @on_ranks(2)
    def _(rank, size):
        reference, model = make(), DataParallel(make())
        word = {} if jointly else {"whole_tensors": True}
        with pytest.warns(match="every rank keeps") if jointly else contextlib.nullcontext():
            optimizer = ShardedOptimizer(model, Normalised, jointly=jointly, **word)
        train(reference, Normalised(reference.parameters(), jointly))
        train(model, optimizer, rank, size)
        assert_same_weights(model, reference)


def test_parameters_that_are_unfrozen_added_or_converted_train():
    @on_ranks(2)
    def _(rank, size):
        reference, module = make(), make()
        for each in (reference, module):
            each[0].requires_grad_(False)
        model = DataParallel(module)
        runs = (
            (reference, reference, sgd(reference), ()),
            (module, model, sgd(model, True), (rank, size)),
        )
        for inner, outer, optimizer, place in runs:
            train(outer, optimizer, *place)
            inner[0].requires_grad_(True)
            train(outer, optimizer, *place)
            torch.manual_seed(1)
            optimizer.add_param_group({"params": inner.append(nn.Linear(3, 3))[-1].parameters()})
            train(outer, optimizer, *place)
            outer.double()
            train(outer, optimizer, *place)
        assert_same_weights(model, reference, rtol=0, atol=1e-5)

        module.load_state_dict(copy.deepcopy(module.state_dict()), assign=True)
        with pytest.raises(fusecomm.Error, match="assign=True"):
            train(model, optimizer, rank, size)
        module.append(nn.Linear(3, 3).double())[-1].bias.data += rank
        with pytest.raises(fusecomm.Error, match="'4.bias' is new"):
            loss_of(model, 0).backward()


@pytest.mark.parametrize("sharded", [False, True])
def test_gradients_set_by_hand_need_averaging(sharded):
    @on_ranks(2)
    def _(rank, size):
        reference, model = make(), DataParallel(make())
        optimizer, parameters = sgd(model, sharded), list(model.parameters())
        train(reference, sgd(reference), steps=[0])
        for p, gradient in zip(
            parameters, torch.autograd.grad(loss_of(model, 0, rank, size), parameters), strict=True
        ):
            p.grad = gradient
        with pytest.raises(fusecomm.Error, match="average_gradients"):
            optimizer.step()
        model.average_gradients()
        optimizer.step()
        assert_same_weights(model, reference)


def test_a_flat_gradient_of_the_users_stays_theirs():
    @on_ranks(2)
    def _(rank, size):
        reference, model = make(), DataParallel(make())
        flat = torch.zeros(sum(p.numel() for p in model.parameters()))
        for p, part in zip(
            model.parameters(), flat.split([p.numel() for p in model.parameters()]), strict=True
        ):
            p.grad = part.view_as(p)
        for step in range(3):
            loss_of(model, step, rank, size).backward()
            loss_of(reference, step).backward()
        assert_close(flat, torch.cat([p.grad.flatten() for p in reference.parameters()]))


def test_a_weight_in_two_reentrant_checkpoints_and_an_output_in_a_dataclass():
    @dataclasses.dataclass
    class Output:
        loss: torch.Tensor

    class Twice(nn.Linear):
        def forward(self, x, times):
            for _ in range(times):
                x = checkpoint(super().forward, x, use_reentrant=True)
            return Output(x.square().mean())

    @on_ranks(2)
    def _(rank, size):
        reference, batch = Twice(4, 4), torch.randn(2, 4, requires_grad=True)
        always, later = (DataParallel(copy.deepcopy(reference), bucket_size=1) for _ in "ab")
        later(batch[rank], 1).loss.backward()
        with pytest.raises(fusecomm.Error, match="second gradient"):
            later(batch[rank], 2).loss.backward()
        for _ in range(3):
            reference(batch, 2).loss.backward()
            for model in (always, later):
                model(batch[rank], 2).loss.backward()
                assert_close(model.module.weight.grad, reference.weight.grad)


def test_a_compiled_model_follows_one_process():
    @on_ranks(2)
    def _(rank, size):
        reference, model = make(), DataParallel(make())
        train(reference, sgd(reference))
        train(torch.compile(model, backend="aot_eager"), sgd(model, True, overlap=True), rank, size)
        assert_same_weights(model, reference)


def test_dtensors_and_steps_inside_backward_are_refused():
    @on_ranks(2)
    def _(rank, size):
        module, mesh = make(), dist.init_device_mesh("cpu", (2,))
        module[0].bias = nn.Parameter(distribute_tensor(module[0].bias, mesh, [Replicate()]))
        with pytest.raises(dist.DistError, match="'0.bias' is a DTensor"):
            DataParallel(module)
        model = DataParallel(make())
        optimizer = sgd(model)
        model.module[0].bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
        with pytest.raises(dist.DistError, match="inside backward"):
            loss_of(model, 0).backward()


@pytest.mark.parametrize("wait", ["wrap", "backward", "clip", "step", "state_dict", "pipeline"])
def test_ctrl_c_ends_every_wait(wait):
    @on_ranks(2)
    def _(rank, size):
        model = DataParallel(make())
        optimizer = sgd(model, True)
        train(model, optimizer, rank, size)
        pipeline = fusecomm.torch.Pipeline(
            [nn.Tanh()], None, micro_batches=1, activation_shape=(1,), loss=max
        )
        waits = {
            "wrap": lambda: DataParallel(make()),
            "backward": lambda: loss_of(model, 0).backward(),
            "clip": lambda: optimizer.clip_grad_norm_(1),
            "step": optimizer.step,
            "state_dict": optimizer.state_dict,
            "pipeline": lambda: pipeline.train([torch.ones(1)]),
        }
        side = dist.new_group()
        if rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                waits[wait]()
        dist.barrier(side)
