"""Runs the recipes of docs/frameworks.md, and compares their weights with one process's."""

import re
import sys
from pathlib import Path

import pytest

from command import run

PAGE = Path("docs/frameworks.md").read_text()
(SHARED,) = re.findall(r"^```python recipes\n(.*?)^```", PAGE, re.S | re.M)
RECIPES = dict(re.findall(r"^## (.*?)\n.*?^```python recipe\n(.*?)^```", PAGE, re.S | re.M))
assert len(RECIPES) == 4

ORACLE = """
import copy
reference = copy.deepcopy(model)
for _ in range(2):
    reference(**torch.utils.data.default_collate(data))["loss"].backward()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()
    reference.zero_grad()
"""
CHECK = """
import fusecomm.torch
torch.testing.assert_close(model.state_dict(), reference.state_dict())
assert torch.distributed.get_backend() == "fusecomm"
assert torch.distributed.get_world_size() == 2
assert WRAPPED or "deepspeed" in dir()
"""
SPY = """
from fusecomm.torch.data_parallel.reducer import Reducer
WRAPPED, end = [], Reducer.end
Reducer.end = lambda self: WRAPPED.append(end(self))
"""
# It would take a minute to compile a kernel that only its inference uses.
RECIPES["DeepSpeed"] = RECIPES["DeepSpeed"].replace(
    "import deepspeed\n", "import deepspeed\ndeepspeed.comm.torch.build_shm_op = lambda: None\n"
)
MANUAL = """
    def training_step(self, batch, index):
        self.manual_backward(self.model(**batch)["loss"] / 2)
        if index == 1:
            torch.nn.utils.clip_grad_norm_(self.parameters(), 100)
            self.optimizers().step()
            self.optimizers().zero_grad()

    automatic_optimization = False

"""
RECIPES["Lightning, optimizing manually"] = (
    RECIPES["Lightning"]
    .replace("    def configure_optimizers", MANUAL + "    def configure_optimizers")
    .replace("accumulate_grad_batches=2, ", "")
)
# A batch script's. Lightning must not take them for each process's place.
SLURM_JOB = {f"SLURM_{name}": "0" for name in ("PROCID", "LOCALID", "NODEID")}
SLURM_JOB |= {"SLURM_NTASKS": "1", "SLURM_JOB_ID": "4711", "SLURM_JOB_NAME": "train"}


@pytest.mark.parametrize("name", RECIPES)
def test_the_recipe_follows_one_process(name, tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SHARED + ORACLE + SPY + RECIPES[name] + CHECK)
    monkeypatch.chdir(tmp_path)
    variables = {"HF_HUB_OFFLINE": "1"} | (SLURM_JOB if name == "Lightning" else {})
    run("run -n 2 --", sys.executable, "train.py", env=variables)
