/* A symbol stands for an int or a float, and writes its arithmetic to its trace. Comparing it adds
   a guard. Any use that needs the number itself adds a guard for that very value. */
#include "trace.h"

#include <math.h>

PyTypeObject *symbol_class;
static Py_tss_t *hashes_identities;
static PyObject *plain_gcd, *power_ufunc;

static bool is_symbol(PyObject *object) { return Py_IS_TYPE(object, symbol_class); }

static PyObject *number_of(Word word, SymbolKind kind) {
    return kind == INTEGER ? PyLong_FromLongLong(word.integer) : PyFloat_FromDouble(word.real);
}

PyObject *symbol_at(Trace *trace, int node, SymbolKind kind) {
    Node *facts = trace->nodes + node;
    if (facts->is_fixed && kind != OPAQUE) return number_of(trace->words[node], kind);
    if (facts->symbol) return Py_NewRef(facts->symbol);
    Symbol *self = (Symbol *)PyType_GenericAlloc(symbol_class, 0);
    if (!self) return NULL;
    self->trace = trace, trace->users++;
    self->node = node, self->kind = kind, self->word = trace->words[node];
    if (PyList_Append(trace->made, (PyObject *)self)) Py_CLEAR(self);
    return facts->symbol = (PyObject *)self;
}

static PyObject *refuse(Symbol *self, const char *why) {
    if (!self->trace->is_over) trace_spoil(self->trace, why);
    PyErr_Format(PyExc_RuntimeError, "%s, so the call starts again without symbols", why);
    return NULL;
}

PyObject *symbol_value(PyObject *object, bool guards) {
    Symbol *self = (Symbol *)object;
    Trace *trace = self->trace;
    int is_open = guards || trace->is_over ? trace_is_open(trace) : 0;
    if (is_open < 0) return NULL;
    if (self->kind == OPAQUE) {
        if (is_open) trace_spoil(trace, "a computed object was looked at");
        return Py_NewRef(self->word.object);
    }
    if (is_open && self->kind == REAL && self->word.real == 0) trace_spoil(trace, "a guard cannot tell a zero's sign");
    if (is_open && !trace->nodes[self->node].is_fixed) {
        int value = trace_constant(trace, self->word, self->kind);
        if (trace_add(trace, self->kind == REAL ? REAL_EQUAL : EQUAL, self->node, value) >= 0)
            trace->nodes[self->node].is_fixed = true, trace_tell("fixed");
    }
    return number_of(self->word, self->kind);
}

/* Two operands */

typedef struct {
    Trace *trace;
    SymbolKind kind;
    int a, b;
} Pair;

static int node_of(Trace *trace, PyObject *number, SymbolKind kind) {
    Symbol *symbol = is_symbol(number) ? (Symbol *)number : NULL;
    if (symbol && symbol->trace != trace) return -1;
    if (symbol && !trace->nodes[symbol->node].is_fixed)
        return symbol->kind == kind ? symbol->node : trace_add(trace, TO_REAL, symbol->node, 0);
    int overflows = 0;
    bool is_real = symbol ? symbol->kind == REAL : PyFloat_CheckExact(number);
    Word word = symbol    ? symbol->word
                : is_real ? (Word){.real = PyFloat_AsDouble(number)}
                          : (Word){.integer = PyLong_AsLongLongAndOverflow(number, &overflows)};
    if (overflows || (is_real && !isfinite(word.real))) return -1;
    if (is_real || kind == INTEGER) return trace_constant(trace, word, kind);
    double real = (double)word.integer;
    return fabs(real) < 0x1p53 ? trace_constant(trace, (Word){.real = real}, REAL) : -1;
}

static SymbolKind kind_of(PyObject *object) {
    if (is_symbol(object)) return ((Symbol *)object)->kind;
    return PyFloat_CheckExact(object) ? REAL : PyLong_CheckExact(object) || PyBool_Check(object) ? INTEGER : OPAQUE;
}

/* False if it is left to Python: also if both are fixed, for then so is the result. */
static bool pair_up(PyObject *a, PyObject *b, bool as_reals, Pair *pair) {
    Trace *trace = pair->trace = ((Symbol *)(is_symbol(a) ? a : b))->trace;
    if (kind_of(a) == OPAQUE || kind_of(b) == OPAQUE || trace->is_over || !trace_is_open(trace)) return false;
    pair->kind = as_reals || kind_of(a) == REAL || kind_of(b) == REAL ? REAL : INTEGER;
    pair->a = node_of(trace, a, pair->kind), pair->b = node_of(trace, b, pair->kind);
    return pair->a >= 0 && pair->b >= 0 && !(trace->nodes[pair->a].is_fixed && trace->nodes[pair->b].is_fixed);
}

