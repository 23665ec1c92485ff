"""Runs the blocks of the docs that are marked console, python or c."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TREE = Path(shutil.which("fusecomm")).parent.parent
RUNNERS = {
    "console": "sed 's/^\\$ //' block | bash -e",
    "python": f"{sys.executable} -m torch.distributed.run --standalone "
    "--local-addr 127.0.0.1 --nproc-per-node 2 block",
    "c": f"cc -std=c99 -Wall -Werror -xc block -I{TREE}/include "
    f"-L{TREE}/lib -Wl,-rpath,{TREE}/lib -lfusecomm && fusecomm run -n 2 -- ./a.out",
}
BLOCKS = [
    pytest.param(kind, text, id=f"{page.stem}-{kind}")
    for page in sorted(Path("docs").glob("*.md"))
    for kind, text in re.findall(
        r"^```(console|python|c)\n(.*?)^```", page.read_text(), re.S | re.M
    )
]
assert {block.values[0] for block in BLOCKS} == set(RUNNERS)


@pytest.mark.parametrize(("kind", "text"), BLOCKS)
def test_the_example_runs(kind, text, tmp_path):
    (tmp_path / "block").write_text(text)
    subprocess.run(RUNNERS[kind], shell=True, cwd=tmp_path, check=True)
