"""A simulated GPU behind NVIDIA's real bindings. It runs a kernel's IR on the CPU, not its PTX.

Its streams are as lazy as CUDA allows: work is done only when something waits for it. So work that
is not ordered after its inputs reads junk.
"""

import base64
import contextlib
import ctypes
import functools
import itertools
import re
import subprocess
import sys
import traceback
from collections import defaultdict
from ctypes import c_char_p, c_int, c_uint64, c_void_p
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

from .arrays import JUNK
from .guard import guarded
from .peers import CC

TAG, LEGACY = 1 << 60, 1
INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, NOT_READY, ILLEGAL_ADDRESS = 1, 2, 201, 600, 700
CAPTURE_UNSUPPORTED, CAPTURE_ISOLATION, INVALID_HANDLE = 900, 905, 400
GLOBAL_MODE = 0
ACCESS = np.dtype([(name, "u8") for name in ("site", "block", "thread", "address", "nbytes")])
_MARK = "\n// IR "
_FUNCTION = ctypes.CFUNCTYPE(c_int, *[c_uint64] * 11)
_WITHOUT_CONTEXT = ("cuInit", "cuDevice", "cuDriver", "cuCtxPush", "cuPointer", "cuStreamGetCtx")
_WAITS = (
    "cuStreamSynchronize",
    "cuCtxSynchronize",
    "cuEventSynchronize",
    "cuMemFree",
    "cuModuleUnload",
)
# These end a capture, unless the thread has relaxed its mode.
_UNSAFE = *_WAITS, "cuEventQuery", "cuMemAlloc", "cuMemAllocFromPoolAsync", "cuMemFreeAsync"


def with_ir(emit_assembly):
    """PTX then carries its IR in a comment, through the disk cache and into exported files."""
    return lambda ir, target: (
        emit_assembly(ir, target) + _MARK + base64.b64encode(ir.encode()).decode() + "\n"
    )


def build(folder):
    if sys.platform != "linux":
        pytest.skip("the simulated driver is a Linux library")
    path = Path(folder, "libcuda.so.1")
    source = Path(__file__).with_suffix(".c")
    flags = ["-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([CC, *flags, source, "-o", path, "-lm"], check=True)
    return path


def _put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def _int(word):
    return word & 0xFFFFFFFF


class Module:
    """Device IR, rewritten and compiled for this CPU."""

    def __init__(self, ptx, library):
        self.ptx, _, encoded = ptx.partition(_MARK)
        self.ir, self.sites, self.library = base64.b64decode(encoded).decode(), [], library
        self.shared = re.findall(r"(@\w+) = .*addrspace\(3\) global \[(\d+) x", self.ir)
        self.kernels = {
            name: (int(words), int(threads))
            for name, words, threads in re.findall(
                r'ptx_kernel void @(\w+)\(\[(\d+) x .*"nvvm.reqntid"="(\d+)"', self.ir
            )
        }
        self.globals = {}
        for name, text in re.findall(r'@(\w+) = .*addrspace\(1\) .* c"(.*)"', self.ir):
            data = bytes.fromhex(text.replace("\\", ""))
            self.globals[name] = guarded(len(data), at_end=False)
            self.globals[name][:] = np.frombuffer(data, np.uint8)

    @functools.cached_property
    def engine(self):
        text = re.sub(
            r"(?m)^(@|target triple|declare .*nvvm).*$|\"nvvm[^ ]*|ptx_kernel|.*nounroll.*",
            "",
            self.ir,
        )
        for slot, (name, nbytes) in enumerate(self.shared):
            address = int(nbytes) << 32 | slot % 16 << 24
            text = re.sub(rf"{name}\b", f"inttoptr (i64 {address} to ptr)", text)
        for name, data in self.globals.items():
            text = re.sub(rf"@{name}\b", f"inttoptr (i64 {data.ctypes.data | TAG} to ptr)", text)
        text = re.sub(r'call \w+ asm "mov.*"\((.*)\) memory\(none\)', r"freeze \1", text)
        text = re.sub(
            r'asm "(\S+) .*", ".*"(\(.*\)) memory\(none\)',
            lambda match: self._callee(match[1].replace(".", "_")) + match[2],
            text,
        )
        for intrinsic, ours in [
            ("read.ptx.sreg.tid.x", "thread_index"),
            ("read.ptx.sreg.ctaid.x", "block_index"),
            ("barrier.cta.sync.aligned.all", "barrier"),
            ("shfl.sync.bfly.i32", "butterfly"),
        ]:
            text = text.replace(f"@llvm.nvvm.{intrinsic}", self._callee(ours))
        access = (
            r"(?m)^  (%\w+ = load (.*)|store (<.*>) .*), ptr addrspace\((\d)\) (\S+), align (\d+)$"
        )
        text = re.sub(r" addrspace\(\d\)", "", re.sub(access, self._checked, text))
        # A GPU's arithmetic gives this one NaN, whatever its operands are.
        text = re.sub(
            r"(%\w+) = (f(?:add|sub|mul|div) <1 x float> .*)",
            r"\1.x = \2\n  \1.n = fcmp uno <1 x float> \1.x, \1.x\n  \1 = select <1 x i1> \1.n, "
            r"<1 x float> splat (float 0x7FFFFFFFE0000000), <1 x float> \1.x",
            text,
        )
        for name, (words, _) in self.kernels.items():
            array = f"[{words} x i64]"
            text += f"\ndefine void @{name}.entry(ptr %p) {{\n  %words = load {array}, ptr %p"
            text += f"\n  call void @{name}({array} %words)\n  ret void\n}}"
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=0
        )
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine)
        engine.finalize_object()
        return engine

    def _callee(self, name):
        return f"inttoptr (i64 {ctypes.cast(getattr(self.library, name), c_void_p).value} to ptr)"

    def _checked(self, match):
        head, loaded, stored, space, pointer, alignment = match.groups()
        *lanes, bits = map(int, re.findall(r"\d+", loaded or stored))
        nbytes, site = max(lanes, default=1) * bits // 8, len(self.sites)
        memory = {"1": "global", "3": "shared"}[space]
        self.sites.append(f"{memory} {'load' if loaded else 'store'}")
        args = f"i64 {site}, ptr {pointer}, i64 {nbytes}, i64 {alignment}"
        call = f"  %site{site} = call ptr {self._callee(f'{memory}_address')}({args})"
        return f"{call}\n  {head}, ptr %site{site}, align 1"


