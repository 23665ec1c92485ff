import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from command import refusal, report, run

BENCH = "bench all_reduce -b 1K -e 1K -n 1"


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_run_passes_output_through():
    printed = run("run -n 3 -- sh -c", "echo $FUSECOMM_RANK of $FUSECOMM_WORLD_SIZE").stdout
    assert sorted(printed.splitlines()) == ["0 of 3", "1 of 3", "2 of 3"]


def test_run_ends_all_ranks_when_one_fails_and_names_it():
    failed = run("run -n 3 -- sh -c", "[ $FUSECOMM_RANK = 1 ] && exit 7; sleep 1000", status=1)
    assert "rank 1" in failed.stderr and "7" in failed.stderr


def test_ctrl_c_ends_even_ranks_that_ignore_it():
    script = "trap '' INT TERM; echo $$; exec sleep 1000"
    with subprocess.Popen(
        ["fusecomm", "run", "-n", "2", "--", "sh", "-c", script], stdout=subprocess.PIPE
    ) as job:
        ranks = [int(job.stdout.readline()) for _ in range(2)]
        job.send_signal(signal.SIGINT)
        assert job.wait(60) == 130
    assert not any(map(is_running, ranks))


def test_jobs_on_one_machine_never_meet():
    jobs = {
        n: subprocess.Popen(f"fusecomm {BENCH} --json --ranks {n}".split(), stdout=subprocess.PIPE)
        for n in (2, 3, 4)
    }
    assert all(json.loads(job.communicate()[0])["ranks"] == ranks for ranks, job in jobs.items())


def test_64_ranks_connect_only_to_the_peers_that_they_use():
    result = report(f"{BENCH} --ranks 64", env={"FUSECOMM_BACKEND": "tcp"})
    assert result["rows"][0]["wrong"] == 0 and result["most_connections"] <= 8


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return f"{os.environ['TORCH_PREFIX']}/bin/torchrun --master-addr 127.0.0.1 --master-port {port}"


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_real_launchers_start_a_job(launcher):
    prefix = {
        "torchrun": f"{torchrun()} --nproc-per-node 3 --no-python",
        "mpirun": f"{os.environ['OPENMPI_PREFIX']}/bin/mpirun --allow-run-as-root "
        "--oversubscribe -n 3",
    }
    result = report(BENCH, prefix=prefix[launcher].split())
    assert result["ranks"] == 3 and result["rows"][0]["wrong"] == 0


def test_torchrun_s_next_try_works_after_a_rank_has_left_another_waiting_in_the_store(tmp_path):
    (tmp_path / "train.py").write_text("""
import datetime, os, torch, fusecomm.torch
from torch import distributed as dist
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and os.environ["RANK"] == "1":
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    while not any("fusecomm" in key for key in store.list_keys()):
        pass
    os._exit(1)
dist.init_process_group("fusecomm", timeout=datetime.timedelta(seconds=30))
dist.all_reduce(value := torch.ones(1))
os.write(1, b"%d " % value.item())
""")
    command = f"{torchrun()} --nproc-per-node 2 --max-restarts 1 {tmp_path}/train.py"
    assert subprocess.check_output(command.split(), timeout=100) == b"2 2 "


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--nnodes 2 --master-addr node0", "needs --node-rank"),
        ("--nnodes 2 --node-rank 1", "needs --master-addr"),
        ("--nnodes 2 --node-rank 2 --master-addr node0", "from 0 to 1"),
        ("--nnodes 1:4", "--nnodes"),
        ("--nnodes 2 --node-rank 0 --rdzv-endpoint node0:65535", "below 65535"),
    ],
)
def test_run_names_what_is_wrong_with_a_host_s_place(flags, words):
    assert words in refusal(f"run --nproc-per-node 1 {flags} -- true")


@pytest.mark.parametrize("separator", [["--"], []])
def test_a_program_gets_its_arguments_as_they_are(separator):
    words = ["[a,b]", "[[aa]]", "", "--", "-n", "sync"]
    printed = run("run -n 1", *separator, "printf", "<%s>", *words).stdout
    assert printed == "".join(f"<{word}>" for word in words)


def test_run_starts_a_pytorch_script_as_torchrun_does():
    script = "import os, torch.distributed as d; d.init_process_group('gloo'); d.barrier(); "
    script += "place = d.get_rank(), int(os.environ['LOCAL_RANK']), d.get_world_size(); "
    script += "os.write(1, b'%d %d %d\\n' % place)"
    printed = run("run -n 2 --", sys.executable, "-c", script, env={"RANK": "7"}).stdout
    assert sorted(printed.splitlines())[:2] == ["0 0 2", "1 1 2"]
