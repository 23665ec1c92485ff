"""The GPU branches of the backend and the training layer, against one process on the CPU.

They run on the doubles, or with TEST_REAL_PYTORCH on CUDA, where PyTorch's NCCL backend takes the
tests of the backend too.
"""

import copy
import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

IS_REAL = "TEST_REAL_PYTORCH" in os.environ
if IS_REAL:
    import real_gpu as gpu
else:
    import double_gpu as gpu

from torch.distributed.fsdp import fully_shard  # noqa: E402

import dying_job  # noqa: E402
import restarting  # noqa: E402
import survivors  # noqa: E402
import torch_ranks  # noqa: E402
from fusecomm.torch import DataParallel, Grid, Options, Pipeline, ShardedOptimizer  # noqa: E402
from fusecomm.torch.backend import create_backend  # noqa: E402
from training import assert_same_weights, loss_of, make, train  # noqa: E402

GPU = torch.device(gpu.TYPE, 0)
each_backend = pytest.mark.parametrize("backend", ["fusecomm", "nccl"][: 1 + IS_REAL])
only_on_doubles = pytest.mark.skipif(IS_REAL, reason="it looks into the doubles")


def on_ranks(size, **options):
    return torch_ranks.on_ranks(size, NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket", **options)


def full(value, count=4, dtype=torch.float32):
    return torch.full((count,), value).to(dtype).to(GPU)


def adam(model, **options):
    return optim.Adam(model.parameters(), lr=0.01, eps=1e-4, **options)


def trained_alone(steps=3):
    reference = make()
    train(reference, adam(reference), steps=range(steps))
    return reference


@each_backend
def test_collectives_follow_the_current_stream(backend):
    @on_ranks(3, backend=backend, device_id=GPU)
    def _(rank, size):
        with gpu.stream(gpu.Stream()):
            gpu.keep_busy(20 * rank)
            own = full(rank) + 1
            parts = [torch.empty_like(own) for _ in range(size)]
            dist.all_gather(parts, own)
            scattered, exchanged = torch.empty_like(own), torch.empty(12, device=GPU)
            dist.reduce_scatter_tensor(scattered, torch.cat(parts))
            dist.all_to_all_single(exchanged, own.repeat(3))
            dist.all_reduce(own, async_op=True).get_future().wait()
            assert [own.tolist(), scattered.tolist()] == [[6] * 4, [3 * rank + 3] * 4]
            assert exchanged[::4].tolist() == [1, 2, 3]

            work = dist.all_reduce(own, async_op=True)
            work.block_current_stream()
            assert own.tolist() == [18] * 4
        for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            small = full(rank + 1, dtype=dtype)
            dist.all_reduce(small)
            assert small.cpu().float().tolist() == [6] * 4


@each_backend
@pytest.mark.parametrize("device_id", [None, GPU])
def test_a_first_send_needs_only_its_two_ranks(backend, device_id):
    @on_ranks(3, backend=backend, device_id=device_id)
    def _(rank, size):
        own = full(rank)
        if rank == 2:
            dist.send(own, 0, tag=7)
        if rank == 0:
            dist.recv(own, 2, tag=7)
        assert own.tolist() == [(2, 1, 2)[rank]] * 4
        dist.all_reduce(full(0))
        received = torch.empty_like(own)
        ring = [
            dist.P2POp(dist.isend, full(rank), (rank + 1) % 3),
            dist.P2POp(dist.irecv, received, (rank - 1) % 3),
        ]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        assert received.tolist() == [(rank - 1) % 3] * 4


@pytest.mark.parametrize("device_id", [None, GPU])
def test_sends_that_are_received_in_another_order_of_tags_are_an_error(device_id):
    @on_ranks(2, device_id=device_id)
    def _(rank, size):
        own = full(1)
        with pytest.raises(RuntimeError, match="sends tag 1 .* has tag 2"):
            for _ in range(1000):
                dist.send(own, 1, tag=1) if rank == 0 else dist.recv(own, 0, tag=2)
                assert rank == 0 or own.cpu().isnan().all()


def test_ranks_that_disagree_get_nan_and_an_error():
    @on_ranks(2)
    def _(rank, size):
        own = full(1, 4 + rank)
        dist.all_reduce(full(0))
        with pytest.raises(RuntimeError, match="rank 0 has 4; rank 1 has 5"):
            dist.all_reduce(own)
            assert own.cpu().isnan().all()
            dist.barrier()
        assert own.cpu().isnan().all()


@each_backend
def test_meshes_and_splits_with_a_bound_device(backend):
    @on_ranks(4, backend=backend, device_id=GPU)
    def _(rank, size):
        override = (
            {"backend_override": {"tp": Options(sharp="auto")}} if backend == "fusecomm" else {}
        )
        mesh = dist.init_device_mesh(gpu.TYPE, (2, 2), mesh_dim_names=("dp", "tp"), **override)
        groups = {
            mesh.get_group("dp"): (2, 4)[rank % 2],
            mesh.get_group("tp"): (1, 5)[rank // 2],
        }
        for made in (dist.split_group(split_ranks=[[1, 2, 3]]), dist.new_group([1, 2, 3])):
            groups |= {made: 6} if rank > 0 else {}
        for group, expected in groups.items():
            own = full(rank)
            dist.all_reduce(own, group=group)
            assert own.tolist() == [expected] * 4
        assert copy.deepcopy(Options("auto")) == Options(sharp="auto")


@each_backend
def test_a_barrier_waits_for_the_current_stream(backend):
    @on_ranks(2, backend=backend, device_id=GPU)
    def _(rank, size):
        gpu.keep_busy(300)
        event = gpu.Event()
        event.record()
        dist.barrier()
        assert event.query()


@each_backend
def test_a_graph_replays_collectives(backend):
    @on_ranks(2, backend=backend, device_id=GPU)
    def _(rank, size):
        with gpu.stream(gpu.Stream()):
            own = full(1)
            dist.all_reduce(own)
            gpu.capture(lambda: (dist.all_reduce(own), own.add_(1)), 3)
            dist.all_reduce(own)
            assert own.tolist() == [46] * 4


@each_backend
@pytest.mark.parametrize("views", [False, True])
def test_ddp(backend, views):
    @on_ranks(2, backend=backend)
    def _(rank, size):
        model = DistributedDataParallel(make(GPU), gradient_as_bucket_view=views)
        train(model, adam(model), rank, size)
        assert_same_weights(model, trained_alone())


@each_backend
def test_fsdp2_needs_no_more_memory_when_the_host_is_ahead(backend):
    @on_ranks(2, backend=backend, device_id=GPU)
    def _(rank, size):
        reference = nn.Sequential(*(nn.Linear(20, 20) for _ in range(6)))
        model, mesh = copy.deepcopy(reference).to(GPU), dist.init_device_mesh(gpu.TYPE, (size,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        train(reference, adam(reference), steps=range(2))
        train(model, adam(model, foreach=False), rank, size, range(2))
        assert_close(
            [p.full_tensor().cpu() for p in model.parameters()], list(reference.parameters())
        )

        with torch.no_grad():
            hooks = [module.register_forward_hook(lambda *_: gpu.synchronize()) for module in model]
            loss_of(model, 0).item()
            for hook in hooks:
                hook.remove()
            reserved = gpu.reserved_bytes()
            gpu.keep_busy(500)
            loss_of(model, 0).item()
            assert gpu.reserved_bytes() == reserved


@pytest.mark.parametrize(
    "options", [None, {}, {"overlap": True}, {"reduce_scatter": True, "sharding": 2}]
)
def test_data_parallel_on_changing_streams(options):
    @on_ranks(4 if options else 2)
    def _(rank, size):
        model = DataParallel(make(GPU), bucket_size=100)
        optimizer = (
            adam(model)
            if options is None
            else ShardedOptimizer(model, optim.Adam, lr=0.01, eps=1e-4, **options)
        )
        for step in range(3):
            gpu.synchronize()
            with gpu.stream(gpu.Stream()):
                gpu.keep_busy(30 * rank)
                train(model, optimizer, rank, size, [step])
        gpu.synchronize()
        assert_same_weights(model, trained_alone())


@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
def test_a_pipeline_of_replicas(schedule):
    @on_ranks(4)
    def _(rank, size):
        grid = Grid(pp=2)
        reference = nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(4)))
        reference[3][0].weight = reference[0][0].weight
        own = copy.deepcopy(reference)[grid.pp.rank :: 2].to(GPU)
        pipeline = Pipeline(
            [DataParallel(chunk, grid.dp) for chunk in own],
            grid.pp,
            micro_batches=4,
            schedule=schedule,
            loss=mse_loss,
            tied=True,
            tied_parameter=own[grid.pp.rank][0].weight,
        )
        inputs, targets = torch.randn(2, 2, 4, 3, 5)
        mse_loss(reference(inputs), targets).backward()
        for stream in (gpu.current_stream(), gpu.Stream()):
            gpu.synchronize()
            with gpu.stream(stream):
                pipeline.train(inputs[grid.dp.rank].to(GPU), targets[grid.dp.rank].to(GPU))
                assert_close(
                    [p.grad.cpu() for p in own.parameters()],
                    [p.grad for p in reference[grid.pp.rank :: 2].parameters()],
                )


@pytest.mark.parametrize("wrap", [DistributedDataParallel, DataParallel])
@pytest.mark.parametrize("fused", [False, True])
def test_no_optimizer_steps_on_an_aborted_bucket(wrap, fused):
    @on_ranks(2, may_die=1)
    def _(rank, size):
        model = wrap(make(GPU))
        optimizer = adam(model, fused=fused)
        train(model, optimizer, rank, size)
        gpu.synchronize()
        # Its host gets through the step, but its GPU never reaches the collective.
        if rank == 1:
            gpu.keep_busy(60_000)
            loss_of(model, 3).backward()
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="rank 1"):
            train(model, optimizer, rank, size, [3])
            gpu.synchronize()
            optimizer.step()
        assert_same_weights(model, trained_alone())


@only_on_doubles
def test_a_steady_step_never_waits_for_the_gpu():
    @on_ranks(2)
    def _(rank, size):
        module = nn.Sequential(make(), nn.BatchNorm1d(3)).to(GPU)
        model = DataParallel(module)
        optimizer = adam(model, fused=True)
        train(model, optimizer, rank, size)
        waits = ("cuStreamSynchronize", "cuCtxSynchronize", "a thread of NCCL")
        before = [gpu.calls(each) for each in waits]
        train(model, optimizer, rank, size)
        assert [gpu.calls(each) for each in waits] == before
        means = [None] * size
        dist.all_gather_object(means, module[1].running_mean.tolist())
        assert means[0] == means[1] != [0] * 3


@only_on_doubles
@pytest.mark.parametrize("wrap", [DistributedDataParallel, DataParallel])
def test_without_its_stream_waits_training_goes_wrong(wrap):
    @on_ranks(2)
    def _(rank, size):
        model = wrap(make(GPU))
        optimizer = adam(model)
        train(model, optimizer, rank, size, range(2))
        os.environ["DOUBLES_DROP_STREAM_WAITS"] = "1"
        train(model, optimizer, rank, size, [2])
        with pytest.raises(AssertionError, match="not close"):
            assert_same_weights(model, trained_alone())


@pytest.mark.parametrize("sharding", [None, 2])
def test_training_outlives_a_rank_and_takes_in_another(sharding):
    with survivors.Job(4, device=GPU, sharding=sharding, width=30) as job:
        for slot in (0, 2):
            job.await_steps(3, members=4)
            job.kill(slot)
            job.await_steps(3, members=3)
            job.ranks[slot] = job.start(slot)
        job.await_steps(3, members=4)
        assert min(job.history().values()) == 3


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "data parallel", "sharded", "pipeline"])
def test_a_restart_leaves_the_bits_of_a_run_with_no_death(kind):
    options = {
        "kind": kind,
        "stop": 9,
        "device": GPU,
        "width": 8,
        "is_plain": not IS_REAL,
        "variables": {"FUSECOMM_REPRODUCIBLE": "1"},
    }
    got = dying_job.run(4, restarting.train, deaths=[(4, 0), (7, 3)], commit_every=2, **options)
    assert_close(got, dying_job.run(4, restarting.train, **options), rtol=0, atol=0)


def test_in_gloos_place_tensors_go_through_the_host():
    @on_ranks(2, backend="gloo")
    def _(rank, size):
        store = dist.PrefixStore("ours", dist.group.WORLD.get_group_store())
        ours = create_backend("gloo", store, rank, size, timedelta(seconds=30))
        own, parts = full(rank + 1), [full(0), full(0)]
        ours.allgather([parts], [own]).wait()
        ours.allreduce([own[::2]]).wait()
        assert own.tolist() == [3, rank + 1] * 2 and torch.cat(parts).tolist() == [1] * 4 + [2] * 4
