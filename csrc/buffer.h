/* Exporter: gives a Python class the buffer protocol, which it cannot have on 3.11. */
#ifndef NDLAYOUT_BUFFER_H
#define NDLAYOUT_BUFFER_H

#include <Python.h>

/* Adds Exporter to the module. Returns 0 on success. */
int buffer_register(PyObject *module);

#endif
