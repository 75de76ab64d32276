/* Work on a GPU. What gives false or NULL has set an error. */
#ifndef NDLAYOUT_GPU_H
#define NDLAYOUT_GPU_H

#include "core.h"

typedef struct Device Device;

/* From `gpu_begin` to `gpu_end`, the device's context is the thread's. */
typedef struct {
    Device *device;
    PyObject *stream; /* the current one's handle, as an int */
    void *handle, *event;
    int is_capturing;
} Work;

bool gpu_begin(Work *work, int flags); /* those of an array on the device */
bool gpu_end(Work *work, bool is_sound);
/* Raises an earlier check's failure, and has a graph that captures this call keep what it needs. */
bool gpu_prepare(Work *work, PyObject *code, PyObject *const *arrays, Py_ssize_t count, bool has_checks);
bool gpu_acquire(Work *work, Array *array, bool writes); /* waits for other streams' work on it */
bool gpu_launch(Work *work, int64_t kernel, int64_t blocks, int64_t threads, int64_t *words);

/* Each gives an array's owner. */
PyObject *gpu_allocate(Py_ssize_t nbytes, int flags, char **address);
PyObject *gpu_borrow(PyObject *owner, char *address, Py_ssize_t nbytes, int flags, bool is_plain);

int gpu_register(PyObject *module);

#endif
