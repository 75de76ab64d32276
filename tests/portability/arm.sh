#!/usr/bin/env bash
# Runs the tests in an AArch64 CPython under qemu, with the real Arm builds of the peers.
# usage: arm.sh PYTHON FOLDER [pytest's arguments]. FOLDER keeps what is downloaded.
set -euo pipefail
host=$(realpath --no-symlinks "$1")
mkdir -p "$2"
home=$(realpath "$2")
shift 2
cd "$(dirname "$0")/../.."
out=$PWD/build/arm
version=$("$host" -c 'import sysconfig; print(sysconfig.get_python_version())')
site=$home/python/lib/python$version/site-packages

if ! command -v qemu-aarch64 >/dev/null || ! command -v aarch64-linux-gnu-g++ >/dev/null; then
  as_root=$([ "$(id -u)" = 0 ] || echo sudo)
  $as_root apt-get update -qq
  $as_root apt-get install -y -qq qemu-user g++-aarch64-linux-gnu libc6-dev-arm64-cross
fi

if ! [ "$home/installed" -nt pyproject.toml ]; then
  rm -rf "$home/python" "$home/root"
  CONDA_OVERRIDE_GLIBC=2.36 "${CONDA:-micromamba}" create -q -y -p "$home/python" --no-pyc \
    --platform linux-aarch64 -c conda-forge "python=$version" libstdcxx
  install=("$host" -m pip install -q --target "$site" --only-binary=:all:)
  install+=(--platform=manylinux{2014,_2_{24,26,27,28,34}}_aarch64)
  "$host" -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' |
    "${install[@]}" -r /dev/stdin pytest pytest-xdist apache-tvm-ffi av cuda-bindings nvidia-cuda-runtime-cu12 \
      'dask[array,distributed]' einops huggingface_hub ncnn onnx onnxruntime polygraphy \
      opencv-python-headless pillow safetensors 'tokenizers>=1' networkx sympy
  # Later versions need CUDA's libraries, and pip would pick this one's requirements as for x86.
  "${install[@]}" --no-deps 'torch<2.11'
  # ptxas is the host's, since qemu does not emulate the programs that a test starts.
  "$host" -m pip install -q --no-deps --target "$home/python/host" nvidia-cuda-nvcc-cu12
  ln -s "$home/python/host/nvidia/cuda_nvcc" "$site/nvidia/cuda_nvcc"
  "$host" -m compileall -qq -j 0 -x site-packages "${site%/*}" || true # some are invalid on purpose

  # qemu looks here first. Without cpuinfo, LLVM sees a generic CPU and ONNX Runtime crashes.
  mkdir -p "$home/root/proc"
  ln -s /usr/aarch64-linux-gnu/lib "$home/root/lib"
  for core in $(seq 0 $(($(nproc --all) - 1))); do
    printf '%s\t: %s\n' processor "$core" \
      Features 'fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp' \
      'CPU implementer' 0x41 'CPU architecture' 8 'CPU variant' 0x4 'CPU part' 0xd0b 'CPU revision' 1
    echo
  done >"$home/root/proc/cpuinfo"
  touch "$home/installed"
fi

rm -rf "$out"
mkdir -p "$out"
cp -R src/ndlayout src/ndlayout.egg-info "$out"
aarch64-linux-gnu-gcc -std=c11 -O2 -pthread -Wall -Wextra -Werror -shared -fPIC \
  -DPy_LIMITED_API=0x030B0000 -DPY_SSIZE_T_CLEAN -I"$home/python/include/python$version" \
  -isystem "$site/numpy/_core/include" csrc/*.c -lm -ldl -o "$out/ndlayout/_core.abi3.so"
"$host" -m compileall -q "$out"

# The Pythons that tests start are emulated as well, since this script is their sys.executable.
emulator="qemu-aarch64 -L $home/root -cpu cortex-a76"
cat >"$out/python" <<END
#!/bin/sh
export PYTHONHOME="$home/python" PYTHONPATH="\${PYTHONPATH:+\$PYTHONPATH:}$out"
exec $emulator -0 "$out/python" "$home/python/bin/python$version" "\$@"
END
chmod +x "$out/python"

# With GLib's own allocator, qemu 7's child can wait for ever if it was forked as a thread ended.
export G_SLICE=always-malloc
export CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++ NDLAYOUT_TEST_EMULATOR=$emulator
"$out/python" -m pytest -q -n auto --maxprocesses 8 -m "not network" \
  -o testpaths="tests build/arm/ndlayout" "$@"
