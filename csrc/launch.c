/* Runs machine code on arrays: an Executable's kernels, and NumPy's inner loops. */
#include "gpu.h"

#define NO_IMPORT_UFUNC
#include <numpy/ufuncobject.h>

#include <errno.h>
#include <string.h>

#include "platform.h"
#include "workers.h"

#define ON_STACK 32
#define BRIEF_SIZE 8192 /* elements: letting go of the GIL would take much of such a call's time */
#define BRIEF_BYTES (4 * BRIEF_SIZE)
#define SLAB_LOOPS 4
#define MOST_GPU_WORDS 512
#define SIGNAL_NANOSECONDS 50000000 /* a look for signals may have to wait for the GIL */

/* An Executable is words, which `_lower/words.py` writes: each Launch, its Places and its Calls. */

typedef void (*Kernel)(const int64_t *parameters, char *const *operands, int64_t first_task,
                       int64_t end_task, char *workspace);

typedef struct {
    int64_t home; /* an array, or if negative the thread's own memory */
    int64_t start, nbytes, steps[SLAB_LOOPS];
} Place;

typedef struct {
    int64_t kernel;      /* its address */
    int64_t tasks;       /* how many it has to do */
    int64_t first_place; /* its operands are the places from there on */
    int64_t length, parameters[];
} KernelCall;

/* The parameters of a GPU's KernelCall, whose tasks are blocks. The kernel gets `words`, of which the
   first few are offsets into its places, and become addresses. */
typedef struct {
    int64_t threads, operands, destinations, words[];
} GpuParameters;

typedef struct {
    int64_t device; /* the bits of an array's flags */
    int64_t chunks, most_threads;
    int64_t burst;                     /* the chunks of each thread, after which Ctrl-C may stop it */
    int64_t local_bytes, kernel_bytes; /* for each thread, whose stack may be too small; whole cache lines */
    int64_t counts[SLAB_LOOPS];        /* of slabs, the fastest loop first; or all 0 */
    int64_t call_count, place_count;
    int64_t check_count; /* the last places, which must hold only zeros afterwards */
    Place places[];
} Launch;

typedef struct {
    const Launch *launch;
    PyObject *const *arrays;
    char **addresses; /* without slabs: the first and the past-the-end address of each place */
    char *workspaces;
    int64_t first_chunk;   /* of this burst */
    PyThreadState *state;  /* NULL if the caller keeps the GIL */
    int64_t next_look;     /* for signals */
} Job;

static const KernelCall *first_call(const Launch *launch) { return (const KernelCall *)(launch->places + launch->place_count); }
static const KernelCall *next_call(const KernelCall *call) { return (const KernelCall *)(call->parameters + call->length); }

static const Launch *next_launch(const Launch *launch) {
    const KernelCall *call = first_call(launch);
    for (int64_t n = 0; n < launch->call_count; n++) call = next_call(call);
    return (const Launch *)call;
}

/* A thread's workspace has a slab's addresses, then its temporaries, then what the kernels need. */
static int64_t address_bytes(const Launch *launch) { return launch->counts[0] ? (launch->place_count + 3) / 4 * 64 : 0; }
static int64_t workspace_bytes(const Launch *launch) { return address_bytes(launch) + launch->local_bytes + launch->kernel_bytes; }

static int64_t boundary(int64_t tasks, int64_t chunk, int64_t chunks) {
    return chunks == 1 ? tasks * chunk : tasks / chunks * chunk + tasks % chunks * chunk / chunks;
}

static void locate(const Job *job, int64_t slab, char *local, char **addresses) {
    const Launch *launch = job->launch;
    int64_t indices[SLAB_LOOPS];
    int loops = launch->counts[0] ? SLAB_LOOPS : 0;
    for (int loop = 0; loop < loops; slab /= launch->counts[loop++]) indices[loop] = slab % launch->counts[loop];
    for (int64_t n = 0; n < launch->place_count; n++) {
        const Place *place = launch->places + n;
        int64_t start = place->start;
        for (int loop = 0; loop < loops; loop++) start += indices[loop] * place->steps[loop];
        addresses[2 * n] = (place->home < 0 ? local : ((Array *)job->arrays[place->home])->address) + start;
        addresses[2 * n + 1] = addresses[2 * n] + place->nbytes;
    }
}

