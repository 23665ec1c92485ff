"""fusecomm.Communicator, against NumPy on all ranks' inputs."""

import array
import contextlib
import gc
import logging
import multiprocessing
import os
import socket
import tempfile
import threading
import time
from fractions import Fraction

import numpy as np
import pytest
import torch

import fusecomm
from rank_reports import assert_all_passed, reporting


def on_ranks(size, **variables):
    def run_rank(body, rank, port, folder):
        os.environ.update(
            variables,
            FUSECOMM_RANK=str(rank),
            FUSECOMM_WORLD_SIZE=str(size),
            FUSECOMM_RENDEZVOUS=f"127.0.0.1:{port}",
        )
        with reporting(folder, rank), fusecomm.Communicator(timeout=30) as comm:
            body(comm, rank)

    def run(body):
        with socket.socket() as holder, tempfile.TemporaryDirectory() as folder:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            fork = multiprocessing.get_context("fork")
            ranks = [
                fork.Process(target=run_rank, args=(body, rank, holder.getsockname()[1], folder))
                for rank in range(size)
            ]
            for each in ranks:
                each.start()
            for each in ranks:
                each.join()
            assert_all_passed(folder, {rank: each.exitcode for rank, each in enumerate(ranks)})

    return run


@pytest.mark.parametrize("backend", ["shm", "tcp"])
@pytest.mark.parametrize("kind", ["plain", "bucket", "strided", "async"])
def test_every_collective(backend, kind):
    @on_ranks(3, FUSECOMM_BACKEND=backend)
    def _(comm, rank):
        def held(values):
            if kind == "bucket":
                made = comm.empty(values.shape, values.dtype)
            else:
                made = np.empty((*values.shape, 2 if kind != "plain" else 1), values.dtype)[..., 0]
            made[...] = values
            return made

        def call(name, *arguments, **keywords):
            request = getattr(comm, name)(*arguments, **keywords, async_op=kind == "async")
            while kind == "async" and not request.done():
                pass

        def check(name, source, expected, *more, **keywords):
            out = held(np.zeros_like(expected))
            call(name, held(source), out, *more, **keywords)
            assert np.array_equal(out, expected), name

        for dtype, part in (("float32", 20_000), ("int16", 5), ("float64", 0), ("complex64", 3)):
            inputs = np.random.default_rng(0).integers(9, size=(3, 3, part)).astype(dtype)
            own, total = inputs[rank], inputs.sum(0, dtype)
            for name, keywords, expected in (
                ("all_reduce", {}, total),
                ("reduce", {"root": 1}, total if rank == 1 else own),
                ("broadcast", {"root": 2}, inputs[2]),
            ):
                call(name, data := held(own), **keywords)
                assert np.array_equal(data, expected), name
            check("reduce_scatter", own, total[rank])
            check("all_gather", own, inputs)
            check("gather", own, inputs * (rank == 1), root=1)
            check("scatter", own, inputs[1, rank], root=1)
            check("alltoall", own, inputs[:, rank])

        whole, counts = np.arange(6), [1, 2, 3]
        mine = np.split(whole, [1, 3])[rank]
        check("all_gatherv", mine, whole, counts)
        check("reduce_scatterv", whole + rank, mine + 2, counts, op="max")
        call(
            "alltoallv",
            held(whole),
            counts,
            out := held(np.zeros(3 * len(mine), int)),
            [len(mine)] * 3,
        )
        assert np.array_equal(out, np.tile(mine, 3))
        sending = comm.send(held(whole + rank), (rank + 1) % 3, tag=4, async_op=True)
        call("recv", out := held(whole * 0), (rank - 1) % 3, tag=4)
        sending.wait()
        assert np.array_equal(out, whole + (rank - 1) % 3)
        call("barrier")


def test_other_buffers_work_or_are_refused_by_name():
    @on_ranks(2)
    def _(comm, rank):
        fortran = np.arange(6.0).reshape(2, 3).copy("CF"[rank])
        for given in (
            array.array("f", [1, 2]),
            bytearray([1, 2]),
            torch.tensor([1, 9, 2])[::2],
            fortran,
        ):
            before = np.array(given.tolist() if hasattr(given, "tolist") else list(given))
            comm.all_reduce(given)
            assert np.array_equal(np.array(list(given)), 2 * before)
        comm.all_gather(b"ab", gathered := bytearray(4))
        assert gathered == b"abab"
        for call, words in (
            (lambda: comm.all_reduce(b"ab"), "read-only"),
            (lambda: comm.all_reduce(np.broadcast_to(1.0, 3)), "read-only"),
            (lambda: comm.all_reduce([1.0]), "neither the buffer protocol"),
            (lambda: comm.all_reduce(np.ones(2, ">f4")), "byte order"),
            (lambda: comm.all_reduce(np.ones(2, object)), "object"),
            (lambda: comm.all_reduce(np.ma.ones(2)), "mask"),
            (lambda: comm.all_reduce(np.ones(2), "mean"), "avg"),
            (lambda: comm.all_gather(np.ones(2), np.ones(3)), "has 3 elements, but needs 4"),
            (lambda: comm.all_gather(np.ones(2), np.ones(4, int)), "different dtypes"),
            (lambda: comm.broadcast(np.ones(2), root=2**32), "out of range"),
        ):
            with pytest.raises((TypeError, ValueError), match=words):
                call()
        with pytest.raises(fusecomm.Error, match="rank 1 has 3"):
            comm.all_reduce(np.ones(2 + rank))


