/* A trace: the instructions of one run on symbols, each written once, with this run's values. */
#include "trace.h"

#include <stdlib.h>
#include <string.h>

#define MOST_NODES (1 << 17)

int live_traces;
PyObject *trace_listener;

void trace_tell(const char *what) {
    if (!trace_listener) return;
    PyObject *class, *value, *traceback;
    PyErr_Fetch(&class, &value, &traceback);
    PyErr_NormalizeException(&class, &value, &traceback);
    if (traceback) PyException_SetTraceback(value, traceback);
    Py_XDECREF(PyObject_CallFunction(trace_listener, "sO", what, value ? value : Py_None));
    PyErr_Restore(class, value, traceback);
}

void trace_spoil(Trace *self, const char *why) {
    if (!self->is_spoiled) self->is_spoiled = true, trace_tell(why);
}

int trace_is_open(Trace *self) {
    if (self->is_over) return PyErr_SetString(PyExc_RuntimeError, "a size has outlived the call that traced it"), -1;
    if (self->pauses) trace_spoil(self, "a size was hidden in an object that a replay would keep");
    return !self->is_spoiled;
}

static uint64_t mixed(uint64_t a, uint64_t b) {
    a = (a ^ a >> 31) * 0x9E3779B97F4A7C15u + b;
    a = (a ^ a >> 29) * 0xBF58476D1CE4E5B9u;
    return a ^ a >> 32;
}

/* `slots` is a hash table of nodes, with twice the room. -1 is free. */
static int *slot_of(Trace *self, uint64_t fingerprint, Word word) {
    size_t mask = 2 * (size_t)self->room - 1;
    for (size_t at = mixed(fingerprint, 0) & mask;; at = (at + 1) & mask) {
        int node = self->slots[at];
        if (node < 0 || (self->nodes[node].fingerprint == fingerprint && self->words[node].integer == word.integer))
            return self->slots + at;
    }
}

static bool enlarge(void *array, size_t nbytes) {
    void *larger = realloc(*(void **)array, nbytes);
    return larger && (*(void **)array = larger);
}

static bool make_room(Trace *self) {
    if (self->length < self->room) return true;
    size_t room = self->room ? 2 * (size_t)self->room : 1024;
    if (room > MOST_NODES || !enlarge(&self->code, room * sizeof *self->code) ||
        !enlarge(&self->words, room * sizeof *self->words) || !enlarge(&self->nodes, room * sizeof *self->nodes) ||
        !enlarge(&self->slots, 2 * room * sizeof *self->slots))
        return trace_spoil(self, "the trace is too long"), false;
    self->room = (int)room;
    memset(self->slots, -1, 2 * room * sizeof *self->slots);
    for (int node = self->length; node--;) *slot_of(self, self->nodes[node].fingerprint, self->words[node]) = node;
    return true;
}

/* The instruction at the end has been executed. It stays unless an earlier one gives the same. */
static int settle(Trace *self, uint64_t fingerprint, bool is_fixed) {
    int node = self->length, *slot = slot_of(self, fingerprint, self->words[node]);
    if (*slot >= 0) return *slot;
    self->nodes[node] = (Node){fingerprint, NULL, is_fixed};
    return *slot = self->length++;
}

int trace_constant(Trace *self, Word word, SymbolKind kind) {
    if (self->is_spoiled || !make_room(self)) return -1;
    int next = self->length;
    self->code[next].operation = CONSTANT, self->words[next] = word;
    memcpy(&self->code[next].a, &word, sizeof word);
    int node = settle(self, kind == INTEGER ? (uint64_t)word.integer : mixed(kind, (uint64_t)word.integer), true);
    if (kind != OPAQUE || node != next || !PyList_Append(self->kept, word.object)) return node;
    return PyErr_Clear(), trace_spoil(self, "no memory"), -1;
}

static uint64_t fingerprint_of(const Trace *self, Operation operation, int a, int b) {
    /* What is made is a new object each time, and a tuple's entries must lie together. */
    if (operation == ARGUMENT || operation >= ENTRY) return mixed(operation, (uint64_t)self->length);
    uint64_t x = self->nodes[a].fingerprint;
    uint64_t y = operation == ITEM || operation == HAS_LENGTH ? (uint64_t)b : self->nodes[b].fingerprint;
    if (operation == ADD) return x + y;
    if (operation == SUBTRACT) return x - y;
    if (operation == MULTIPLY) return x * y;
    return mixed(mixed(operation, x), y) | 1; /* odd, so that products keep all their bits */
}

int trace_add(Trace *self, Operation operation, int a, int b) {
    if (a < 0 || b < 0 || self->is_spoiled || !make_room(self)) return -1;
    int node = self->length;
    uint64_t fingerprint = fingerprint_of(self, operation, a, b);
    self->code[node] = (Instruction){operation, a, b}, self->words[node].integer = 0;
    self->pauses++;
    bool holds = execute_from(self->code, node, node + 1, self->words, self->made) > node;
    self->pauses--;
    if (!holds) return -1;
    /* As in n - n, the sizes have cancelled. */
    if (ADD <= operation && operation <= MULTIPLY && fingerprint == (uint64_t)self->words[node].integer)
        return trace_constant(self, self->words[node], INTEGER);
    if (operation == EQUAL && self->nodes[b].is_fixed) self->nodes[a].is_fixed = true;
    return settle(self, fingerprint, false);
}

Trace *trace_new(PyObject *argument, PyObject **opened) {
    Trace *self = calloc(1, sizeof *self);
    if (!self) return (Trace *)PyErr_NoMemory();
    self->users = 1, live_traces++;
    *opened = NULL;
    if ((self->kept = PyList_New(0)) && (self->made = Py_BuildValue("[O]", argument))) {
        int node = trace_add(self, ARGUMENT, 0, 0);
        *opened = node < 0 ? PyErr_NoMemory() : trace_open(self, node, true);
    }
    if (*opened) return self;
    return trace_end(self), NULL;
}

void trace_end(Trace *self) {
    self->is_over = true, live_traces--;
    free(self->code), free(self->words), free(self->nodes), free(self->slots);
    Py_XDECREF(self->kept);
    Py_XDECREF(self->made);
    trace_release(self);
}

void trace_release(Trace *self) {
    if (!--self->users) free(self);
}
