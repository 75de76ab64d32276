#!/usr/bin/env bash
# Runs the pool stress and the tests under the sanitizers, on a copy of the package.
# usage: sanitize.sh PYTHON [pytest's arguments]. Needs Linux and GCC.
set -euo pipefail
python=$(realpath --no-symlinks "$1")
shift
cd "$(dirname "$0")/../.."
out=$PWD/build/sanitize
rm -rf "$out"
mkdir -p "$out/bin"

compile() { gcc -std=c11 -O1 -g -pthread -fno-omit-frame-pointer -Wall -Wextra -Werror "$@"; }
address=(-fsanitize=address,undefined -fno-sanitize-recover=all -DNDLAYOUT_ASAN)
stress=(-Icsrc tests/safety/pool_stress.c csrc/workers.c csrc/platform.c -lm -ldl -o "$out/stress")

# These runtimes cannot cope with the widest address randomisation of recent kernels.
fixed=(setarch --addr-no-randomize)
"${fixed[@]}" true 2>/dev/null || fixed=()

compile "${address[@]}" "${stress[@]}"
ASAN_OPTIONS=detect_stack_use_after_return=1:detect_leaks=0 "${fixed[@]}" "$out/stress"
compile -fsanitize=thread -DSTRESS_WITHOUT_FORK "${stress[@]}"
TSAN_OPTIONS=halt_on_error=1 "${fixed[@]}" "$out/stress"

cp -R src/ndlayout "$out"
rm -f "$out"/ndlayout/*.so
compile "${address[@]}" -shared -fPIC -DPy_LIMITED_API=0x030B0000 -DPY_SSIZE_T_CLEAN \
  -I"$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
  -isystem "$("$python" -c 'import numpy; print(numpy.get_include())')" \
  csrc/*.c -lm -ldl -o "$out/ndlayout/_core.abi3.so"

# The C++ runtime must be there first too, or the peers' exceptions cannot be thrown.
# Python and the peers leave memory to the exit on purpose, so leaks are not looked for.
cat >"$out/bin/python" <<END
#!/bin/sh
export LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)"
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=4
export UBSAN_OPTIONS=print_stacktrace=1 PYTHONMALLOC=malloc PYTHONPATH="\${PYTHONPATH:+\$PYTHONPATH:}$out"
exec "$python" "\$@"
END
cat >"$out/bin/ndlayout" <<END
#!/bin/sh
exec "$out/bin/python" "$(dirname "$python")/ndlayout" "\$@"
END
chmod +x "$out"/bin/*
# The Pythons that tests start are sanitized as well; their compilers and emulators are not.
cat >"$out/sitecustomize.py" <<END
import os, sys
os.environ.pop("LD_PRELOAD", None)
sys.executable = "$out/bin/python"
END

# Only Python's streams are captured, so that a sanitizer's last words are seen.
# The tests for leaks watch resident memory, which grows while freed blocks are in quarantine.
"${fixed[@]}" "$out/bin/python" -m pytest -q --capture=sys -m "not network" -k "not leak" \
  -o testpaths="tests build/sanitize/ndlayout" "$@"
