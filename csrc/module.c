/* The extension module. */
#define IMPORTS_NUMPY
#include "trace.h"

#include "gpu.h"
#include "workers.h"

PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

void free_object(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    if (PyType_IS_GC(type)) PyObject_GC_Del(object);
    else PyObject_Free(object);
    Py_DECREF((PyObject *)type);
}

PyObject *wrong_arguments(void) {
    return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_TypeError, "wrong arguments for the core");
}

/* threadpoolctl recognises the library by this name. */
Py_EXPORTED_SYMBOL const int ndlayout_max_threads = WORKERS_MAX_THREADS;

static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "_core",
    .m_size = -1,
};

PyMODINIT_FUNC PyInit__core(void) {
    if (PyArray_ImportNumPyAPI() < 0) return NULL;
    if (workers_init() != 0) return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    if (module && (memory_register(module) || array_type_register(module) || array_register(module) ||
                   indexing_register(module) || symbol_register(module) || structures_register(module) ||
                   family_register(module) ||
                   box_register(module) || recording_register(module) || replay_register(module) ||
                   launch_register(module) || words_register(module) || dlpack_register(module) || gpu_register(module) ||
                   PyModule_AddIntConstant(module, "MAX_THREADS", WORKERS_MAX_THREADS)))
        Py_CLEAR(module);
    return module;
}
