/* Between objects and symbols: taking an object apart in a trace, and putting one together. */
#include "trace.h"

#define MOST_LEVELS (4 * MOST_DEPTH)

static PyObject *slice_names[3], *type_of_name;

PyObject *slice_parts(PyObject *slice) {
    PyObject *parts = PyTuple_New(3);
    for (int n = 0; parts && n < 3; n++) PyTuple_SetItem(parts, n, PyObject_GetAttr(slice, slice_names[n]));
    return parts;
}

static PyObject *tuple_like(PyObject *model, PyObject *entries) {
    PyObject *args = PyTuple_Pack(1, entries);
    PyObject *result = args ? ((newfunc)PyType_GetSlot(&PyTuple_Type, Py_tp_new))(Py_TYPE(model), args, NULL) : NULL;
    Py_XDECREF(args);
    return result;
}

static int object_constant(Trace *trace, PyObject *object) {
    Word word = {0};
    word.object = object;
    return trace_constant(trace, word, OPAQUE);
}

/* Without symbols */

typedef struct {
    bool guards, only_looks;
    const Trace *spared; /* it gets no guards */
    int levels;
    Trace *trace; /* of the last symbol met */
} Search;

static PyObject *concrete_leaf(PyObject *value, void *context);

static PyObject *concrete_in(PyObject *value, Search *search) {
    if (search->levels == MOST_LEVELS) return Py_NewRef(value);
    search->levels++;
    PyObject *result = replaced(value, concrete_leaf, search, 2 * MOST_DEPTH);
    search->levels--;
    return result;
}

static PyObject *concrete_leaf(PyObject *value, void *context) {
    Search *search = context;
    if (Py_IS_TYPE(value, symbol_class)) {
        search->trace = ((Symbol *)value)->trace;
        return search->only_looks ? Py_NewRef(value) : symbol_value(value, search->guards && search->trace != search->spared);
    }
    bool is_array = Py_IS_TYPE(value, array_class);
    ArrayType *type = is_array ? ((Array *)value)->symbolic_type : Py_IS_TYPE(value, array_type_class) ? (ArrayType *)value : NULL;
    if (type && type->concrete && !(is_array && type->trace->is_over)) {
        search->trace = type->trace;
        PyObject *words = search->guards ? concrete_in(type->words, search) : Py_NewRef(Py_None);
        Py_XDECREF(words);
        return !words ? NULL : Py_NewRef(is_array ? ((Array *)value)->owner : (PyObject *)type->concrete);
    }
    bool is_slice = PySlice_Check(value);
    if (!is_slice && !PyTuple_Check(value)) return Py_NewRef(value);
    PyObject *parts = is_slice ? slice_parts(value) : PyTuple_GetSlice(value, 0, PY_SSIZE_T_MAX);
    PyObject *values = parts ? concrete_in(parts, search) : NULL;
    PyObject *result = !values ? NULL
                       : values == parts ? Py_NewRef(value)
                       : is_slice        ? PyObject_CallObject((PyObject *)&PySlice_Type, values)
                                         : tuple_like(value, values);
    Py_XDECREF(parts);
    Py_XDECREF(values);
    return result;
}

PyObject *concrete(PyObject *value, bool guards) { return concrete_in(value, &(Search){.guards = guards}); }

PyObject *concrete_for(const Trace *trace, PyObject *value) {
    return concrete_in(value, &(Search){.guards = true, .spared = trace});
}

Trace *trace_within(PyObject *value) {
    Search search = {.only_looks = true};
    if (!live_traces) return NULL;
    PyObject *result = concrete_in(value, &search);
    if (!result) PyErr_Clear();
    if (!result && search.trace) trace_spoil(search.trace, "no memory");
    Py_XDECREF(result);
    return search.trace;
}

/* Opening */

static PyObject *open_tuple(Trace *trace, int node, bool is_argument) {
    if (node < 0) return PyErr_Occurred() ? NULL : PyErr_NoMemory();
    PyObject *tuple = trace->words[node].object, *entries = PyList_New(0);
    int count = (int)PyTuple_Size(tuple);
    trace_add(trace, HAS_LENGTH, node, count);
    for (int n = 0; entries && n < count; n++) {
        int item = trace_add(trace, ITEM, node, n);
        PyObject *entry = item < 0 ? Py_NewRef(PyTuple_GetItem(tuple, n)) : trace_open(trace, item, is_argument);
        if (!entry || PyList_Append(entries, entry)) Py_CLEAR(entries);
        Py_XDECREF(entry);
    }
    PyObject *result = entries ? tuple_like(tuple, entries) : NULL;
    Py_XDECREF(entries);
    return result;
}

