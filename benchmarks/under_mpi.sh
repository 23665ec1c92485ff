#!/usr/bin/env bash
# Usage: under_mpi.sh openmpi|mpich|intel_mpi single|stream LARGEST_BYTES [COLLECTIVE...]
# Times an MPI with and without the `fusecomm` on PATH: see time_under_mpi.c. RANKS is 2 by default,
# and OPTIONS go to `fusecomm mpi`.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=third_party/env/environment.sh
source "$root/third_party/env/environment.sh"

prefix=$(prepare_environment "$1")
local_hydra=(-localhost 127.0.0.1 -hosts 127.0.0.1)
case $1 in
  openmpi) launcher=(mpirun --allow-run-as-root --bind-to core:overload-allowed --oversubscribe --mca pml ob1 --mca btl "sm,self") ;;
  mpich) launcher=(env "UCX_TLS=sm,self" mpiexec.hydra -launcher fork -bind-to core "${local_hydra[@]}") ;;
  intel_mpi) launcher=(env I_MPI_FABRICS=shm mpiexec.hydra -bootstrap fork "${local_hydra[@]}") ;;
esac
shift

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
"${CC:-cc}" -O3 -isystem "$prefix/include" "$root/benchmarks/time_under_mpi.c" -o "$scratch/program" \
  -L"$prefix/lib" -Wl,-rpath,"$prefix/lib" -lmpi -lm
# Otherwise the MPIs spend much of a large call on the page faults of their scratch memory.
export MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=4000000000 PATH=$prefix/bin:$PATH
read -ra options <<<"${OPTIONS:-}"
"${launcher[@]}" -n "${RANKS:-2}" fusecomm mpi "${options[@]}" -- "$scratch/program" "$@"