static bool is_numeric(PyObject *object) {
    return is_symbol(object) || PyLong_Check(object) || PyFloat_Check(object) || PyComplex_Check(object) ||
           PyArray_IsScalar(object, Generic) || PyArray_Check(object);
}

static PyObject *on_values(binaryfunc function, PyObject *a, PyObject *b) {
    if (!is_numeric(a) || !is_numeric(b)) Py_RETURN_NOTIMPLEMENTED;
    PyObject *x = concrete(a, true), *y = x ? concrete(b, true) : NULL, *result = y ? function(x, y) : NULL;
    Py_XDECREF(x);
    Py_XDECREF(y);
    return result;
}

/* CONSTANT stands for an operation that there is no instruction for. */
static PyObject *binary(PyObject *a, PyObject *b, Operation of_integers, Operation of_reals, binaryfunc plain) {
    Pair pair;
    if (pair_up(a, b, of_integers == CONSTANT, &pair)) {
        Operation operation = pair.kind == REAL ? of_reals : of_integers;
        bool by_one = pair.trace->nodes[pair.b].is_fixed && pair.trace->words[pair.b].integer == 1;
        if (by_one && operation == REMAINDER) return PyLong_FromLong(0);
        if (by_one && operation == FLOOR_DIVIDE) return symbol_at(pair.trace, pair.a, INTEGER);
        int node = operation == CONSTANT ? -1 : trace_add(pair.trace, operation, pair.a, pair.b);
        if (node >= 0) return symbol_at(pair.trace, node, pair.kind);
    }
    return on_values(plain, a, b);
}

#define BINARY(name, of_integers, of_reals, plain) \
    static PyObject *name(PyObject *a, PyObject *b) { return binary(a, b, of_integers, of_reals, plain); }
BINARY(add, ADD, REAL_ADD, PyNumber_Add)
BINARY(subtract, SUBTRACT, REAL_SUBTRACT, PyNumber_Subtract)
BINARY(multiply, MULTIPLY, REAL_MULTIPLY, PyNumber_Multiply)
BINARY(floor_divide, FLOOR_DIVIDE, CONSTANT, PyNumber_FloorDivide)
BINARY(remainder_of, REMAINDER, CONSTANT, PyNumber_Remainder)
BINARY(divide, CONSTANT, REAL_DIVIDE, PyNumber_TrueDivide)
BINARY(bitwise_and, CONSTANT, CONSTANT, PyNumber_And)
BINARY(bitwise_or, CONSTANT, CONSTANT, PyNumber_Or)
BINARY(bitwise_xor, CONSTANT, CONSTANT, PyNumber_Xor)

static PyObject *plain_power(PyObject *a, PyObject *b) { return PyNumber_Power(a, b, Py_None); }

static PyObject *power(PyObject *a, PyObject *b, PyObject *modulus) {
    return modulus == Py_None ? on_values(plain_power, a, b) : Py_NewRef(Py_NotImplemented);
}

static PyObject *quotient_and_remainder(PyObject *a, PyObject *b) {
    if (!is_numeric(a) || !is_numeric(b)) Py_RETURN_NOTIMPLEMENTED;
    PyObject *quotient = floor_divide(a, b);
    return quotient ? Py_BuildValue("NN", quotient, remainder_of(a, b)) : NULL;
}

static PyObject *with_integer(binaryfunc function, PyObject *a, long long integer) {
    PyObject *b = PyLong_FromLongLong(integer), *result = b ? function(a, b) : NULL;
    Py_XDECREF(b);
    return result;
}

static PyObject *shifted(PyObject *a, PyObject *b, binaryfunc scale, binaryfunc plain) {
    int overflows;
    long bits = kind_of(a) == INTEGER && PyLong_CheckExact(b) ? PyLong_AsLongAndOverflow(b, &overflows) : -1;
    return 0 <= bits && bits < 62 ? with_integer(scale, a, 1LL << bits) : on_values(plain, a, b);
}

static PyObject *left_shift(PyObject *a, PyObject *b) { return shifted(a, b, multiply, PyNumber_Lshift); }
static PyObject *right_shift(PyObject *a, PyObject *b) { return shifted(a, b, floor_divide, PyNumber_Rshift); }

