/* A GPU's usual work: allocating, launching and freeing on one stream. Whatever involves another
   stream, a graph's capture or a failure goes to the methods of `Device` in `_cuda/device.py`. */
#include "gpu.h"

#include <string.h>

typedef void *Handle;
typedef unsigned long long Address;

#define LEGACY_STREAM ((Handle)1)
#define RELAXED 2       /* the capture mode in which allocating and freeing end no other stream's capture */
#define VECTOR_BYTES 16 /* a kernel may load all of the one in which an array ends */

/* In the order of DRIVER_FUNCTIONS. Each gives 0 on success. */
static struct {
    int (*push_context)(Handle), (*pop_context)(Handle *), (*is_capturing)(Handle, int *), (*swap_capture_mode)(int *);
    int (*allocate)(Address *, size_t, Handle pool, Handle), (*free)(Address, Handle);
    int (*fill)(Address, unsigned char, size_t, Handle), (*record)(Handle event, Handle);
    int (*launch)(Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void **, void **);
} driver;

static const char DRIVER_FUNCTIONS[] = "cuCtxPushCurrent,cuCtxPopCurrent,cuStreamIsCapturing,cuThreadExchangeStreamCaptureMode,"
                                       "cuMemAllocFromPoolAsync,cuMemFreeAsync,cuMemsetD8Async,cuEventRecord,cuLaunchKernel";

struct Device {
    PyObject_HEAD
    Address context, pool, failure; /* the last two may be 0 */
    PyObject *ordinal, *events;
    char has_retired;
};

typedef struct {
    PyObject_HEAD
    Device *device;
    Address address;
    Py_ssize_t nbytes;
    PyObject *owner, *streams;
    char is_plain, has_escaped;
} Allocation;

static PyTypeObject *device_class, *allocation_class;
static PyObject *gpus, *modules, *chosen_streams, *legacy_stream, *pytorch_name, *pytorch_stream_name;

static bool called(PyObject *result) {
    Py_XDECREF(result);
    return result;
}

static bool succeeded(Device *device, const char *function, int status) {
    return !status || called(PyObject_CallMethod((PyObject *)device, "fail", "si", function, status));
}

/* Streams */

static PyObject *current_stream(Device *device) {
    PyObject *chosen = PyObject_CallNoArgs(chosen_streams);
    if (!chosen) return NULL;
    PyObject *stream = PyDict_GetItem(chosen, device->ordinal);
    stream = Py_XNewRef(stream ? stream : PyDict_GetItem(chosen, Py_None));
    Py_DECREF(chosen);
    if (stream) return stream;
    PyObject *pytorch = PyDict_GetItem(modules, pytorch_name);
    PyObject *ask = pytorch && PyModule_Check(pytorch) ? PyDict_GetItem(PyModule_GetDict(pytorch), pytorch_stream_name) : NULL;
    if (ask && !(stream = PyObject_CallFunctionObjArgs(ask, device->ordinal, NULL))) return NULL;
    if (stream && PyObject_IsTrue(stream)) return stream;
    Py_XDECREF(stream);
    return Py_NewRef(legacy_stream);
}

bool gpu_begin(Work *work, int flags) {
    PyObject *ordinal = PyLong_FromLong((flags & DEVICE) / FIRST_GPU - 1);
    Device *device = ordinal ? (Device *)PyDict_GetItem(gpus, ordinal) : NULL;
    Py_XDECREF(ordinal);
    if (!device) return wrong_arguments();
    *work = (Work){.device = device, .stream = current_stream(device)};
    if (!work->stream) return false;
    if (!succeeded(device, "cuCtxPushCurrent", driver.push_context((Handle)(uintptr_t)device->context))) {
        Py_DECREF(work->stream);
        return false;
    }
    if ((work->handle = PyLong_AsVoidPtr(work->stream)) == LEGACY_STREAM) return true;
    if (!succeeded(device, "cuStreamIsCapturing", driver.is_capturing(work->handle, &work->is_capturing))) return gpu_end(work, false);
    PyObject *event = PyObject_GetItem(device->events, work->stream);
    work->event = event && !work->is_capturing ? PyLong_AsVoidPtr(event) : NULL;
    return called(event) || gpu_end(work, false);
}

/* The stream may be destroyed before anything has to wait for it, so its event is kept up to date. */
bool gpu_end(Work *work, bool is_sound) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback); /* a profiler's callbacks may be Python */
    int status = work->event ? driver.record(work->event, work->handle) : 0;
    driver.pop_context(&(Handle){0});
    PyErr_Restore(type, value, traceback);
    Py_DECREF(work->stream);
    return is_sound && succeeded(work->device, "cuEventRecord", status);
}

bool gpu_acquire(Work *work, Array *array, bool writes) {
    Allocation *memory = (Allocation *)array_owner(array);
    if (!Py_IS_TYPE((PyObject *)memory, allocation_class) || memory->device != work->device) return wrong_arguments();
    Py_ssize_t count = PyTuple_Size(memory->streams);
    if (work->is_capturing || !count) return true;
    if ((count == 1 || !writes) && PySequence_Contains(memory->streams, work->stream) == 1) return true;
    return called(PyObject_CallMethod((PyObject *)work->device, "acquire", "OOi", memory, work->stream, writes));
}

