#!/usr/bin/env bash
# Unpacks the wheel, and moves its command, library and headers to where an environment has them.
set -euo pipefail
site=$PREFIX/lib/python3.11/site-packages
native=$site/fusecomm/native
"$BUILD_PREFIX/bin/python" -m zipfile -e "$FUSECOMM_WHEEL" "$site"
chmod +x "$native/bin/fusecomm"
ln -sf libfusecomm.so.0 "$native/lib/libfusecomm.so"
cp -a "$native/." "$PREFIX"
rm -r "$native"
mkdir -p "$native"/{bin,include,lib}
for path in bin/fusecomm include/fusecomm{,.h,.hpp} lib/{fusecomm,libfusecomm.so{,.0}}; do
  ln -sr "$PREFIX/$path" "$native/$path"
done