static PyObject *compare(PyObject *a, PyObject *b, int relation) {
    Pair pair;
    /* One that is left in a cache's key equals nothing else. */
    bool is_stale = ((Symbol *)a)->trace->is_over || (is_symbol(b) && ((Symbol *)b)->trace->is_over);
    if (is_stale || !is_numeric(b)) Py_RETURN_NOTIMPLEMENTED;
    if (pair_up(a, b, false, &pair)) {
        Word x = pair.trace->words[pair.a], y = pair.trace->words[pair.b];
        int order = pair.kind == REAL ? (x.real > y.real) - (x.real < y.real) : (x.integer > y.integer) - (x.integer < y.integer);
        bool truths[] = {order < 0, order <= 0, !order, order != 0, order > 0, order >= 0}; /* by `relation` */
        uint64_t apart = pair.trace->nodes[pair.a].fingerprint - pair.trace->nodes[pair.b].fingerprint;
        if (pair.kind == INTEGER && apart == (uint64_t)x.integer - (uint64_t)y.integer)
            return PyBool_FromLong(truths[relation]); /* as n and n + 1 are, whatever n is */
        /* The weakest guard that decides the answer. */
        bool is_strict = (relation == Py_LT || relation == Py_GT) == truths[relation];
        Operation guard = relation == Py_EQ || relation == Py_NE ? (order ? UNEQUAL : EQUAL) : is_strict ? LESS : AT_MOST;
        bool swaps = guard < EQUAL && (relation <= Py_LE) != truths[relation];
        if (pair.kind == REAL) guard += REAL_LESS - LESS;
        if (trace_add(pair.trace, guard, swaps ? pair.b : pair.a, swaps ? pair.a : pair.b) >= 0)
            return PyBool_FromLong(truths[relation]);
    }
    PyObject *x = concrete(a, true), *y = x ? concrete(b, true) : NULL;
    PyObject *result = y ? PyObject_RichCompare(x, y, relation) : NULL;
    Py_XDECREF(x);
    Py_XDECREF(y);
    return result;
}

static PyObject *plain_extreme(PyObject *a, PyObject *b, int relation) {
    int is_better = PyObject_RichCompareBool(b, a, relation);
    return is_better < 0 ? NULL : Py_NewRef(is_better ? b : a);
}

static PyObject *lesser(PyObject *a, PyObject *b) { return plain_extreme(a, b, Py_LT); }
static PyObject *greater(PyObject *a, PyObject *b) { return plain_extreme(a, b, Py_GT); }
static PyObject *divisor(PyObject *a, PyObject *b) { return PyObject_CallFunctionObjArgs(plain_gcd, a, b, NULL); }

static PyObject *folded(PyObject *const *args, Py_ssize_t count, Operation of_integers, Operation of_reals, binaryfunc plain) {
    if (!count) return wrong_arguments();
    PyObject *result = Py_NewRef(args[0]);
    for (Py_ssize_t n = 1; result && n < count; n++) {
        bool is_traced = is_symbol(result) || is_symbol(args[n]);
        PyObject *next = is_traced ? binary(result, args[n], of_integers, of_reals, plain) : plain(result, args[n]);
        Py_DECREF(result);
        result = next;
    }
    return result;
}

FUNCTION(minimum) { return folded(args, count, MINIMUM, REAL_MINIMUM, lesser); }
FUNCTION(maximum) { return folded(args, count, MAXIMUM, REAL_MAXIMUM, greater); }
FUNCTION(gcd) { return folded(args, count, GCD, CONSTANT, divisor); }

/* One operand */

static PyObject *on_value(unaryfunc function, PyObject *self) {
    PyObject *value = symbol_value(self, true), *result = value ? function(value) : NULL;
    Py_XDECREF(value);
    return result;
}

#define ON_VALUE(name, function) \
    static PyObject *name(PyObject *self) { return on_value(function, self); }
ON_VALUE(as_index, PyNumber_Index)
ON_VALUE(as_int, PyNumber_Long)
ON_VALUE(as_float, PyNumber_Float)
ON_VALUE(as_text, PyObject_Repr)
ON_VALUE(inverted, PyNumber_Invert)

static PyObject *negative(PyObject *self) { return with_integer(multiply, self, -1); }
static PyObject *positive(PyObject *self) { return Py_NewRef(self); }

static PyObject *absolute(PyObject *self) {
    if (kind_of(self) == REAL) return on_value(PyNumber_Absolute, self); /* for the sign of a zero */
    PyObject *opposite = negative(self), *result = opposite ? maximum(NULL, (PyObject *[]){self, opposite}, 2) : NULL;
    Py_XDECREF(opposite);
    return result;
}

static PyObject *is_unequal(PyObject *a, PyObject *b) { return compare(a, b, Py_NE); }

