#!/usr/bin/env bash
# Runs pytest in the Python environment that ./dev prepares. Nothing leaves the loopback interface.
set -euo pipefail
export UCX_NET_DEVICES=lo GLOO_SOCKET_IFNAME=lo PYTHONDONTWRITEBYTECODE=1
export PYTHONPATH=$PWD/tests/support
exec "$TORCH_PREFIX/bin/python" -m pytest -q -rs -p no:cacheprovider --basetemp "$TEST_TMPDIR/pytest" \
  --junitxml "$XML_OUTPUT_FILE" "$@"