class Graph:
    """The work that a stream was given while it was captured."""

    def __init__(self, driver):
        self.driver, self.work, self.watchers, self.is_valid = driver, [], [], True

    def launch(self, stream):
        assert self.is_valid
        for work in self.work:
            self.driver.queue(stream, work)

    def destroy(self):
        self.driver.cuCtxSynchronize()
        for pointer, destructor in self.watchers:
            ctypes.CFUNCTYPE(None, c_void_p)(destructor)(pointer)


class Driver:
    """The methods named as the driver's functions take its arguments as 64-bit words."""

    def __init__(self, path):
        self.library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        self.library.run.argtypes = [c_void_p, c_void_p, *[c_int] * 4]
        self.devices, self.capability, self.pools, self.start_status = 2, (8, 7), True, 0
        self.room, self.backwards, self.failed = 1 << 30, False, False
        self.aligned = False  # as a real one's memory is, instead of ending at a guard page
        self.memory, self.objects, self.contexts = {}, {}, []
        self.queues, self.done, self.handles = (
            defaultdict(list),
            defaultdict(int),
            itertools.count(16),
        )
        self.launched, self.copied, self.waits, self.traces = [], [], [], None
        self.captures, self.capture_mode, self.destroyed = {}, GLOBAL_MODE, set()
        self.pool_status, self.pool_room, self.missing = 0, 1 << 62, ()
        self._callbacks = {}
        self._find = ctypes.CFUNCTYPE(c_void_p, c_char_p)(self._function)
        c_void_p.in_dll(self.library, "find").value = ctypes.cast(self._find, c_void_p).value
        # The library is never unloaded, and is called at exit, so its callbacks must never go.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _function(self, name):
        name = name.decode()
        if (method := getattr(self, name, None)) is None or name in self.missing:
            return None

        def call(*words):
            if not self.contexts and not name.startswith(_WITHOUT_CONTEXT):
                return INVALID_CONTEXT
            self.waits += [name] if name in _WAITS else []
            is_unsafe = name in _UNSAFE and self.capture_mode == GLOBAL_MODE
            if self.captures and (is_unsafe or name in ("cuCtxSynchronize", "cuCtxRecordEvent")):
                return self._end_captures(CAPTURE_UNSUPPORTED)
            try:
                return method(*words[: method.__code__.co_argcount - 1]) or 0
            except Exception:
                traceback.print_exc()
                return INVALID_VALUE

        return ctypes.cast(self._callbacks.setdefault(name, _FUNCTION(call)), c_void_p).value

    def _new(self, to, value):
        self.objects[handle := next(self.handles)] = value
        _put(to, handle)

    # Streams

    def queue(self, stream, work):
        assert stream not in self.destroyed
        graph = self.captures.get(stream)
        (graph.work if graph else self.queues[stream or LEGACY]).append(work)

    def mark(self, stream):
        assert stream not in self.destroyed and stream not in self.captures
        return stream or LEGACY, len(self.queues[stream or LEGACY])

    def reach(self, stream, count):
        queue = self.queues[stream]
        while (next_one := self.done[stream]) < count:
            self.done[stream] += 1
            work, queue[next_one] = queue[next_one], None
            work()

    def cuStreamSynchronize(self, stream):
        self.reach(*self.mark(stream))
        return ILLEGAL_ADDRESS * self.failed

    def cuCtxSynchronize(self):
        for stream, queue in list(self.queues.items()):
            self.reach(stream, len(queue))
        return self.cuStreamSynchronize(LEGACY)

    def cuCtxRecordEvent(self, context, event):
        everything = -event  # a stream that only waits
        for stream in list(self.queues):
            self.queue(everything, functools.partial(self.reach, stream, len(self.queues[stream])))
        self.objects[event] = self.mark(everything)

    def cuStreamCreate(self, stream):
        _put(stream, next(self.handles) << 8)

    def cuStreamGetCtx(self, stream, context):
        return INVALID_HANDLE if stream in self.destroyed else _put(context, 8)

    def cuEventCreate(self, event):
        self._new(event, (LEGACY, 0))

    def cuEventRecord(self, event, stream):
        self.objects[event] = self.mark(stream)

    def cuEventQuery(self, event):
        """A stream that only waits, for what has been done, gets on by itself."""
        stream, count = self.objects[event]
        while (first := self.done[stream]) < count:
            work = self.queues[stream][first]
            if getattr(work, "func", None) == self.reach:
                if self.done[work.args[0]] < work.args[1]:
                    break
            elif getattr(work, "func", None) != self.cuMemFree:
                break
            self.reach(stream, first + 1)
        return NOT_READY * (self.done[stream] < count)

    def cuEventSynchronize(self, event):
        self.reach(*self.objects[event])

    def cuEventDestroy(self, event):
        del self.objects[event]

    def cuStreamWaitEvent(self, stream, event):
        if stream in self.captures:
            return self._end_captures(CAPTURE_ISOLATION)
        return self.queue(stream, functools.partial(self.reach, *self.objects[event]))

    # Graphs

    @contextlib.contextmanager
    def capturing(self, stream):
        self.captures[stream] = graph = Graph(self)
        self.objects[id(graph)] = graph
        try:
            yield graph
        finally:
            del self.captures[stream]

    def _end_captures(self, status):
        for graph in self.captures.values():
            graph.is_valid = False
        return status

    def cuStreamIsCapturing(self, stream, status):
        assert stream not in self.destroyed
        _put(status, stream in self.captures, c_int)

    def cuStreamGetCaptureInfo(self, stream, status, number, graph):
        self.cuStreamIsCapturing(stream, status)
        for address in number, graph:
            _put(address, id(self.captures[stream]))

    def cuThreadExchangeStreamCaptureMode(self, mode):
        given = c_int.from_address(mode)
        given.value, self.capture_mode = self.capture_mode, given.value

    def cuUserObjectCreate(self, watcher, pointer, destructor):
        self._new(watcher, (pointer, destructor))

    def cuGraphRetainUserObject(self, graph, watcher):
        self.objects[graph].watchers.append(self.objects.pop(watcher))

    # Devices

    def cuInit(self):
        return self.start_status

    def cuDriverGetVersion(self, version):
        _put(version, 13000, c_int)

    def cuDeviceGetCount(self, count):
        _put(count, self.devices, c_int)

    def cuDeviceGet(self, device, ordinal):
        _put(device, _int(ordinal), c_int)

    def cuDeviceGetAttribute(self, value, attribute):
        known = {75: self.capability[0], 76: self.capability[1], 115: self.pools}
        _put(value, known[_int(attribute)], c_int)

    def cuDeviceTotalMem(self, nbytes):
        _put(nbytes, self.room)

    def cuDevicePrimaryCtxRetain(self, context, device):
        _put(context, 8 + _int(device))

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context - 8)

    def cuCtxGetDevice(self, device):
        _put(device, self.contexts[-1], c_int)

    def cuCtxPopCurrent(self):
        self.contexts.pop()

    # Memory

    def adopt(self, buffer, ordinal=0):
        """The device address of these bytes."""
        self.memory[address := buffer.ctypes.data | TAG] = buffer, ordinal
        return address

    def _bytes(self, address, nbytes):
        for first, (buffer, _) in self.memory.items():
            if first <= address and address + nbytes <= first + buffer.size:
                return buffer[address - first :][:nbytes]
        raise ValueError(f"{nbytes} bytes at {address:#x} are not device memory")

    def cuPointerGetAttribute(self, value, attribute, address):
        assert _int(attribute) == 9
        found = [n for first, (b, n) in self.memory.items() if first <= address < first + b.size]
        return _put(value, found[0], c_int) if found else INVALID_VALUE

    def cuMemPoolCreate(self, pool):
        return self.pool_status or self._new(pool, None)

    def cuMemPoolSetAttribute(self):
        pass

    def cuMemPoolTrimTo(self):
        pass

    def cuMemGetInfo(self, free):
        _put(free, self.room - sum(buffer.size for buffer, _ in self.memory.values()))

    def cuMemAlloc(self, address, nbytes):
        if sum(buffer.size for buffer, _ in self.memory.values()) + nbytes > self.room:
            return OUT_OF_MEMORY
        buffer = guarded(
            -(-nbytes // 16) * 16, at_end=not self.aligned and next(self.handles) % 3 > 0
        )[:nbytes]
        buffer[:] = JUNK
        return _put(address, self.adopt(buffer, self.contexts[-1]))

    def cuMemAllocFromPoolAsync(self, address, nbytes):
        return OUT_OF_MEMORY if nbytes > self.pool_room else self.cuMemAlloc(address, nbytes)

    def cuMemHostAlloc(self, address, nbytes):
        self.adopt(buffer := guarded(nbytes, at_end=True))
        _put(address, buffer.ctypes.data)

    def cuMemHostGetDevicePointer(self, address, host_address):
        _put(address, host_address | TAG)

    def cuMemFree(self, address):
        self.memory.pop(address)[0][:] = JUNK

    def cuMemFreeAsync(self, address, stream):
        self.queue(stream, functools.partial(self.cuMemFree, address))

    def cuMemsetD8Async(self, address, value, nbytes, stream):
        self.queue(stream, functools.partial(self._bytes(address, nbytes).fill, value & 0xFF))

    def cuMemcpyHtoDAsync(self, to, source, nbytes, stream):
        self.copied.append(nbytes)
        to = self._bytes(to, nbytes).ctypes.data
        self.queue(stream, functools.partial(ctypes.memmove, to, source, nbytes))

    def cuMemcpyDtoHAsync(self, to, source, nbytes, stream):
        self.copied.append(nbytes)
        source = self._bytes(source, nbytes).ctypes.data
        self.queue(stream, functools.partial(ctypes.memmove, to, source, nbytes))

    # Kernels

    def cuModuleLoadData(self, module, image):
        self._new(module, Module(ctypes.string_at(image).decode(), self.library))

    def cuModuleUnload(self, module):
        del self.objects[module]

    def cuModuleGetFunction(self, function, module, name):
        name = ctypes.string_at(name).decode()
        assert f".entry {name}(" in self.objects[module].ptx
        self._new(function, (module, name))

    def cuModuleGetGlobal(self, address, nbytes, module, name):
        name = ctypes.string_at(name).decode()
        assert re.search(rf"\.visible \.global .* {name}\[", self.objects[module].ptx)
        _put(address, self.adopt(self.objects[module].globals[name]))

    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, dynamic, stream, arguments, extra):
        handle, name = self.objects[function]
        words, threads = self.objects[handle].kernels[name]
        assert list(map(_int, (gy, gz, bx, by, bz, dynamic))) == [1, 1, threads, 1, 1, 0]
        parameters = ctypes.string_at(c_uint64.from_address(arguments).value, 8 * words)
        self.launched.append(self.objects[handle])
        self.queue(stream, lambda: self._run(self.objects[handle], name, parameters, _int(gx)))

    def _run(self, module, name, parameters, blocks):
        log = np.empty(0 if self.traces is None else 1 << 21, ACCESS)
        c_void_p.in_dll(self.library, "accesses").value = log.ctypes.data
        room, count, faults = (
            c_uint64.in_dll(self.library, own) for own in ("access_room", "access_count", "faults")
        )
        room.value, count.value, faults.value = log.size, 0, 0
        entry, (_, threads) = (
            module.engine.get_function_address(f"{name}.entry"),
            module.kernels[name],
        )
        self.library.run(
            entry, parameters, blocks, threads, min(len(module.shared), 16), self.backwards
        )
        self.failed |= faults.value > 0
        if self.traces is not None:
            self.traces.append((module, log[: count.value].copy()))
