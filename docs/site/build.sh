#!/usr/bin/env bash
# Builds the manual and its reference as a site in the folder $1.
# Fails on a broken link or anchor, and on anything public that has no description.
set -euo pipefail

if (($# > 1)); then
  echo "dev: docs takes at most one directory" >&2
  exit 2
fi
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
site=$(realpath -m "${1:-$root/site}")
cd "$root"
# shellcheck source=third_party/env/environment.sh
source third_party/env/environment.sh
tools=$(prepare_environment docs)/bin

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export DOXYGEN_XML=$work/xml PYTHONPATH=$root/docs/site PYTHONDONTWRITEBYTECODE=1
"$tools/doxygen" docs/site/Doxyfile
"$tools/python" docs/site/collect_pages.py "$work/pages"
"$tools/python" -m sphinx --quiet --fail-on-warning --conf-dir docs/site \
  --doctree-dir "$work/doctrees" "$work/pages" "$site"
echo "The manual is at $site/index.html"
