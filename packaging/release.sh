#!/usr/bin/env bash
# Usage: release.sh [DIR]. Builds a wheel, a conda package and an archive for each processor, and checks them.
set -euo pipefail
shopt -s inherit_errexit

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=packaging/portable.sh
source "$root/packaging/portable.sh"

refuse() {
  echo "dev: $*" >&2
  exit 2
}

version=$("$root/packaging/version.sh")
(($# <= 1)) || refuse "release takes at most one directory"
[[ $(uname -m) == x86_64 ]] || refuse "the packages are built on x86-64, for both processors"
[[ -x ${CUDA_HOME:-}/bin/nvcc ]] || type nvcc >/dev/null 2>&1 ||
  refuse "there is no nvcc, in CUDA_HOME or on PATH, so the packages would have no GPU kernels"
[[ $(grep -m 1 '^## ' "$root/CHANGELOG.md") == "## $version" ]] ||
  refuse "the first section of CHANGELOG.md must be '## $version', the version in fusecomm/types.h"

dist=$(realpath -m "${1:-$root/dist}")
tools=$(prepare_environment release)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$dist"

# Usage: build_tree ARCHITECTURE DIR. It has a native module for every supported Python.
build_tree() (
  use_toolchain "$1"
  modules=$(mktemp -d -p "$work")
  binaries=$(portable_bazel info bazel-bin)
  for python in 3.10 3.11; do
    FUSECOMM_PYTHON_PREFIX=$(prepare_environment "python$python" "${FUSECOMM_TARGET_PREFIX:+linux-$1}") \
      portable_bazel build //python:module
    cp "$binaries/python/_C.cpython-${python/./}"-*.so "$modules"
  done
  portable_bazel build //packaging:installer
  "$root/packaging/install.sh" "$(prepare_environment build)" "$binaries" "$2" "$modules"/* "$binaries/python/_C.abi3.so"
)

# Usage: pack ARCHITECTURE CONDA_PLATFORM
pack() {
  local name=fusecomm-$version-linux-$1 wheel
  build_tree "$1" "$work/$name"

  # From a copy of the tracked files, since setuptools would also pack what an earlier build has left.
  mkdir "$work/$1"
  git -C "$root" ls-files -z capi/include packaging python | tar -c -C "$root" --null -T - | tar -x -C "$work/$1"
  FUSECOMM_INSTALLED_TREE=$work/$name "$tools/bin/pip" wheel --quiet --no-deps --no-build-isolation -w "$work/$1" "$work/$1/python"
  wheel=$("$tools/bin/wheel" tags --python-tag cp310 --platform-tag "manylinux_2_28_$1" "$work/$1"/*.whl)
  mv "$work/$1/$wheel" "$dist"

  FUSECOMM_VERSION=$version FUSECOMM_WHEEL=$dist/$wheel CONDA_OVERRIDE_GLIBC=2.28 "$tools/bin/rattler-build" build \
    --quiet --recipe "$root/packaging/conda" --target-platform "$2" --test skip --no-include-recipe --output-dir "$work/conda"

  tar -czf "$dist/$name.tar.gz" -C "$work" --owner=0 --group=0 --sort=name --exclude='_C.*' --exclude=libfusecomm-jax.so "$name"
}

pack x86_64 linux-64
pack aarch64 linux-aarch64
mkdir -p "$dist/conda"
cp -R "$work"/conda/{linux-64,linux-aarch64,noarch} "$dist/conda"
cp "$root/CHANGELOG.md" "$dist"
(cd "$dist" && sha256sum fusecomm-"$version"-* conda/*/fusecomm-"$version"-* >SHA256SUMS)
chmod -R a+rX "$dist/conda" # rattler-build leaves its packages unreadable for others.

FUSECOMM_DIST=$dist PYTHONPATH=$root/tests/support "$tools/bin/python" -m pytest -q -rs -p no:cacheprovider "$root/tests/packages"
echo "fusecomm $version is in $dist"
