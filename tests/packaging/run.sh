#!/usr/bin/env bash
# Installs a wheel, an sdist and the git repository outside the checkout, and runs the NumPy-only tests on the
# oldest and newest supported Pythons: the oldest with the lowest dependency versions that are declared.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset STATEKEEP_NO_SKIPS

.venv/bin/pip install -q build
.venv/bin/python -m build --outdir "$work/dist" >/dev/null
lowest=$(grep -oE '"[a-z0-9_]+>=[0-9.]+' pyproject.toml | grep -v hatchling | tr -d '"' | sed 's/>=/==/')

check() { # check PYTHON_VERSION WHAT_TO_INSTALL...
  env=$(mktemp -u -p "$work")
  micromamba create -q -y -p "$env" -c conda-forge "python=$1" pip
  shift
  (
    cd "$work"
    "$env/bin/python" -m pip install -q "$@"
    if "$env/bin/python" -m pip list 2>/dev/null | grep -iE '^(torch|jax|lightning|safetensors|tensorflow)'; then
      echo "A framework was pulled in" >&2
      exit 1
    fi
    "$env/bin/python" -c 'import numpy, statekeep; statekeep.save({"w": numpy.ones(3)}, "state")'
    "$env/bin/statekeep" verify state
  )
}

numpy_tests() {
  "$env/bin/python" -m pip install -q pytest pytest-timeout pytest-xdist hypothesis
  "$env/bin/python" -m pytest -q -n 2 --dist loadgroup -rfE -p no:cacheprovider \
    tests/snapshot tests/storage tests/native tests/formats tests/objects tests/api tests/cli tests/run/test_steps.py
}

check 3.12 "git+file://$root"
check 3.13 "$work"/dist/*.tar.gz
numpy_tests
check 3.10 "$work"/dist/*.whl $lowest azure-storage-blob # The last is for the tests on Azurite.
numpy_tests
