"""The example of docs/lightgbm.md, against LightGBM's own socket mode."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

EXAMPLE = Path("integrations/lightgbm")
PAGE = Path("docs/lightgbm.md").read_text()
WITH_LIGHTGBM = os.environ | {"PATH": f"{os.environ['JAX_PREFIX']}/bin:{os.environ['PATH']}"}
# LightGBM's sockets listen on every interface, so they get a network of their own.
ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]

# Left to itself, LightGBM chooses between rows and columns by timing them.
COMMON = {"num_iterations": 8, "force_col_wise": True, "deterministic": True}
CASES = {
    "data": {},
    "quantised": {"use_quantized_grad": True},
    "voting": {"tree_learner": "voting", "top_k": 5},
    "regression": {"objective": "regression", "num_leaves": 7, "max_bin": 15},
    "one_feature": {"features": 10, "feature_fraction": 0.1},  # Some ranks' blocks are empty.
    "wide": {"features": 1500, "rows": 300, "num_iterations": 2},
}
TRAIN_ALL = """
import json, os, sys
from train import network, rows_of, train

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

def save(library, name, rows=2000, features=30, **parameters):
    model = train(rows_of(rank, rows + 100 * rank, features), size, **parameters)
    model.save_model(f"{library}-{name}-{rank}.txt")

for index, (name, parameters) in enumerate(json.loads(sys.argv[1]).items()):
    with network():
        save("fusecomm", name, **parameters)
    ports = [12400 + 10 * index + each for each in range(size)]
    machines = [f"127.0.0.1:{port}" for port in ports]
    save("sockets", name, machines=machines, local_listen_port=ports[rank], **parameters)
"""


def blocks(kind):
    return re.findall(rf"^```{kind}\n(.*?)^```", PAGE, re.S | re.M)


def run(command, folder, status=0):
    done = subprocess.run(
        command, cwd=folder, env=WITH_LIGHTGBM, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def trees(path):
    return path.read_text().split("end of trees")[0]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A folder in which the page's commands have run."""
    folder = tmp_path_factory.mktemp("example")
    for name in ("network.cc", "train.py"):
        shutil.copy(EXAMPLE / name, folder)
    (commands,) = blocks("sh")
    run(["bash", "-ec", commands], folder)
    return folder


def test_the_commands_of_the_page_train_a_model(built):
    assert trees(built / "model.txt").count("Tree=") == 20


def test_the_page_quotes_the_example():
    source = " ".join((EXAMPLE / "network.cc").read_text().split())
    assert blocks("cpp")
    for block in blocks("cpp"):
        assert " ".join(block.split()) in source


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_model_is_that_of_socket_mode(built, ranks):
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode != 0:
        pytest.skip("LightGBM's sockets need a network namespace and iproute2")
    cases = json.dumps({name: COMMON | case for name, case in CASES.items()})
    run(
        [*ISOLATED, "fusecomm", "run", "-n", str(ranks), "--", "python", "-c", TRAIN_ALL, cases],
        built,
    )
    for name in CASES:
        # With voting, each rank's model has counts of that rank's rows.
        for rank in range(ranks):
            expected = trees(built / f"sockets-{name}-{rank}.txt")
            assert re.search(r"split_feature=\d", expected)
            assert trees(built / f"fusecomm-{name}-{rank}.txt") == expected, (name, rank)


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("os.kill(os.getpid(), 9)", "rank 1 is gone"),
        ("sys.exit(0)", "rank 1 has destroyed the communicator"),
    ],
)
def test_a_rank_that_ends_is_named(built, ending, message):
    script = f"""
import os, sys, lightgbm
from train import network, rows_of
with network() as (rank, size):
    end = lambda state: rank == 1 and state.iteration == 3 and {ending}
    parameters = dict(tree_learner="data", num_machines=size, verbose=-1)
    lightgbm.train(parameters, rows_of(rank), callbacks=[end])
"""
    done = run(["fusecomm", "run", "-n", "3", "--", "python", "-c", script], built, 1)
    assert len(re.findall(rf"LightGBMError: .*{message}", done.stderr)) == 2, done.stderr
