/* What each instruction does. Whatever Python would do differently, such as an overflow, fails. */
#include "trace.h"

#include <math.h>
#include <string.h>

#define EXACT_IN_A_REAL ((int64_t)1 << 53)

static inline bool keep(PyObject *made, PyObject *object, Word *word) {
    word->object = object;
    if (!object) return false;
    int status = PyList_Append(made, object);
    Py_DECREF(object);
    return !status;
}

static PyObject *new_tuple(const Instruction *at, const Word *words) {
    PyObject *tuple = PyTuple_New(at->b);
    for (int n = 0; tuple && n < at->b; n++) PyTuple_SetItem(tuple, n, Py_NewRef(words[at[n - at->b].a].object));
    PyTypeObject *class = (PyTypeObject *)words[at->a].object;
    if (!tuple || class == &PyTuple_Type) return tuple;
    PyObject *args = PyTuple_Pack(1, tuple);
    PyObject *named = args ? ((newfunc)PyType_GetSlot(&PyTuple_Type, Py_tp_new))(class, args, NULL) : NULL;
    Py_XDECREF(args);
    Py_DECREF(tuple);
    return named;
}

static PyObject *new_words(const Instruction *at, const Word *words) {
    Py_ssize_t nbytes = 0;
    for (const Instruction *entry = at - at->b; entry < at; entry++) {
        if (entry->b && !PyBytes_Check(words[entry->a].object)) return NULL;
        nbytes += entry->b ? PyBytes_Size(words[entry->a].object) : (Py_ssize_t)sizeof(int64_t);
    }
    PyObject *result = PyBytes_FromStringAndSize(NULL, nbytes);
    char *to = result ? PyBytes_AsString(result) : NULL;
    for (const Instruction *entry = at - at->b; to && entry < at; entry++, to += nbytes) {
        Word word = words[entry->a];
        nbytes = entry->b ? PyBytes_Size(word.object) : (Py_ssize_t)sizeof word.integer;
        memcpy(to, entry->b ? (void *)PyBytes_AsString(word.object) : &word.integer, (size_t)nbytes);
    }
    return result;
}

static inline bool execute(const Instruction *at, const Word *words, Word *out, PyObject *made) {
#define A words[at->a]
#define B words[at->b]
    int overflows;
    switch ((Operation)at->operation) {
    case CONSTANT: return memcpy(out, &at->a, sizeof *out), true;
    case ADD:
        out->integer = (int64_t)((uint64_t)A.integer + (uint64_t)B.integer);
        return ((A.integer ^ out->integer) & (B.integer ^ out->integer)) >= 0;
    case SUBTRACT:
        out->integer = (int64_t)((uint64_t)A.integer - (uint64_t)B.integer);
        return ((A.integer ^ B.integer) & (A.integer ^ out->integer)) >= 0;
    case MULTIPLY:
        out->integer = (int64_t)((uint64_t)A.integer * (uint64_t)B.integer);
        return fabs((double)A.integer * (double)B.integer) < 9e18;
    case FLOOR_DIVIDE:
    case REMAINDER: {
        if (!B.integer || A.integer == INT64_MIN) return false;
        int64_t quotient = A.integer / B.integer, rest = A.integer % B.integer;
        if (rest && (rest ^ B.integer) < 0) quotient--, rest += B.integer;
        return out->integer = at->operation == REMAINDER ? rest : quotient, true;
    }
    case MINIMUM: return out->integer = B.integer < A.integer ? B.integer : A.integer, true;
    case MAXIMUM: return out->integer = B.integer > A.integer ? B.integer : A.integer, true;
    case GCD: {
        int64_t x = A.integer, y = B.integer;
        if (x == INT64_MIN || y == INT64_MIN) return false;
        for (int64_t rest; y; x = y, y = rest) rest = x % y;
        return out->integer = x < 0 ? -x : x, true;
    }
    case TO_REAL: return out->real = (double)A.integer, -EXACT_IN_A_REAL <= A.integer && A.integer <= EXACT_IN_A_REAL;
    case REAL_ADD: return isfinite(out->real = A.real + B.real);
    case REAL_SUBTRACT: return isfinite(out->real = A.real - B.real);
    case REAL_MULTIPLY: return isfinite(out->real = A.real * B.real);
    case REAL_DIVIDE: return B.real != 0 && isfinite(out->real = A.real / B.real);
    case REAL_MINIMUM: return out->real = B.real < A.real ? B.real : A.real, true;
    case REAL_MAXIMUM: return out->real = B.real > A.real ? B.real : A.real, true;
    case FLOOR:
    case RINT: {
        if (!(fabs(A.real) < (double)EXACT_IN_A_REAL)) return false;
        double below = floor(A.real), excess = A.real - below;
        out->integer = (int64_t)below;
        if (at->operation == RINT && (excess > 0.5 || (excess == 0.5 && out->integer % 2))) out->integer++;
        return true;
    }
    case LESS: return A.integer < B.integer;
    case AT_MOST: return A.integer <= B.integer;
    case EQUAL: return A.integer == B.integer;
    case UNEQUAL: return A.integer != B.integer;
    case REAL_LESS: return A.real < B.real;
    case REAL_AT_MOST: return A.real <= B.real;
    case REAL_EQUAL: return A.real == B.real;
    case REAL_UNEQUAL: return A.real != B.real;
    case ARGUMENT: return out->object = PyList_GetItem(made, 0), true;
    case INTEGER_OF:
        if (!PyLong_CheckExact(A.object)) return false;
        return out->integer = PyLong_AsLongLongAndOverflow(A.object, &overflows), !overflows;
    case REAL_OF: return PyFloat_CheckExact(A.object) && isfinite(out->real = PyFloat_AsDouble(A.object));
    case ITEM: return out->object = PyTuple_GetItem(A.object, at->b), true;
    case KIND_OF: return out->object = ((ArrayType *)A.object)->kind, true;
    case WORDS_OF: return out->object = ((ArrayType *)A.object)->words, true;
    case SLICE_PARTS: return keep(made, slice_parts(A.object), out);
    case IS_SAME: return A.object == B.object;
    case HAS_CLASS: return (PyObject *)Py_TYPE(A.object) == B.object;
    case HAS_LENGTH: return PyTuple_Size(A.object) == at->b;
    case FROM_INTEGER: return keep(made, PyLong_FromLongLong(A.integer), out);
    case FROM_REAL: return keep(made, PyFloat_FromDouble(A.real), out);
    case ENTRY: return true;
    case NEW_TUPLE: return keep(made, new_tuple(at, words), out);
    case NEW_WORDS: return keep(made, new_words(at, words), out);
    case APPLY: return keep(made, PyObject_Call(A.object, B.object, NULL), out);
    }
    return false;
}

int execute_from(const Instruction *code, int first, int end, Word *words, PyObject *made) {
    while (first < end && execute(code + first, words, words + first, made)) first++;
    return first;
}
