#!/usr/bin/env bash
# Usage: install.sh BUILD_ENVIRONMENT BINARIES DIR [PYTHON_MODULE]. Fills DIR with a tree that can be moved.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
environment=$1
binaries=$2
target=$3
python_module=${4:-_C.abi3.so}
private=$target/lib/fusecomm
version=$(sed -n 's/^#define FUSECOMM_VERSION "\(.*\)"/\1/p' "$root/capi/include/fusecomm/types.h")

patchelf() { "$environment/bin/patchelf" "$@"; }

# Copies what $1 needs from the build environment, under names of our own, so that the loader never
# takes a host program's Abseil for ours or ours for its. The C++ runtime stays the system's.
bundle_dependencies() {
  local file=$1 needed changes=()
  for needed in $(patchelf --print-needed "$file"); do
    [[ $needed =~ ^lib(absl_|hwy|icu|uc[mst]\.|uct_ib|ibverbs|mlx5|efa|nl-) ]] || continue
    changes+=(--replace-needed "$needed" "$(name_of_copy "$needed")")
    bundle "$needed"
  done
  ((${#changes[@]} == 0)) || patchelf "${changes[@]}" "$file"
}

name_of_copy() { echo "libfusecomm_${1#lib}"; }

# Usage: bundle SONAME [FILE]
bundle() {
  local copy file=${2:-$environment/lib/$1}
  copy=$private/$(name_of_copy "$1")
  [[ -e $copy ]] && return
  [[ -e $file ]] || file=$environment/lib/ucx/$1
  install -m 755 "$file" "$copy"
  patchelf --set-soname "${copy##*/}" "$copy"
  patchelf --set-rpath "\$ORIGIN:\$ORIGIN/.." "$copy"
  bundle_dependencies "$copy"
}

# UCX's modules for RDMA, with rdma-core and its drivers, so that a device works with nothing else
# installed. UCX loads modules from ucx/ beside itself, and a driver registers when it is loaded.
bundle_rdma() {
  local module driver file modules=(libuct_ib{,_mlx5,_efa}.so.0) drivers=()
  mkdir -p "$private/ucx"
  for module in "${modules[@]}"; do bundle "$module"; done
  for module in "${modules[@]}"; do mv "$private/$(name_of_copy "$module")" "$private/ucx/$module"; done
  for driver in bnxt_re efa erdma hfi1verbs hns ionic irdma mana mlx4 mlx5 qedr rxe vmw_pvrdma; do
    file=$(realpath "$environment/lib/libibverbs/lib$driver"-rdmav*.so)
    driver=$(patchelf --print-soname "$file")
    driver=${driver:-${file##*/}}
    bundle "$driver" "$file"
    drivers+=(--add-needed "$(name_of_copy "$driver")")
  done
  patchelf "${drivers[@]}" "$private/ucx/libuct_ib.so.0"
}

# A host program may have its own UCX, rdma-core or libnl, or just a name of theirs, such as
# ini_parse. Halves of the two must not meet. UCX finds a module's initialiser by its name.
rename_network_symbols() {
  local file symbols=$private/symbols libraries=("$private"/ucx/*)
  for file in "$private"/libfusecomm_*; do
    [[ ${file##*/} =~ ^libfusecomm_(absl_|hwy|icu) ]] || libraries+=("$file")
  done
  nm -D --defined-only --without-symbol-versions "${libraries[@]}" |
    awk '$2 ~ /^[TDBR]$/ && $3 !~ /^(_init|_fini|ucs_module_global_init)$/ { print $3, "fusecomm_" $3 }' |
    sort -u >"$symbols"
  for file in "${libraries[@]}"; do patchelf --rename-dynamic-symbols "$symbols" "$file"; done
  rm "$symbols"
}

# The loader puts what the library needs in the host program's global scope, where Abseil and
# Highway would stand in for the host's own, or the host's for them.
rename_bundled_symbols() {
  local file symbols=$private/symbols libraries=("$private"/libfusecomm_{absl_,hwy}*)
  nm -Dj --without-symbol-versions "${libraries[@]}" |
    awk '/absl|Absl|hwy/ && !/:$/ { print $1, "fusecomm_" $1 }' | sort -u >"$symbols"
  for file in "${libraries[@]}" "$@"; do patchelf --rename-dynamic-symbols "$symbols" "$file"; done
  rm "$symbols"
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
rm -rf "$private"/libfusecomm_* "$private"/_C.* "$private/ucx"
install_binary tools/fusecomm bin/fusecomm
install_binary capi/libfusecomm.so.0 "lib/libfusecomm.so.$version"
rename_bundled_symbols "$target/bin/fusecomm" "$target/lib/libfusecomm.so.$version"
install -m 755 "$binaries/sharp/profiler_plugin.so" "$target/lib/libnccl-profiler-fusecomm.so"
for module in "python/$python_module" integrations/jax/libfusecomm-jax.so; do
  install -m 755 "$binaries/$module" "$private"
  patchelf --add-needed libfusecomm.so.0 "$private/${module##*/}"
  patchelf --set-rpath "\$ORIGIN/.." "$private/${module##*/}"
done
install -D -m 755 "$binaries/integrations/mpi/preload.so" "$private/mpi/libfusecomm_mpi_preload.so"
install -m 755 "$binaries/integrations/mpi/collectives.so" "$private/mpi/libfusecomm_mpi.so"
patchelf --add-needed libfusecomm.so.0 "$private/mpi/libfusecomm_mpi.so"
patchelf --set-rpath "\$ORIGIN/../.." "$private/mpi/libfusecomm_mpi.so"
bundle libucp.so.0 # For machines without a UCX of their own.
bundle_rdma
rename_network_symbols
ln -sf "libfusecomm.so.$version" "$target/lib/libfusecomm.so.0"
ln -sf libfusecomm.so.0 "$target/lib/libfusecomm.so"
cp -RL "$root/capi/include/." "$target/include"
install_template fusecomm.pc pkgconfig
install_template fusecommConfig.cmake cmake/fusecomm
install_template fusecommConfigVersion.cmake cmake/fusecomm
install -D -m 644 -t "$target/share/doc/fusecomm" "$root/LICENSE" "$root/packaging/NOTICE"
# A package's licences are only in the client's cache, which may have been cleaned.
for package in cli11 icu inja libabseil libhwy libnl libopenssl-static nanobind nlohmann_json rdma-core ucx; do
  cached=$(sed -n 's/.*"extracted_package_dir": *"\([^"]*\)".*/\1/p' "$environment/conda-meta/$package"-*.json)
  [[ -d $cached/info/licenses ]] || continue
  mkdir -p "$target/share/doc/fusecomm/licenses/$package"
  cp -RLf "$cached/info/licenses/." "$target/share/doc/fusecomm/licenses/$package"
done
