/* Writes the int64 words that kernels read, so that a path needs no Python for them. */
#include "trace.h"

#include <string.h>

#define MOST_LOOPS 64
#define MOST_COLUMNS 2

/* How many bytes it takes, or -1. Without `to` it only counts. */
static Py_ssize_t pack(PyObject *part, char *to) {
    if (PyBytes_Check(part)) {
        if (to) memcpy(to, PyBytes_AsString(part), (size_t)PyBytes_Size(part));
        return PyBytes_Size(part);
    }
    if (!PyTuple_Check(part)) {
        if (!PyLong_Check(part)) return wrong_arguments(), -1;
        int64_t word = to ? PyLong_AsLongLong(part) : 0;
        if (to) memcpy(to, &word, sizeof word);
        return word == -1 && PyErr_Occurred() ? -1 : (Py_ssize_t)sizeof word;
    }
    Py_ssize_t total = 0;
    for (Py_ssize_t n = 0, count = PyTuple_Size(part); n < count; n++) {
        Py_ssize_t nbytes = pack(PyTuple_GetItem(part, n), to ? to + total : NULL);
        if (nbytes < 0) return -1;
        total += nbytes;
    }
    return total;
}

static bool flatten(PyObject *part, PyObject *entries) {
    bool sound = PyTuple_Check(part) || !PyList_Append(entries, part);
    for (Py_ssize_t n = 0; sound && PyTuple_Check(part) && n < PyTuple_Size(part); n++)
        sound = flatten(PyTuple_GetItem(part, n), entries);
    return sound;
}

/* As `computed` would, but the integers never become objects. A node, or -1. */
static int traced(Trace *trace, PyObject *parts) {
    PyObject *entries = PyList_New(0);
    int count = entries && flatten(parts, entries) ? (int)PyList_Size(entries) : -1, node = count < 0 ? -1 : 0;
    Instruction *made = PyMem_New(Instruction, count + 2);
    for (int n = 0; made && n < count && node >= 0; n++) {
        PyObject *entry = PyList_GetItem(entries, n);
        Symbol *symbol = Py_IS_TYPE(entry, symbol_class) ? (Symbol *)entry : NULL;
        if (symbol && (symbol->trace != trace || symbol->kind == REAL)) node = -1;
        else if (symbol) node = symbol->node;
        else if (PyLong_Check(entry)) node = trace_constant(trace, (Word){.integer = PyLong_AsLongLong(entry)}, INTEGER);
        else node = trace_build(trace, entry);
        made[n] = (Instruction){ENTRY, PyErr_Occurred() ? node = -1 : node, symbol ? symbol->kind == OPAQUE : !PyLong_Check(entry)};
    }
    for (int n = 0; made && n < count && node >= 0; n++) node = trace_add(trace, ENTRY, made[n].a, made[n].b);
    node = made && node >= 0 ? trace_add(trace, NEW_WORDS, 0, count) : -1;
    if (node < 0) PyErr_Clear(), trace_spoil(trace, "words could not be packed");
    PyMem_Free(made);
    Py_XDECREF(entries);
    return node;
}

static PyObject *words(PyObject *Py_UNUSED(module), PyObject *given) {
    Trace *trace = trace_within(given);
    int is_open = trace ? trace_is_open(trace) : 0, node = is_open > 0 ? traced(trace, given) : -1;
    if (is_open < 0 || node >= 0) return node < 0 ? NULL : symbol_at(trace, node, OPAQUE);
    PyObject *parts = trace ? concrete(given, false) : Py_NewRef(given);
    Py_ssize_t nbytes = parts ? pack(parts, NULL) : -1;
    PyObject *result = nbytes < 0 ? NULL : PyBytes_FromStringAndSize(NULL, nbytes);
    if (result && pack(parts, PyBytes_AsString(result)) < 0) Py_CLEAR(result);
    Py_XDECREF(parts);
    return result;
}

static PyObject *offsets(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_ssize_t count, last, columns;
    PyObject *chain;
    if (!PyArg_ParseTuple(args, "nnnO!", &count, &last, &columns, &PyTuple_Type, &chain)) return NULL;
    Py_ssize_t loops = PyTuple_Size(chain);
    if (count < 0 || count > PY_SSIZE_T_MAX / 64 || columns < 1 || columns > MOST_COLUMNS || loops > MOST_LOOPS)
        return wrong_arguments();
    struct {
        long long index, extent, strides[MOST_COLUMNS];
    } state[MOST_LOOPS] = {0};
    for (Py_ssize_t n = 0; n < loops; n++)
        if (!PyArg_ParseTuple(PyTuple_GetItem(chain, n), "LL|L", &state[n].extent, state[n].strides, state[n].strides + 1))
            return NULL;
    PyObject *result = PyBytes_FromStringAndSize(NULL, count * columns * (Py_ssize_t)sizeof(int64_t));
    char *to = result ? PyBytes_AsString(result) : NULL;
    uint64_t row[MOST_COLUMNS] = {0}; /* unsigned, since a loop's last step may pass any limit */
    for (Py_ssize_t index = 0; to && index < count; index++) {
        for (Py_ssize_t column = 0; column < columns; column++, to += sizeof *row) memcpy(to, row + column, sizeof *row);
        for (Py_ssize_t n = 0; index < last && n < loops; n++) {
            bool wraps = ++state[n].index == state[n].extent;
            uint64_t steps = wraps ? 1 - (uint64_t)state[n].extent : 1;
            for (int column = 0; column < MOST_COLUMNS; column++) row[column] += steps * (uint64_t)state[n].strides[column];
            if (!wraps) break;
            state[n].index = 0;
        }
    }
    return result;
}

static PyMethodDef functions[] = {{"packed_words", words, METH_VARARGS, NULL}, {"offsets", offsets, METH_VARARGS, NULL}, {0}};

int words_register(PyObject *module) { return PyModule_AddFunctions(module, functions); }
