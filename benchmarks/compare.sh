#!/usr/bin/env bash
# Prepares the peers from their packages, and runs compare.py. Start it as ./dev compare.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=third_party/env/environment.sh
source "$root/third_party/env/environment.sh"

for mpi in openmpi mpich; do
  prefix=$(prepare_environment $mpi)
  export "${mpi^^}_PREFIX=$prefix"
  sources=("$root"/benchmarks/{time_mpi,harness}.cc)
  if [[ -n $(find "${sources[@]}" -newer "$prefix/time_mpi" 2>&1) ]]; then
    "${CXX:-c++}" -std=c++20 -O2 -I"$root" -isystem "$prefix/include" "${sources[@]}" \
      -L"$prefix/lib" -Wl,-rpath,"$prefix/lib" -lmpi -o "$prefix/time_mpi"
  fi
done
MPI4PY_PREFIX=$(prepare_environment mpi4py)
export MPI4PY_PREFIX
PYTHONPATH=$root/examples exec "$root/dev" python "$root/benchmarks/compare.py" "$@"
