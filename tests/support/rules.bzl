"""The two kinds of test."""

def catch_test(name, deps = [], **kwargs):
    """A Catch2 test in NAME.cc. The tags "asan" and "tsan" also run it under those sanitizers."""
    native.cc_test(
        name = name,
        srcs = [name + ".cc"],
        copts = ["-O1"],
        deps = ["//tests/support"] + deps,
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
