#!/usr/bin/env bash
# Builds the Windows wheel with MinGW, and tests it in a Windows CPython under Wine.
# usage: windows.sh PYTHON FOLDER [pytest's arguments]. Needs Debian or Ubuntu, and micromamba.
# With CLANG=clang-19, say, clang_cl.sh builds the core that is tested.
set -euo pipefail
python=$(realpath --no-symlinks "$1")
home=$(realpath --canonicalize-missing "$2")
shift 2
cd "$(dirname "$0")/../.."
site=$home/python/Lib/site-packages
gcc=x86_64-w64-mingw32-gcc

if ! command -v wine >/dev/null || ! command -v $gcc >/dev/null; then
  as_root=$([ "$(id -u)" = 0 ] || echo sudo)
  $as_root apt-get update -qq
  $as_root apt-get install -y -qq --no-install-recommends wine wine64 gcc-mingw-w64-x86-64-win32
fi

# Microsoft's C and C++ runtimes come with this Python. With Wine's own, NumPy aborts, and each
# exception of PyTorch's writes to freed memory, so that a later test crashes now and then.
microsofts=ucrtbase,vcruntime140,vcruntime140_1,msvcp140
export WINEDLLOVERRIDES="mscoree=;mshtml=;$microsofts=n,b;winedbg.exe=d" WINEDEBUG=-all
export WINEPREFIX=$home/wine WINEPATH="$home/python;$home/python/Library/bin;$home/python/Scripts"
export LC_ALL=C.UTF-8 # or Wine cannot spell every file name
export KMP_AFFINITY=disabled # or PyTorch's OpenMP asks for NUMA nodes, which Wine lacks
unset DISPLAY PYTHONPATH
# Python dies there unless its streams are pipes or a terminal.
windows() { true | wine "$home/python/python.exe" "$@" 2>&1 | cat; }
trap 'wineserver --kill || true' EXIT

if [ ! "$home/.installed" -nt pyproject.toml ]; then
  rm -rf "$home"
  "${CONDA:-micromamba}" create -q -y -p "$home/python" --platform win-64 -c conda-forge python=3.11
  rm -rf "$home/python/lib" # pip, laid out as for Linux
  # pip reads markers as Linux does: it would miss colorama and tzdata, and give PyTorch CUDA.
  "$python" -c 'import tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
print(*project["dependencies"], *project["optional-dependencies"]["test-wheel"], sep="\n")' >"$home/needs"
  install=("$python" -m pip install -q --no-warn-conflicts --no-compile --target "$site")
  install+=(--platform win_amd64 --python-version 3.11 --only-binary=:all:)
  "${install[@]}" -r <(grep -v ^torch "$home/needs") pip colorama tzdata networkx sympy
  "${install[@]}" -r <(grep ^torch "$home/needs") --no-deps
  wine winecfg -v win10 2>&1 | cat
  # Rust's libraries, such as safetensors, get random bytes from a DLL that Wine 8 lacks.
  printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$home/random.def"
  $gcc -shared "$home/random.def" -o "$home/python/bcryptprimitives.dll"
  touch "$home/.installed"
fi

# Python keeps its environment in the Universal C runtime, and Debian's MinGW links the older one.
$gcc -dumpspecs | sed 's/-lmsvcrt/-lucrt/g' >"$home/ucrt.specs"
printf '[%s]\nplat_name = win-amd64\n' build_ext bdist_wheel >"$home/cross.cfg"
rm -rf "$home/source" "$home"/*.whl
mkdir "$home/source"
cp -R pyproject.toml setup.py README.md LICENSE csrc src "$home/source"
find "$home/source" \( -name '*.so' -o -name '*.egg-info' \) -prune -exec rm -r {} +
CC="$gcc -specs=$home/ucrt.specs" LDSHARED="$gcc -specs=$home/ucrt.specs -shared" \
  CFLAGS="-O2 -Werror -D_UCRT -DMS_WIN64 -I$home/python/include -I$site/numpy/_core/include" \
  LDFLAGS="$home/python/python3.dll" DIST_EXTRA_CONFIG=$home/cross.cfg \
  "$python" -m pip wheel -q --no-deps --wheel-dir "$home" "$home/source"
windows -m pip install -q --no-index --no-deps --force-reinstall "$home"/ndlayout-*-abi3-win_amd64.whl
[ -z "${CLANG:-}" ] || tests/portability/clang_cl.sh "$CLANG" "$home"

windows tests/portability/smoke.py
# Wine's programs cannot wait for Linux's, so the tests that compile C are skipped. This stands in.
windows tests/portability/exported.py export "$home"
$gcc -specs="$home/ucrt.specs" -shared "$home/maths.o" -Wl,--defsym=__chkstk=___chkstk_ms \
  -o "$home/maths.dll"
windows tests/portability/exported.py call "$home"
windows -m pytest -q -p no:cacheprovider -o testpaths=tests -m "not network" -n auto --maxprocesses 8 "$@"