/* Python makes it from the words of its layout, so it is the very type that `array_type` gives. */
static PyObject *open_type(Trace *trace, int node, bool is_argument) {
    ArrayType *type = (ArrayType *)trace->words[node].object;
    int kind = trace_add(trace, KIND_OF, node, 0);
    trace_add(trace, IS_SAME, kind, object_constant(trace, type->kind));
    PyObject *words = open_tuple(trace, trace_add(trace, WORDS_OF, node, 0), is_argument);
    PyObject *opened = words ? PyObject_CallMethodObjArgs(type->kind, type_of_name, words, NULL) : NULL;
    Py_XDECREF(words);
    if (!opened || opened == (PyObject *)type) return opened;
    if (Py_IS_TYPE(opened, array_type_class) && ((ArrayType *)opened)->concrete == type) ((ArrayType *)opened)->node = node;
    else Py_DECREF(opened), opened = wrong_arguments();
    return opened;
}

PyObject *trace_open(Trace *trace, int node, bool is_argument) {
    PyObject *value = trace->words[node].object;
    if (PyLong_CheckExact(value) || PyFloat_CheckExact(value)) {
        SymbolKind kind = PyLong_CheckExact(value) ? INTEGER : REAL;
        int number = trace_add(trace, kind == INTEGER ? INTEGER_OF : REAL_OF, node, 0);
        if (number < 0) return trace_spoil(trace, "a number is out of range"), Py_NewRef(value);
        /* These take paths of their own anyway, and shorten all arithmetic. */
        Word word = trace->words[number];
        if (is_argument && kind == INTEGER && (uint64_t)word.integer <= 1)
            trace_add(trace, EQUAL, number, trace_constant(trace, word, INTEGER));
        return symbol_at(trace, number, kind);
    }
    bool is_type = Py_IS_TYPE(value, array_type_class);
    if (is_type || PyTuple_Check(value) || PySlice_Check(value)) {
        trace_add(trace, HAS_CLASS, node, object_constant(trace, (PyObject *)Py_TYPE(value)));
        if (is_type) return open_type(trace, node, is_argument);
        if (PyTuple_Check(value)) return open_tuple(trace, node, is_argument);
        PyObject *parts = open_tuple(trace, trace_add(trace, SLICE_PARTS, node, 0), is_argument);
        PyObject *slice = parts ? PyObject_CallObject((PyObject *)&PySlice_Type, parts) : NULL;
        Py_XDECREF(parts);
        return slice;
    }
    if (value != Py_None && value != Py_Ellipsis && !PyBool_Check(value)) return symbol_at(trace, node, OPAQUE);
    trace_add(trace, IS_SAME, node, object_constant(trace, value));
    return Py_NewRef(value);
}

/* Building */

static int build_tuple(Trace *trace, PyObject *tuple) {
    int count = (int)PyTuple_Size(tuple), *entries = PyMem_New(int, count + 1), node = 0;
    if (!entries) return -1;
    for (int n = 0; n < count && node >= 0; n++) node = entries[n] = trace_build(trace, PyTuple_GetItem(tuple, n));
    int class = object_constant(trace, (PyObject *)Py_TYPE(tuple));
    for (int n = 0; n < count && node >= 0; n++) node = trace_add(trace, ENTRY, entries[n], 0);
    PyMem_Free(entries);
    return node < 0 ? -1 : trace_add(trace, NEW_TUPLE, class, count);
}

/* It takes the reference to `args`. */
static int build_call(Trace *trace, void *class, PyObject *args) {
    int arguments = args ? build_tuple(trace, args) : -1;
    Py_XDECREF(args);
    return trace_add(trace, APPLY, object_constant(trace, class), arguments);
}

