#!/usr/bin/env bash
# Prepares the peers from their packages, and runs compare.py. Start it as ./dev compare.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=third_party/env/environment.sh
source "$root/third_party/env/environment.sh"

mpis=(openmpi mpich mvapich)
[[ $(uname -m) == x86_64 ]] && mpis+=(intel_mpi)
sources=("$root"/benchmarks/{time_mpi,harness,case}.cc)
# The environments are shared between checkouts, whose sources may differ.
export TIME_MPI
TIME_MPI=time_mpi-$(cat "${sources[@]}" "$root"/benchmarks/{harness,case}.h | sha1sum | cut -c 1-8)
for mpi in "${mpis[@]}"; do
  prefix=$(prepare_environment "$mpi")
  export "${mpi^^}_PREFIX=$prefix"
  [[ -x $prefix/$TIME_MPI ]] ||
    "${CXX:-c++}" -std=c++20 -O3 -I"$root" -isystem "$prefix/include" "${sources[@]}" \
      -L"$prefix/lib" -Wl,-rpath,"$prefix/lib" -lmpi -o "$prefix/$TIME_MPI"
done
MPI4PY_PREFIX=$(prepare_environment mpi4py)
torch=$(prepare_environment torch)
export MPI4PY_PREFIX PYTHONPATH=$root/python:$root/examples
export PATH=$root/python/fusecomm/native/bin:$torch/bin:$PATH:/usr/sbin
exec "$torch/bin/python" "$root/benchmarks/compare.py" "$@"