static int is_true(PyObject *self) {
    if (kind_of(self) == OPAQUE) return refuse((Symbol *)self, "a computed object was looked at"), -1;
    if (((Symbol *)self)->trace->is_over) return trace_is_open(((Symbol *)self)->trace);
    PyObject *answer = with_integer(is_unequal, self, 0);
    Py_XDECREF(answer);
    return answer ? answer == Py_True : -1;
}

static PyObject *method_of_value(PyObject *self, const char *name, PyObject *args) {
    PyObject *value = symbol_value(self, true), *method = value ? PyObject_GetAttrString(value, name) : NULL;
    PyObject *result = method ? PyObject_CallObject(method, args) : NULL;
    Py_XDECREF(value);
    Py_XDECREF(method);
    return result;
}

static PyObject *whole(PyObject *object, Operation operation, const char *name) {
    Symbol *self = (Symbol *)object;
    if (self->kind == INTEGER) return Py_NewRef(object);
    bool is_open = self->kind == REAL && !self->trace->is_over && trace_is_open(self->trace);
    int node = is_open ? trace_add(self->trace, operation, self->node, 0) : -1;
    return node < 0 ? method_of_value(object, name, NULL) : symbol_at(self->trace, node, INTEGER);
}

static PyObject *floored(PyObject *self, PyObject *Py_UNUSED(args)) { return whole(self, FLOOR, "__floor__"); }
static PyObject *ceiled(PyObject *self, PyObject *Py_UNUSED(args)) { return method_of_value(self, "__ceil__", NULL); }
static PyObject *truncated(PyObject *self, PyObject *Py_UNUSED(args)) { return as_int(self); }
static PyObject *formatted(PyObject *self, PyObject *args) { return method_of_value(self, "__format__", args); }

static PyObject *rounded(PyObject *self, PyObject *args) {
    return PyTuple_Size(args) ? method_of_value(self, "__round__", args) : whole(self, RINT, "__round__");
}

/* NumPy gets plain numbers, which it promotes as it would have. */

static PyObject *as_ndarray(PyObject *self, PyObject *args, PyObject *kwargs) {
    if (kwargs && PyDict_GetItemString(kwargs, "copy") == Py_False) return refuse((Symbol *)self, "a number has no memory");
    PyArray_Descr *dtype = NULL;
    PyObject *value = symbol_value(self, true), *result = NULL;
    if (value && (!PyTuple_Size(args) || PyArray_DescrConverter2(PyTuple_GetItem(args, 0), &dtype)))
        result = PyArray_FromAny(value, dtype, 0, 0, 0, NULL);
    Py_XDECREF(value);
    return result;
}

static PyObject *call_on_values(PyObject *function, PyObject *args, PyObject *kwargs) {
    PyObject *values = concrete(args, true), *named = values && kwargs ? concrete(kwargs, true) : NULL;
    PyObject *result = values && (named || !kwargs) ? PyObject_Call(function, values, named) : NULL;
    Py_XDECREF(values);
    Py_XDECREF(named);
    return result;
}

static PyObject *array_ufunc(PyObject *self, PyObject *args, PyObject *kwargs) {
    if (PyTuple_Size(args) < 3) return wrong_arguments();
    /* NumPy's `**` has its own rules for plain numbers, and only for others calls this ufunc. */
    PyObject *first = PyTuple_GetItem(args, 2);
    if (PyTuple_GetItem(args, 0) == power_ufunc && !is_symbol(first) && is_numeric(first))
        return refuse((Symbol *)self, "a size is NumPy's exponent");
    PyObject *method = PyObject_GetAttr(PyTuple_GetItem(args, 0), PyTuple_GetItem(args, 1));
    PyObject *inputs = method ? PyTuple_GetSlice(args, 2, PY_SSIZE_T_MAX) : NULL;
    PyObject *result = inputs ? call_on_values(method, inputs, kwargs) : NULL;
    Py_XDECREF(method);
    Py_XDECREF(inputs);
    return result;
}

static PyObject *array_function(PyObject *Py_UNUSED(self), PyObject *args) {
    PyObject *function, *classes, *inputs, *kwargs;
    if (!PyArg_ParseTuple(args, "OOO!O!", &function, &classes, &PyTuple_Type, &inputs, &PyDict_Type, &kwargs)) return NULL;
    return call_on_values(function, inputs, kwargs);
}

