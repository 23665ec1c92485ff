#!/usr/bin/env bash
# Usage: announce.sh DIR. Gives a copy of the package in DIR the entry points that pip would install.
set -euo pipefail
folder=$1/fusecomm.egg-info
entry_points=$(dirname "${BASH_SOURCE[0]}")/../python/entry_points.txt
cmp -s "$entry_points" "$folder/entry_points.txt" && exit
mkdir -p "$folder"
printf 'Metadata-Version: 2.1\nName: fusecomm\nVersion: 0\n' >"$folder/PKG-INFO"
cp "$entry_points" "$folder"
