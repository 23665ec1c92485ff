#!/usr/bin/env bash
# Usage: install.sh BUILD_ENVIRONMENT BINARIES DIR [PYTHON_MODULE...]. Fills DIR with a tree that can be moved.
# After a cross build, FUSECOMM_TARGET_PREFIX has the libraries, and PATH begins with that processor's binutils.
set -euo pipefail
shopt -s extglob nullglob

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
environment=$1
binaries=$2
target=$3
python_modules=("${@:4}")
((${#python_modules[@]} > 0)) || python_modules=("$binaries/python/_C.abi3.so")
libraries=${FUSECOMM_TARGET_PREFIX:-$environment}
private=$target/lib/fusecomm
version=$("$root/packaging/version.sh")

patchelf() { "$environment/bin/patchelf" "$@"; }
# shellcheck source=packaging/bundle.sh
source "$root/packaging/bundle.sh"

ours=()
install_binary() {
  copy_binary "$@"
  ours+=("$2")
}

# Usage: install_module FROM TO PATH_TO_LIB. For what is built on the C ABI alone.
install_module() {
  install_binary "$1" "$2" "\$ORIGIN/$3:\$ORIGIN/$3/fusecomm"
  patchelf --add-needed libfusecomm.so.0 "$2"
}

install_template() {
  mkdir -p "$target/lib/$2"
  sed "s/@VERSION@/$version/" "$root/packaging/$1" >"$target/lib/$2/$1"
}

rm -rf "$private" "$target"/lib/libfusecomm.so*
install_binary "$binaries/tools/fusecomm" "$target/bin/fusecomm" "\$ORIGIN/../lib/fusecomm"
install_binary "$binaries/capi/libfusecomm.so.0" "$target/lib/libfusecomm.so.0" "\$ORIGIN/fusecomm"
ln -s libfusecomm.so.0 "$target/lib/libfusecomm.so"
for module in "${python_modules[@]}" "$binaries/integrations/jax/libfusecomm-jax.so"; do
  install_module "$module" "$private/${module##*/}" ..
done
install_module "$binaries/integrations/mpi/collectives.so" "$private/mpi/libfusecomm_mpi.so" ../..
install -m 755 "$binaries/integrations/mpi/preload.so" "$private/mpi/libfusecomm_mpi_preload.so"
install -m 755 "$binaries/sharp/profiler_plugin.so" "$target/lib/libnccl-profiler-fusecomm.so"

arithmetic=("$private"/fc_gcc_s*)
((${#arithmetic[@]} == 0)) || rename_symbols "${arithmetic[@]}" -- "$private"/fc_hwy*
rename_symbols "$private"/fc_!(gcc_s*) -- "${ours[@]}"
# For machines without a UCX of their own.
if [[ -e $libraries/lib/libucp.so.0 ]]; then
  bundle_ucx
  rename_symbols "$private"/ucx/* "$private"/fc_!(absl_*|crypto*|gcc_s*|hwy*|ssl*|stdc++*) --
fi

mkdir -p "$target/include"
cp -RL "$root/capi/include/." "$target/include"
install_template fusecomm.pc pkgconfig
install_template fusecommConfig.cmake cmake/fusecomm
install_template fusecommConfigVersion.cmake cmake/fusecomm
install -D -m 644 -t "$target/share/doc/fusecomm" "$root"/{CHANGELOG.md,LICENSE,packaging/NOTICE}
# A package's licences are only in the client's cache, which may have been cleaned.
for package in cli11 inja libabseil libhwy libnl libstdcxx nanobind nlohmann_json openssl rdma-core ucx; do
  cached=$(sed -n 's/.*"extracted_package_dir": *"\([^"]*\)".*/\1/p' "$environment/conda-meta/$package"-[0-9]*.json)
  [[ -d $cached/info/licenses ]] || continue
  mkdir -p "$target/share/doc/fusecomm/licenses/$package"
  cp -RLf "$cached/info/licenses/." "$target/share/doc/fusecomm/licenses/$package"
done