/* Tuples are built even if they are constant, so that like paths have the same instructions. */
static int built(Trace *trace, PyObject *value) {
    if (Py_IS_TYPE(value, symbol_class)) {
        Symbol *symbol = (Symbol *)value;
        if (symbol->trace != trace) return -1;
        if (symbol->kind == OPAQUE) return symbol->node;
        return trace_add(trace, symbol->kind == INTEGER ? FROM_INTEGER : FROM_REAL, symbol->node, 0);
    }
    int overflows = 1;
    Word word = {.integer = PyLong_CheckExact(value) ? PyLong_AsLongLongAndOverflow(value, &overflows) : 0};
    if (!overflows) return trace_add(trace, FROM_INTEGER, trace_constant(trace, word, INTEGER), 0);
    if (PyTuple_Check(value)) return build_tuple(trace, value);
    if (PySlice_Check(value)) return build_call(trace, &PySlice_Type, slice_parts(value));
    ArrayType *type = Py_IS_TYPE(value, array_type_class) ? (ArrayType *)value : NULL;
    if (!type || !type->concrete) return trace_within(value) ? -1 : object_constant(trace, value);
    if (type->trace != trace) return -1;
    if (type->node < 0) type->node = build_call(trace, array_type_class, PyTuple_Pack(2, type->kind, type->words));
    return type->node;
}

int trace_build(Trace *trace, PyObject *value) {
    int node = built(trace, value);
    if (node < 0) trace_spoil(trace, "a size is in an object that cannot be built again"), PyErr_Clear();
    return node;
}

/* For Python */

FUNCTION(computed) {
    if (!count) return wrong_arguments();
    PyObject *arguments = PyTuple_New(count - 1), *result = NULL;
    if (!arguments) return NULL;
    for (Py_ssize_t n = 1; n < count; n++) PyTuple_SetItem(arguments, n - 1, Py_NewRef(args[n]));
    void *recording = recording_pause();
    Trace *trace = trace_within(arguments);
    int is_open = trace ? trace_is_open(trace) : 0, node = is_open > 0 ? trace_build(trace, arguments) : -1;
    if (node >= 0) node = trace_add(trace, APPLY, object_constant(trace, args[0]), node);
    if (node >= 0) result = trace_open(trace, node, false);
    else if (!PyErr_Occurred()) {
        PyObject *values = trace ? concrete_for(trace, arguments) : Py_NewRef(arguments);
        result = values ? PyObject_Call(args[0], values, NULL) : NULL;
        Py_XDECREF(values);
    }
    /* Python may catch the error, and a path cannot. */
    if (!result && is_open > 0) trace_spoil(trace, "a computed call has raised");
    recording_resume(recording);
    Py_DECREF(arguments);
    return result;
}

static PyObject *fixed(PyObject *Py_UNUSED(module), PyObject *value) {
    return live_traces ? concrete(value, true) : Py_NewRef(value);
}

static PyObject *peek(PyObject *Py_UNUSED(module), PyObject *value) {
    return live_traces ? concrete(value, false) : Py_NewRef(value);
}

static PyObject *is_symbolic(PyObject *Py_UNUSED(module), PyObject *value) {
    return PyBool_FromLong(trace_within(value) != NULL);
}

static PyObject *is_tracing(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) { return PyBool_FromLong(live_traces); }

static PyObject *node_of(PyObject *Py_UNUSED(module), PyObject *symbol) {
    return Py_IS_TYPE(symbol, symbol_class) ? PyLong_FromLong(((Symbol *)symbol)->node) : wrong_arguments();
}

static PyObject *as_index(PyObject *Py_UNUSED(module), PyObject *value) {
    bool is_size = Py_IS_TYPE(value, symbol_class) && ((Symbol *)value)->kind == INTEGER;
    return is_size ? Py_NewRef(value) : PyNumber_Index(value);
}

static PyMethodDef functions[] = {
    FAST("computed", computed),
    {"fixed", fixed, METH_O, NULL},
    {"peek", peek, METH_O, NULL},
    {"is_symbolic", is_symbolic, METH_O, NULL},
    {"is_tracing", is_tracing, METH_NOARGS, NULL},
    {"node_of", node_of, METH_O, NULL},
    {"as_index", as_index, METH_O, NULL},
    {0},
};

int structures_register(PyObject *module) {
    const char *names[] = {"start", "stop", "step"};
    for (int n = 0; n < 3; n++)
        if (!(slice_names[n] = PyUnicode_InternFromString(names[n]))) return -1;
    return !(type_of_name = PyUnicode_InternFromString("type_of")) || PyModule_AddFunctions(module, functions);
}
