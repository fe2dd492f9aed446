#!/usr/bin/env bash
# Builds one small environment under .envs/ for each framework named; they cannot share one.
# Old Pythons and Caffe come from conda-forge, through micromamba.
set -euo pipefail
cd "$(dirname "$0")/../.."

OURS="ml_dtypes!=0.7.0 msgspec xxhash zstandard" # For the environments that also run statekeep itself.

conda() { micromamba create -q -y -p "$PWD/$env" -c conda-forge "$@"; }
pip() { "$env/bin/python" -m pip install -q --no-compile "$@"; }

create() {
  case $1 in
    mindspore | chainer | opencv | tensorflow) conda python=3.11 pip ;;
    deepspeed) mkdir -p "$env" ;; # It holds only packages, which use .venv's PyTorch.
    dragon) conda python=3.8 pip ;;
    singa) conda python=3.6 pip ;;
    caffe) conda python=3.6 caffe ;;
    *) echo "No recipe for $1" >&2; exit 2 ;;
  esac
}

fill() {
  case $1 in
    mindspore)
      pip mindspore==2.10.0 "numpy<2" cryptography $OURS ;;
    chainer)
      pip "setuptools<70" wheel "numpy<2" h5py $OURS
      pip --no-build-isolation chainer==7.8.1 ;;
    dragon)
      pip seeta-dragon==0.3.0 packaging "numpy<1.24" "protobuf<3.21" ;;
    singa)
      pip pip==21.3.1
      pip singa==3.0.0.dev1 ;;
    tensorflow)
      pip tensorflow-cpu==2.22.1 keras==3.16.0 ;;
    deepspeed)
      .venv/bin/pip install -q --no-deps --no-build-isolation --target "$env" deepspeed==0.20.4 einops hjson ninja py-cpuinfo ;;
    opencv)
      pip opencv-python-headless==4.10.0.84 ;;
    caffe)
      # The package is linked to OpenCV 4.2, and the solver installs 4.5.
      for part in core imgproc imgcodecs; do
        ln -sf "libopencv_$part.so.4.5" "$env/lib/libopencv_$part.so.4.2"
      done ;;
  esac
  touch "$env/.ready"
}

# The environments are filled side by side. The calls to micromamba take turns, since they share its package cache.
trap wait EXIT
filling=
for name in "$@"; do
  env=.envs/$name
  [ -e "$env/.ready" ] && continue
  echo "Building $env"
  rm -rf "$env"
  create "$name"
  fill "$name" &
  filling+=" $!"
done
for job in $filling; do wait "$job"; done