static PyObject *get_attribute(PyObject *self, PyObject *name) {
    SymbolKind kind = kind_of(self);
    if (kind == OPAQUE) return refuse((Symbol *)self, "a computed object was looked at");
    PyObject *class = (PyObject *)(kind == INTEGER ? &PyLong_Type : &PyFloat_Type);
    if (!PyUnicode_CompareWithASCIIString(name, "__class__")) return Py_NewRef(class);
    if (PyObject_HasAttr((PyObject *)symbol_class, name) || !PyObject_HasAttr(class, name))
        return PyObject_GenericGetAttr(self, name);
    PyObject *value = symbol_value(self, true), *result = value ? PyObject_GetAttr(value, name) : NULL;
    Py_XDECREF(value);
    return result;
}

/* A set cannot tell that two symbols differ without a guard, and a cache would outlive them. */
static Py_hash_t symbol_hash(PyObject *object) {
    Symbol *self = (Symbol *)object;
    if (self->trace->is_over || PyThread_tss_get(hashes_identities)) return (Py_hash_t)((uintptr_t)object >> 4);
    if (!self->trace->has_acted) return refuse(self, "a size was hashed"), -1;
    PyObject *value = symbol_value(object, true);
    Py_hash_t hash = value ? PyObject_Hash(value) : -1;
    Py_XDECREF(value);
    return hash;
}

FUNCTION(hashing) {
    if (count < 2) return wrong_arguments();
    void *outer = PyThread_tss_get(hashes_identities), *inner = args[0] == Py_True ? args[0] : NULL;
    if (!live_traces && !outer) return call_with(args[1], args + 2, count - 2);
    PyThread_tss_set(hashes_identities, inner);
    PyObject *result = call_with(args[1], args + 2, count - 2);
    PyThread_tss_set(hashes_identities, outer);
    return result;
}

static void symbol_dealloc(PyObject *self) {
    trace_release(((Symbol *)self)->trace);
    free_object(self);
}

#define WITH_KEYWORDS(name, function) {name, (PyCFunction)(void (*)(void))function, METH_VARARGS | METH_KEYWORDS, NULL}

static PyMethodDef methods[] = {
    {"__floor__", floored, METH_NOARGS, NULL},
    {"__ceil__", ceiled, METH_NOARGS, NULL},
    {"__trunc__", truncated, METH_NOARGS, NULL},
    {"__round__", rounded, METH_VARARGS, NULL},
    {"__format__", formatted, METH_VARARGS, NULL},
    {"__array_function__", array_function, METH_VARARGS, NULL},
    WITH_KEYWORDS("__array__", as_ndarray),
    WITH_KEYWORDS("__array_ufunc__", array_ufunc),
    {0},
};

static PyType_Slot slots[] = {
    {Py_nb_add, add},                   {Py_nb_subtract, subtract},      {Py_nb_multiply, multiply},
    {Py_nb_floor_divide, floor_divide}, {Py_nb_remainder, remainder_of}, {Py_nb_true_divide, divide},
    {Py_nb_and, bitwise_and},           {Py_nb_or, bitwise_or},          {Py_nb_xor, bitwise_xor},
    {Py_nb_lshift, left_shift},         {Py_nb_rshift, right_shift},     {Py_nb_power, power},
    {Py_nb_negative, negative},         {Py_nb_positive, positive},      {Py_nb_absolute, absolute},
    {Py_nb_invert, inverted},           {Py_nb_bool, is_true},           {Py_nb_index, as_index},
    {Py_nb_int, as_int},                {Py_nb_float, as_float},         {Py_tp_repr, as_text},
    {Py_tp_richcompare, compare},       {Py_tp_hash, symbol_hash},       {Py_tp_getattro, get_attribute},
    {Py_tp_methods, methods},           {Py_tp_dealloc, symbol_dealloc}, {Py_nb_divmod, quotient_and_remainder},
    {0},
};

static PyType_Spec spec = {"ndlayout._core.Symbol", sizeof(Symbol), 0, SEALED | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};

static PyMethodDef functions[] = {
    FAST("minimum", minimum), FAST("maximum", maximum), FAST("gcd", gcd), FAST("hashing", hashing), {0},
};

static PyObject *imported(const char *from, const char *name) {
    PyObject *module = PyImport_ImportModule(from), *member = module ? PyObject_GetAttrString(module, name) : NULL;
    Py_XDECREF(module);
    return member;
}

int symbol_register(PyObject *module) {
    if (!(hashes_identities = PyThread_tss_alloc()) || PyThread_tss_create(hashes_identities)) return PyErr_NoMemory(), -1;
    return !(plain_gcd = imported("math", "gcd")) || !(power_ufunc = imported("numpy", "power")) ||
           !(symbol_class = add_type(module, &spec)) || PyModule_AddFunctions(module, functions);
}
