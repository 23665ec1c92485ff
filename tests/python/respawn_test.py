"""Jobs that lose ranks under the real launchers."""

import os
import re
import secrets
import shlex
import socket
import subprocess
import sys
import textwrap

import pytest
import torch
from benchmarks.hosts import Hosts, why_not

EXAMPLE = [sys.executable, "examples/survive.py", "--samples", "200"]


def finish(command, **variables):
    return subprocess.run(
        command, capture_output=True, text=True, timeout=280, env=os.environ | variables
    )


def launch(options, *program):
    return finish(["fusecomm", "run", *options.split(), "--", *map(str, program)])


def python(script):
    return sys.executable, "-c", textwrap.dedent(script)


def checksum_of(done):
    assert done.returncode == 0, done
    return re.findall(r"checksum (\w+)", done.stdout)[-1]


@pytest.fixture(scope="module")
def undisturbed():
    return checksum_of(launch("-n 2", *EXAMPLE))


@pytest.mark.parametrize(
    ("options", "words"),
    [("--respawn 2", "it is started again"), ("--spares 1", "a spare takes its place")],
)
def test_the_example_ends_with_the_same_bits(undisturbed, options, words, tmp_path):
    done = launch(
        f"-n 2 {options}", *EXAMPLE, "--crash-at", 5, 25, "--checkpoint", tmp_path / "saved"
    )
    assert checksum_of(done) == undisturbed
    assert done.stderr.count("killed by signal") == 2 and words in done.stderr
    assert torch.load(tmp_path / "saved")[-1]["epoch"] == 3


def test_once_the_replacements_are_used_up_the_job_goes_on_with_fewer():
    done = launch("-n 3 --respawn 1", *EXAMPLE, "--crash-at", 5, 12)
    assert checksum_of(done) and "epoch 3: 2 ranks" in done.stdout


def test_two_hosts_with_one_rank_each_lose_one_after_the_other(undisturbed):
    if reason := why_not():
        pytest.skip(reason)
    with Hosts(2) as hosts:
        command = (
            f"fusecomm run -n 1 --spares 1 --nnodes 2 --master-addr {hosts.address(0)} --node-rank"
        )
        program, secret = (
            [*EXAMPLE, "--crash-at", "5", "25"],
            {"FUSECOMM_SECRET": secrets.token_hex(32)},
        )
        launchers = [
            hosts.start(host, [*command.split(), str(host), "--", *program], secret)
            for host in range(2)
        ]
        printed = [each.communicate(timeout=200) for each in launchers]
    assert [each.returncode for each in launchers] == [0, 0], printed
    assert f"checksum {undisturbed}" in printed[0][0].decode()
    assert all(b"a spare takes its place" in errors for _, errors in printed)


def two_free_ports():
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first, socket.socket() as second:
            port = first.getsockname()[1]
            if port < 65535 and second.connect_ex(("127.0.0.1", port + 1)) != 0:
                return port


def test_the_recipe_for_torchrun(undisturbed):
    port, program = two_free_ports(), shlex.join([*EXAMPLE, "--crash-at", "5"])
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "--no-python", "sh", "-c"]
    command.append(f"{program} || FUSECOMM_JOIN=$MASTER_ADDR:$((MASTER_PORT + 1)) {program}")
    done = finish(command, FUSECOMM_SECRET=secrets.token_hex(32))
    assert checksum_of(done) == undisturbed and "goes on with 2 ranks" in done.stderr


def test_an_error_of_the_script_ends_the_job_with_its_traceback():
    done = launch(
        "-n 2 --spares 1",
        *python("""
        import torch, fusecomm.torch
        @fusecomm.torch.restartable
        def train():
            torch.distributed.init_process_group("fusecomm")
            print("began", flush=True)
            for step, rank, _ in fusecomm.torch.steps(9):
                1 / (4 - step * rank)
        train()
    """),
    )
    assert done.returncode == 1 and done.stdout.count("began") == 2, done
    assert "in train" in done.stderr and "ZeroDivisionError" in done.stderr
    assert "takes its place" not in done.stderr and "started again" not in done.stderr


def test_a_spare_has_its_rank_and_its_cores_wherever_it_reads_them():
    done = launch(
        "-n 2 --spares 1",
        *python("""
        import os, torch, fusecomm.torch
        local_rank, is_new = int(os.environ.get("LOCAL_RANK", 0)), "FUSECOMM_JOIN" in os.environ
        torch.distributed.init_process_group("fusecomm")
        model = fusecomm.torch.DataParallel(torch.nn.Linear(1, 1), survive=True)
        for step, rank, _ in model.steps(3, min_ranks=2, commit_every=1):
            if step == 1 and rank == 1:
                os.write(1, f"{local_rank} {os.sched_getaffinity(0)}\\n".encode())
                is_new or os.kill(os.getpid(), 9)
            model(torch.ones(1)).backward()
    """),
    )
    first, second = done.stdout.splitlines()
    assert done.returncode == 0 and first == second and first.startswith("1 "), done


def test_a_program_that_always_fails_is_not_started_for_ever():
    done = launch(
        "-n 2 --spares 2", "sh", "-c", 'test -z "$FUSECOMM_SPARE" || cat "$FUSECOMM_SPARE"; exit 3'
    )
    assert done.returncode == 1 and done.stdout.count("FUSECOMM_RANK=") <= 2, done


def test_a_script_that_cannot_join_does_not_train_alone():
    done = launch(
        "-n 2 --respawn 1",
        *python("""
        import os, time, torch, fusecomm.torch
        torch.distributed.init_process_group("fusecomm")
        if "FUSECOMM_JOIN" in os.environ:
            torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
        else:
            time.sleep(int(os.environ["RANK"]))
            os._exit(3)
    """),
    )
    assert done.returncode == 1 and "would train alone" in done.stderr, done
