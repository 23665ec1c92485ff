#!/usr/bin/env bash
# Usage: run.sh TARGET... Builds Catch2 tests as the aarch64 packages are built, and runs them under QEMU.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
# shellcheck source=packaging/portable.sh
source packaging/portable.sh
use_toolchain aarch64

# The packages' libraries, and Debian's Catch2.
prefix=$FUSECOMM_TARGET_PREFIX-with-catch2
if [[ ! -e $prefix/lib/libCatch2.a ]]; then
  rm -rf "$prefix"
  mkdir -p "$prefix"/{include,lib}
  mmdebstrap --quiet --variant=extract --architectures=arm64 --include=libcatch2-dev trixie "$prefix/debian"
  ln -s "$FUSECOMM_TARGET_PREFIX"/include/* "$prefix/debian/usr/include/catch2" "$prefix/include"
  ln -s "$FUSECOMM_TARGET_PREFIX"/lib/* "$prefix/lib"
  "$CC" -fPIC -c tests/aarch64/newer_glibc.c -o "$prefix/newer_glibc.o"
  objcopy --redefine-sym sysconf=size_of_signal_stack "$prefix/debian/usr/lib/libCatch2.a"
  ar rs "$prefix/debian/usr/lib/libCatch2.a" "$prefix/newer_glibc.o"
  mv "$prefix/debian/usr/lib/libCatch2.a" "$prefix/lib"
fi

tools=$(prepare_environment release)
qemu=$tools/bin/qemu-execve-aarch64
FUSECOMM_TARGET_PREFIX=$prefix portable_bazel test --run_under="$qemu" --test_timeout=1800 \
  --test_env=QEMU_EXECVE="$qemu" --test_env=QEMU_CPU=neoverse-n1 --test_env=TEST_WITHOUT_UCX=1 \
  --test_env=QEMU_LD_PREFIX="$tools/aarch64-conda-linux-gnu/sysroot" "$@"
