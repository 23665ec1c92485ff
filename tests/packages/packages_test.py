"""Each package of ./dev release, used outside the checkout on another kind of machine."""

import json
import re
import shutil
import sys
import tarfile
import zipfile

import pytest
from machines import DIST, MAIN_JOB, on_aarch64, on_old_linux, output, package

from environments import ROOT, environment

EXAMPLE = ROOT / "examples/gradient_sync.c"
BITS = ROOT / "tests/packages/bits.py"


def first_python_block(page):
    return re.search(r"```python.*?\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[1]


def unpacked_archive(architecture, folder):
    with tarfile.open(package(f"*-{architecture}.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    (tree,) = folder.glob("fusecomm-*")
    return tree


def with_the_wheel(prefix, folder, *more):
    """Returns a function that runs a command on old Linux, where pip has installed the wheel."""
    output(prefix / "bin/python", "-m", "venv", "--system-site-packages", folder / "venv")
    pip = [folder / "venv/bin/pip", "install", "--only-binary=:all:"]
    # Without this, pip would choose NumPy for the builder's glibc.
    (site,) = folder.glob("venv/lib/python3.1[0-9]*/site-packages")
    (site / "_manylinux.py").write_text("manylinux_compatible = lambda _, minor, __: minor <= 28")
    output(*pip, package("*_x86_64.whl"), *more)
    path = [folder / "venv/bin", prefix / "bin"]
    return lambda *command: on_old_linux(folder, *command, visible=[prefix, BITS], path=path)


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_auditwheel_accepts_the_wheel_and_it_installs_to_at_most_30_mb(architecture):
    wheel = package(f"*-manylinux_2_28_{architecture}.whl")
    report = " ".join(output(sys.executable, "-m", "auditwheel", "show", wheel).split())
    oldest = re.search(r'consistent with the following platform tag: "manylinux_2_(\d+)', report)
    assert oldest and int(oldest[1]) <= 28, report
    assert sum(entry.file_size for entry in zipfile.ZipFile(wheel).infolist()) <= 30e6


@pytest.mark.parametrize("python", ["python3.10", "python3.11", "release", "newest_python"])
def test_the_wheel_runs_the_command_and_numpy_on_glibc_2_28(python, tmp_path):
    run = with_the_wheel(environment(python), tmp_path)
    script = "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))"
    assert run("python", "-c", script) == "glibc 2.28\n"
    assert json.loads(run("fusecomm", *MAIN_JOB))["verified"]
    (tmp_path / "example.py").write_text(first_python_block("numpy.md") + "print('done')")
    for backend in ["auto", "tcp", "ucx"]:
        launch = ["--setenv", "FUSECOMM_BACKEND", backend, "fusecomm", "run", "-n", "2", "--"]
        assert run(*launch, "python", "example.py").count("done") == 2


def test_the_wheel_runs_jax_on_glibc_2_28(tmp_path):
    run = with_the_wheel(environment("jax"), tmp_path)
    (tmp_path / "sum.py").write_text(first_python_block("jax.md"))
    assert "[1. 1. 1. 1.]" in run("fusecomm", "run", "-n", "2", "--", "python", "sum.py")


def test_the_wheel_runs_an_mpi_program_on_glibc_2_28(tmp_path):
    run = with_the_wheel(environment("mpi4py"), tmp_path)
    (tmp_path / "wrong.py").write_text("""
import numpy as np
from mpi4py import MPI
world, total = MPI.COMM_WORLD, np.empty(1000)
world.Allreduce(np.ones(1000), total)
try:
    world.Allreduce(MPI.IN_PLACE, total[world.rank:].copy())
except MPI.Exception as error:
    print(total.min(), error)
""")
    # mpirun's usual store asks for an address that it cannot get in this sandbox.
    mpirun = ["--setenv", "PMIX_MCA_gds", "hash", "mpirun", "--allow-run-as-root"]
    mpirun += ["--oversubscribe", "-n", "2", "fusecomm", "mpi", "--"]
    assert len(re.findall(r"2\.0 .*rank 1", run(*mpirun, "python", "wrong.py"))) == 2


def test_the_archive_serves_cmake_and_pkg_config_on_glibc_2_28(tmp_path):
    tree = unpacked_archive("x86_64", tmp_path)
    assert json.loads(on_old_linux(tmp_path, tree / "bin/fusecomm", *MAIN_JOB))["verified"]
    (tmp_path / "tensors.csv").write_bytes("name;shape\ngröße;3\n".encode("cp1252"))
    plan = ["plan", "--json", "--tensors", "tensors.csv"]
    plan = json.loads(on_old_linux(tmp_path, tree / "bin/fusecomm", *plan))
    assert plan["buckets"][0]["tensors"] == ["größe"]

    compiler = environment("release") / "bin/x86_64-conda-linux-gnu-gcc"
    flags = output("pkg-config", "--cflags", "--libs", tree / "lib/pkgconfig/fusecomm.pc").split()
    output(compiler, EXAMPLE, *flags, "-o", tmp_path / "example")
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.21)
        project(example C)
        find_package(fusecomm REQUIRED)
        add_executable(installed {EXAMPLE})
        target_link_libraries(installed fusecomm::fusecomm)
        set_target_properties(installed PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
        install(TARGETS installed)
        install(IMPORTED_RUNTIME_ARTIFACTS fusecomm::fusecomm DESTINATION lib)""")
    settings = [f"-DCMAKE_PREFIX_PATH={tree}", f"-DCMAKE_C_COMPILER={compiler}"]
    for words in [[*settings, "."], ["--build", "."], ["--install", ".", "--prefix", "app"]]:
        output("cmake", *words, cwd=tmp_path)
    for program in ["./example", "app/bin/installed"]:
        printed = on_old_linux(tmp_path, tree / "bin/fusecomm", "run", "-n", "2", "--", program)
        assert printed.count("0 elements wrong") == 2


@pytest.mark.parametrize("python", ["3.10", "3.13"])
def test_the_conda_package_has_the_command_python_and_c(python, tmp_path):
    prefix = tmp_path / "env"
    client = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])))
    channels = ["-c", (DIST / "conda").as_uri(), "-c", "conda-forge"]
    output(client, "create", "-y", "-p", prefix, *channels, "fusecomm", f"python={python}")
    assert json.loads(on_old_linux(tmp_path, prefix / "bin/fusecomm", *MAIN_JOB))["verified"]
    (tmp_path / "example.py").write_text(first_python_block("numpy.md") + "print('done')")
    run = [prefix / "bin/fusecomm", "run", "-n", "2", "--"]
    assert on_old_linux(tmp_path, *run, prefix / "bin/python", "example.py").count("done") == 2
    for tree in [prefix, prefix / f"lib/python{python}/site-packages/fusecomm/native"]:
        flags = [f"-I{tree}/include", f"-L{tree}/lib", f"-Wl,-rpath,{tree}/lib", "-lfusecomm"]
        output("cc", EXAMPLE, *flags, cwd=tmp_path)
        assert output(*run, tmp_path / "a.out").count("0 elements wrong") == 2


def test_the_aarch64_archive_runs_the_main_job(tmp_path):
    command = unpacked_archive("aarch64", tmp_path) / "bin/fusecomm"
    assert json.loads(on_aarch64(tmp_path, command, *MAIN_JOB))["verified"]


@pytest.mark.parametrize("python", ["python3.10", "python3.11"])
def test_the_aarch64_wheel_has_the_module_of_older_pythons(python, tmp_path):
    output(sys.executable, "-m", "wheel", "unpack", package("*_aarch64.whl"), "-d", tmp_path)
    (folder,) = tmp_path.glob("*/fusecomm/native/lib/fusecomm")
    python = environment(python, "linux-aarch64") / "bin/python"
    assert "aarch64" in on_aarch64(folder, python, "-c", "import _C; print(_C.__file__)")


@pytest.mark.parametrize("backend", ["auto", "tcp"])
def test_aarch64_gives_the_bits_of_x86_also_when_the_caller_flushes_to_zero(backend, tmp_path):
    run = with_the_wheel(environment("release"), tmp_path)
    launch = ["run", "-n", "3", "--"]
    on_x86 = ["--setenv", "FUSECOMM_BACKEND", backend, "fusecomm", *launch, "python", BITS]
    expected = run(*on_x86)
    assert len({line.split()[-1] for line in expected.splitlines()}) > 100
    assert run(*on_x86, "flush") == expected

    output(sys.executable, "-m", "wheel", "unpack", package("*_aarch64.whl"), "-d", tmp_path)
    (site,) = tmp_path.glob("fusecomm-*")
    python = environment("aarch64", "linux-aarch64") / "bin/python"
    command = [site / "fusecomm/native/bin/fusecomm", *launch, python, BITS]
    variables = {"PYTHONPATH": site, "FUSECOMM_BACKEND": backend, "OPENBLAS_NUM_THREADS": "1"}
    # Graviton 2, and a processor that has every later extension.
    assert on_aarch64(tmp_path, *command, **variables) == expected
    assert on_aarch64(tmp_path, *command, "flush", processor="max", **variables) == expected
