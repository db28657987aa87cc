#!/usr/bin/env bash
# Installs the development tools if needed, then lints, type-checks and tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
install dev
cd "$root"
"$venv/bin/ruff" check .
"$venv/bin/ruff" format --check .
"$venv/bin/lint-imports" --no-cache --no-logo
"$venv/bin/mypy" &  # it takes a minute, on one core
types=$!
"$venv/bin/pytest" --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
wait "$types"
