#!/usr/bin/env bash
# Runs the GPU tests and a short benchmark, in under 10 minutes. With INSTALLED=1 it uses the
# active environment's python, for a machine that cannot install packages.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
python=python
if [ -z "${INSTALLED:-}" ]; then
  install dev
  python="$venv/bin/python"
fi
cd "$root"
# The tests would all skip, and look as if they had passed.
"$python" -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch sees no GPU.")'
"$python" -m pytest tests/test_gpu.py --numprocesses 4 -rs --quiet
"$python" scripts/benchmark.py --parts sweep probe --work mlp cnn vit_micro
