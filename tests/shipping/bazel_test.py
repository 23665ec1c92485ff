"""Other Bazel workspaces depend on fusecomm, by the recipes of docs/c_abi.md.

The module needs Bazel's registry. Your own bazelrc is read, so it can name a mirror.
"""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from environments import ROOT, environment

PAGE = (ROOT / "docs/c_abi.md").read_text()
RECIPES = dict(re.findall(r"^```starlark\n# (\S+)\n(.*?)^```", PAGE, re.S | re.M))
TARGETS = ["//:main", "@fusecomm//tools:fusecomm"]
OFFLINE = ["--noenable_bzlmod", "--experimental_repository_disable_download"]


def output(*command, folder=ROOT):
    return subprocess.check_output(command, cwd=folder, text=True)


class Workspace:
    """A user's workspace, with the example program and one of the two recipes."""

    def __init__(self, scratch, recipe, bazel_environment, flags=()):
        self.folder, self.flags = scratch / "workspace", flags
        # A copy, because Bazel's sandbox would hide a checkout elsewhere under /tmp.
        listed = output("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        for name in listed.split("\0"):
            if (ROOT / name).is_file():
                copy = self.folder / "path/to/fusecomm" / name
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, copy)
        shutil.copy(ROOT / "examples/gradient_sync.c", self.folder / "main.c")
        for name in (recipe, "BUILD.bazel"):
            (self.folder / name).write_text(RECIPES[name])

        prefix = environment(bazel_environment)
        self.variables = {"FUSECOMM_PREFIX": environment("build"), "JAVA_HOME": f"{prefix}/lib/jvm"}
        self.command = [
            f"{prefix}/bin/bazel-real",
            "--batch",
            f"--output_user_root={prefix}/share/bazel",
            f"--output_base={scratch / 'output'}",
        ]

    def bazel(self, verb, *arguments):
        done = subprocess.run(
            [*self.command, verb, *self.flags, *arguments],
            cwd=self.folder,
            env=os.environ | self.variables,
            capture_output=True,
            text=True,
        )
        if done.returncode and (error := re.search("Error accessing registry.*", done.stderr)):
            pytest.skip(f"Bazel cannot reach its registry: {error[0]}")
        assert done.returncode == 0, done.stderr[-20_000:]
        return done.stdout


@pytest.fixture
def with_module(tmp_path):
    return Workspace(tmp_path, "MODULE.bazel", "newest_bazel")


@pytest.fixture
def with_workspace_file(tmp_path):
    return Workspace(tmp_path, "WORKSPACE", "build", OFFLINE)


def test_the_newest_bazel_builds_a_program_and_the_command_with_no_flags(with_module):
    with_module.bazel("build", *TARGETS)
    command = with_module.folder / "bazel-bin/external/fusecomm+/tools/fusecomm"
    printed = output(command, "run", "-n", "2", "--", "bazel-bin/main", folder=with_module.folder)
    assert printed.count(" 0 elements wrong") == 2
    job = "sync --model gpt2-124m --ranks 2 --steps 1 --json"
    assert json.loads(output(command, *job.split(), folder=with_module.folder))["verified"]


@pytest.mark.parametrize("kind", ["with_module", "with_workspace_file"])
def test_our_flags_override_those_of_the_user(kind, request):
    overrides = {
        "-ffast-math": ("fast-math", "-fno-fast-math"),
        "-ffp-contract=fast": ("-ffp-contract=", "-ffp-contract=off"),
        "-std=c++17": ("-std=", "-std=c++20"),
    }
    printed = request.getfixturevalue(kind).bazel(
        "aquery",
        "--copt=-ffast-math",
        "--copt=-ffp-contract=fast",
        "--cxxopt=-std=c++17",
        "--output=jsonproto",
        f"mnemonic('Cpp(Compile|Precompile)', deps({' + '.join(TARGETS)}))",
    )
    commands = {}
    for action in json.loads(printed)["actions"]:
        arguments = action["arguments"]
        source = arguments[arguments.index("-c") + 1]
        if "fusecomm" in source and not source.endswith(".c"):
            commands[source] = arguments
    assert {"reduce.cc", "precompiled.h", "main.cc"} <= {Path(each).name for each in commands}
    for source, arguments in commands.items():
        for theirs, (family, ours) in overrides.items():
            *earlier, last = (each for each in arguments if family in each)
            assert theirs in earlier and last == ours, source


def test_the_workspace_recipe_leaves_the_rules_cc_of_the_user_alone(with_workspace_file):
    folder = with_workspace_file.folder
    (folder / "own").mkdir()
    (folder / "own/WORKSPACE").touch()
    (folder / "own/BUILD").write_text('filegroup(name = "own")')
    own = 'local_repository(name = "rules_cc", path = "own")\n'
    (folder / "WORKSPACE").write_text(own + RECIPES["WORKSPACE"])
    assert with_workspace_file.bazel("query", "@rules_cc//:all") == "@rules_cc//:own\n"
