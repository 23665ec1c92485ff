#!/usr/bin/env bash
# The device tests and benchmarks on a real GPU, whose machine needs no Bazel and no network.
#
#   tests/on_gpu.sh pack      builds gpu-bundle/; take that along with the checkout
#   tests/on_gpu.sh           runs them, most needed first, in about 6 minutes. It needs g++, a driver
#                             as new as the nvcc that packed them, and a python3 with Python.h and
#                             PyTorch for CUDA, whose NCCL it uses unless FUSECOMM_NCCL_LIBRARY is set.
#   tests/on_gpu.sh rehearse  the same on the doubles, with ./dev python's PyTorch. They then take
#                             1.5 s to open a GPU, 1 s to start NCCL and 0.5 s to end it.
#
# It runs the short form of each suite. With FULL=1 it runs all of each, with no limit of time.
# Each check leaves a log in $OUT, by default gpu-bundle/logs.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit 1
archive=$PWD/gpu-bundle/bundle.tar.xz
bundle=$(mktemp -d)
trap 'rm -rf "$bundle"' EXIT

pack() {
  local program programs=(benchmarks:time_gpu tests/comm/backend:device_test tests/fusion:sync_test
    tests/fusion:queue_test tests/pipeline:runner_test tests/gpu:libnccl-net-soft.so)
  ./dev bazel build "${programs[@]/#///}" //tests/doubles
  for program in "${programs[@]}"; do
    install -s -m 755 "bazel-bin/${program/://}" "$bundle"
    ldd "bazel-bin/${program/://}" | awk '/lib(absl_|hwy|crypto|ssl|Catch2)/ { print $3 }' | xargs -r install -t "$bundle"
  done
  mkdir -p "$bundle/site/fusecomm" "${archive%/*}"
  ./dev install "$bundle/site/fusecomm/native"
  git ls-files python/fusecomm python/_fusecomm_autoload.py | cut -d / -f 2- | tar -c -C python -T - | tar -x -C "$bundle/site"
  ./dev python -m pip install --quiet --no-compile --target "$bundle/site" pytest
  # Each program holds the library, which a long window stores once.
  XZ_OPT=--lzma2=preset=1,dict=64MiB tar -cJf "$archive" -C "$bundle" .
}

if [[ ${1:-} == pack ]]; then
  set -e
  pack
  exit
fi

if ! tar -xJf "$archive" -C "$bundle"; then
  echo "on_gpu.sh: run tests/on_gpu.sh pack first, on a machine that can build" >&2
  exit 2
fi
logs=${OUT:-$PWD/gpu-bundle/logs}
mkdir -p "$logs"
python=python3
script=()
sizes=()
timed_calls=20
switch=$bundle/libnccl-net-soft.so
if [[ ${1:-} == rehearse ]]; then
  python=$(./dev python -c 'import sys; print(sys.executable)')
  switch=$PWD/bazel-bin/tests/doubles/libgpu_doubles.so
  export FUSECOMM_CUDA_LIBRARY=$switch FUSECOMM_NCCL_LIBRARY=$switch DOUBLES_FABRIC=all-reduce-only DOUBLES_SLOW=1
  script=(-c 'import double_gpu, runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name="__main__")')
  sizes=(2 64 8)
  timed_calls=1
else
  nccl=$($python -c 'import nvidia.nccl; print(nvidia.nccl.__path__[0])' 2>/dev/null) &&
    export FUSECOMM_NCCL_LIBRARY=${FUSECOMM_NCCL_LIBRARY:-$nccl/lib/libnccl.so.2}
  export TEST_REAL_PYTORCH=1
