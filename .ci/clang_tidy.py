"""Usage: clang_tidy.py TOOLS_FOLDER FLAGS [FILE...]. Lints C and C++ as they are built."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FLAGS_WITH_A_PATH = ("-iquote", "-isystem")


def bazel(*arguments: str) -> str:
    command = [
        str(ROOT / "dev"),
        "bazel",
        *arguments,
        "--ui_event_filters=-info",
        "--noshow_progress",
    ]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def flags_from_bazel() -> dict[str, list[str]]:
    """The flags of each source file that matter to a parser."""
    graph = json.loads(bazel("aquery", "mnemonic(CppCompile, //...)", "--output=jsonproto"))
    flags = {}
    for action in graph["actions"]:
        words = action["arguments"]
        kept = []
        for word, following in zip(words, words[1:], strict=False):
            if word in FLAGS_WITH_A_PATH:
                kept += [word, following]
            elif word.startswith(("-std=", "-I", "-D")) and not word.startswith("-D__"):
                kept.append(word)
        source = words[words.index("-c") + 1]
        if not source.startswith(("bazel-out/", "external/")):
            flags[source] = kept
    return flags


def flags_of_torch_backend() -> dict[str, list[str]]:
    """Bazel does not build these files: the Python package does, for the PyTorch that it finds."""
    torch = find_spec("torch")
    assert torch is not None and torch.origin is not None
    include = Path(torch.origin).parent / "include"
    folders = [include, include / "torch/csrc/api/include", sysconfig.get_path("include")]
    flags = ["-std=c++20", "-Icapi/include", *(f"-isystem{folder}" for folder in folders)]
    flags += ["-idirafter", f"{sys.prefix}/include"]
    return {str(path.relative_to(ROOT)): flags for path in ROOT.glob("python/fusecomm/**/*.cc")}


def main(tools: str, more_flags: str, *only: str) -> int:
    flags = flags_from_bazel() | flags_of_torch_backend()
    # This links the packages' headers into the execution root.
    bazel("build", "//...", "--show_result=0")
    directory = bazel("info", "execution_root").strip()
    scratch = tempfile.TemporaryDirectory()
    prelude = f"{scratch.name}/prelude.pch"
    precompile = [f"{tools}/clang", *more_flags.split(), *flags["comm/os/status.cc"]]
    precompile += ["-fpch-instantiate-templates", "-xc++-header", f"{ROOT}/third_party/prelude.h"]
    subprocess.run([*precompile, "-o", prelude], cwd=directory, check=True)

    def is_clean(source: str) -> bool:
        command = [f"{tools}/clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy", source]
        command += ["--", *more_flags.split(), *flags[source]]
        if "external/packages/include" in command:
            command += ["-include-pch", prelude]
        run = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        if run.returncode != 0:
            print(run.stdout + run.stderr, flush=True)
        return run.returncode == 0

    with scratch, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return 0 if all(list(pool.map(is_clean, only or sorted(flags)))) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
