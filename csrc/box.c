/* A box shows only what a signature holds: its value's class, and an array's shape, strides and
   dtype, or a tensor's few other facts. Any other look abandons the recording, and the call starts
   again without boxes. So no tape depends on a value that the next call may change. */
#include "trace.h"

#include <stdlib.h>

PyTypeObject *box_class;
static PyObject *facts;       /* a set of the attributes that a box shows */
static PyObject *sized_facts; /* a tuple of those that depend on sizes, in the order below */
enum { SHAPE, STRIDES, SIZE, NBYTES, FLAGS, STRIDE }; /* the last is a tensor's, and is then no method */
static size_t boxes;

PyObject *box_new(PyObject *value, Attempt *attempt, intptr_t operand, PyObject *sizes) {
    Box *box = (Box *)PyType_GenericAlloc(box_class, 0);
    if (!box) return NULL;
    box->value = Py_NewRef(value), box->attempt = attempt, box->operand = operand, box->sizes = Py_XNewRef(sizes);
    attempt->users++, attempt->has_boxes = true, boxes++;
    return (PyObject *)box;
}

void attempt_release(Attempt *attempt) {
    if (!--attempt->users) free(attempt);
}

PyObject *attempt_abandon(Attempt *attempt) {
    attempt->is_abandoned = true;
    PyErr_SetString(PyExc_RuntimeError, "the recording needs a value, so the call starts again");
    return NULL;
}

static void box_dealloc(PyObject *self) {
    Py_DECREF(((Box *)self)->value);
    Py_XDECREF(((Box *)self)->sizes);
    attempt_release(((Box *)self)->attempt);
    boxes--;
    free_object(self);
}

/* Borrowed. A call that has had effects cannot start again, so it gets the value and no tape. */
static PyObject *opened(PyObject *self) {
    Box *box = (Box *)self;
    if (!box->attempt->has_acted) return attempt_abandon(box->attempt);
    box->attempt->is_abandoned = true;
    return box->value;
}

static PyObject *in_symbols(Box *self, Py_ssize_t fact) {
    if (fact <= STRIDES || fact == STRIDE) return Py_NewRef(PyTuple_GetItem(self->sizes, fact == SHAPE ? SHAPE : STRIDES));
    PyObject *shape = PyTuple_GetItem(self->sizes, SHAPE);
    PyObject *product = PyLong_FromSsize_t(fact == NBYTES ? PyArray_ITEMSIZE((PyArrayObject *)self->value) : 1);
    for (Py_ssize_t axis = 0; product && axis < PyTuple_Size(shape); axis++) {
        PyObject *more = PyNumber_Multiply(product, PyTuple_GetItem(shape, axis));
        Py_DECREF(product);
        product = more;
    }
    return product;
}

static PyObject *box_getattro(PyObject *self, PyObject *name) {
    PyObject *value = ((Box *)self)->value, *sizes = ((Box *)self)->sizes;
    if (sizes && PySequence_Contains(sized_facts, name) == 1) {
        Py_ssize_t fact = PySequence_Index(sized_facts, name);
        bool is_its_own = fact == SHAPE || (PyArray_Check(value) ? fact != STRIDE : fact == STRIDE);
        if (sizes == Py_None || !is_its_own) return opened(self) ? PyObject_GetAttr(value, name) : NULL;
        if (fact != FLAGS) return in_symbols((Box *)self, fact);
    }
    bool is_known = PySet_Contains(facts, name) == 1 || !PyObject_HasAttr((PyObject *)Py_TYPE(value), name);
    return is_known || opened(self) ? PyObject_GetAttr(value, name) : NULL;
}

/* What has no slot here raises a TypeError, which also starts the call again. These are the ones
   that would succeed by default, or whose error callers swallow. */
#define READER(type, name, function, failure)      \
    static type name(PyObject *self) {             \
        PyObject *value = opened(self);            \
        return value ? function(value) : failure;  \
    }
