"""The installed tree: its ABI, and building against it after it has moved.

Run as a script, with that tree's folder, this prints the ABI in the form of abi_baseline.txt.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

EXAMPLE = Path("examples/gradient_sync.c").resolve()


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def describe_abi(tree):
    """A line for each prototype, constant and field, as the compiler sees them."""
    text = "".join(header.read_text() for header in sorted(tree.glob("include/fusecomm/*.h")))
    text = " ".join(re.sub(r"/\*.*?\*/|^#[^\n]*", "", text, flags=re.S | re.M).split())
    prints = [
        f'printf("{name} = %d\\n", {name});' for name in re.findall(r"(FUSECOMM_\w+) = ", text)
    ]
    for struct, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", text):
        for field in map(str.strip, body.split(";")[:-1]):
            name = re.search(r"\(\*(\w+)\)|(\w+)(?:\[\d+\])?$", field)
            member = name[1] or name[2]
            if member not in ("reserved", "unused"):
                prints.append(f'printf("{struct} +%zu: {field}\\n", offsetof({struct}, {member}));')
        if "struct_size" not in body:
            prints.append(f'printf("{struct}: %zu bytes\\n", sizeof({struct}));')
    with tempfile.TemporaryDirectory() as folder:
        source = (
            f"#include <fusecomm.h>\n#include <stdio.h>\nint main(void) {{ {''.join(prints)} }}"
        )
        flags = ["-std=c99", f"-I{tree}/include", "-aux-info", "prototypes"]
        output("gcc", *flags, "-xc", "-", cwd=folder, input=source)
        prototypes = re.findall(
            r"extern (.*\bfusecomm_\w+ \(.*);", Path(folder, "prototypes").read_text()
        )
        facts = output("./a.out", cwd=folder).splitlines()
    return sorted(prototypes) + re.findall(r"typedef [^{;]*;", text) + facts


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    moved = tmp_path_factory.mktemp("moved") / "tree"
    shutil.copytree(Path(shutil.which("fusecomm")).parent.parent, moved, symlinks=True)
    return moved


def assert_example_runs(tree, program):
    printed = output(tree / "bin/fusecomm", "run", "-n", "3", "--", program, env={})
    assert printed.count("4 tensors in 1 all-reduce, 0 elements wrong") == 3


def test_the_abi_has_all_of_the_baseline(tree):
    baseline = Path("tests/capi/abi_baseline.txt").read_text().splitlines()
    current = describe_abi(tree)
    assert set(baseline) - set(current) == set(), "this breaks released programs"
    assert set(current) - set(baseline) == set(), "add these to the baseline"


def test_the_stubs_are_those_of_the_native_module(tmp_path):
    import fusecomm

    python, stubs = Path(os.environ["BUILD_PREFIX"], "bin/python"), tmp_path / "_C.pyi"
    output(python, "-m", "nanobind.stubgen", "-m", "fusecomm._C", "-o", stubs)
    committed = Path(fusecomm.__file__).with_name("_C.pyi").read_text()
    assert stubs.read_text() == committed, "run ./dev stubs"


def test_the_library_exports_what_it_declares_and_needs_nothing_of_the_build(tree):
    library = tree / "lib/libfusecomm.so"
    exported = {
        line.split()[-1].split("@")[0]
        for line in output("nm", "-D", "--defined-only", library).splitlines()
        if " A " not in line
    }
    assert exported == set(re.findall(r"\b(fusecomm_\w+) \((?!\*)", "\n".join(describe_abi(tree))))
    assert "[libfusecomm.so.0]" in output("readelf", "-d", library)
    for binary in (library, tree / "bin/fusecomm"):
        needed = output("ldd", binary)
        assert "not found" not in needed and os.environ["BUILD_PREFIX"] + "/lib/" not in needed


def test_bundled_libraries_neither_offer_their_symbols_nor_take_the_hosts(tree):
    library = tree / "lib/libfusecomm.so"
    bundled = re.findall(r"=> (\S*/fc_\S+)", output("ldd", library))
    assert {"stdc++", "crypto", "hwy"} <= {Path(each).name.split(".")[0][3:] for each in bundled}
    offered = re.findall(r" [^A] (\S+)", output("nm", "-D", "--defined-only", *bundled))
    assert {name for name in offered if not name.startswith("fusecomm_")} <= {"_init", "_fini"}
    wanted = output("nm", "-Dju", library, *bundled).split()
    assert not [name for name in wanted if re.match("_Z(?!GTt)|SSL_|EVP_|__gxx", name)]
    assert "libstdc++" not in output("ldd", library)


def test_the_tree_is_at_most_30_mb(tree):
    assert sum(path.lstat().st_size for path in tree.rglob("*")) <= 30e6


def test_the_bundled_ucx_works_in_a_host_that_has_its_names(tree, tmp_path):
    names = ["ini_parse_file", "ucs_config_parser_fill_opts", "uct_md_open", "ucp_config_read"]
    stubs = [f"void {name}(void) {{ __builtin_trap(); }}" for name in [*names, "ucp_init_version"]]
    (tmp_path / "host.c").write_text("\n".join(stubs))
    lib = tree / "lib"
    flags = ["-rdynamic", f"-I{tree}/include", f"-L{lib}", f"-Wl,-rpath,{lib}", "-lfusecomm"]
    output("cc", EXAMPLE, "host.c", *flags, cwd=tmp_path)
    bundled = f"FUSECOMM_UCX_LIBRARY={lib}/fusecomm/fc_ucp.so.0"
    run = [tree / "bin/fusecomm", "run", "-n", "2", "--", tmp_path / "a.out"]
    output("env", "FUSECOMM_BACKEND=ucx", bundled, *run)


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="there is no pkg-config")
def test_the_c_example_builds_with_pkg_config(tree, tmp_path):
    flags = output("pkg-config", "--cflags", "--libs", tree / "lib/pkgconfig/fusecomm.pc").split()
    output("cc", "-std=c99", "-pedantic", "-Wall", "-Werror", EXAMPLE, *flags, cwd=tmp_path)
    assert_example_runs(tree, tmp_path / "a.out")


@pytest.mark.skipif(not shutil.which("cmake"), reason="there is no CMake")
def test_the_c_example_builds_with_cmake_and_is_installed_with_the_library(tree, tmp_path):
    source = shutil.copytree(tree, tmp_path / "a source", symlinks=True)
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.21)
        project(example C)
        find_package(fusecomm 0.1 REQUIRED)
        add_executable(example {EXAMPLE})
        target_link_libraries(example fusecomm::fusecomm)
        set_target_properties(example PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
        install(TARGETS example)
        install(IMPORTED_RUNTIME_ARTIFACTS fusecomm::fusecomm DESTINATION lib)""")
    output("cmake", f"-DCMAKE_PREFIX_PATH={source}", ".", cwd=tmp_path)
    output("cmake", "--build", ".", cwd=tmp_path)
    assert_example_runs(tree, tmp_path / "example")
    staged = f"DESTDIR={tmp_path}/staged"
    output("env", staged, "cmake", "--install", ".", "--prefix", "/opt/app", cwd=tmp_path)
    shutil.rmtree(source)
    assert_example_runs(tree, tmp_path / "staged/opt/app/bin/example")


if __name__ == "__main__":
    print("\n".join(describe_abi(Path(sys.argv[1]).resolve())))
