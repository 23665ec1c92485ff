#!/usr/bin/env bash
# The device tests and benchmarks on a real GPU, whose machine needs no Bazel and no network.
#
#   tests/on_gpu.sh pack   builds them into gpu-bundle/; take that along with the checkout
#   tests/on_gpu.sh        runs them, within 10 minutes. It needs the driver, and libnccl.so.2 on
#                          the library path or in FUSECOMM_NCCL_LIBRARY.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit 1
bundle=$PWD/gpu-bundle
programs=(tools:fusecomm benchmarks:time_gpu tests/comm/backend:device_test tests/fusion:sync_test
  tests/fusion:queue_test tests/pipeline:runner_test)

if [[ ${1:-} == pack ]]; then
  set -e
  ./dev bazel build "${programs[@]/#///}"
  mkdir -p "$bundle"
  for program in "${programs[@]}"; do
    install -s -m 755 "bazel-bin/${program/://}" "$bundle"
    ldd "bazel-bin/${program/://}" | awk '/lib(absl_|hwy|icu|sodium|Catch2)/ { print $3 }' | xargs install -t "$bundle"
  done
  exit
fi

export LD_LIBRARY_PATH=$bundle${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} TEST_REAL_GPU=1 NCCL_SOCKET_IFNAME=lo
passed=0
failed=0
# The first argument is its share of the time, in seconds.
check() {
  echo "== ${*:2}"
  if timeout "$1" "$bundle/$2" "${@:3}"; then ((++passed)); else ((++failed)); fi
}
# NCCL takes several ranks on one GPU only if it thinks that they are on different hosts.
# shellcheck disable=SC2016
two_ranks=(fusecomm run -n 2 -- sh -c 'NCCL_HOSTID=$FUSECOMM_RANK NCCL_NET=Socket exec "$@"' sh "$bundle/fusecomm")

check 10 fusecomm doctor
check 30 time_gpu
check 60 "${two_ranks[@]}" sync --model gpt2-124m --device cuda --steps 2
check 30 "${two_ranks[@]}" bench all_reduce --device cuda -b 8 -e 32M -f 16 -n 5
check 170 device_test
check 150 sync_test
check 30 queue_test
check 110 runner_test
echo "$passed passed, $failed failed"
[[ $failed -eq 0 ]]
