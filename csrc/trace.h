/* Shape classes: Python runs once on symbols, and leaves a short program that does its arithmetic
   for other sizes. Each comparison is a guard, so the program gives just what Python would. */
#ifndef NDLAYOUT_TRACE_H
#define NDLAYOUT_TRACE_H

#include "core.h"

/* Instruction n fills word n from the words `a` and `b`. Guards fill nothing. */
#define OPERATIONS                                                                                        \
    CONSTANT, /* `a` and `b` are its bits: an integer's, a real's or an object's address */               \
    ADD, SUBTRACT, MULTIPLY, FLOOR_DIVIDE, REMAINDER, MINIMUM, MAXIMUM, GCD,                              \
    TO_REAL, REAL_ADD, REAL_SUBTRACT, REAL_MULTIPLY, REAL_DIVIDE, REAL_MINIMUM, REAL_MAXIMUM,             \
    FLOOR, RINT, /* from a real to an integer */                                                          \
    LESS, AT_MOST, EQUAL, UNEQUAL, REAL_LESS, REAL_AT_MOST, REAL_EQUAL, REAL_UNEQUAL,                     \
    /* Taking objects apart. ITEM and HAS_LENGTH have a plain number in `b`. */                           \
    ARGUMENT, INTEGER_OF, REAL_OF, ITEM, KIND_OF, WORDS_OF, SLICE_PARTS, IS_SAME, HAS_CLASS, HAS_LENGTH,  \
    /* Making them. The `b` entries of a tuple, or of packed words, come right before it. A tuple's       \
       `a` is its class. Among words, an entry's `b` says whether it is bytes, and not an integer. */     \
    FROM_INTEGER, FROM_REAL, ENTRY, NEW_TUPLE, NEW_WORDS, APPLY

typedef enum { OPERATIONS } Operation;

typedef struct {
    int32_t operation, a, b;
} Instruction;

typedef union {
    int64_t integer;
    double real;
    PyObject *object; /* borrowed */
} Word;

/* instructions.c. `made` is a list that starts with the argument, and gets every new object. */
int execute_from(const Instruction *code, int first, int end, Word *words, PyObject *made); /* where it stops */

/* trace.c */
typedef struct {
    /* Of an integer: its polynomial's value at a random point, so n * c and c * n are one node. */
    uint64_t fingerprint;
    PyObject *symbol; /* borrowed, or NULL */
    bool is_fixed;    /* whether guards allow it just one value */
} Node;

struct Trace {
    int users;
    int pauses; /* code is running that a later call will run without symbols */
    bool is_spoiled, is_over;
    bool has_acted; /* the call cannot start again, so nothing may be refused */
    int length, room, *slots;
    Instruction *code;
    Word *words;
    Node *nodes;
    PyObject *kept, *made; /* lists: the program's constants, and this run's objects */
};

typedef enum { INTEGER, REAL, OPAQUE } SymbolKind;

typedef struct {
    PyObject_HEAD
    Trace *trace;
    int node;
    SymbolKind kind;
    Word word;
} Symbol;

extern int live_traces;
extern PyObject *trace_listener;
Trace *trace_new(PyObject *argument, PyObject **opened); /* `opened` is the argument in symbols */
void trace_end(Trace *trace);
void trace_release(Trace *trace);
void trace_spoil(Trace *trace, const char *why);
int trace_is_open(Trace *trace); /* 0 if its symbols are just numbers now; -1 with an error if over */
void trace_tell(const char *what);

/* These give a node, or -1. Only a called function's error is left set. */
int trace_add(Trace *trace, Operation operation, int a, int b);
int trace_constant(Trace *trace, Word word, SymbolKind kind);
int trace_build(Trace *trace, PyObject *value);

/* symbol.c */
extern PyTypeObject *symbol_class;
PyObject *symbol_at(Trace *trace, int node, SymbolKind kind); /* a plain number if it is fixed */
PyObject *symbol_value(PyObject *symbol, bool guards);

/* structures.c: symbols within tuples, lists, dicts, slices, array types and arrays. */
PyObject *trace_open(Trace *trace, int node, bool is_argument);
PyObject *concrete(PyObject *value, bool guards); /* with `guards`, a path holds only for these values */
/* For a trace that rebuilds the value in each call. One that it is nested in cannot, so gets guards. */
PyObject *concrete_for(const Trace *trace, PyObject *value);
Trace *trace_within(PyObject *value);

/* family.c: the paths that one function has taken, as a tree. */
typedef struct Family Family;
typedef struct Path Path;
typedef struct {
    PyObject *kept; /* holds the paths */
    Path *path;     /* the last one tried, or NULL */
    int at;         /* and its instruction that failed */
} Exit;

/* Uses what a path gives. NULL without an error asks for another path. */
typedef PyObject *(*PathUser)(PyObject *payload, PyObject *outcome, void *context);

extern PyTypeObject *family_class;
extern int replay_pauses;
PyObject *family_new(PyObject *function);
PyObject *family_find(Family *family, PyObject *argument, PathUser use, void *context, Exit *exit);
bool family_should_trace(Family *family);
/* `outcome` is NULL if the trace has failed. The payload keeps `nbytes` alive. */
void family_learn(Family *family, const Exit *exit, Trace *trace, PyObject *outcome, PyObject *payload, size_t nbytes);
void families_forget(void);

int symbol_register(PyObject *module), structures_register(PyObject *module), family_register(PyObject *module);

#endif
