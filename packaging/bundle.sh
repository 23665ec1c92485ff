# shellcheck shell=bash
# Copies the libraries that fusecomm needs into its tree, under names of our own, so that the loader
# never takes a host program's Abseil, OpenSSL or C++ runtime for ours, or ours for its.
# The caller sets $libraries, the environment that has them, and $private, the folder for the copies.
: "${libraries:?}" "${private:?}"

name_of_copy() { echo "fc_${1#lib}"; }

# Usage: rename_in_place FILE SED_SCRIPT. The names in the dynamic string table must keep their lengths.
# patchelf cannot rename symbol versions, and on aarch64 it adds 64 KiB for each other change.
rename_in_place() {
  local offset size
  read -r offset size < <(readelf -SW "$1" | sed -n 's/.* \.dynstr  *STRTAB  *[^ ]* \([^ ]*\) \([^ ]*\) .*/0x\1 0x\2/p')
  dd if="$1" iflag=skip_bytes,count_bytes skip=$((offset)) count=$((size)) bs=1M status=none |
    LC_ALL=C sed -z "$2" | dd of="$1" oflag=seek_bytes seek=$((offset)) conv=notrunc bs=1M status=none
}

# Usage: copy_binary FROM TO RPATH [SONAME]. Also bundles all that it needs, except glibc and the unwinder.
copy_binary() {
  # auditwheel and rpm would take the symbol versions of our C++ runtime for demands on the system's.
  local file=$2 name renames='s/^GLIBCXX_/FUSECXX_/; s/^CXXABI_/FUSABI_/'
  # A process must have one unwinder. Highway throws nothing, but needs a new libgcc's arithmetic.
  local shared=libgcc_s.so.1
  [[ ${file##*/} == fc_@(hwy|gcc_s)* ]] && shared='' renames+='; s/^GCC_/FUS_/'
  (($# > 3)) && renames+="; s/^$4\$/$(name_of_copy "$4")/"
  mkdir -p "${file%/*}"
  rm -f "$file" # A running program may have it mapped.
  strip -o "$file" "$1"
  chmod 755 "$file"
  for name in $(patchelf --print-needed "$file"); do
    [[ $name != "$shared" && (-e $libraries/lib/$name || -e $libraries/lib/ucx/$name) ]] || continue
    renames+="; s/^$name\$/$(name_of_copy "$name")/"
    bundle "$name"
  done
  rename_in_place "$file" "$renames"
  patchelf --set-rpath "$3" "$file"
}

# Usage: bundle SONAME [FILE]
bundle() {
  local copy file=${2:-$libraries/lib/$1}
  copy=$private/$(name_of_copy "$1")
  [[ -e $file ]] || file=$libraries/lib/ucx/$1
  [[ -e $copy ]] || copy_binary "$file" "$copy" "\$ORIGIN" "$1"
}

# UCX, its modules for RDMA, and rdma-core with its drivers, so that a device works with nothing else
# installed. UCX loads modules from ucx/ beside itself, and a driver registers when it is loaded.
bundle_ucx() {
  local module driver file drivers=()
  bundle libucp.so.0
  for module in libuct_ib_{mlx5,efa}.so.0; do
    copy_binary "$libraries/lib/ucx/$module" "$private/ucx/$module" "\$ORIGIN/.." "$module"
  done
  for driver in bnxt_re efa erdma hfi1verbs hns ionic irdma mana mlx4 mlx5 qedr rxe vmw_pvrdma; do
    file=$(realpath "$libraries/lib/libibverbs/lib$driver"-rdmav*.so)
    driver=$(patchelf --print-soname "$file")
    driver=${driver:-${file##*/}}
    bundle "$driver" "$file"
    drivers+=(--add-needed "$(name_of_copy "$driver")")
  done
  # Those two need the main module under its private name, so under UCX's name is a file that loads it.
  "${CC:-cc}" -shared -x c /dev/null -Wl,-rpath,"\$ORIGIN/.." -o "$private/ucx/libuct_ib.so.0"
  patchelf "${drivers[@]}" --add-needed "$(name_of_copy libuct_ib.so.0)" "$private/ucx/libuct_ib.so.0"
}

# Usage: rename_symbols LIBRARY... -- USER... Puts "fusecomm_" before every symbol that the libraries
# define, in them and in their users. UCX finds a module's initialiser by its name.
rename_symbols() {
  local file defining=() symbols=$private/symbols
  for file; do
    [[ $file == -- ]] && break
    defining+=("$file")
  done
  # Abseil also has weak references that only a host program's Abseil could satisfy.
  nm -DP --without-symbol-versions "${defining[@]}" |
    awk '($2 ~ /^[TDBRVWui]$/ || $2 == "w" && $1 ~ /absl/) && $1 !~ /^(_init|_fini|ucs_module_global_init)$/ { print $1, "fusecomm_" $1 }' |
    sort -u >"$symbols"
  for file; do
    [[ $file == -- ]] || patchelf --rename-dynamic-symbols "$symbols" "$file"
  done
  rm "$symbols"
}
