"""What an installed fusecomm does to programs, each in a process of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fusecomm.torch
from command import run

SITE = Path(fusecomm.__file__).parent.parent
ALONE = "dist.init_process_group('fusecomm', store=dist.HashStore(), rank=0, world_size=1)\n"
TORCH = "import sys, torch, torch.distributed as dist\n"


def python(*arguments, **variables):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def passes(*arguments, **variables):
    done = python(*arguments, **variables)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def copied(tmp_path):
    """Another installation, with the same library."""
    site, ignore = tmp_path / "site", shutil.ignore_patterns("native*", "compiled")
    for name in ("fusecomm", *(each.name for each in SITE.glob("fusecomm*-info"))):
        shutil.copytree(SITE / name, site / name, ignore=ignore)
    shutil.copy(SITE / "_fusecomm_autoload.py", site)
    (site / "fusecomm/native").symlink_to(SITE / "fusecomm/native")
    return site


GLOO_PROGRAM = """
import datetime, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
groups = [dist.group.WORLD, dist.new_group(), dist.new_group(backend="cpu:gloo")]
for group in groups:
    dist.all_reduce(ones := torch.ones(3), group=group)
    assert ones.tolist() == [2] * 3
dist.monitored_barrier()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
model(torch.full((2,), 2.0 * rank)).backward()
assert model.module.weight.grad.tolist() == [[1, 1]]
backend = dist.group.WORLD._get_backend(torch.device("cpu"))
assert dist.get_backend() == backend.name() == "gloo" and isinstance(backend, dist.ProcessGroupGloo)
store = dist.PrefixStore("own", dist.group.WORLD.get_group_store())
direct = dist.ProcessGroupGloo(store, rank, 2, datetime.timedelta(seconds=30))
direct.allreduce([ones]).wait()
assert ones[0] == 4 and hasattr(direct, "communicator")

import fusecomm.torch
assert all(fusecomm.torch.inspect(group).counters()["collectives"] for group in groups)
dist.destroy_process_group()
"""


def test_a_program_that_names_gloo_runs_on_us_with_no_edit():
    run("run -n 2 --", sys.executable, "-c", GLOO_PROGRAM, env={"FUSECOMM_REPLACE_GLOO": "1"})


def test_a_broken_installation_harms_only_those_who_ask_for_it(copied):
    (copied / "fusecomm/native").unlink()
    passes("-c", TORCH + "assert 'fusecomm' not in sys.modules", PYTHONPATH=str(copied))
    for value, words in (("1", "libfusecomm.so.0 is missing"), ("maybe", "must be 1 or 0")):
        done = python("-c", "import torch", PYTHONPATH=str(copied), FUSECOMM_REPLACE_GLOO=value)
        assert done.returncode == 1 and words in done.stderr


@pytest.mark.skipif(torch.__version__ < "2.14", reason="PyTorch looks for backends from 2.14 on")
def test_the_backend_needs_no_import():
    passes("-c", TORCH + ALONE + "assert dist.get_backend() == 'fusecomm'")


def test_the_import_patches_nothing_and_the_backend_needs_no_training_layer():
    script = """
from torch.optim import optimizer
state = lambda: (dict(vars(torch.nn.parallel.DistributedDataParallel)), dist.monitored_barrier)
before = state()
import fusecomm.torch
assert state() == before
"""
    afterwards = """
dist.all_reduce(torch.ones(1))
assert torch.cuda.device_count() or not optimizer._global_optimizer_pre_hooks
assert not {"fusecomm.torch.data_parallel", "torch.distributed.fsdp"} & sys.modules.keys()
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
assert "fusecomm" in FSDPParamGroup.lazy_init.__code__.co_filename
"""
    passes("-c", TORCH + script + ALONE + afterwards)


def test_training_goes_on_without_the_private_names_that_only_save_time():
    script = """
import torch._dynamo, torch.distributed.fsdp._fully_shard._fsdp_collectives as collectives
del collectives.DefaultAllGather, torch.nn.parallel.DistributedDataParallel._ddp_init_helper
del torch._C._storage_Use_Count, torch._C._nn.flatten_dense_tensors, torch._foreach_copy_
del torch._disable_dynamo
from fusecomm.torch import DataParallel, ShardedOptimizer
from training import assert_same_weights, make, train
dist.init_process_group("fusecomm")
model, alone = DataParallel(make()), make()
train(model, ShardedOptimizer(model, torch.optim.SGD, overlap=True), dist.get_rank(), 2)
train(alone, torch.optim.SGD(alone.parameters()))
assert_same_weights(model, alone)
"""
    run("run -n 2 --", sys.executable, "-c", TORCH + script)


def test_a_missing_name_that_is_needed_is_named_when_it_is_needed():
    script = "import torch._dynamo; del torch._C._current_graph_task_id\n"
    script += "from fusecomm.torch import DataParallel\n" + ALONE
    script += "model = DataParallel(torch.nn.Linear(1, 1)); model(torch.ones(1)).backward()"
    assert "this needs torch._C._current_graph_task_id" in python("-c", TORCH + script).stderr


def test_a_built_installation_needs_no_compiler_and_no_home(copied, tmp_path):
    bare = {"PYTHONPATH": str(copied), "HOME": "/dev/null", "XDG_CACHE_HOME": ""}
    script = TORCH + "import fusecomm.torch\n" + ALONE
    assert "python -m fusecomm.torch.build" in python("-c", script, **bare).stderr
    built = Path(passes("-m", "fusecomm.torch.build", **bare).stdout.strip())
    assert built.is_relative_to(copied) and built.stat().st_mode & 0o005 == 0o005
    moved = copied.rename(tmp_path / "moved")
    passes("-c", script, **bare | {"PYTHONPATH": str(moved), "CXX": "no-compiler"})