READER(PyObject *, box_repr, PyObject_Repr, NULL)
READER(PyObject *, box_iter, PyObject_GetIter, NULL)
READER(PyObject *, box_index, PyNumber_Index, NULL)
READER(PyObject *, box_float, PyNumber_Float, NULL)
READER(Py_hash_t, box_hash, PyObject_Hash, -1)
READER(Py_ssize_t, box_length, PyObject_Size, -1)
READER(int, box_bool, PyObject_IsTrue, -1)

static PyObject *box_compare(PyObject *self, PyObject *other, int operation) {
    PyObject *value = opened(self);
    return value ? PyObject_RichCompare(value, other, operation) : NULL;
}

static int box_getbuffer(PyObject *self, Py_buffer *view, int flags) {
    PyObject *value = opened(self);
    view->obj = NULL;
    return value ? PyObject_GetBuffer(value, view, flags) : -1;
}

PyObject *replaced(PyObject *value, Replacer replace, void *context, int depth) {
    bool tuple = PyTuple_CheckExact(value), dict = PyDict_CheckExact(value);
    if (!tuple && !dict && !PyList_CheckExact(value)) return replace(value, context);
    if (!depth) return Py_NewRef(value);
    PyObject *entries = dict ? PyDict_Items(value) : PySequence_List(value), *result = NULL;
    if (!entries) return NULL;
    bool changed = false;
    for (Py_ssize_t n = 0; n < PyList_Size(entries); n++) {
        PyObject *entry = PyList_GetItem(entries, n), *other = replaced(entry, replace, context, depth - !dict);
        if (!other) goto done;
        changed |= other != entry;
        PyList_SetItem(entries, n, other);
    }
    if (!changed) result = Py_NewRef(value);
    else if (dict) result = PyObject_CallFunctionObjArgs((PyObject *)&PyDict_Type, entries, NULL);
    else result = tuple ? PyList_AsTuple(entries) : Py_NewRef(entries);
done:
    Py_DECREF(entries);
    return result;
}

static PyObject *content(PyObject *value, void *guards) {
    if (!Py_IS_TYPE(value, box_class)) return Py_NewRef(value);
    Box *box = (Box *)value;
    if (!guards || !box->sizes) return Py_NewRef(box->value);
    if (box->sizes == Py_None) return Py_XNewRef(opened(value));
    PyObject *sizes = concrete(box->sizes, true);
    Py_XDECREF(sizes);
    return sizes ? Py_NewRef(box->value) : NULL;
}

/* A body may put its arguments into a few containers of its own. */
PyObject *unboxed(PyObject *value, bool guards) {
    return boxes ? replaced(value, content, guards ? value : NULL, 2 * MOST_DEPTH) : Py_NewRef(value);
}

static PyType_Slot slots[] = {
    {Py_tp_dealloc, box_dealloc}, {Py_tp_getattro, box_getattro},   {Py_tp_repr, box_repr},
    {Py_tp_iter, box_iter},       {Py_nb_index, box_index},         {Py_nb_float, box_float},
    {Py_tp_hash, box_hash},       {Py_mp_length, box_length},       {Py_nb_bool, box_bool},
    {Py_tp_richcompare, box_compare}, {Py_bf_getbuffer, box_getbuffer}, {0},
};

static PyType_Spec spec = {"ndlayout._core.Box", sizeof(Box), 0, SEALED | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};

int box_register(PyObject *module) {
    PyObject *names = Py_BuildValue("(ssssssssss sssssssss)", "__class__", "__array_priority__", "dtype", "flags", "itemsize",
                                    "nbytes", "ndim", "shape", "size", "strides",
                                    "get_device", "is_conj", "is_cpu", "is_cuda", "is_neg", "is_nested", "layout",
                                    "requires_grad", "stride");
    facts = names ? PyFrozenSet_New(names) : NULL;
    Py_XDECREF(names);
    sized_facts = Py_BuildValue("(ssssss)", "shape", "strides", "size", "nbytes", "flags", "stride");
    return !facts || !sized_facts || !(box_class = add_type(module, &spec));
}
