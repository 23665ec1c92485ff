import copy
import io
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from fusecomm.torch import DataParallel, ShardedOptimizer
from torch_ranks import on_ranks
from training import assert_same_weights, loss_of, make, train

CLASSES = [
    kind
    for kind in vars(optim).values()
    if isinstance(kind, type) and optim.Optimizer in kind.__mro__[1:]
]


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def model_for(kind):
    torch.manual_seed(0)
    if kind is optim.SparseAdam:
        return nn.Embedding(30, 20, sparse=True).double()
    module = nn.Sequential(*(nn.Linear(20, 20, bias=kind is not optim.Muon) for _ in range(3)))
    module[0].requires_grad_(False)
    if kind is not optim.Muon:
        module.register_parameter("scalar", nn.Parameter(torch.tensor(0.5)))
        module.register_forward_hook(lambda self, _, output: output * self.scalar)
    return module.double()


def take_step(model, optimizer, step, rank=0, size=1):
    def closure():
        optimizer.zero_grad()
        is_embedding = len(list(model.parameters())) == 1
        tokens = (torch.arange(12) + step).chunk(size)[rank]
        loss = model(tokens).square().mean() if is_embedding else loss_of(model, step, rank, size)
        loss.backward()
        return loss

    optimizer.step(closure)


def test_state_moves_to_and_from_every_plain_optimizer():
    @on_ranks(2)
    def _(rank, size):
        assert len(CLASSES) >= 15
        for kind in CLASSES:
            options = {"lr": 0.01} | {
                optim.SGD: {"momentum": 0.9},
                optim.LBFGS: {"max_iter": 2},
            }.get(kind, {})
            reference, model = model_for(kind), DataParallel(model_for(kind))
            alone = kind(reference.parameters(), **options)
            for step, sharded in enumerate([True, False, True, True]):
                if sharded:
                    following = ShardedOptimizer(model, kind, model.parameters(), **options)
                else:
                    following = kind(model.parameters(), **options)
                if step > 0:
                    following.load_state_dict(through_a_file(optimizer.state_dict()))  # noqa: F821
                optimizer = following  # noqa: F841
                take_step(reference, alone, step)
                take_step(model, optimizer, step, rank, size)
                assert_same_weights(
                    model,
                    reference,
                    rtol=0,
                    atol=1e-3 if kind is optim.Muon else 1e-6,
                    msg=str(kind),
                )


@pytest.mark.parametrize(
    "options", [{}, {"shard_state_dict": True}, {"shard_state_dict": True, "whole_tensors": True}]
)
def test_distributed_checkpoints_resume_on_other_ranks_and_in_one_process(options, tmp_path):
    def resume(size, steps, sharded=True):
        @on_ranks(size)
        def _(rank, size):
            reference = make()
            train(
                reference, optim.AdamW(reference.parameters(), lr=0.01), steps=range(steps[-1] + 1)
            )
            model = DataParallel(make()) if sharded else make()
            optimizer = (
                ShardedOptimizer(model, optim.AdamW, lr=0.01, **options)
                if sharded
                else optim.AdamW(model.parameters(), lr=0.01)
            )
            if steps[0] > 0:
                loaded = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
                dcp.load(loaded, checkpoint_id=tmp_path / str(steps[0]))
                set_state_dict(
                    model, optimizer, model_state_dict=loaded["m"], optim_state_dict=loaded["o"]
                )
            train(model, optimizer, rank, size, steps)
            assert_same_weights(model, reference)
            saved = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
            dcp.save(saved, checkpoint_id=tmp_path / str(steps[-1] + 1))

    resume(3, [0, 1])
    resume(2, [2])
    resume(1, [3], sharded=False)
    resume(4, [4])


