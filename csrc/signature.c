/* A call's arguments as a key: all that Python can learn of them without spoiling a recording. */
#include "trace.h"

#include <string.h>

PyObject *static_classes, *composite_classes, *tensor_classes, *parts_name;

/* Each argument starts with one of these, which are no addresses, or with an object's address. */
enum { IS_INT = 1, IS_FLOAT, IS_TEXT, IS_TUPLE, IS_LIST, IS_DICT, IS_SLICE, IS_NDARRAY, IS_BUFFER, IS_NUMBER, IS_SIZE };

/* A smaller integer is likelier an axis or a width in bits than a size. */
#define LEAST_SIZE 9

static bool add(Signature *self, intptr_t word) { return key_add(&self->key, word); }

static bool add_address(Signature *self, void *object) {
    return add(self, (intptr_t)object) && !(self->kept && PyList_Append(self->kept, object) < 0);
}

/* The key says which arrays are one object, since a body can tell. Numbers are always apart. */
static bool add_leaf(Signature *self, PyObject *leaf, intptr_t facts, bool is_number) {
    int number = is_number ? self->leaf_count : 0;
    while (number < self->leaf_count && self->leaves[number] != leaf) number++;
    if (number == MOST_LEAVES) return false;
    if (number == self->leaf_count) self->leaves[self->leaf_count++] = leaf;
    return add(self, facts * MOST_LEAVES + number);
}

Py_ssize_t position_in(PyObject *list, PyObject *value) {
    Py_ssize_t number = PyList_Size(list);
    while (--number >= 0 && PyList_GetItem(list, number) != value) {}
    return number;
}

static bool add_size(Signature *self, PyObject *sized, PyObject *sizes) {
    return sizes && !PyList_Append(self->sizes, sizes) && !PyList_Append(self->sized, sized) && add(self, IS_SIZE);
}

/* The key says which arrays have one type, as it does for an exact signature. */
static bool add_type_of(Signature *self, Array *array) {
    PyObject *type = (PyObject *)array->type;
    if (array->symbolic_type && !array->symbolic_type->trace->is_over) return false;
    if (!self->sizes || !array->type->ndim) return add_address(self, type);
    Py_ssize_t earlier = position_in(self->sized, type);
    return add_address(self, array->type->kind) && add(self, earlier) && (earlier >= 0 || add_size(self, type, type));
}

static bool add_ndarray_sizes(Signature *self, PyArrayObject *array) {
    int ndim = PyArray_NDIM(array);
    if (position_in(self->sized, (PyObject *)array) >= 0) return true;
    PyObject *sizes = Py_BuildValue("NN", PyArray_IntTupleFromIntp(ndim, PyArray_DIMS(array)),
                                    PyArray_IntTupleFromIntp(ndim, PyArray_STRIDES(array)));
    bool sound = add_size(self, (PyObject *)array, sizes) &&
                 add(self, PyArray_FLAGS(array) & (NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_F_CONTIGUOUS));
    Py_XDECREF(sizes);
    return sound;
}

static bool add_ndarray(Signature *self, PyArrayObject *array) {
    int ndim = PyArray_NDIM(array), kind = PyArray_TYPE(array);
    intptr_t flags = PyArray_FLAGS(array) & (NPY_ARRAY_WRITEABLE | NPY_ARRAY_ALIGNED);
    bool sound = (PyTypeNum_ISNUMBER(kind) || PyTypeNum_ISUSERDEF(kind)) && add(self, IS_NDARRAY) &&
                 add_address(self, PyArray_DESCR(array)) &&
                 add_leaf(self, (PyObject *)array, flags | ndim, false);
    if (self->sizes && ndim) return sound && add_ndarray_sizes(self, array);
    for (int axis = 0; sound && axis < ndim; axis++)
        sound = add(self, PyArray_DIM(array, axis)) && add(self, PyArray_STRIDE(array, axis));
    return sound;
}

