# shellcheck shell=bash
# Builds for Linux with glibc 2.28, on x86_64 or aarch64, with conda-forge's cross compilers.

portable_root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=third_party/env/environment.sh
source "$portable_root/third_party/env/environment.sh"

# Usage: use_toolchain ARCHITECTURE. It changes the environment, so call it in a subshell.
use_toolchain() {
  local tools
  architecture=$1
  tools=$(prepare_environment release)
  export CC=$tools/bin/$architecture-conda-linux-gnu-gcc PATH=$tools/$architecture-conda-linux-gnu/bin:$PATH
  export NVCC_CCBIN=$tools/bin/x86_64-conda-linux-gnu-gcc
  if [[ $architecture == aarch64 ]]; then
    FUSECOMM_TARGET_PREFIX=$(prepare_environment aarch64 linux-aarch64)
    export FUSECOMM_TARGET_PREFIX
  fi
}

# Usage: portable_bazel COMMAND ARGS. It has its own outputs, and so leaves the usual build alone.
portable_bazel() {
  "$portable_root/dev" bazel --max_idle_secs=60 \
    --output_base="$(prepare_environment build)/share/bazel/$architecture-$(cksum <<<"$portable_root" | cut -d ' ' -f 1)" \
    "$1" --config=portable "${@:2}"
}