/* A chunk is a slab, on which every kernel does all its tasks; or else the same fraction of every
   kernel's tasks. The kernels of a ragged array work on neighbouring bytes, so each finds in cache
   what the one before has touched. This runs `count` chunks as one. */
static void run_at_once(const Job *job, int64_t chunk, int64_t count, int seat) {
    const Launch *launch = job->launch;
    bool is_slab = launch->counts[0];
    chunk += job->first_chunk;
    char *workspace = job->workspaces ? job->workspaces + seat * workspace_bytes(launch) : NULL;
    char **addresses = is_slab ? (char **)workspace : job->addresses;
    if (is_slab) locate(job, chunk, workspace + address_bytes(launch), addresses);
    if (workspace) workspace += address_bytes(launch) + launch->local_bytes;
    const KernelCall *call = first_call(launch);
    for (int64_t n = 0; n < launch->call_count; n++, call = next_call(call)) {
        int64_t first = is_slab ? 0 : boundary(call->tasks, chunk, launch->chunks);
        int64_t end = is_slab ? call->tasks : boundary(call->tasks, chunk + count, launch->chunks);
        if (first < end) ((Kernel)(intptr_t)call->kernel)(call->parameters, addresses + 2 * call->first_place, first, end, workspace);
    }
}

/* Several kernels take turns on each chunk, while it is in the cache. A lone one gets them all. */
static void run_chunks(const void *context, int64_t first, int64_t end, int seat) {
    const Job *job = context;
    int64_t count = job->launch->call_count == 1 && !job->launch->counts[0] ? end - first : 1;
    for (; first < end; first += count) run_at_once(job, first, count, seat);
}

static bool lies_within(const Launch *launch, const Place *place, int64_t room) {
    int64_t low = place->start, high = place->start + place->nbytes;
    for (int loop = 0; launch->counts[0] && loop < SLAB_LOOPS; loop++)
        *(place->steps[loop] < 0 ? &low : &high) += place->steps[loop] * (launch->counts[loop] - 1);
    if (low >= 0 && high <= room) return true;
    return PyErr_Format(PyExc_ValueError, "bytes %lld to %lld lie outside a buffer of %lld", (long long)low, (long long)high, (long long)room);
}

/* Whether a signal's handler has raised. The workers are idle meanwhile. */
static bool is_interrupted(Job *job) {
    if (!job->state || platform_nanoseconds() < job->next_look) return false;
    PyEval_RestoreThread(job->state);
    bool has_raised = PyErr_CheckSignals() != 0;
    job->state = PyEval_SaveThread();
    job->next_look = platform_nanoseconds() + SIGNAL_NANOSECONDS;
    return has_raised;
}

/* False if it is interrupted. */
static bool run_launch(Job *job, int64_t threads) {
    const Launch *launch = job->launch;
    if (threads > launch->most_threads) threads = launch->most_threads;
    if (!launch->counts[0]) locate(job, 0, NULL, job->addresses);
    int64_t burst = threads * launch->burst;
    for (job->first_chunk = 0; job->first_chunk < launch->chunks; job->first_chunk += burst) {
        if (is_interrupted(job)) return false;
        int64_t left = launch->chunks - job->first_chunk;
        workers_run(run_chunks, job, left < burst ? left : burst, (int)threads);
    }
    return true;
}

/* The place of a check that has failed, or NULL. */
static const Place *fault_of(const Job *job, int64_t *checks) {
    const Launch *launch = job->launch;
    for (int64_t n = launch->place_count - launch->check_count; n < launch->place_count; n++, ++*checks)
        for (const char *byte = job->addresses[2 * n]; byte < job->addresses[2 * n + 1]; byte++)
            if (*byte) return launch->places + n;
    return NULL;
}

