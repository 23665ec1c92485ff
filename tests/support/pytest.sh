#!/usr/bin/env bash
# Installs fusecomm as a user would, and runs pytest on that. Nothing leaves the loopback interface.
set -euo pipefail
site=$TEST_TMPDIR/site
mkdir -p "$site"
cp -RL python/fusecomm python/_fusecomm_autoload.py "$site"
packaging/announce.sh "$site"
packaging/install.sh "$BUILD_PREFIX" . "$site/fusecomm/native"

export PATH=$site/fusecomm/native/bin:$PATH:/usr/sbin PYTHONPATH=$site:$PWD:$PWD/tests/support
export UCX_NET_DEVICES=lo GLOO_SOCKET_IFNAME=lo
export HOME=$TEST_TMPDIR OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE=1
exec "$TORCH_PREFIX/bin/python" -m pytest -q -rs -p no:cacheprovider --basetemp "$TEST_TMPDIR/pytest" \
  --durations 5 --junitxml "$XML_OUTPUT_FILE" "$@"
