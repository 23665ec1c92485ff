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

# The system may have the headers of another OpenSSL.
mkdir "$work/include"
ln -s "$packages"/include/openssl "$work/include"

sanitizers=-fsanitize=fuzzer,address,undefined
compile=("${clang[@]}" -std=c++20 -w -gline-tables-only "$sanitizers" -fno-sanitize-recover=all -DNDEBUG_SANITIZER -DHWY_COMPILE_ONLY_STATIC
  -I. -I"$work/include" -idirafter "$packages/include")
"${compile[@]}" -fpch-instantiate-templates -xc++-header third_party/prelude.h -o "$work/prelude.pch"
# shellcheck disable=SC2016
printf '%s\n' tests/fuzz/*.cc tools/input/{encoding,parameters,safetensors,tensor_table,text_rows,values}.cc fusion/plan/plan.cc \
  comm/backend/hierarchical/control_messages.cc comm/queue/tag_matcher.cc comm/bootstrap/{bootstrap,hello}.cc \
  comm/membership/{numbering,job_ids,quorum,roster,secret,witness_link}.cc comm/transport/tcp/{address,receiver}.cc \
  comm/security/{acceptor,framed_socket,key,openssl,tls_stream}.cc comm/memory/host/copy.cc comm/backend/operation.cc comm/progress/*.cc \
  comm/core/{call,layout,task,text}.cc comm/os/{descriptor,interfaces,machine,private_socket,process_handles,socket,status}.cc |
  xargs -P "$(nproc)" -I '{}' sh -c '"$@" -o "$0/$(basename {}).o" -c {}' "$work" "${compile[@]}" -include-pch "$work/prelude.pch"
"${clang[@]}" --driver-mode=g++ "$sanitizers" "$work"/*.o -o "$work/fuzzer" -Wl,-rpath,"$packages/lib" \
  "$packages"/lib/lib{ssl,crypto}.a \
  "$packages"/lib/lib{hwy,absl_{status,statusor,strings,str_format_internal,raw_logging_internal,throw_delegate}}.so

mkdir "$work/corpus"
printf 'ttitle\nname,shape,dtype\n"a ""b""",(3, 4),fp32\nc,7x2,torch.bfloat16\n' >"$work/corpus/table"
printf 's{"__metadata__":{},"w":{"dtype":"F16","shape":[2,3]}}' >"$work/corpus/safetensors"
printf 'f\x60\0\0\0\0\0\0\0%096d' 0 >"$work/corpus/frame"
printf 'a\x16\x03\x01\0\x2f\x01\0\0\x2b\x03\x03%032d\0\0\x02\x13\x01\x01\0\0\0' 0 >"$work/corpus/client_hello"
# A fragment with a control message: each kind of envelope, for id 0 and tag 7.
for kind in 0 1 2 3; do
  printf 'c\0\0\0\0\0\0\0\0\x30\0\0\0\x01\0\0\0%24s%b\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\x40\x9c\0\0\0\0\0\0' '' "\\x0$kind" |
    tr ' ' '\0' >"$work/corpus/envelope$kind"
done
cat "$work/corpus/envelope1" <(tail -c +2 "$work/corpus/envelope3") >"$work/corpus/offer_and_body"
printf 'w1.5 GiB' >"$work/corpus/size"
printf 'w524,288e3' >"$work/corpus/count"
"$work/fuzzer" -seed=1 -runs=30000 -max_len=512 -verbosity=0 -print_funcs=0 -print_final_stats=1 "$@" "$work/corpus"
