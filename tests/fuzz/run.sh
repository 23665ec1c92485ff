#!/usr/bin/env bash
# Fuzzes the parsers under ASan and UBSan: a short seeded run, unless libFuzzer flags say otherwise.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
# shellcheck source=third_party/env/environment.sh
source third_party/env/environment.sh
packages=$(prepare_environment build)
read -ra clang <<<"$(prepare_environment lint)/bin/clang $(clang_system_flags)"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The system may have the headers of another ICU.
mkdir "$work/include"
ln -s "$packages/include/unicode" "$work/include"

sanitizers=-fsanitize=fuzzer,address,undefined
# shellcheck disable=SC2016
printf '%s\n' tests/fuzz/parsers_fuzzer.cc tools/input/{safetensors,tensor_table,text_rows,values}.cc fusion/plan/plan.cc \
  comm/bootstrap/{frames,hello}.cc comm/core/text.cc comm/os/{descriptor,machine,socket,status}.cc |
  xargs -P "$(nproc)" -I '{}' sh -c '"$@" -o "$0/$(basename {}).o" -c {}' "$work" \
    "${clang[@]}" -std=c++20 -w -gline-tables-only "$sanitizers" -fno-sanitize-recover=all -DNDEBUG_SANITIZER -I. -I"$work/include" -idirafter "$packages/include"
"${clang[@]}" --driver-mode=g++ "$sanitizers" "$work"/*.o -o "$work/fuzzer" -Wl,-rpath,"$packages/lib" \
  "$packages"/lib/lib{sodium,icuuc,icui18n,absl_{status,statusor,strings,str_format_internal,raw_logging_internal,throw_delegate}}.so

mkdir "$work/corpus"
printf 'ttitle\nname,shape,dtype\n"a ""b""",(3, 4),fp32\nc,7x2,torch.bfloat16\n' >"$work/corpus/table"
printf 's{"__metadata__":{},"w":{"dtype":"F16","shape":[2,3]}}' >"$work/corpus/safetensors"
printf 'f\x60\0\0\0\0\0\0\0%096d' 0 >"$work/corpus/frame"
printf 'w1.5 GiB' >"$work/corpus/size"
printf 'w524,288e3' >"$work/corpus/count"
"$work/fuzzer" -seed=1 -runs=30000 -max_len=512 -verbosity=0 -print_funcs=0 -print_final_stats=1 "$@" "$work/corpus"
