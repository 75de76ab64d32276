/* Tapes: filling in a template's holes, storing the tape, and playing it. */
#include "core.h"

#include <string.h>

#define ON_STACK 64

size_t weight_of(PyObject *constant) {
    if (Py_IS_TYPE(constant, array_class)) return (size_t)((Array *)constant)->type->nbytes;
    if (PyArray_Check(constant)) return (size_t)PyArray_NBYTES((PyArrayObject *)constant);
    return PyBytes_Check(constant) ? (size_t)PyBytes_Size(constant) : 0;
}

PyObject *tape_filled(PyObject *template, PyObject *holes) {
    PyObject *tape = PyByteArray_FromObject(PyTuple_GetItem(template, 0));
    if (!tape) return NULL;
    TapeHeader *header = (TapeHeader *)PyByteArray_AsString(tape);
    for (Py_ssize_t n = 0; n < PyTuple_Size(holes); n++) header->nbytes += (intptr_t)weight_of(PyTuple_GetItem(holes, n));
    const char *end = (const char *)header + PyByteArray_Size(tape);
    for (Step *step = (Step *)(header + 1); (const char *)step < end; step = (Step *)(step->operands + step->count))
        for (intptr_t *operand = step->operands; operand < step->operands + step->count; operand++)
            if (*operand % 4 == 2) *operand = (intptr_t)PyTuple_GetItem(holes, *operand / 4);
    return tape;
}

void tape_store(PyObject *tape, PyObject *template, PyObject *holes, const Signature *signature, const Call *call) {
    const TapeHeader *header = (const TapeHeader *)PyByteArray_AsString(tape);
    PyObject *kept = PyTuple_Pack(3, signature->kept, PyTuple_GetItem(template, 1), holes);
    size_t length = (size_t)PyByteArray_Size(tape) / sizeof(intptr_t);
    if (kept) table_store(&signature->key, (const intptr_t *)header, length, kept, (size_t)header->nbytes, call->tapes);
    else PyErr_Clear();
    Py_XDECREF(kept);
}

static bool same(PyObject *a, PyObject *b) {
    if (a == b) return true;
    if (PyLong_CheckExact(a) && PyLong_CheckExact(b)) return PyObject_RichCompareBool(a, b, Py_EQ) == 1;
    return PyFloat_CheckExact(a) && PyFloat_CheckExact(b) &&
           !memcmp(&(double){PyFloat_AsDouble(a)}, &(double){PyFloat_AsDouble(b)}, sizeof(double));
}

static PyObject *container(intptr_t kind, PyObject *const *entries, Py_ssize_t count) {
    PyObject *result = kind == TUPLE ? PyTuple_New(count) : kind == LIST ? PyList_New(count) : PyDict_New();
    for (Py_ssize_t n = 0; result && n < count; n++) {
        if (kind == TUPLE) PyTuple_SetItem(result, n, Py_NewRef(entries[n]));
        else if (kind == LIST) PyList_SetItem(result, n, Py_NewRef(entries[n]));
        else if (n % 2 && PyDict_SetItem(result, entries[n - 1], entries[n])) Py_CLEAR(result);
    }
    return result;
}

PyObject *tape_play(const TapeHeader *header, const Signature *signature) {
    PyObject *on_stack[ON_STACK], *result = NULL;
    size_t room = (size_t)(header->registers + header->most_operands);
    PyObject **registers = room <= ON_STACK ? on_stack : PyMem_New(PyObject *, room);
    if (!registers) return NULL;
    PyObject **args = registers + header->registers;
    int filled = 0;
    /* Another thread may take a leaf out of its list. */
    for (; filled < signature->leaf_count; filled++) registers[filled] = Py_NewRef(signature->leaves[filled]);

    bool committed = false;
    for (const Step *step = (const Step *)(header + 1);; step = (const Step *)(step->operands + step->count)) {
        for (intptr_t n = 0; n < step->count; n++)
            args[n] = step->operands[n] & 1 ? registers[step->operands[n] >> 1] : (PyObject *)step->operands[n];
        if (step->kind == RETURN) {
            result = Py_NewRef(args[0]);
            break;
        }
        if (step->kind == COMMIT) {
            committed = true;
            continue;
        }
        PyObject *value = step->fast       ? step->fast(step->self, args, step->count)
                          : step->function ? call_with(step->function, args, step->count)
                                           : container(step->kind, args, step->count);
        if (!value) {
            /* Python will meet the same error, and word it as it did in the first call. */
            if (!committed && PyErr_ExceptionMatches(PyExc_Exception) && !is_foreign_error()) PyErr_Clear();
            break;
        }
        if (step->kind != GUARD) {
            registers[filled++] = value;
            continue;
        }
        bool holds = same(value, step->expected);
        Py_DECREF(value);
        if (!holds) break;
    }
    while (filled) Py_DECREF(registers[--filled]);
    if (registers != on_stack) PyMem_Free(registers);
    return result;
}
