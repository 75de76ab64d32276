/* What the files that touch Python share. All of it needs the GIL. Documented in _core.pyi. */
#ifndef NDLAYOUT_CORE_H
#define NDLAYOUT_CORE_H

#include <Python.h>
#include <structmember.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL ndlayout_numpy
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#include "allocator.h"

#define FUNCTION(name) \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
#define FAST(name, function) {name, (PyCFunction)(void (*)(void))function, METH_FASTCALL, NULL}
#define SEALED (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE)

/* module.c */

PyTypeObject *add_type(PyObject *module, PyType_Spec *spec);
void free_object(PyObject *object); /* the last step of every `tp_dealloc` */
PyObject *wrong_arguments(void);    /* sets a TypeError unless there is an error already */

/* memory.c: a range of bytes. Exactly one of `block`, `borrowed` and `owner` holds them. */

typedef struct {
    PyObject_HEAD
    char *address;
    Py_ssize_t nbytes;
    char readonly;
    Block block;
    Py_buffer borrowed;
    PyObject *owner;
} Memory;

extern PyTypeObject *memory_class;
PyObject *memory_at(char *address, Py_ssize_t nbytes, bool readonly, PyObject *owner);
PyObject *memory_taking(Block block, Py_ssize_t nbytes); /* on success, it frees the block */

/* array_type.c */
typedef struct Trace Trace;

typedef struct ArrayType {
    PyObject_VAR_HEAD
    PyObject *kind, *words, *key;
    PyObject *layout, *dtype, *shape, *format; /* the first is NULL until it is asked for */
    Py_ssize_t ndim, size, nbytes, first;
    unsigned long long movable; /* the axes on which a view can start elsewhere and keep its type */
    bool strided, packed;
    /* If its words have symbols, C may read only the `concrete` type. `node` is -1 until it is built. */
    struct ArrayType *concrete;
    Trace *trace;
    int node;
    Py_ssize_t extents[]; /* then the strides, in bytes */
} ArrayType;

PyObject *type_layout(ArrayType *type);

/* array.c */
/* The bits of DEVICE hold 0 for the host, and otherwise FIRST_GPU times a GPU's number from 1. */
enum { READ_ONLY = 1, SCALAR = 2, ZEROED = 4, FIRST_GPU = 0x100, DEVICE = 0xFFFF00 };

typedef struct {
    PyObject_HEAD
    char *address;
    ArrayType *type;
    PyObject *owner; /* NULL while `block` holds the bytes, and no one else shares them */
    Block block;
    int flags;
    PyObject *weak_references, *native, *snapshots; /* the last two are Python's */
    ArrayType *symbolic_type; /* what Python sees, if this stands in for `owner` during a trace */
} Array;

/* Some of an array's bytes, seen as `type`. Python passes it as (array, start, type). */
typedef struct {
    Array *array;
    char *address;
    ArrayType *type;
} View;

extern PyTypeObject *array_class, *array_type_class;
Array *array_new(ArrayType *type, int flags);
PyObject *array_view(Array *array, Py_ssize_t start, ArrayType *type, int flags);
PyObject *array_stand_in(Array *array, ArrayType *symbolic_type);
PyObject *array_owner(Array *array); /* borrowed */
bool is_on_host(PyObject *array);                   /* if not, or if it is no Array, it sets an error */
bool parse_view(PyObject *const *args, View *view); /* only of the host's memory */

/* indexing.c */

PyObject *array_subscript(PyObject *array, PyObject *key);
int array_assign_subscript(PyObject *array, PyObject *key, PyObject *value);

/* table.c: records by their keys, of which the least recently used are forgotten. */

#define KEY_WORDS 192
#define WAYS 8

typedef struct {
    int length;
    uint64_t hash;
    intptr_t words[KEY_WORDS];
} Key;

typedef struct Record {
    int users, key_length;
    uint64_t hash, last_used;
    size_t nbytes;               /* that it keeps alive */
    struct Record *next, **link; /* among the records of one function; `link` points here */
    PyObject *kept;              /* every object whose address is among the words */
    intptr_t words[];            /* the key, then what is stored for it */
} Record;

static inline bool key_add(Key *key, intptr_t word) {
    if (key->length == KEY_WORDS) return false;
    key->words[key->length++] = word;
    key->hash = (key->hash ^ key->hash >> 29 ^ (uint64_t)word) * 0x9E3779B97F4A7C15u;
    return true;
}

/* The next record with this key from `*way` on, or NULL. The caller releases it. */
Record *table_find(const Key *key, int *way);
void table_release(Record *record, bool was_useful);
/* `family` is NULL, or the head of a list that has the record for as long as the table does. */
void table_store(const Key *key, const intptr_t *words, size_t count, PyObject *kept, size_t nbytes,
                 Record **family);
void table_drop(Record *record);
void table_forget(void);
extern uint64_t table_version; /* how often it has forgotten everything */
extern size_t table_bytes;

/* signature.c: what a call's record depends on. */

#define MOST_LEAVES 64
#define MOST_DEPTH 8 /* of containers */

typedef struct {
    Key key;
    int leaf_count;
    PyObject *leaves[MOST_LEAVES]; /* borrowed: the arrays and numbers that may differ next time */
    bool borrows;                  /* whether some are only in a list or a dict */
    PyObject *kept;                /* NULL, or a list that gets the objects named by address */
    /* NULL, or lists that make the signature *general*: its key leaves out the sizes, which go to the
       first. The second gets the object that has each of them. */
    PyObject *sizes, *sized;
} Signature;

