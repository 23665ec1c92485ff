import os
import signal
import socket
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import fusecomm
from fusecomm.torch import DataParallel, Options
from torch_ranks import on_ranks

pytestmark = pytest.mark.parametrize("backend", ["shm", "tcp"])


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_stopped_rank_is_named(backend, fate):
    @on_ranks(3, may_die=1, timeout=3, FUSECOMM_BACKEND=backend)
    def _(rank, size):
        model = DataParallel(torch.nn.Linear(2, 2))
        dist.barrier()
        if rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), fate)
        work = dist.all_reduce(torch.ones(3), async_op=True)
        with pytest.raises(fusecomm.Error, match="rank 1"):
            model(torch.ones(2)).sum().backward()
        with pytest.raises(dist.DistBackendError, match="rank 1"):
            work.wait()
        with pytest.raises(RuntimeError, match="rank 1"):
            work.get_future().wait()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_in_start_up_is_named_even_if_the_store_dies_with_it(backend, victim):
    @on_ranks(3, may_die=victim, FUSECOMM_BACKEND=backend)
    def _(rank, size):
        listener = socket.create_server(("127.0.0.1", 0))
        port = torch.tensor(listener.getsockname()[1])
        dist.broadcast(port, 0)
        serving = {"is_master": True, "master_listen_fd": listener.detach()} if rank == 0 else {}
        store = dist.TCPStore("127.0.0.1", int(port), wait_for_workers=False, **serving)
        dist.barrier()
        dist.destroy_process_group()
        if rank == victim:
            threading.Timer(1.5, os.kill, (os.getpid(), signal.SIGKILL)).start()
        with pytest.raises(dist.DistBackendError, match=f"rank {victim} is gone"):
            # A fourth rank never comes, so that the death falls into the wait.
            dist.init_process_group("fusecomm", store=store, rank=rank, world_size=4)


def test_a_monitored_barrier_names_the_absent(backend):
    @on_ranks(3, FUSECOMM_BACKEND=backend)
    def _(rank, size):
        side = dist.new_group()
        dist.monitored_barrier()
        if rank != 1:
            with pytest.raises(RuntimeError, match="rank 1 has not arrived"):
                dist.monitored_barrier(timeout=timedelta(seconds=1))
        dist.barrier(side)


def test_disagreements_give_both_values(backend):
    @on_ranks(3, FUSECOMM_BACKEND=backend)
    def _(rank, size):
        with pytest.raises(fusecomm.Error, match=r"rank 2 has 'weight' \(6 x float32\)"):
            DataParallel(torch.nn.Linear(2, 3 if rank == 2 else 2))
        with pytest.raises(RuntimeError, match="no NVIDIA driver"):
            dist.new_group(pg_options=Options(sharp="require"))
        with pytest.raises(dist.DistBackendError, match="(?=.*rank 2 has 5).* ha(s|ve) 4"):
            dist.all_reduce(torch.ones(5 if rank == 2 else 4))


def test_a_wait_lets_python_run_and_ends_on_its_timeout_or_ctrl_c(backend):
    @on_ranks(2, FUSECOMM_BACKEND=backend)
    def _(rank, size):
        side = dist.new_group()
        tensor = torch.ones(1)
        if rank == 0:
            work = dist.all_reduce(tensor, async_op=True)
            with pytest.raises(RuntimeError, match="timed out after 50 ms"):
                work.wait(timedelta(milliseconds=50))
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                work.wait()
        dist.barrier(side)
        work.wait() if rank == 0 else dist.all_reduce(tensor)
        assert tensor.item() == 2


def test_data_loader_workers_leave_the_group_alone(backend):
    @on_ranks(2, FUSECOMM_BACKEND=backend)
    def _(rank, size):
        for batch in torch.utils.data.DataLoader(torch.ones(4), batch_size=2, num_workers=1):
            dist.all_reduce(batch)
            assert batch.tolist() == [2, 2]
        dist.barrier()
