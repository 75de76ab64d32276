"""The CPU that kernels are compiled for: this one, NDLAYOUT_CPU, or that of an export."""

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
llvm.initialize_all_targets(); llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple(sys.argv[1]).create_target_machine(cpu=sys.argv[2])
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
        needs = _features_of(triple, cpu, "NDLAYOUT_CPU")
        if needs - has:
            raise ValueError(
                f"NDLAYOUT_CPU={cpu!r} needs {', '.join(sorted(needs - has))}, which this "
                f"{llvm.get_host_cpu_name()} lacks; name an older CPU or unset the variable"
            )
        # Whatever else the named CPU has and this one lacks stays off.
        host, has = dict.fromkeys(host.keys() - has, False), needs
    features = ",".join(f"{'-+'[present]}{feature}" for feature, present in sorted(host.items()))
    return _with_features(triple, cpu or llvm.get_host_cpu_name(), features, has)


def named_target(triple: str | None, cpu: str | None) -> Target:
    """For code that will run elsewhere. By default its CPU is an old one of that architecture."""
    triple = llvm.get_process_triple() if triple is None else triple
    if not re.fullmatch(r"(x86_64|aarch64|arm64)(-[\w.]+)*", triple, re.ASCII) or "32" in triple:
        raise ValueError(
            f"target={triple!r} is not a triple of 64-bit x86 or Arm, such as "
            "'aarch64-linux-gnu' or 'x86_64-linux-gnu'"
        )
    # LLVM reads the second part as a vendor, and would then not know the system.
    triple = re.sub(
        r"^(\w+)(-linux.*|-none-elf)?$", lambda m: f"{m[1]}-unknown{m[2] or '-linux-gnu'}", triple
    )
    cpu = cpu or ("x86-64-v2" if triple.startswith("x86") else "generic")
    return _with_features(triple, cpu, "", _features_of(triple, cpu, "cpu"))


def _with_features(triple: str, cpu: str, features: str, has: set[str]) -> Target:
    vector_bytes = 64 if "avx512bw" in has else 32 if "avx2" in has else 16
    return Target(
        triple,
        cpu,
        features,
        vector_bytes,
        masked_itemsizes={64: (1, 2, 4, 8), 32: (4, 8), 16: ()}[vector_bytes],
        converts_half="f16c" in has or triple.startswith(("aarch64", "arm64")),
    )


@cache
def _features_of(triple: str, cpu: str, setting: str) -> set[str]:
    command = [sys.executable, "-c", _PROBE, triple, cpu]
    probe = subprocess.run(command, capture_output=True, text=True)
    if probe.returncode or "not a recognized processor" in probe.stderr or cpu == "help":
        example = "haswell" if triple.startswith("x86") else "cortex-a76"
        raise ValueError(
            f"{setting}={cpu!r} is not a CPU that LLVM knows for {triple}; "
            f"use a name such as {example!r}, or leave it out"
        )
    return {feature for feature, sign in _EVIDENCE.items() if re.search(sign, probe.stdout)}
