#!/usr/bin/env bash
# Installs the project if needed, then passes its arguments to early-late.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
install
exec "$venv/bin/early-late" "$@"