extern PyObject *static_classes, *composite_classes, *tensor_classes, *parts_name;

typedef struct {
    PyObject *function;
    intptr_t serial; /* the function's in a key: negative, so no address, and never used again */
    long numbers;
    PyObject *number_names; /* a frozenset: the keywords that `numbers` would choose */
    PyObject *const *args; /* the keywords' values follow the first `count` */
    Py_ssize_t count;
    PyObject *keywords; /* a tuple, or NULL */
    Record **tapes;     /* the function's */
} Call;

/* Whether the numbers in this argument are operands, so that only their classes are in the key. */
static inline bool takes_operands(const Call *call, Py_ssize_t n) {
    if (call->numbers < 0) return true;
    if (n < call->count) return n < 31 && call->numbers >> n & 1;
    return PySet_Contains(call->number_names, PyTuple_GetItem(call->keywords, n - call->count)) == 1;
}

bool signature_of(Signature *signature, const Call *call); /* if false, it sets no error */
Py_ssize_t position_in(PyObject *list, PyObject *value);  /* the last, by identity; or -1 */
PyObject *slice_parts(PyObject *slice);

/* box.c: what a recorded body gets in place of a number or an ndarray. */

typedef struct {
    int users;
    bool has_boxes;
    bool has_acted;    /* whether it is too late to call the body again with the real arguments */
    bool is_abandoned; /* whether the body has needed more than a box or a signature shows */
} Attempt;

typedef struct {
    PyObject_HEAD
    PyObject *value;
    Attempt *attempt;
    intptr_t operand;
    PyObject *sizes; /* NULL; in a trace, an ndarray's shape and strides in symbols, or None if unknown */
} Box;

typedef PyObject *(*Replacer)(PyObject *entry, void *context); /* gives a new reference */

extern PyTypeObject *box_class;
PyObject *box_new(PyObject *value, Attempt *attempt, intptr_t operand, PyObject *sizes);
PyObject *attempt_abandon(Attempt *attempt); /* NULL, with an error */
void attempt_release(Attempt *attempt);
/* Goes into tuples, lists and dicts, and copies those in which something is replaced. */
PyObject *replaced(PyObject *value, Replacer replace, void *context, int depth);
PyObject *unboxed(PyObject *value, bool guards); /* with `guards`, a trace holds only for these sizes */

/* tape.c: a tape is its header, then steps, each a `Step` and its operands. */

enum { CALL, GUARD, TUPLE, LIST, DICT, COMMIT, RETURN };

typedef PyObject *(*FastFunction)(PyObject *, PyObject *const *, Py_ssize_t);

typedef struct {
    intptr_t registers, most_operands;
    intptr_t nbytes;     /* that its constants take */
    intptr_t is_refusal; /* there are no steps: calls with this signature are not to be recorded */
} TapeHeader;

/* An operand is an object's address, or twice a register's number plus 1. The first registers
   hold the signature's leaves, and CALL, TUPLE, LIST and DICT each fill one more. A template
   also has *holes*, for what depends on sizes: four times the hole's number plus 2. */
typedef struct {
    intptr_t kind, count;
    PyObject *function, *self, *expected;
    FastFunction fast;
    intptr_t operands[];
} Step;

/* A template is a tuple: a tape's bytes, and a list of its constants. A tape is a bytearray. */
PyObject *tape_filled(PyObject *template, PyObject *holes);
void tape_store(PyObject *tape, PyObject *template, PyObject *holes, const Signature *signature, const Call *call);
/* NULL with no error if the tape does not apply. It has then written only to memory of its own. */
PyObject *tape_play(const TapeHeader *header, const Signature *signature);
size_t weight_of(PyObject *constant);

/* shape_classes.c: NULL with no error if the call is left to a plain recording. */
PyObject *serve_by_class(const Call *call, PyObject *families);

/* recording.c */
typedef struct {
    Trace *trace;
    const Signature *general;
    PyObject *sizes;            /* those of the signature, in symbols */
    PyObject *template, *holes; /* what the recording gives, if it succeeds */
    size_t nbytes;
} Tracing;

PyObject *call_with(PyObject *function, PyObject *const *args, Py_ssize_t count);
PyObject *call_python(const Call *call);
/* With `tracing`, it gives NULL and no error if the call must start again without symbols. */
PyObject *record_call(const Call *call, Tracing *tracing);
void *recording_pause(void);
void recording_resume(void *paused);
bool is_foreign_error(void); /* whether the pending one is not this call's, as a signal handler's is not */
int is_recording(void);    /* -1, with an error, if the call must start again without boxes */
int spoil_recording(void); /* Python is about to see what a signature does not tell. 0, or -1 as above. */

/* Each adds its file's classes and functions to the module, and returns 0 on success. */
int memory_register(PyObject *module), array_type_register(PyObject *module), array_register(PyObject *module),
    indexing_register(PyObject *module), box_register(PyObject *module),
    recording_register(PyObject *module), replay_register(PyObject *module),
    launch_register(PyObject *module), words_register(PyObject *module), dlpack_register(PyObject *module);

#endif