fi
export TEST_REAL_GPU=1 NCCL_SOCKET_IFNAME=lo NCCL_DEBUG=WARN
export PATH=$bundle:$bundle/site/fusecomm/native/bin:$PATH
export PYTHONPATH=$bundle/site:$PWD/tests/support:$PWD/tests/python/device:$PWD/examples
export LD_LIBRARY_PATH=$bundle:$bundle/site/fusecomm/native/lib/fusecomm${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

short=('[short]')
short_pytorch='(current_stream or a_graph or disagree or test_ddp or aborted_bucket or pipeline_of or (a_restart and ddp)) and not (False or 1f1b)'
if [[ -v FULL ]]; then
  short=('~[long]')
  short_pytorch='test'
else
  export TEST_SHORT=1
fi

passed=0
failed=0
# Takes a name, the most seconds that it may have, and a command. The limits are there for a hang,
# which must leave time for the other checks. With `prints` set, its log must have that too.
check() {
  local name=$1 seconds=$(($2 < 570 - SECONDS ? $2 : 570 - SECONDS)) began=$SECONDS status=124
  shift 2
  [[ -v FULL ]] && seconds=86400
  if ((seconds > 0)); then
    timeout --kill-after 3 "$seconds" "$@" >"$logs/$name.log" 2>&1 </dev/null
    status=$?
  else
    echo "no time was left" >"$logs/$name.log"
  fi
  if [[ $status -eq 0 && -v prints ]] && ! grep -qE "$prints" "$logs/$name.log"; then
    echo "it should have printed: $prints" >>"$logs/$name.log"
    status=1
  fi
  ((status == 0 ? ++passed : ++failed))
  echo "== $name: status $status after $((SECONDS - began)) s"
  tail -n $((status == 0 ? 6 : 12)) "$logs/$name.log" | cut -c 1-200
}

# NCCL takes several ranks on one GPU only if it thinks that they are on different hosts.
# shellcheck disable=SC2016
as_hosts='NCCL_HOSTID=$FUSECOMM_RANK exec "$@"'
two_ranks=(env NCCL_NET=Socket fusecomm run -n 2 -- sh -c "$as_hosts" sh)
on_switch=(env "NCCL_NET_PLUGIN=$switch" NCCL_MNNVL_ENABLE=0 fusecomm run -n 2 -- sh -c "FUSECOMM_HOST=\$FUSECOMM_RANK $as_hosts" sh
  fusecomm bench all_reduce --device cuda -b 32M -e 32M -n 2 -w 1)
pytest=("$python" -m pytest -q -rfs --tb=short -p no:cacheprovider tests/python/device)

# The backend compiles meanwhile. The checks that are timed come after that.
timeout 200 "$python" -c 'import fusecomm.torch' >"$logs/pytorch_compiles.log" 2>&1 &
prints='^nccl +available' check doctor 20 fusecomm doctor
check all_reduce 30 "${two_ranks[@]}" fusecomm bench all_reduce --device cuda -b 8 -e 32M -f 16 -n 5
check gradients 40 "${two_ranks[@]}" fusecomm sync --model resnet50 --device cuda --steps 2
check collectives_and_faults 150 device_test "${short[@]}"
prints='active yes, from' check sharp 30 "${on_switch[@]}" --sharp require
prints='active yes, from' check sharp_forced 30 env NCCL_ALGO=CollNetChain "${on_switch[@]}" --sharp auto
prints='the switch has refused' check sharp_refused 30 \
  env SOFT_COLLNET_REFUSE=all DOUBLES_FABRIC=refusing "${on_switch[@]}" --sharp auto
prints='refuses only some nodes' check sharp_refused_on_one_node 40 \
  env FUSECOMM_TIMEOUT=24 SOFT_COLLNET_REFUSE=1 DOUBLES_FABRIC=refusing-node-1 "${on_switch[@]}" --sharp auto
check sync 50 sync_test "${short[@]}"
check pipeline 60 runner_test "${short[@]}"
check queue 20 queue_test "${short[@]}"
wait
check packing_and_calls 30 time_gpu "$timed_calls"
check pytorch 120 "${pytest[@]}" -k "($short_pytorch) and not nccl"
check steps_on_1_rank 40 fusecomm run -n 1 -- "$python" "${script[@]}" benchmarks/time_gpu_training.py "${sizes[@]}"
check steps_on_2_ranks 60 "${two_ranks[@]}" "$python" "${script[@]}" benchmarks/time_gpu_training.py "${sizes[@]}"
[[ -v TEST_REAL_PYTORCH ]] && check pytorch_on_its_own_nccl 60 "${pytest[@]}" -k "($short_pytorch) and nccl"
echo "== done (at $SECONDS s)"
echo "$passed passed, $failed failed"
[[ $failed -eq 0 ]]
