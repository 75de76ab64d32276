"""The CPU that kernels are compiled for: this one, or the one that NDLAYOUT_CPU names."""

import os
import re
import subprocess
import sys
from functools import cache

import llvmlite.binding as llvm

from ..target import Target

# llvmlite cannot list a named CPU's features, but the code that it makes for one shows them.
# An unknown name aborts inside LLVM, so another process asks.
_PROBE = '''
import sys, llvmlite.binding as llvm
llvm.initialize_native_target(); llvm.initialize_native_asmprinter()
machine = llvm.Target.from_default_triple().create_target_machine(cpu=sys.argv[1])
print(machine.emit_assembly(llvm.parse_assembly("""
define void @f(ptr %p, ptr %q) "min-legal-vector-width"="512" {
  %x = load <64 x i8>, ptr %p
  %sum = add <64 x i8> %x, %x
  store <64 x i8> %sum, ptr %p
  %h = load <8 x half>, ptr %q
  %f = fpext <8 x half> %h to <8 x float>
  store <8 x float> %f, ptr %q
  ret void
}""")))
'''
_EVIDENCE = {"avx512bw": r"vpaddb.*zmm", "avx2": r"vpaddb.*[yz]mm", "f16c": r"vcvtph2ps"}


def target() -> Target:
    return _target(os.environ.get("NDLAYOUT_CPU", ""))


@cache
def _target(cpu: str) -> Target:
    triple = llvm.get_process_triple()
    try:
        host = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # some platforms do not tell
        host = {}
    has = {feature for feature, present in host.items() if present}
    if cpu:
        needs = _features_of(cpu)
        if needs - has:
            raise ValueError(
                f"NDLAYOUT_CPU={cpu!r} needs {', '.join(sorted(needs - has))}, which this "
                f"{llvm.get_host_cpu_name()} lacks; name an older CPU or unset the variable"
            )
        # Whatever else the named CPU has and this one lacks stays off.
        host, has = dict.fromkeys(host.keys() - has, False), needs
    features = ",".join(f"{'-+'[present]}{feature}" for feature, present in sorted(host.items()))
    vector_bytes = 64 if "avx512bw" in has else 32 if "avx2" in has else 16
    return Target(
        triple,
        cpu or llvm.get_host_cpu_name(),
        features,
        vector_bytes,
        masked_itemsizes={64: (1, 2, 4, 8), 32: (4, 8), 16: ()}[vector_bytes],
        converts_half="f16c" in has or triple.startswith(("aarch64", "arm64")),
    )


def _features_of(cpu: str) -> set[str]:
    probe = subprocess.run([sys.executable, "-c", _PROBE, cpu], capture_output=True, text=True)
    if probe.returncode or "not a recognized processor" in probe.stderr:
        raise ValueError(
            f"NDLAYOUT_CPU={cpu!r} is not a CPU that LLVM knows for this architecture; "
            f"use a name such as {llvm.get_host_cpu_name()!r}, or unset the variable"
        )
    return {feature for feature, sign in _EVIDENCE.items() if re.search(sign, probe.stdout)}