/* Only of one native item, whose format is a letter. */
static bool add_memoryview(Signature *self, PyObject *object) {
    Py_buffer view;
    if (PyObject_GetBuffer(object, &view, PyBUF_RECORDS_RO) < 0) return false;
    bool sound = view.format && strlen(view.format) == 1 && add(self, IS_BUFFER) && add(self, *view.format) &&
                 add_leaf(self, object, 2 * view.ndim + !view.readonly, false);
    for (int axis = 0; sound && axis < view.ndim; axis++)
        sound = add(self, view.shape[axis]) && add(self, view.strides[axis]);
    PyBuffer_Release(&view);
    return sound;
}

static bool add_integer(Signature *self, PyObject *integer) {
    Py_ssize_t value = PyNumber_AsSsize_t(integer, PyExc_OverflowError);
    return !(value == -1 && PyErr_Occurred()) && add(self, value);
}

/* One of PyTorch's on a GPU. Asking lets go of the GIL, so no leaf may be borrowed from a list. */
static bool add_tensor(Signature *self, PyObject *tensor) {
    static const char *const texts[] = {"is_cuda", "dtype", "layout", "requires_grad", "shape", "stride", "get_device", "is_neg", "is_conj"};
    enum { SHAPE = 4, STRIDE, COUNT = sizeof texts / sizeof *texts };
    static PyObject *names[COUNT];
    PyObject *facts[COUNT] = {0};
    int known = self->leaf_count;
    bool sound = !self->borrows && add_address(self, Py_TYPE(tensor)) && add_leaf(self, tensor, 0, false);
    for (int n = 0; sound && n < COUNT && self->leaf_count > known; n++) {
        if (names[n] || (names[n] = PyUnicode_InternFromString(texts[n])))
            facts[n] = n < STRIDE ? PyObject_GetAttr(tensor, names[n]) : PyObject_CallMethodObjArgs(tensor, names[n], NULL);
        if (!facts[n] || facts[0] != Py_True) sound = false;
        else if (!PyTuple_Check(facts[n])) sound = PyLong_CheckExact(facts[n]) ? add_integer(self, facts[n]) : add_address(self, facts[n]);
        else sound = add(self, PyTuple_Size(facts[n]));
        for (Py_ssize_t axis = 0; sound && !self->sizes && PyTuple_Check(facts[n]) && axis < PyTuple_Size(facts[n]); axis++)
            sound = add_integer(self, PyTuple_GetItem(facts[n], axis));
    }
    if (sound && self->sizes && facts[STRIDE]) {
        PyObject *sizes = Py_BuildValue("NO", PySequence_Tuple(facts[SHAPE]), facts[STRIDE]);
        sound = add_size(self, tensor, sizes);
        Py_XDECREF(sizes);
    }
    for (int n = 0; n < COUNT; n++) Py_XDECREF(facts[n]);
    return sound;
}

static bool add_text(Signature *self, PyObject *text) {
    Py_ssize_t length;
    const char *bytes = PyUnicode_AsUTF8AndSize(text, &length);
    bool sound = bytes && add(self, IS_TEXT) && add(self, length);
    for (Py_ssize_t done = 0; sound && done < length; done += sizeof(intptr_t)) {
        uintptr_t word = 0;
        for (Py_ssize_t n = done; n < length && n < done + (Py_ssize_t)sizeof word; n++)
            word = word << 8 | (unsigned char)bytes[n];
        sound = add(self, (intptr_t)word);
    }
    return sound;
}

static bool add_slice(Signature *self, PyObject *slice) {
    if (self->sizes) return add(self, IS_SLICE) && add_size(self, slice, slice);
    bool sound = add(self, IS_SLICE);
    for (const char *const *name = (const char *[]){"start", "stop", "step", NULL}; sound && *name; name++) {
        PyObject *part = PyObject_GetAttrString(slice, *name);
        sound = part && add(self, part == Py_None) &&
                (part == Py_None || (PyLong_CheckExact(part) && add_integer(self, part)));
        Py_XDECREF(part);
    }
    return sound;
}

