"""The order of the folders. Each is one target, which only those above it can depend on."""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")
load("//third_party:prelude.bzl", "with_prelude")

# Top to bottom. A folder that is not listed belongs to the layer that holds it.
_LAYERS = [
    "tests/...",
    "benchmarks/...",
    "tools/...",
    "capi",
    "pipeline",
    "fusion",
    "snapshot",
    "comm/groups",
    "comm",
    "comm/init",
    "comm/queue",
    "comm/monitor",
    "comm/backend/...",
    "comm/progress",
    "comm/memory/...",
    "comm/bootstrap",
    "comm/membership",
    "comm/transport/...",
    "comm/security",
    "fusion/plan",
    "sharp",
    "comm/core",
    "comm/os",
]

def _visibility():
    packages = []
    for layer in _LAYERS:
        folder = layer.removesuffix("/...")
        packages.append("//{}:__{}__".format(folder, "pkg" if folder == layer else "subpackages"))
        if native.package_name() == folder or (folder != layer and native.package_name().startswith(folder + "/")):
            return packages
    fail("add {} to the layers in layers.bzl".format(native.package_name()))

def fusecomm_library(name, exclude = [], link_time_optimisation = True, **kwargs):
    """The library of all the C++ files in this folder.

    Args:
      name: The folder's.
      exclude: Files that belong to something else.
      link_time_optimisation: Saves a small call up to a tenth of its time. Off for code that gains nothing.
      **kwargs: As for cc_library.
    """
    with_prelude(
        cc_library,
        name,
        srcs = native.glob(["*.cc"], exclude, allow_empty = True),
        hdrs = native.glob(["*.h"], exclude),
        copts = select({
            Label("//:link_time_optimisation"): ["-flto", "-ffat-lto-objects"] if link_time_optimisation else [],
            "//conditions:default": [],
        }),
        visibility = _visibility(),
        **kwargs
    )

def fusecomm_binary(name, **kwargs):
    """A program. It is linked without optimisation across files, since that is slow."""
    with_prelude(cc_binary, name, linkopts = ["-fno-lto"], **kwargs)
