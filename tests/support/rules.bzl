"""The two kinds of test."""

load("@rules_cc//cc:defs.bzl", "cc_test")
load("//third_party:copts.bzl", "CXX_COPTS")

# Compiling the tests takes longer than running them.
UNOPTIMISED = CXX_COPTS + ["-O0"]

def catch_test(name, srcs = None, deps = [], data = [], **kwargs):
    """A Catch2 test, by default in NAME.cc. The tags "asan" and "tsan" also run it under those."""
    cc_test(
        name = name,
        srcs = srcs or [name + ".cc"],
        copts = UNOPTIMISED + ["-include", "tests/support/precompiled.h"],
        linkopts = ["-fno-lto"],
        deps = ["//tests/support"] + deps,
        data = ["//tests/doubles"] + data,
        **kwargs
    )

def pytest_test(name, srcs = None, data = [], **kwargs):
    """Pytest files, by default NAME.py, which drive the installed product as a user would."""
    srcs = srcs or [name + ".py"]
    native.sh_test(
        name = name,
        srcs = ["//tests/support:pytest.sh"],
        args = ["$(location {})".format(src) for src in srcs],
        data = srcs + ["//packaging:installer", "//python:sources", "//tests/data", "//tests/support:python"] + data,
        **kwargs
    )
