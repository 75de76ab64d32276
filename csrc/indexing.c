/* Basic indexing. Python works out each transition from a type to a view's type once. Where a key
   only starts elsewhere, as the next row does, the same transition serves at another address. */
#include "trace.h"

#include <math.h>
#include <string.h>

enum { INDEX = 1, SLICE, NEW_AXIS, ELLIPSIS };
enum { VIEW_TYPE, START, IS_ELEMENT, TAKES_FLOATS, TRANSITION_WORDS };

static PyObject *transition_name, *get_name, *set_name, *assign_name;

static bool add_entry(Key *key, PyObject *entry, const ArrayType *type, Py_ssize_t axis,
                      Py_ssize_t *shift) {
    Py_ssize_t extent = type->extents[axis], start, stop, step;
    if (PySlice_Check(entry)) {
        if (PySlice_Unpack(entry, &start, &stop, &step) < 0) return false;
        Py_ssize_t length = PySlice_AdjustIndices(extent, &start, &stop, step);
        if (!length) start = 0;
        if (!key_add(key, SLICE) || !key_add(key, length) || !key_add(key, length > 1 ? step : 1))
            return false;
    } else {
        if (!PyLong_CheckExact(entry) && !PyArray_IsScalar(entry, Integer)) return false;
        start = PyNumber_AsSsize_t(entry, NULL);
        if (start == -1 && PyErr_Occurred()) return false;
        if (start < 0) start += extent;
        if (start < 0 || start >= extent || !key_add(key, INDEX)) return false;
    }
    if (!(type->movable >> axis & 1)) return key_add(key, start);
    *shift += start * type->extents[type->ndim + axis];
    return true;
}

/* False for a key that is not plain or not valid. Python then does it all, errors included. */
static bool describe(Key *key, const ArrayType *type, PyObject *index, Py_ssize_t *shift) {
    bool several = PyTuple_CheckExact(index);
    Py_ssize_t count = several ? PyTuple_Size(index) : 1, axis = 0;
    key->length = 0, key->hash = 0;
    key_add(key, (intptr_t)type);
    for (Py_ssize_t number = 0; number < count; number++) {
        PyObject *entry = several ? PyTuple_GetItem(index, number) : index;
        if (entry == Py_None || entry == Py_Ellipsis) {
            if (!key_add(key, entry == Py_None ? NEW_AXIS : ELLIPSIS)) return false;
            if (entry == Py_None) continue;
            Py_ssize_t next = type->ndim;
            for (Py_ssize_t later = number + 1; later < count; later++)
                next -= PyTuple_GetItem(index, later) != Py_None;
            if (next < axis) return false;
            axis = next;
        } else if (axis == type->ndim || !add_entry(key, entry, type, axis++, shift)) {
            return false;
        }
    }
    return true;
}

/* Reads, or with a `value` writes. */
static PyObject *follow(Array *self, const intptr_t *transition, Py_ssize_t shift, PyObject *value) {
    ArrayType *type = (ArrayType *)transition[VIEW_TYPE];
    Py_ssize_t start = transition[START] + (type->size ? shift : 0);
    if (transition[IS_ELEMENT] && self->flags & DEVICE) return NULL;
    if (transition[IS_ELEMENT] && !value) {
        Array *element = array_new(type, SCALAR);
        if (element) memcpy(element->address, self->address + start, (size_t)type->nbytes);
        return (PyObject *)element;
    }
    if (transition[IS_ELEMENT] && !(self->flags & READ_ONLY) &&
        (PyLong_CheckExact(value) ||
         (transition[TAKES_FLOATS] && PyFloat_CheckExact(value) && fabs(PyFloat_AsDouble(value)) < 0x1p127)))
        return PyArray_Pack((PyArray_Descr *)type->dtype, self->address + start, value) ? NULL : Py_NewRef(Py_None);
    PyObject *view = array_view(self, start, type, 0);
    if (!view || !value) return view;
    PyObject *result = PyObject_CallMethodObjArgs(view, assign_name, value, NULL);
    Py_DECREF(view);
    return result;
}

/* NULL with no error if this is left to Python. */
static PyObject *indexed(Array *self, PyObject *index, PyObject *value) {
    Key key;
    Py_ssize_t shift = 0, start;
    int way = 0, is_element, takes_floats;
    if (self->type->packed || self->symbolic_type || is_recording()) return NULL; /* perhaps with an error */
    if (trace_within(index)) return NULL;
    if (!describe(&key, self->type, index, &shift)) {
        if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
        return NULL;
    }
    Record *record = table_find(&key, &way);
    if (record) {
        PyObject *result = follow(self, record->words + key.length, shift, value);
        table_release(record, true);
        return result;
    }

    ArrayType *type;
    PyObject *result = NULL;
    PyObject *found = PyObject_CallMethodObjArgs((PyObject *)self, transition_name, index, NULL);
    if (found && PyArg_ParseTuple(found, "nO!pp", &start, array_type_class, &type, &is_element, &takes_floats)) {
        intptr_t transition[] = {(intptr_t)type, start - (type->size ? shift : 0), is_element, takes_floats};
        PyObject *kept = PyTuple_Pack(2, self->type, type);
        if (kept) {
            table_store(&key, transition, TRANSITION_WORDS, kept, 0, NULL);
            result = follow(self, transition, shift, value);
            Py_DECREF(kept);
        }
    }
    Py_XDECREF(found);
    return result;
}

PyObject *array_subscript(PyObject *self, PyObject *index) {
    PyObject *result = indexed((Array *)self, index, NULL);
    if (result || PyErr_Occurred()) return result;
    return PyObject_CallMethodObjArgs(self, get_name, index, NULL);
}

int array_assign_subscript(PyObject *self, PyObject *index, PyObject *value) {
    if (!value) return PyErr_SetString(PyExc_TypeError, "an array's elements cannot be deleted"), -1;
    PyObject *result = indexed((Array *)self, index, value);
    if (!result && !PyErr_Occurred()) result = PyObject_CallMethodObjArgs(self, set_name, index, value, NULL);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

int indexing_register(PyObject *Py_UNUSED(module)) {
    return !(transition_name = PyUnicode_InternFromString("_transition")) ||
           !(get_name = PyUnicode_InternFromString("_get")) ||
           !(set_name = PyUnicode_InternFromString("_set")) ||
           !(assign_name = PyUnicode_InternFromString("_assign"));
}