/* An operand on the host has at most eight bytes, which are passed in place of its address. */
static bool queue_call(Work *work, const KernelCall *call, const Place *places, PyObject *const *arrays) {
    const GpuParameters *given = (const GpuParameters *)call->parameters;
    int64_t words[MOST_GPU_WORDS], count = call->length - (int64_t)(sizeof *given / sizeof *words);
    if (count > MOST_GPU_WORDS) return wrong_arguments();
    memcpy(words, given->words, (size_t)count * sizeof *words);
    for (int64_t n = 0; n < given->operands; n++) {
        Array *array = (Array *)arrays[places[n].home];
        int64_t start = places[n].start + words[n];
        if (array->flags & DEVICE) {
            if (!gpu_acquire(work, array, n < given->destinations)) return false;
            words[n] = (int64_t)((uintptr_t)array->address + (uintptr_t)start);
        } else {
            if (start < 0 || start > array->type->nbytes || array->type->nbytes > 8) return wrong_arguments();
            words[n] = 0;
            memcpy(words + n, array->address + start, (size_t)(array->type->nbytes - start));
        }
    }
    return gpu_launch(work, call->kernel, call->tasks, given->threads, words);
}

static PyObject *queue_launches(const Launch *launch, const Launch *end, PyObject *const *args, Py_ssize_t count) {
    Work work;
    if (!gpu_begin(&work, (int)launch->device)) return NULL;
    bool is_sound = gpu_prepare(&work, args[0], args + 3, count - 3, args[2] != Py_None);
    for (; is_sound && launch < end; launch = next_launch(launch)) {
        const KernelCall *call = first_call(launch);
        for (int64_t n = 0; is_sound && n < launch->call_count; n++, call = next_call(call))
            is_sound = queue_call(&work, call, launch->places + call->first_place, args + 3);
    }
    return gpu_end(&work, is_sound) ? Py_NewRef(Py_None) : NULL;
}

FUNCTION(execute) {
    char *code;
    Py_ssize_t code_bytes;
    int64_t threads = count < 3 ? 0 : PyLong_AsLong(args[1]), room = 0, places = 0, checks = 0;
    if (threads < 1 || PyBytes_AsStringAndSize(args[0], &code, &code_bytes)) return wrong_arguments();
    PyObject *const *arrays = args + 3;
    const Launch *first = (const Launch *)code, *end = (const Launch *)(code + code_bytes);
    bool on_gpu = first < end && first->device;
    for (Py_ssize_t n = 0; n < count - 3; n++)
        if (!(on_gpu && Py_IS_TYPE(arrays[n], array_class)) && !is_on_host(arrays[n])) return NULL;

    bool brief = true;
    for (const Launch *launch = first; launch < end; launch = next_launch(launch)) {
        for (const Place *place = launch->places; place < launch->places + launch->place_count; place++) {
            if (place->home >= count - 3) return wrong_arguments();
            int64_t nbytes = place->home < 0 ? launch->local_bytes : ((Array *)arrays[place->home])->type->nbytes;
            if (!lies_within(launch, place, nbytes)) return NULL;
            brief = brief && launch->chunks == 1 && place->nbytes < BRIEF_BYTES;
        }
        int64_t needed = workspace_bytes(launch) * (threads < launch->most_threads ? threads : launch->most_threads);
        if (needed > room) room = needed;
        if (launch->place_count > places) places = launch->place_count;
    }
    if (on_gpu) return queue_launches(first, end, args, count);

    char *on_stack[2 * ON_STACK];
    Block workspaces = room ? allocator_take((size_t)room, false) : (Block){0};
    Job job = {first, arrays, places <= ON_STACK ? on_stack : PyMem_New(char *, 2 * (size_t)places), workspaces.address, 0, NULL, 0};
    const Place *fault = NULL;
    bool has_room = job.addresses && (workspaces.address || !room), goes_on = true;
    if (has_room) {
        if (!brief) job.state = PyEval_SaveThread(), job.next_look = platform_nanoseconds() + SIGNAL_NANOSECONDS;
        for (; job.launch < end && !fault && (goes_on = run_launch(&job, threads)); job.launch = next_launch(job.launch))
            fault = fault_of(&job, &checks);
        if (job.state) PyEval_RestoreThread(job.state);
    }
    if (workspaces.address) allocator_give(workspaces);
    if (job.addresses != on_stack) PyMem_Free(job.addresses);
    if (!goes_on) return NULL;
    if (!fault) return has_room ? Py_NewRef(Py_None) : PyErr_NoMemory();
    const char *bytes = ((Array *)arrays[fault->home])->address + fault->start;
    return PyObject_CallFunction(args[2], "Ly#", (long long)checks, bytes, (Py_ssize_t)fault->nbytes);
}

