"""What LLVM knows of a CPU: this one, or one that is named."""

import re
import subprocess
import sys
from functools import cache
from typing import Any

from .._platform import ABORT_QUIETLY, cache_sizes, kernel_triple
from .binding import llvm
from .target import Costs, Memory, Target

# llvmlite cannot list a named CPU's features, but LLVM inlines a function only into one that has
# all of its features. An unknown name aborts inside LLVM, so another process asks.
_PROBE = '''
import sys, llvmlite.binding as llvm
triple, cpu, *features = sys.argv[1:]
llvm.initialize_all_targets()
machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu)
module = llvm.parse_assembly(f'target triple = "{triple}"' + "".join(f"""
define void @"needs {feature}"(ptr %p) "target-features"="+{feature}" {{
  store volatile i8 0, ptr %p
  ret void
}}
define void @"{feature}"(ptr %p) {{
  call void @"needs {feature}"(ptr %p)
  ret void
}}""" for feature in features))
builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
builder.getModulePassManager().run(module, builder)
print(*(feature for feature in features if "call" not in str(module.get_function(feature))))
'''
# The features that code for arithmetic may use. Virtual machines often hide the others.
_ARITHMETIC = re.compile(r"avx|s?sse|sve|fma|f16c|xop|gfni|bmi|tbm|lzcnt|popcnt|movbe|egpr|dotprod")
_PLANNED_FOR = ("avx2", "avx512bw", "f16c", "avx512vnni", "avxvnni", "ssse3")
# What timings have shown, and no system tells. Skylake's servers copy a run faster through the
# cache. Zen's shared cache is a fast one, but its prefetcher loses track of many streams. Zen 4's
# first cache can wait for too few lines at once.
_MEASURED: dict[str, dict[str, Any]] = {
    "skylake-avx512|cascadelake|cooperlake": {"streams_well": False, "buffers_well": False},
    "icelake-server": {"interleaves_pages": True},
    "znver.*": {"cached_bytes": 12 << 20, "near_bytes": 9 << 20, "follows_streams": False},
    "znver4": {"prefetch_level": 2, "buffers_well": False},
    "apple-.*": {"line": 128, "first_cache": 128 << 10},  # from Apple's documents
    "a64fx": {"line": 256},
}
_IN_ORDER = "cortex-a53", "cortex-a55"


def host_target(cpu: str) -> Target:
    """For kernels that run here: this CPU, or an older one by its name."""
    triple = llvm.get_process_triple()
    try:
        host = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # some platforms do not tell
        host = {}
    has = {feature for feature, present in host.items() if present}
    if cpu:
        needs = _features_of(triple, cpu, "NDLAYOUT_CPU", *filter(_ARITHMETIC.match, host))
        if needs - has:
            raise ValueError(
                f"NDLAYOUT_CPU={cpu!r} needs {', '.join(sorted(needs - has))}, which this "
                f"{llvm.get_host_cpu_name()} lacks; name an older CPU or unset the variable"
            )
        # Whatever else the named CPU has and this one lacks stays off.
        host, has = dict.fromkeys(host.keys() - has, False), needs
    features = ",".join(f"{'-+'[present]}{feature}" for feature, present in sorted(host.items()))
    target = _with_features(kernel_triple(triple), cpu or llvm.get_host_cpu_name(), features, has)
    return target._replace(memory=_memory_of(llvm.get_host_cpu_name())._replace(**cache_sizes()))


def named_target(triple: str | None, cpu: str | None) -> Target:
    """For code that will run elsewhere. By default its CPU is an old one of that architecture."""
    triple = llvm.get_process_triple() if triple is None else triple
    if not re.fullmatch(r"(x86_64|aarch64|arm64)(-[\w.]+)*", triple, re.ASCII) or "32" in triple:
        raise ValueError(
            f"target={triple!r} is not a triple of 64-bit x86 or Arm, such as "
            "'aarch64-linux-gnu' or 'x86_64-linux-gnu', nor 'nvptx64-nvidia-cuda'"
        )
    # LLVM reads the second part as a vendor, and would then not know the system.
    triple = re.sub(
        r"^(\w+)(-linux.*|-none-elf)?$", lambda m: f"{m[1]}-unknown{m[2] or '-linux-gnu'}", triple
    )
    cpu = cpu or ("x86-64-v2" if triple.startswith("x86") else "generic")
    asked = _PLANNED_FOR if triple.startswith("x86") else ("dotprod",)
    return _with_features(triple, cpu, "", _features_of(triple, cpu, "cpu", *asked))


def _with_features(triple: str, cpu: str, features: str, has: set[str]) -> Target:
    if not triple.startswith("x86"):
        if cpu in _IN_ORDER:  # they wait for a pair of vectors, but overlap two single loads
            features = f"{features},+slow-paired-128".lstrip(",")
        neon = Target(triple, cpu, features, 16, (), converts_half=True, memory=_memory_of(cpu))
        return neon._replace(
            registers=32, scalar_registers=31, fields=4, byte_terms=4 if "dotprod" in has else 1
        )
    vector_bytes = 64 if "avx512bw" in has else 32 if "avx2" in has else 16
    dots_bytes = {64: "avx512vnni", 32: "avxvnni"}.get(vector_bytes) in has
    return Target(
        triple,
        cpu,
        f"{features},-sse4a".lstrip(","),  # it has no AVX encoding, and stalls what is near
        vector_bytes,
        masked_itemsizes={64: (1, 2, 4, 8), 32: (4, 8), 16: ()}[vector_bytes],
        converts_half="f16c" in has,
        registers=32 if vector_bytes == 64 else 16,
        dot_terms=4 if dots_bytes else 2,
        byte_terms=4 if dots_bytes else 2 if "ssse3" in has else 0,
        costs=Costs(mask=0 if vector_bytes == 64 else 1),
        memory=_memory_of(cpu),
    )


def _memory_of(cpu: str) -> Memory:
    known = (facts for names, facts in _MEASURED.items() if re.fullmatch(names, cpu))
    return Memory(**{name: value for facts in known for name, value in facts.items()})


@cache
def _features_of(triple: str, cpu: str, setting: str, *asked: str) -> set[str]:
    """Those of `asked` that the CPU has."""
    command = [sys.executable, "-P", "-c", ABORT_QUIETLY + _PROBE, triple, cpu, *asked]
    probe = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if re.search(r"not a recognized processor|LLVM ERROR|Available CPUs", probe.stderr):
        example = "haswell" if triple.startswith("x86") else "cortex-a76"
        raise ValueError(
            f"{setting}={cpu!r} is not a CPU that LLVM knows for {triple}; "
            f"use a name such as {example!r}, or leave it out"
        )
    if probe.returncode:
        raise ValueError(
            f"{setting}={cpu!r} could not be checked, so use another name or leave it out: "
            f"{sys.executable} ended with {probe.returncode} and {probe.stderr[-200:]!r}"
        )
    return set(probe.stdout.split())
