/* Memory: a range of bytes that keeps its owner alive. Documented in _native.pyi. */
#ifndef NDLAYOUT_MEMORY_H
#define NDLAYOUT_MEMORY_H

#include <Python.h>

#include "allocator.h"

/* Exactly one of `block`, `borrowed` and `parent` holds the bytes. */
typedef struct {
    PyObject_HEAD
    char *address;
    Py_ssize_t nbytes;
    char readonly;
    Block block;
    Py_buffer borrowed;
    PyObject *parent;
} Memory;

extern PyTypeObject *memory_type;

/* Adds Memory, allocate, borrow and pooled_bytes to the module. Returns 0 on success. */
int memory_register(PyObject *module);

#endif