static PyObject *on_team(PyObject *Py_UNUSED(module), PyObject *args, PyObject *keywords) {
    Py_ssize_t count = PyTuple_Size(args);
    if (count < 2) return wrong_arguments();
    Team team = (Team)(uintptr_t)PyLong_AsVoidPtr(PyTuple_GetItem(args, 0));
    PyObject *rest = PyErr_Occurred() ? NULL : PyTuple_GetSlice(args, 2, count);
    if (!rest) return NULL;
    Team before = workers_use_team(team);
    PyObject *result = PyObject_Call(PyTuple_GetItem(args, 1), rest, keywords);
    workers_use_team(before);
    Py_DECREF(rest);
    return result;
}

/* NumPy's loops */

FUNCTION(inner_loop) {
    int operands = (int)(count - 3) / 4;
    if (count % 4 != 3 || operands < 2 || operands > 3) return wrong_arguments();
    long loop = PyLong_AsLong(args[1]);
    char *addresses[3];
    npy_intp steps[3], length = PyLong_AsSsize_t(args[2]);
    for (int n = 0; n < operands; n++) {
        View view;
        if (!parse_view(args + 3 + 4 * n, &view)) return NULL;
        addresses[n] = view.address + view.type->first;
        steps[n] = PyLong_AsSsize_t(args[6 + 4 * n]);
    }
    PyThreadState *state = length < BRIEF_SIZE ? NULL : PyEval_SaveThread();
    PyUFuncObject *ufunc = (PyUFuncObject *)args[0];
    if (args[0] == Py_None) memmove(addresses[1], addresses[0], (size_t)(length * steps[1]));
    else ufunc->functions[loop](addresses, &length, steps, ufunc->data ? ufunc->data[loop] : NULL);
    if (state) PyEval_RestoreThread(state);
    Py_RETURN_NONE;
}

/* Loading */

static void unload(PyObject *capsule) {
    platform_unmap(PyCapsule_GetPointer(capsule, NULL), (size_t)PyCapsule_GetContext(capsule));
}

static PyObject *load_code(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *code;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "y#", &code, &nbytes)) return NULL;
    void *address = platform_map_code(code, (size_t)nbytes);
    if (!address) return PyErr_SetFromErrno(errno == ENOMEM ? PyExc_MemoryError : PyExc_OSError);
    PyObject *owner = PyCapsule_New(address, NULL, unload);
    if (!owner) return platform_unmap(address, (size_t)nbytes), NULL;
    PyCapsule_SetContext(owner, (void *)nbytes);
    return Py_BuildValue("NN", PyLong_FromVoidPtr(address), owner);
}

static PyObject *symbol(PyObject *Py_UNUSED(module), PyObject *name) {
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
    return text ? PyLong_FromVoidPtr(platform_symbol(text)) : NULL;
}

static PyObject *cpu_identity(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    uint32_t words[PLATFORM_CPU_WORDS];
    return PyBytes_FromStringAndSize((char *)words, platform_cpu(words) * (Py_ssize_t)sizeof *words);
}

static PyMethodDef functions[] = {
    FAST("execute", execute),
    {"on_team", (PyCFunction)(void (*)(void))on_team, METH_VARARGS | METH_KEYWORDS, NULL},
    FAST("inner_loop", inner_loop),
    {"load_code", load_code, METH_VARARGS, NULL},
    {"symbol", symbol, METH_O, NULL},
    {"cpu_identity", cpu_identity, METH_NOARGS, NULL},
    {0},
};

int launch_register(PyObject *module) { return PyModule_AddFunctions(module, functions); }
