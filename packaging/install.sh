#!/usr/bin/env bash
# Usage: install.sh BUILD_ENVIRONMENT BINARIES DIR. Fills DIR with a tree that can be moved.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
environment=$1
binaries=$2
target=$3
private=$target/lib/fusecomm
version=$(sed -n 's/^#define FUSECOMM_VERSION "\(.*\)"/\1/p' "$root/capi/include/fusecomm/types.h")

patchelf() { "$environment/bin/patchelf" "$@"; }

# Copies what $1 needs from the build environment, under names of our own, so that the loader never
# takes a host program's Abseil for ours or ours for its. The C++ runtime stays the system's.
bundle_dependencies() {
  local file=$1 needed
  for needed in $(patchelf --print-needed "$file"); do
    [[ $needed =~ ^lib(absl_|hwy|icu|sodium|uc[mst]\.) ]] || continue
    patchelf --replace-needed "$needed" "libfusecomm_${needed#lib}" "$file"
    bundle "$needed"
  done
}

bundle() {
  local copy=libfusecomm_${1#lib}
  [[ -e $private/$copy ]] && return
  install -m 755 "$environment/lib/$1" "$private/$copy"
  patchelf --set-soname "$copy" "$private/$copy"
  patchelf --set-rpath "\$ORIGIN" "$private/$copy"
  bundle_dependencies "$private/$copy"
}

install_binary() {
  install -D -m 755 "$binaries/$1" "$target/$2"
  patchelf --set-rpath "\$ORIGIN/../lib/fusecomm" "$target/$2"
  bundle_dependencies "$target/$2"
}

install_template() {
  mkdir -p "$target/lib/$2"
  sed "s/@VERSION@/$version/" "$root/packaging/$1" >"$target/lib/$2/$1"
}

mkdir -p "$private" "$target/include"
rm -f "$private"/libfusecomm_*
install_binary tools/fusecomm bin/fusecomm
install_binary capi/libfusecomm.so.0 "lib/libfusecomm.so.$version"
install -m 755 "$binaries/sharp/profiler_plugin.so" "$target/lib/libnccl-profiler-fusecomm.so"
install -m 755 "$binaries/python/_direct.abi3.so" "$private"
patchelf --add-needed libfusecomm.so.0 "$private/_direct.abi3.so"
# For machines without a UCX of their own. It has TCP and shared memory, but no drivers for RDMA.
bundle libucp.so.0
ln -sf "libfusecomm.so.$version" "$target/lib/libfusecomm.so.0"
ln -sf libfusecomm.so.0 "$target/lib/libfusecomm.so"
cp -RL "$root/capi/include/." "$target/include"
install_template fusecomm.pc pkgconfig
install_template fusecommConfig.cmake cmake/fusecomm
install_template fusecommConfigVersion.cmake cmake/fusecomm
install -D -m 644 -t "$target/share/doc/fusecomm" "$root/LICENSE" "$root/packaging/NOTICE"
# A package's licences are only in the client's cache, which may have been cleaned.
for package in cli11 icu inja libabseil libhwy libsodium nlohmann_json ucx; do
  cached=$(sed -n 's/.*"extracted_package_dir": *"\([^"]*\)".*/\1/p' "$environment/conda-meta/$package"-*.json)
  [[ -d $cached/info/licenses ]] || continue
  mkdir -p "$target/share/doc/fusecomm/licenses/$package"
  cp -RLf "$cached/info/licenses/." "$target/share/doc/fusecomm/licenses/$package"
done