static bool captured(Work *work, PyObject *needed) {
    return called(PyObject_CallMethod((PyObject *)work->device, "captured", "OO", work->stream, needed));
}

bool gpu_prepare(Work *work, PyObject *code, PyObject *const *arrays, Py_ssize_t count, bool has_checks) {
    PyObject *device = (PyObject *)work->device;
    const volatile int64_t *failure = (const int64_t *)(uintptr_t)work->device->failure;
    if (has_checks && failure && *failure && !called(PyObject_CallMethod(device, "raise_failure", NULL))) return false;
    bool is_sound = !work->is_capturing || captured(work, code);
    for (Py_ssize_t n = 0; is_sound && work->is_capturing && n < count; n++)
        if (((Array *)arrays[n])->flags & DEVICE) is_sound = captured(work, array_owner((Array *)arrays[n]));
    return is_sound;
}

bool gpu_launch(Work *work, int64_t kernel, int64_t blocks, int64_t threads, int64_t *words) {
    PyThreadState *state = PyEval_SaveThread(); /* a full queue makes it wait */
    int status = driver.launch((Handle)(intptr_t)kernel, (unsigned)blocks, 1, 1, (unsigned)threads, 1, 1, 0, work->handle, (void **)&words, NULL);
    PyEval_RestoreThread(state);
    return succeeded(work->device, "cuLaunchKernel", status);
}

/* Memory */

static Allocation *allocation_at(Device *device, Address address, Py_ssize_t nbytes, PyObject *owner, PyObject *streams) {
    Allocation *self = (Allocation *)PyType_GenericAlloc(allocation_class, 0);
    if (!self) return NULL;
    self->device = (Device *)Py_NewRef((PyObject *)device), self->address = address, self->nbytes = nbytes;
    self->owner = Py_NewRef(owner), self->streams = Py_NewRef(streams);
    return self;
}

static bool collected(Device *device) { return !device->has_retired || called(PyObject_CallMethod((PyObject *)device, "collect", NULL)); }

static Allocation *allocated(Work *work, Py_ssize_t nbytes) {
    Device *device = work->device;
    if (!collected(device)) return NULL;
    Address address;
    size_t size = nbytes ? ((size_t)nbytes + VECTOR_BYTES - 1) / VECTOR_BYTES * VECTOR_BYTES : VECTOR_BYTES;
    Handle pool = work->is_capturing ? NULL : (Handle)(uintptr_t)device->pool;
    int mode = RELAXED;
    driver.swap_capture_mode(&mode);
    bool is_allocated = pool && !driver.allocate(&address, size, pool, work->handle);
    driver.swap_capture_mode(&mode);
    if (!is_allocated) return (Allocation *)PyObject_CallMethod((PyObject *)device, "allocate", "nO", nbytes, work->stream);
    PyObject *streams = PyTuple_Pack(1, work->stream);
    Allocation *self = streams ? allocation_at(device, address, nbytes, Py_None, streams) : NULL;
    Py_XDECREF(streams);
    if (self) self->is_plain = true;
    else driver.free(address, work->handle);
    return self;
}

PyObject *gpu_allocate(Py_ssize_t nbytes, int flags, char **address) {
    Work work;
    if (!gpu_begin(&work, flags)) return NULL;
    Allocation *self = allocated(&work, nbytes);
    bool is_sound = self && (!work.is_capturing || captured(&work, (PyObject *)self));
    if (is_sound && nbytes && flags & ZEROED)
        is_sound = succeeded(work.device, "cuMemsetD8Async", driver.fill(self->address, 0, (size_t)nbytes, work.handle));
    if (!gpu_end(&work, is_sound)) Py_CLEAR(self);
    if (self) *address = (char *)(uintptr_t)self->address;
    return (PyObject *)self;
}

PyObject *gpu_borrow(PyObject *owner, char *address, Py_ssize_t nbytes, int flags, bool is_plain) {
    Work work;
    if (!gpu_begin(&work, flags)) return NULL;
    PyObject *streams = collected(work.device) ? PyTuple_Pack(1, work.stream) : NULL;
    Allocation *self = streams ? allocation_at(work.device, (uintptr_t)address, nbytes, owner, streams) : NULL;
    Py_XDECREF(streams);
    if (self) self->is_plain = is_plain || work.is_capturing;
    if (!gpu_end(&work, self)) Py_CLEAR(self);
    return (PyObject *)self;
}

/* Only a stream that is current is sure to exist. */
static bool freed_on_its_stream(Allocation *self) {
    Handle handle = PyLong_AsVoidPtr(PyTuple_GetItem(self->streams, 0));
    PyObject *current = handle == LEGACY_STREAM ? Py_NewRef(legacy_stream) : current_stream(self->device);
    bool is_current = current && PyLong_AsVoidPtr(current) == handle;
    Py_XDECREF(current);
    PyErr_Clear();
    if (!is_current || driver.push_context((Handle)(uintptr_t)self->device->context)) return false;
    int is_capturing = 0, mode = RELAXED;
    driver.swap_capture_mode(&mode);
    bool is_freed = !driver.is_capturing(handle, &is_capturing) && !is_capturing && !driver.free(self->address, handle);
    driver.swap_capture_mode(&mode);
    driver.pop_context(&(Handle){0});
    return is_freed;
}