/* With `variable`, a number is an operand: only its class is in the key. */
static bool add_value(Signature *self, PyObject *value, bool variable, int depth) {
    PyTypeObject *class = Py_TYPE(value);
    if (class == array_class)
        return add_type_of(self, (Array *)value) && add_leaf(self, value, ((Array *)value)->flags, false);
    if (class == &PyArray_Type) return add_ndarray(self, (PyArrayObject *)value);
    if (class == &PyMemoryView_Type) return add_memoryview(self, value);
    if (value == Py_None || value == Py_Ellipsis || class == &PyBool_Type)
        return add(self, (intptr_t)value);
    if (class == &PyUnicode_Type) return add_text(self, value);

    bool tuple = class == &PyTuple_Type, dict = class == &PyDict_Type;
    if (tuple || dict || class == &PyList_Type) {
        Py_ssize_t count = tuple ? PyTuple_Size(value) : PyObject_Size(value), position = 0;
        self->borrows |= !tuple;
        bool sound = depth < MOST_DEPTH && add(self, tuple ? IS_TUPLE : dict ? IS_DICT : IS_LIST) && add(self, count);
        for (PyObject *name, *entry; sound && dict && PyDict_Next(value, &position, &name, &entry);)
            sound = PyUnicode_CheckExact(name) && add_text(self, name) &&
                    add_value(self, entry, variable, depth + 1);
        for (; sound && !dict && position < count; position++) {
            PyObject *entry = tuple ? PyTuple_GetItem(value, position) : PyList_GetItem(value, position);
            sound = entry && add_value(self, entry, variable, depth + 1);
        }
        return sound;
    }

    bool integer = class == &PyLong_Type, real = class == &PyFloat_Type;
    bool numpys = !integer && !real && !(PyType_GetFlags(class) & Py_TPFLAGS_HEAPTYPE) &&
                  (PyArray_IsScalar(value, Number) || PyArray_IsScalar(value, Bool)) &&
                  !PyArray_IsScalar(value, Timedelta);
    if (variable && (integer || real || numpys || class == &PyComplex_Type))
        return add(self, IS_NUMBER) && add(self, (intptr_t)class) && add_leaf(self, value, 0, true);
    if (integer && self->sizes && PyNumber_AsSsize_t(value, NULL) >= LEAST_SIZE) return add_size(self, value, value);
    if (integer || (numpys && PyArray_IsScalar(value, Integer)))
        return add(self, IS_INT) && add(self, (intptr_t)class) && add_integer(self, value);
    if (real) {
        int64_t bits;
        memcpy(&bits, &(double){PyFloat_AsDouble(value)}, sizeof bits);
        return add(self, IS_FLOAT) && add(self, (intptr_t)bits);
    }
    if (class == &PySlice_Type) return add_slice(self, value);
    bool unchanging = PyArray_DescrCheck(value) || PyType_Check(value) ||
                      PySet_Contains(static_classes, (PyObject *)class) == 1;
    if (unchanging) return add_address(self, value);
    if (PySet_Contains(tensor_classes, (PyObject *)class) == 1) return add_tensor(self, value);

    if (depth == MOST_DEPTH || PySet_Contains(composite_classes, (PyObject *)class) != 1) return false;
    PyObject *parts = PyObject_GetAttr(value, parts_name); /* a slot, so the leaves outlive this */
    bool sound = parts && add_address(self, class) && add_value(self, parts, false, depth + 1);
    Py_XDECREF(parts);
    return sound;
}

bool signature_of(Signature *self, const Call *call) {
    Py_ssize_t count = call->count, all = count + (call->keywords ? PyTuple_Size(call->keywords) : 0);
    self->key.length = self->leaf_count = 0, self->key.hash = 0, self->borrows = false;
    bool sound = add(self, call->serial) && add(self, count);
    for (Py_ssize_t n = 0; sound && n < all; n++) {
        sound = (n < count || add_text(self, PyTuple_GetItem(call->keywords, n - count))) &&
                add_value(self, call->args[n], takes_operands(call, n), 0);
    }
    if (!sound) PyErr_Clear();
    return sound;
}
