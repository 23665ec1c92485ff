"""Compiles the kernels, if there is a CUDA toolkit."""

load("@cuda_toolkit//:toolkit.bzl", "NVCC")
load("//third_party:embed.bzl", "embedded_file")

def embedded_fatbin(name, symbol, src, hdrs):
    """Machine code for sm_80 and sm_90, and PTX for later GPUs. Empty without nvcc."""
    if NVCC:
        native.genrule(
            name = name + "_nvcc",
            srcs = [src] + hdrs,
            outs = [name + ".fatbin"],
            # Without fused multiply-adds, the GPU rounds as the host kernels do.
            cmd = NVCC + " -std=c++20 --fatbin -Xfatbin=-compress-all --fmad=false --expt-relaxed-constexpr" +
                  " -gencode arch=compute_80,code=sm_80 -gencode 'arch=compute_90,code=[sm_90,compute_90]'" +
                  " -I ./{} $(location {}) -o $@".format(Label("//:layers.bzl").workspace_root, src),
            toolchains = ["@bazel_tools//tools/cpp:current_cc_toolchain"],
        )
    embedded_file(name = name, symbol = symbol, src = name + ".fatbin" if NVCC else None)
