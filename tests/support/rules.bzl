"""The two kinds of test."""

def catch_test(name, srcs = None, deps = [], data = [], **kwargs):
    """A Catch2 test, by default in NAME.cc. The tags "asan" and "tsan" also run it under those."""
    native.cc_test(
        name = name,
        srcs = srcs or [name + ".cc"],
        copts = ["-O0"],  # Compiling the tests takes longer than running them.
        deps = ["//tests/support"] + deps,
        data = ["//tests/doubles"] + data,
        **kwargs
    )

def pytest_test(name, data = [], **kwargs):
    """A pytest file NAME.py, which drives the built command as a user would."""
    native.sh_test(
        name = name,
        srcs = ["//tests/support:pytest.sh"],
        args = ["$(location {}.py)".format(name)],
        data = [name + ".py", "//tests/data", "//tests/support:python", "//tools:fusecomm"] + data,
        **kwargs
    )
