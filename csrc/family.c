/* A family has one function's paths. Each is a whole program, for one class of shapes. Where a guard
   fails, the path that was traced for that failure goes on from the instructions that both share. */
#include "trace.h"

#include <string.h>

#define BUDGET ((size_t)32 << 20) /* bytes for the paths of all families */
/* Tracing is dearer than a plain run, so it has to be earned. Out of credit, a family seldom tries. */
#define MOST_CREDIT 128
#define HIT_EARNS 2
#define FAILURE_COSTS 16
#define RETRY_EVERY 64

struct Path {
    Path *first_child, *sibling;
    int exit, shared; /* where its parent fails, and how many instructions they share */
    int length, outcome;
    PyObject *payload;
    Instruction code[];
};

struct Family {
    PyObject_HEAD
    PyObject *function;
    PyObject *kept; /* NULL, or a list that holds the paths, as bytearrays, and all that they name */
    Path *root;
    Family *next, **link; /* among those that have paths */
    size_t nbytes;
    int credit;
    unsigned misses;
    bool is_for_export; /* it traces every miss, and keeps its paths whatever the budget */
};

PyTypeObject *family_class;
static Family *families;
static size_t path_bytes;
static bool traces_at_once;

static int drop_paths(PyObject *object) {
    Family *self = (Family *)object;
    if (self->link && (*self->link = self->next)) self->next->link = self->link;
    path_bytes -= self->nbytes;
    self->link = NULL, self->root = NULL, self->nbytes = 0, self->credit = MOST_CREDIT;
    Py_CLEAR(self->kept);
    return 0;
}

void families_forget(void) {
    while (families) drop_paths((PyObject *)families);
}

PyObject *family_find(Family *self, PyObject *argument, PathUser use, void *context, Exit *exit) {
    *exit = (Exit){Py_XNewRef(self->kept), NULL, 0};
    if (!self->root) return NULL;
    PyObject *made = Py_BuildValue("[O]", argument), *result = NULL;
    Word *words = NULL;
    for (Path *path = self->root; made && path;) {
        Word *room = PyMem_Realloc(words, (size_t)path->length * sizeof *words);
        if (!room) break;
        exit->path = path, exit->at = execute_from(path->code, path->shared, path->length, words = room, made);
        if (PyErr_Occurred()) {
            /* Python will meet the same error, and word it as in a first call. */
            if (PyErr_ExceptionMatches(PyExc_Exception) && !is_foreign_error()) PyErr_Clear();
            break;
        }
        if (exit->at == path->length && ((result = use(path->payload, words[path->outcome].object, context)) || PyErr_Occurred()))
            break;
        for (path = path->first_child; path && path->exit != exit->at;) path = path->sibling;
    }
    if (result && self->credit < MOST_CREDIT) self->credit += HIT_EARNS;
    PyMem_Free(words);
    Py_XDECREF(made);
    return result;
}

/* A program whose shapes never change pays nothing. */
bool family_should_trace(Family *self) {
    unsigned misses = self->misses++;
    return traces_at_once || self->is_for_export || (misses && (self->credit > 0 || misses % RETRY_EVERY == 0));
}

void family_learn(Family *self, const Exit *exit, Trace *trace, PyObject *outcome, PyObject *payload, size_t nbytes) {
    int node = outcome && !trace->is_spoiled ? trace_build(trace, outcome) : -1;
    if (self->credit > 0) self->credit -= node < 0 ? FAILURE_COSTS : 1;
    if (node < 0) return;
    size_t code_bytes = (size_t)trace->length * sizeof(Instruction);
    nbytes = self->is_for_export ? 0 : nbytes + code_bytes;
    if (path_bytes + nbytes > BUDGET && nbytes < BUDGET / 4) families_forget();
    PyObject *bytes = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)(sizeof(Path) + code_bytes));
    PyObject *entry = bytes ? PyTuple_Pack(3, bytes, trace->kept, payload) : NULL;
    PyObject *kept = !entry ? NULL : exit->kept ? Py_NewRef(exit->kept) : PyList_New(0);
    /* Python has run meanwhile, and may have changed the family. */
    if (kept && nbytes < BUDGET / 4 && self->kept == exit->kept && (exit->path || !self->root) && !PyList_Append(kept, entry)) {
        Path *path = (Path *)PyByteArray_AsString(bytes), *parent = exit->path;
        *path = (Path){NULL, parent ? parent->first_child : NULL, exit->at, 0, trace->length, node, payload};
        memcpy(path->code, trace->code, code_bytes);
        while (path->shared < exit->at && path->shared < path->length &&
               !memcmp(path->code + path->shared, parent->code + path->shared, sizeof(Instruction)))
            path->shared++;
        if (parent) parent->first_child = path;
        else self->root = path, self->kept = Py_NewRef(kept);
        if (!parent && !self->is_for_export) {
            if ((self->next = families)) families->link = &self->next;
            *(self->link = &families) = self;
        }
        self->nbytes += nbytes, path_bytes += nbytes;
    }
    PyErr_Clear();
    Py_XDECREF(kept);
    Py_XDECREF(entry);
    Py_XDECREF(bytes);
}

/* As a function */

