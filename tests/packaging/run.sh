#!/usr/bin/env bash
# Installs a wheel, an sdist and the git repository outside the checkout, and runs the NumPy-only tests on the
# oldest and newest supported Pythons: the oldest with the lowest dependency versions that are declared.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD
work=$(mktemp -d)
trap 'wait; rm -rf "$work"' EXIT
unset STATEKEEP_NO_SKIPS

.venv/bin/pip install -q build
.venv/bin/python -m build --outdir "$work/dist" >/dev/null
lowest=$(grep -oE '"[a-z0-9_-]+>=[0-9.]+' pyproject.toml | grep -v hatchling | tr -d '"' | sed 's/>=/==/')
testing="pytest pytest-timeout pytest-xdist hypothesis"

install() { "$work/$1/bin/python" -m pip install -q --no-compile "${@:2}"; } # install PYTHON_VERSION WHAT...

check() { # check PYTHON_VERSION WHAT_TO_INSTALL...
  env=$work/$1
  mkdir "$env.folder"
  cd "$env.folder"
  install "$@"
  if "$env/bin/python" -m pip list 2>/dev/null | grep -iE '^(torch|jax|lightning|safetensors|tensorflow)'; then
    echo "A framework was pulled in" >&2
    exit 1
  fi
  "$env/bin/python" -c 'import numpy, statekeep; statekeep.save({"w": numpy.ones(3)}, "state")'
  "$env/bin/statekeep" verify state
}

create() { micromamba create -q -y -p "$work/$1" -c conda-forge "python=$1" pip; }

numpy_tests() { # numpy_tests PYTHON_VERSION WORKERS
  "$work/$1/bin/python" -m pytest -q -n "$2" --dist loadgroup -rfE -p no:cacheprovider \
    tests/snapshot tests/storage tests/native tests/formats tests/objects tests/api tests/cli tests/run/test_steps.py
}

# The installs run side by side. The calls to micromamba do not, since they share its package cache.
create 3.10
(
  check 3.10 "$work"/dist/*.whl $lowest azure-storage-blob # The last is for the tests on Azurite.
  install 3.10 $testing
) &
installs=$!
create 3.13
(
  check 3.13 "$work"/dist/*.tar.gz
  install 3.13 $testing
) &
installs+=" $!"
create 3.12
(check 3.12 "git+file://$root")
for job in $installs; do wait "$job"; done

numpy_tests 3.13 2
numpy_tests 3.10 3 # Only this one has the extras, and so the tests of buckets, which mostly wait.
