import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from torch_ranks import on_ranks

REDUCIBLE = [
    torch.float32,
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.int8,
    torch.uint8,
    torch.int16,
    torch.int32,
    torch.int64,
]
on_both_backends = pytest.mark.parametrize("backend", ["shm", "tcp"])


def values(rank, count=6, dtype=torch.float32):
    return ((torch.arange(count) * (rank + 2) + rank) % 5).to(dtype)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def spaced(tensor):
    """The same values with -1 between them. Returns the view and the whole."""
    whole = torch.full((len(tensor), 2), -1, dtype=tensor.dtype)
    whole[:, 0] = tensor
    return whole[:, 0], whole


@on_both_backends
def test_reductions(backend):
    @on_ranks(3, FUSECOMM_BACKEND=backend)
    def _(rank, size):
        ops = {
            ReduceOp.SUM: torch.add,
            ReduceOp.PRODUCT: torch.mul,
            ReduceOp.MIN: torch.minimum,
            ReduceOp.MAX: torch.maximum,
        }
        bitwise = {
            ReduceOp.BAND: torch.bitwise_and,
            ReduceOp.BOR: torch.bitwise_or,
            ReduceOp.BXOR: torch.bitwise_xor,
        }
        for dtype in [*REDUCIBLE, torch.bool]:
            for op, combine in (ops if dtype.is_floating_point else ops | bitwise).items():
                for count in (0, 6, 30_000):
                    inputs = [values(each, count, dtype) for each in range(size)]
                    expected = combine(combine(inputs[0], inputs[1]), inputs[2])
                    part, whole, rooted = (
                        inputs[0][: count // 3].clone(),
                        inputs[rank].clone(),
                        inputs[rank].clone(),
                    )
                    dist.reduce_scatter_tensor(part, whole, op)
                    dist.all_reduce(whole, op)
                    dist.reduce(rooted, 1, op)
                    same(
                        [whole, part, rooted],
                        [
                            expected,
                            expected.chunk(3)[rank],
                            expected if rank == 1 else inputs[rank],
                        ],
                    )
        mean, scaled = torch.tensor([rank * (1 + 2j)]), torch.ones(2)
        dist.all_reduce(mean, ReduceOp.AVG)
        dist.all_reduce(scaled, dist._make_nccl_premul_sum(rank + 0.5))
        same([mean, scaled], [torch.tensor([1 + 2j]), torch.full((2,), 4.5)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.complex64, torch.float8_e4m3fn])
def test_moves(dtype):
    @on_ranks(3)
    def _(rank, size):
        def check(actual, expected):
            assert [each.view(torch.uint8).tolist() for each in actual] == [
                each.view(torch.uint8).tolist() for each in expected
            ]

        def blank(*counts):
            return [torch.zeros(count).to(dtype) for count in counts]

        inputs = [values(each, dtype=dtype) for each in range(size)]
        own, (tensor, whole), listed = inputs[rank], blank(6, 18), blank(6, 6, 6)
        dist.all_gather(listed, own)
        dist.all_gather_into_tensor(whole, own)
        check([*listed, *whole.chunk(3)], inputs * 2)
        dist.scatter(tensor, inputs if rank == 2 else None, 2)
        listed = blank(6, 6, 6) if rank == 0 else None
        dist.gather(tensor, listed, 0)
        dist.broadcast(tensor, 1)
        check([tensor, *(listed or inputs)], [inputs[1], *inputs])
        dist.all_to_all_single(tensor, own)
        check(tensor.chunk(3), [each.chunk(3)[rank] for each in inputs])

        uneven = blank(1, 2, 3)
        dist.all_gather(uneven, own[: rank + 1])
        check(uneven, [each[: i + 1] for i, each in enumerate(inputs)])
        listed, (flat,) = blank(*[rank + 1] * 3), blank(3 * (rank + 1))
        dist.all_to_all(listed, list(own.split([1, 2, 3])))
        dist.all_to_all_single(flat, own, [rank + 1] * 3, [1, 2, 3])
        check([*listed, *flat.chunk(3)], [each.split([1, 2, 3])[rank] for each in inputs] * 2)


def test_strided_views_get_the_right_values_and_keep_their_gaps():
    @on_ranks(2)
    def _(rank, size):
        total, other = values(0) + values(1), 1 - rank
        for call, expected in (
            (dist.all_reduce, total),
            (lambda view: dist.broadcast(view, 0), values(0)),
            (
                lambda view: dist.all_gather_into_tensor(view, spaced(values(rank, 3))[0]),
                torch.cat([values(0, 3), values(1, 3)]),
            ),
            (lambda view: dist.reduce_scatter(view, [spaced(values(rank))[0]] * 2), total),
            (
                lambda view: dist.all_to_all_single(view, view),
                torch.cat([values(each).chunk(2)[rank] for each in range(2)]),
            ),
            (lambda view: dist.recv(view, other) if rank else dist.send(view, other), values(0)),
        ):
            view, whole = spaced(values(rank))
            call(view)
            same(whole, spaced(expected)[1])
        matrix = values(rank).view(2, 3)
        matrix = matrix.t().contiguous().t() if rank else matrix
        dist.all_reduce(matrix)
        same(matrix, total.view(2, 3))


@on_both_backends
def test_every_handle_polls_has_a_future_and_waits_twice(backend):
    @on_ranks(2, FUSECOMM_BACKEND=backend, FUSECOMM_PROGRESS_THREAD="0")
    def _(rank, size):
        received, part, listed = torch.zeros(6), torch.zeros(3), [torch.zeros(6), torch.zeros(6)]
        works = [
            dist.isend(values(rank), 1 - rank),
            dist.irecv(received, 1 - rank),
            dist.reduce_scatter_tensor(part, values(rank), async_op=True),
            dist.all_gather(listed, values(rank), async_op=True),
            dist.barrier(async_op=True),
        ]
        futures = [work.get_future() for work in works]
        while not all(work.is_completed() for work in works):
            pass
        same(
            [received, part, listed[1]],
            [values(1 - rank), (values(0) + values(1)).chunk(2)[rank], values(1)],
        )
        assert all(future.done() for future in futures) and futures[1].value()[0] is received
        assert all(work.wait() and work.wait() for work in works)


def test_dropped_tensors_live_until_the_call_is_done_and_no_longer():
    @on_ranks(2)
    def _(rank, size):
        side = dist.new_group()
        tensor = torch.ones(1 << 20)
        if rank == 0:
            dist.all_reduce(tensor, async_op=True)
            storage = weakref.ref(tensor.untyped_storage())
            del tensor
            gc.collect()
            assert storage() is not None
        dist.barrier(side)
        if rank == 1:
            dist.all_reduce(tensor)
            assert tensor.eq(2).all()
        for _ in range(2):
            dist.barrier()
        assert rank == 1 or storage() is None


def test_coalesced_sparse_object_and_batched_forms():
    @on_ranks(3)
    def _(rank, size):
        total = sum(values(each) for each in range(size))
        tensors, parts, wholes = (
            [values(rank), values(rank).view(2, 3)],
            [torch.zeros(2) for _ in "ab"],
            [torch.zeros(6) for _ in "ab"],
        )
        with dist._coalescing_manager():
            for tensor in tensors:
                dist.all_reduce(tensor)
        with dist._coalescing_manager():
            for part in parts:
                dist.reduce_scatter_tensor(part, values(rank))
        with dist._coalescing_manager():
            for whole, part in zip(wholes, parts, strict=True):
                dist.all_gather_into_tensor(whole, part)
        same([tensors[0], tensors[1].flatten(), *wholes], [total] * 4)

        sparse = values(rank).view(3, 2).to_sparse(1)
        dist.all_reduce(sparse)
        same(sparse.to_dense().flatten(), total)

        objects = [None] * size
        dist.all_gather_object(objects, {"rank": "x" * rank})
        assert objects == [{"rank": "x" * each} for each in range(size)]

        received, following, previous = torch.zeros(6), (rank + 1) % size, (rank - 1) % size
        for work in dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, values(rank), following),
                dist.P2POp(dist.irecv, received, previous),
            ]
        ):
            work.wait()
        same(received, values(previous))
        # As batch_isend_irecv does it on a GPU.
        with dist._coalescing_manager(device=torch.device("cpu")):
            dist.isend(values(rank), previous)
            dist.irecv(received, following)
        same(received, values(following))
        if rank == 0:
            assert {dist.recv(received, tag=7) for _ in range(2)} == {1, 2}
        else:
            dist.send(values(rank), 0, tag=7)