static PyObject *as_it_is(PyObject *Py_UNUSED(payload), PyObject *outcome, void *Py_UNUSED(context)) {
    return Py_NewRef(outcome);
}

/* NULL without an error if the call is to be made without symbols. */
static PyObject *traced_call(Family *self, PyObject *args, const Exit *exit) {
    uint64_t version = table_version;
    PyObject *opened, *result = NULL;
    bool keeps_error = false, is_spoiled = false;
    Trace *trace = trace_new(args, &opened);
    if (trace) {
        PyObject *outcome = PyObject_Call(self->function, opened, NULL);
        if (!outcome) trace_tell("raised");
        PyObject *class, *value, *traceback;
        PyErr_Fetch(&class, &value, &traceback);
        if (version == table_version || self->is_for_export) family_learn(self, exit, trace, outcome, Py_None, 0);
        if (outcome && !trace->is_spoiled) result = concrete_for(trace, outcome);
        if (class) PyErr_Restore(class, value, traceback);
        is_spoiled = trace->is_spoiled, keeps_error = self->is_for_export && !is_spoiled;
        Py_XDECREF(outcome);
        Py_DECREF(opened);
        trace_end(trace);
    }
    if (!keeps_error && PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception) && (is_spoiled || !is_foreign_error()))
        PyErr_Clear();
    return result;
}

static PyObject *family_call(PyObject *object, PyObject *args, PyObject *kwargs) {
    Family *self = (Family *)object;
    if (kwargs) return wrong_arguments();
    if (replay_pauses && !self->is_for_export) return PyObject_Call(self->function, args, NULL);
    Exit exit;
    PyObject *result = family_find(self, args, as_it_is, NULL, &exit);
    if (!result && !PyErr_Occurred() && family_should_trace(self)) result = traced_call(self, args, &exit);
    Py_XDECREF(exit.kept);
    return result || PyErr_Occurred() ? result : PyObject_Call(self->function, args, NULL);
}

PyObject *family_new(PyObject *function) {
    Family *self = (Family *)PyType_GenericAlloc(family_class, 0);
    if (self) self->function = Py_NewRef(function), self->credit = MOST_CREDIT;
    return (PyObject *)self;
}

static PyObject *family_construct(PyTypeObject *Py_UNUSED(class), PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *function;
    int is_for_export = false;
    Family *self = PyArg_ParseTuple(args, "O|p", &function, &is_for_export) ? (Family *)family_new(function) : NULL;
    if (self) self->is_for_export = is_for_export;
    return (PyObject *)self;
}

static Py_ssize_t path_count(PyObject *self) { return ((Family *)self)->kept ? PyList_Size(((Family *)self)->kept) : 0; }

static PyObject *path_at(PyObject *self, Py_ssize_t number) {
    if (number >= path_count(self)) return PyErr_Format(PyExc_IndexError, "there is no path %zd", number);
    PyObject *entry = PyList_GetItem(((Family *)self)->kept, number);
    const Path *path = entry ? (const Path *)PyByteArray_AsString(PyTuple_GetItem(entry, 0)) : NULL;
    return path ? Py_BuildValue("y#O", path->code, path->length * (Py_ssize_t)sizeof(Instruction), PyTuple_GetItem(entry, 1)) : NULL;
}

static int family_traverse(PyObject *object, visitproc visit, void *arg) {
    Py_VISIT((PyObject *)Py_TYPE(object));
    Py_VISIT(((Family *)object)->function);
    Py_VISIT(((Family *)object)->kept);
    return 0;
}

static void family_dealloc(PyObject *object) {
    PyObject_GC_UnTrack(object);
    drop_paths(object);
    Py_DECREF(((Family *)object)->function);
    free_object(object);
}

static PyType_Slot slots[] = {
    {Py_tp_new, family_construct}, {Py_tp_call, family_call},       {Py_tp_traverse, family_traverse},
    {Py_tp_clear, drop_paths},     {Py_tp_dealloc, family_dealloc}, {Py_sq_length, path_count},
    {Py_sq_item, path_at},         {0},
};

static PyType_Spec spec = {"ndlayout._core.Family", sizeof(Family), 0, SEALED | Py_TPFLAGS_HAVE_GC, slots};

FUNCTION(watch_traces) {
    if (count != 2) return wrong_arguments();
    PyObject *earlier = trace_listener;
    traces_at_once = args[0] == Py_True, trace_listener = args[1] == Py_None ? NULL : Py_NewRef(args[1]);
    Py_XDECREF(earlier);
    Py_RETURN_NONE;
}

static PyObject *bytes_of_paths(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyLong_FromSize_t(path_bytes);
}

static PyMethodDef functions[] = {FAST("watch_traces", watch_traces), {"path_bytes", bytes_of_paths, METH_NOARGS, NULL}, {0}};

#define QUOTED(...) #__VA_ARGS__
#define EXPANDED(...) QUOTED(__VA_ARGS__)

int family_register(PyObject *module) {
    return PyModule_AddStringConstant(module, "OPERATIONS", EXPANDED(OPERATIONS)) ||
           !(family_class = add_type(module, &spec)) || PyModule_AddFunctions(module, functions);
}
