"""Other machines: glibc 2.28 with GCC 8's C++ runtime, and an emulated aarch64."""

import os
import subprocess
from pathlib import Path

from environments import environment

DIST = Path(os.environ["FUSECOMM_DIST"])
MAIN_JOB = ["sync", "--model", "gpt2-124m", "--ranks", "2", "--steps", "1", "--json"]


def package(pattern):
    """The package of this version, which the checksums list."""
    listed = [DIST / line.split()[1] for line in (DIST / "SHA256SUMS").read_text().splitlines()]
    (path,) = [path for path in listed if path.match(pattern)]
    return path


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout[-10_000:] + done.stderr[-10_000:]
    return done.stdout


def sysroot(architecture):
    return environment("release") / f"{architecture}-conda-linux-gnu/sysroot"


def on_old_linux(folder, *command, visible=(), path=()):
    """Runs in `folder`, with no compiler, shell or network, and no files but those `visible`."""
    glibc, runtime = sysroot("x86_64") / "lib64", environment("oldest_runtime") / "lib"
    files = [*glibc.glob("*.so*"), runtime / "libstdc++.so.6", runtime / "libgcc_s.so.1"]
    libraries = {file.name: file for file in files if file.exists()}
    words = [environment("release") / "bin/bwrap", "--unshare-net", "--die-with-parent"]
    words += [
        "--proc",
        "/proc",
        "--dev",
        "/dev",
        "--tmpfs",
        "/tmp",
        "--symlink",
        "../lib64",
        "/usr/lib64",
    ]
    for name, file in libraries.items():
        words += ["--ro-bind", file.resolve(), f"/lib64/{name}"]
    words += ["--ro-bind", glibc / "../usr/lib64/gconv", "/lib64/gconv"]
    for each in ["/etc/hosts", "/etc/passwd", "/sys", *visible]:
        words += ["--ro-bind", each, each]
    words += ["--bind", folder, folder, "--chdir", folder]
    variables = {"HOME": str(folder), "PATH": ":".join(map(str, path)), "LANG": "C.UTF-8"}
    return output(*words, *command, env=variables)


def on_aarch64(folder, *command, processor="neoverse-n1", **variables):
    """Programs that the command starts are emulated too."""
    qemu = environment("release") / "bin/qemu-execve-aarch64"
    variables |= {"QEMU_LD_PREFIX": sysroot("aarch64"), "QEMU_CPU": processor, "QEMU_EXECVE": qemu}
    (unwinder,) = environment("release").glob("lib/gcc/aarch64-*/*/libgcc_s.so.1")
    variables["LD_LIBRARY_PATH"] = unwinder.parent
    return output(qemu, *command, cwd=folder, env={"HOME": folder, **variables})