def test_groups_meshes_and_starting_again_on_the_same_store():
    @on_ranks(4)
    def _(rank, size):
        odd, tensor = dist.new_group([1, 3]), torch.tensor([rank])
        if rank % 2:
            dist.all_reduce(tensor, group=odd)
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
        dist.all_reduce(tensor, group=mesh.get_group("inner"))
        assert (
            tensor.item() == (4 if rank < 2 else 6)
            and dist.get_backend(mesh.get_group("inner")) == "fusecomm"
        )
        store = dist.PrefixStore("again", dist.distributed_c10d._get_default_store())
        for _ in range(3):
            dist.destroy_process_group()
            dist.init_process_group("fusecomm", store=store, rank=rank, world_size=size)
            dist.all_reduce(tensor)
        assert tensor.item() == 20 * 4 * 4


def test_refused_calls_name_the_cause_and_harm_nothing():
    @on_ranks(2)
    def _(rank, size):
        for call, words in (
            (lambda: dist.all_gather_into_tensor(torch.zeros(5), torch.zeros(2)), "2 ranks x 2"),
            (
                lambda: dist.all_reduce(torch.zeros(2).to(torch.float8_e5m2fnuz)),
                "moved but not reduced",
            ),
            (lambda: dist.all_reduce(torch.zeros(2), ReduceOp.BAND), "needs integers"),
            (
                lambda: dist.all_to_all_single(torch.zeros(4), torch.zeros(4), [1, 1], [2, 2]),
                "do not add up",
            ),
        ):
            with pytest.raises(RuntimeError, match=words):
                call()
        dist.barrier()


def test_a_work_tells_its_result_and_a_group_its_failure():
    from torch._C._distributed_c10d import ErrorType, WorkResult

    @on_ranks(2)
    def _(rank, size):
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        beside = dist.new_group()
        for count, result, error in (
            (3, WorkResult.SUCCESS, ErrorType.SUCCESS),
            (3 + rank, WorkResult.COMM_ERROR, ErrorType.COMM_ERROR),
        ):
            work = dist.all_reduce(torch.ones(count), async_op=True)
            assert WorkResult(work.get_future_result().wait()) == result
            assert not hasattr(backend, "get_error") or backend.get_error() == error
            beside.barrier().wait()


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="this PyTorch has no gather_single")
def test_gather_into_one_tensor():
    @on_ranks(3)
    def _(rank, size):
        whole = torch.zeros(3, 2) if rank == 1 else None
        dist.gather_single(torch.full((2,), float(rank)), whole, dst=1)
        assert rank != 1 or whole.tolist() == [[0, 0], [1, 1], [2, 2]]