def test_bucket_memory_is_local_and_outlives_its_communicator_and_a_fork():
    @on_ranks(2)
    def _(comm, rank):
        extra = [comm.empty(1000 * size) for size in range(3 * rank)]
        data = comm.empty((100, 1000))
        data[...] = rank + 1
        if (child := os.fork()) == 0:
            del data
            gc.collect()
            os._exit(0)
        os.waitpid(child, 0)
        comm.all_reduce(np.ones(100_000), async_op=True)
        gc.collect()
        comm.all_reduce(data)
        comm.close()
        assert (data == 3).all() and len(extra) == 3 * rank
        with pytest.raises(fusecomm.Error):
            comm.all_reduce(data)


def test_the_sync_averages_in_one_bucket():
    @on_ranks(2)
    def _(comm, rank):
        sync = comm.sync({"weight": np.empty((3, 4)), "bias": np.empty(3), "unused": np.empty(1)})
        for step in range(2):
            sync.add("bias", np.full(3, rank + step, float))
            comm.barrier()
            sync.gradients["weight"][...] = 4 * rank
            sync.mark_ready("weight")
            sync.finish()
            assert [each.mean() for each in sync.gradients.values()] == [2, step + 0.5, 0]


def test_a_wait_lets_other_threads_run_and_a_stall_is_logged():
    @on_ranks(2)
    def _(comm, rank):
        records, logger = [], logging.getLogger("fusecomm")
        logger.addFilter(records.append)
        with fusecomm.Communicator(timeout=2) as impatient:
            waiter = threading.Thread(target=impatient.all_reduce, args=(np.ones(1),))
            if rank == 0:
                waiter.start()
                while not records:
                    time.sleep(0.01)
                assert records[0].getMessage().endswith("for rank 1")
                assert "pending" in impatient.last_calls()[-1]
            comm.barrier()
            waiter.join() if rank == 0 else waiter.run()
            assert impatient.counters()["slowest_rank"] == 1 or rank == 1
            assert impatient.sharp_status()["requested"] == "off"


@pytest.mark.parametrize("backend", ["shm", "tcp"])
@pytest.mark.parametrize(
    ("sent", "words"), [(np.ones(3, "float32"), "3 x float32"), (np.ones(4, "int32"), "int32")]
)
def test_a_recv_refuses_a_shorter_message_or_another_dtype(backend, sent, words):
    @on_ranks(2, FUSECOMM_BACKEND=backend)
    def _(comm, rank):
        if rank == 0:
            return comm.send(sent, 1)
        with pytest.raises(fusecomm.Error, match=words):
            comm.recv(np.empty(4, "float32"), 0)


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_a_recv_tells_the_sender_and_the_length(backend):
    @on_ranks(3, FUSECOMM_BACKEND=backend)
    def _(comm, rank):
        if rank > 0:
            return comm.send(np.full(rank, rank), 0)
        into = np.zeros(5, int)
        first = comm.recv(into, -1, allow_shorter=True)
        assert into.tolist() == [first.source] * first.count + [0] * (5 - first.count)
        second = comm.recv(into, -1, async_op=True, allow_shorter=True).wait()
        assert {first, second} == {(1, 1), (2, 2)}


@pytest.mark.parametrize("backend", ["shm", "tcp"])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "int64"])
def test_integer_averages_do_not_wrap(backend, dtype):
    @on_ranks(3, FUSECOMM_BACKEND=backend)
    def _(comm, rank):
        limits = np.iinfo(dtype)
        every = np.random.default_rng(0).integers(limits.min, limits.max, (3, 999), dtype, True)
        every[:, :2] = limits.min, limits.max
        comm.all_reduce(own := every[rank].copy(), "avg")
        assert own.tolist() == [int(Fraction(sum(each), 3)) for each in every.T.tolist()]


@pytest.mark.parametrize(("comes", "delay"), [(True, 0), (False, 0), (False, 0.5)])
def test_closing_waits_for_pending_work_or_says_that_it_is_lost(comes, delay):
    @on_ranks(2)
    def _(comm, rank):
        data = np.ones(1 << 20)
        if rank == 1:
            time.sleep(1.5 * comes)
            return comes and comm.all_reduce(data)
        comm.all_reduce(data, async_op=True)
        time.sleep(delay)
        with contextlib.nullcontext() if comes else pytest.raises(fusecomm.Error, match="rank 1"):
            comm.close()
        assert not comes or (data == 2).all()


def test_an_output_that_offers_only_dlpack():
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    @on_ranks(2)
    def _(comm, rank):
        comm.all_reduce(Foreign(tensor := torch.ones(3)))
        assert tensor.tolist() == [2, 2, 2]
