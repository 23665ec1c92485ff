#!/usr/bin/env bash
# Prints fusecomm's version, which the C header holds.
sed -n 's/^#define FUSECOMM_VERSION "\([^"]*\)".*/\1/p' "$(dirname "${BASH_SOURCE[0]}")/../capi/include/fusecomm/types.h"
