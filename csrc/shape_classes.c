/* A call whose signature is new, but for its sizes: a path makes its tape, without Python. */
#include "trace.h"

#include <stdlib.h>
#include <string.h>

#define MOST_FAMILIES 256 /* of one function */

typedef struct {
    Signature exact, general;
    const Call *call;
    uint64_t version;
} Signatures;

static PyObject *play_template(PyObject *template, PyObject *holes, void *context) {
    Signatures *self = context;
    PyObject *tape = tape_filled(template, holes);
    PyObject *result = tape ? tape_play((const TapeHeader *)PyByteArray_AsString(tape), &self->exact) : NULL;
    if (result && self->version == table_version) tape_store(tape, template, holes, &self->exact, self->call);
    Py_XDECREF(tape);
    return result;
}

static Family *family_of(PyObject *families, const Signature *general) {
    PyObject *key = PyBytes_FromStringAndSize((const char *)general->key.words, general->key.length * (Py_ssize_t)sizeof(intptr_t));
    PyObject *family = key ? Py_XNewRef(PyDict_GetItemWithError(families, key)) : NULL;
    /* In place of a function, it holds the objects that its key names. */
    if (!family && !PyErr_Occurred() && (family = family_new(general->kept))) {
        PyObject *oldest;
        if (PyDict_Size(families) == MOST_FAMILIES && PyDict_Next(families, &(Py_ssize_t){0}, &oldest, NULL))
            PyDict_DelItem(families, oldest);
        if (PyDict_SetItem(families, key, family)) Py_CLEAR(family);
    }
    Py_XDECREF(key);
    return (Family *)family;
}

static PyObject *traced(Signatures *self, Family *family, PyObject *sizes, const Exit *exit) {
    Tracing tracing = {.general = &self->general};
    void *recording = recording_pause();
    tracing.trace = trace_new(sizes, &tracing.sizes);
    recording_resume(recording);
    if (!tracing.trace) {
        if (PyErr_ExceptionMatches(PyExc_Exception) && !is_foreign_error()) PyErr_Clear();
        return NULL;
    }
    PyObject *result = record_call(self->call, &tracing), *class, *value, *traceback;
    PyErr_Fetch(&class, &value, &traceback);
    if (self->version == table_version)
        family_learn(family, exit, tracing.trace, tracing.holes, tracing.template, tracing.nbytes);
    Py_XDECREF(tracing.template);
    Py_XDECREF(tracing.holes);
    Py_DECREF(tracing.sizes);
    trace_end(tracing.trace);
    PyErr_Restore(class, value, traceback);
    return result;
}

PyObject *serve_by_class(const Call *call, PyObject *families) {
    Signatures *self = malloc(sizeof *self);
    if (!self) return NULL;
    Signature *exact = &self->exact, *general = &self->general;
    self->call = call, self->version = table_version;
    PyObject *lists[] = {exact->kept = PyList_New(0), general->kept = PyList_New(0), general->sizes = PyList_New(0),
                         general->sized = PyList_New(0), PyList_New(0)};
    PyObject *leaves = lists[4], *sizes = NULL, *result = NULL;
    exact->sizes = NULL;
    bool sound = !PyErr_Occurred() && signature_of(general, call) && PyList_Size(general->sizes) &&
                 signature_of(exact, call) && exact->leaf_count == general->leaf_count;
    /* Python code may run before the tape does, and change a list that the leaves are borrowed from. */
    for (int n = 0; sound && n < exact->leaf_count; n++)
        sound = exact->leaves[n] == general->leaves[n] && !PyList_Append(leaves, exact->leaves[n]);
    Family *family = sound && (sizes = PyList_AsTuple(general->sizes)) ? family_of(families, general) : NULL;
    if (family) {
        Exit exit;
        result = family_find(family, sizes, play_template, self, &exit);
        if (!result && !PyErr_Occurred() && family_should_trace(family)) result = traced(self, family, sizes, &exit);
        Py_XDECREF(exit.kept);
        Py_DECREF((PyObject *)family);
    }
    Py_XDECREF(sizes);
    for (size_t n = 0; n < sizeof lists / sizeof *lists; n++) Py_XDECREF(lists[n]);
    free(self);
    return result;
}