@pytest.mark.parametrize("whole_tensors", [False, True])
def test_own_shards_resume_alone_and_reshard_together(whole_tensors, tmp_path):
    def resume(size, step, files):
        @on_ranks(size)
        def _(rank, size):
            reference = make()
            alone = optim.Adam(reference.parameters())
            train(reference, alone, steps=range(step))
            model = DataParallel(copy.deepcopy(reference))
            optimizer = ShardedOptimizer(model, optim.Adam, whole_tensors=whole_tensors)
            saved = [torch.load(tmp_path / f"{step}-{each}") for each in range(files)]
            if files == size:
                with pytest.raises(ValueError, match="a list of all ranks' shards"):
                    optimizer.load_state_dict(saved[rank - 1])
            if saved:
                optimizer.load_state_dict(saved[rank] if files == size else saved)
            train(reference, alone, steps=[step])
            train(model, optimizer, rank, size, [step])
            assert_same_weights(model, reference)
            torch.save(optimizer.local_state_dict(), tmp_path / f"{step + 1}-{rank}")

    resume(2, 0, 0)
    resume(2, 1, 2)
    resume(3, 2, 2)


def mebibytes(field):
    status = Path("/proc/self/status").read_text()
    return int(status.split(field + ":")[1].split()[0]) / 1024


def test_saving_a_shard_takes_little_memory(tmp_path):
    @on_ranks(2)
    def _(rank, size):
        model = DataParallel(nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(12))))
        optimizer = ShardedOptimizer(model, optim.Adam, shard_state_dict=True)
        model(torch.ones(1000)).sum().backward()
        optimizer.step()
        shard = (
            sum(each.nbytes for state in optimizer.state.values() for each in state.values())
            / 2**20
        )
        for save in (
            lambda: torch.save(optimizer.state_dict(), tmp_path / str(rank)),
            lambda: dcp.save(get_state_dict(model, optimizer)[1], checkpoint_id=tmp_path / "dcp"),
        ):
            Path("/proc/self/clear_refs").write_text("5")
            before = mebibytes("VmRSS")
            save()
            print(f"{mebibytes('VmHWM') - before:.1f} MiB more for {shard:.1f} MiB")
            assert 45 < shard < 47 and mebibytes("VmHWM") - before < 1.2 * shard


@pytest.mark.parametrize("others", ["train", "barrier", "leave"])
def test_state_dict_on_one_rank_alone_is_an_error_at_once(others):
    @on_ranks(2, timeout=600)
    def _(rank, size):
        model = DataParallel(make())
        optimizer = ShardedOptimizer(model, optim.Adam)
        train(model, optimizer, rank, size)
        if (rank, others) == (1, "leave"):
            return
        with pytest.raises(dist.DistError, match=("state_dict.* is collective", "rank 0")[rank]):
            if rank == 0:
                optimizer.state_dict(wait_seconds=600)
            dist.barrier() if others == "barrier" else train(model, optimizer, rank, size)


@pytest.mark.parametrize("listed", [False, True])
def test_a_checkpoint_of_version_1_resumes(listed):
    @on_ranks(3)
    def _(rank, size):
        reference = make()
        reference[0].bias.requires_grad_(False)
        alone = optim.AdamW(reference.parameters(), lr=0.01)
        train(reference, alone)
        model = DataParallel(copy.deepcopy(reference))
        optimizer = ShardedOptimizer(model, optim.AdamW, model.parameters() if listed else None)
        optimizer.load_state_dict(torch.load("tests/data/optimizer_v1.pt"))
        train(reference, alone, steps=[3])
        train(model, optimizer, rank, size, [3])
        assert_same_weights(model, reference)
        optimizer.load_state_dict(alone.state_dict())
        with pytest.raises(ValueError, match="version 3"):
            optimizer.load_state_dict(alone.state_dict() | {"version": 3})


@pytest.mark.parametrize("weights_only", [True, False])
def test_shards_and_a_pickled_model_of_an_earlier_release_train_on(weights_only):
    @on_ranks(3)
    def _(rank, size):
        reference = make()
        train(reference, optim.AdamW(reference.parameters(), lr=0.01), steps=range(4))
        model = torch.load("tests/data/pickled_model.pt", weights_only=False)
        optimizer = ShardedOptimizer(model, optim.AdamW)
        shards = torch.load("tests/data/optimizer_shards_v2.pt", weights_only=weights_only)
        optimizer.load_state_dict(shards)
        train(model, optimizer, rank, size, [3])
        assert isinstance(model, DataParallel)
        assert_same_weights(model, reference)