static void allocation_dealloc(PyObject *object) {
    Allocation *self = (Allocation *)object;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    bool is_done = self->is_plain && !self->has_escaped && (self->owner != Py_None || freed_on_its_stream(self));
    if (!is_done && !called(PyObject_CallMethod((PyObject *)self->device, "retire", "KnOOi", self->address, self->nbytes,
                                                self->owner, self->streams, self->has_escaped)))
        PyErr_WriteUnraisable(NULL);
    Py_DECREF(self->owner);
    Py_DECREF(self->streams);
    Py_DECREF(self->device);
    PyErr_Restore(type, value, traceback);
    free_object(object);
}

static PyObject *allocation_new(PyTypeObject *Py_UNUSED(class), PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *device, *owner, *streams;
    Address address;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "O!KnOO!", device_class, &device, &address, &nbytes, &owner, &PyTuple_Type, &streams)) return NULL;
    return (PyObject *)allocation_at((Device *)device, address, nbytes, owner, streams);
}

static PyMemberDef allocation_members[] = {
    {"device", T_OBJECT, offsetof(Allocation, device), READONLY, NULL},
    {"address", T_ULONGLONG, offsetof(Allocation, address), READONLY, NULL},
    {"owner", T_OBJECT, offsetof(Allocation, owner), READONLY, NULL},
    {"streams", T_OBJECT, offsetof(Allocation, streams), 0, NULL},
    {"has_escaped", T_BOOL, offsetof(Allocation, has_escaped), 0, NULL},
    {"is_plain", T_BOOL, offsetof(Allocation, is_plain), 0, NULL},
    {0},
};

static PyType_Slot allocation_slots[] = {
    {Py_tp_new, allocation_new}, {Py_tp_dealloc, allocation_dealloc}, {Py_tp_members, allocation_members}, {0}};
static PyType_Spec allocation_spec = {"ndlayout._core.Allocation", sizeof(Allocation), 0, SEALED, allocation_slots};

/* Devices, which last as long as the process */

static PyObject *device_stream(PyObject *self, PyObject *Py_UNUSED(args)) { return current_stream((Device *)self); }

static PyMemberDef device_members[] = {
    {"context", T_ULONGLONG, offsetof(Device, context), 0, NULL},
    {"pool", T_ULONGLONG, offsetof(Device, pool), 0, NULL},
    {"failure", T_ULONGLONG, offsetof(Device, failure), 0, NULL},
    {"ordinal", T_OBJECT, offsetof(Device, ordinal), 0, NULL},
    {"events", T_OBJECT, offsetof(Device, events), 0, NULL},
    {"has_retired", T_BOOL, offsetof(Device, has_retired), 0, NULL},
    {0},
};

static PyMethodDef device_methods[] = {{"stream", device_stream, METH_NOARGS, NULL}, {0}};
static PyType_Slot device_slots[] = {{Py_tp_members, device_members}, {Py_tp_methods, device_methods}, {0}};
static PyType_Spec device_spec = {"ndlayout._core.DeviceBase", sizeof(Device), 0, SEALED | Py_TPFLAGS_BASETYPE, device_slots};

static PyObject *use_driver(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *addresses;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "y#O", &addresses, &nbytes, &chosen_streams) || nbytes != sizeof driver) return wrong_arguments();
    memcpy(&driver, addresses, sizeof driver);
    Py_INCREF(chosen_streams);
    Py_RETURN_NONE;
}

/* The driver calls it from a thread of its own, which may not wait for the GIL. */
static void raise_flag(volatile char *flag) { *flag = 1; }

static PyMethodDef functions[] = {{"use_driver", use_driver, METH_VARARGS, NULL}, {0}};

int gpu_register(PyObject *module) {
    modules = Py_NewRef(PyImport_GetModuleDict()); /* an array may be freed after the interpreter has let go of it */
    PyObject *address = PyLong_FromSize_t((uintptr_t)raise_flag);
    int status = !address || PyModule_AddObjectRef(module, "RAISE_FLAG", address);
    Py_XDECREF(address);
    return status || !(device_class = add_type(module, &device_spec)) || !(allocation_class = add_type(module, &allocation_spec)) ||
           !(gpus = PyDict_New()) || PyModule_AddObjectRef(module, "gpus", gpus) ||
           !(legacy_stream = PyLong_FromVoidPtr(LEGACY_STREAM)) || !(pytorch_name = PyUnicode_InternFromString("torch._C")) ||
           !(pytorch_stream_name = PyUnicode_InternFromString("_cuda_getCurrentRawStream")) ||
           PyModule_AddStringMacro(module, DRIVER_FUNCTIONS) || PyModule_AddFunctions(module, functions);
}
