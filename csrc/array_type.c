/* An array's type is a kind, which has all but its sizes, and the words that hold those. Types are
   interned, and Python makes a type's layout only when it is asked for. */
#include "trace.h"

PyTypeObject *array_type_class;
static PyObject *interned; /* a dict from (kind, words) to the type's address */
static PyObject *facts_name, *layout_of_name;

enum { SIZE, NBYTES, FIRST, EXTENTS }; /* among the words; the byte strides follow the extents */

static ArrayType *allocated(PyObject *kind, PyObject *words) {
    PyObject *facts = PyObject_GetAttr(kind, facts_name), *dtype, *format;
    Py_ssize_t ndim;
    unsigned long long movable;
    int strided, packed;
    ArrayType *self = NULL;
    if (facts && PyArg_ParseTuple(facts, "O!nKppO", &PyArrayDescr_Type, &dtype, &ndim, &movable, &strided, &packed, &format)) {
        if (ndim < 0 || ndim > NPY_MAXDIMS || PyTuple_Size(words) < EXTENTS + 2 * ndim) wrong_arguments();
        else self = (ArrayType *)PyType_GenericAlloc(array_type_class, 2 * ndim);
    }
    if (self) {
        self->kind = Py_NewRef(kind), self->words = Py_NewRef(words), self->node = -1;
        self->dtype = Py_NewRef(dtype), self->format = Py_NewRef(format);
        self->ndim = ndim, self->movable = movable, self->strided = strided, self->packed = packed;
        if (!(self->shape = PyTuple_GetSlice(words, EXTENTS, EXTENTS + ndim))) Py_CLEAR(self);
    }
    Py_XDECREF(facts);
    return self;
}

static ArrayType *intern(PyObject *kind, PyObject *words) {
    PyObject *key = PyTuple_Pack(2, kind, words), *address = NULL;
    ArrayType *self = NULL;
    if (key && !PyDict_GetItemWithError(interned, key) && !PyErr_Occurred() && (self = allocated(kind, words))) {
        self->size = PyLong_AsSsize_t(PyTuple_GetItem(words, SIZE));
        self->nbytes = PyLong_AsSsize_t(PyTuple_GetItem(words, NBYTES));
        self->first = PyLong_AsSsize_t(PyTuple_GetItem(words, FIRST));
        for (Py_ssize_t n = 0; n < 2 * self->ndim; n++)
            self->extents[n] = PyLong_AsSsize_t(PyTuple_GetItem(words, EXTENTS + n));
    }
    /* Looked up again, since allocating can start the collector, and so any code. */
    if (key && !PyErr_Occurred() && (address = PyDict_GetItemWithError(interned, key))) {
        ArrayType *found = (ArrayType *)Py_NewRef((PyObject *)PyLong_AsVoidPtr(address));
        Py_XDECREF((PyObject *)self);
        self = found;
    } else if (self) {
        address = PyErr_Occurred() ? NULL : PyLong_FromVoidPtr(self);
        if (address && !PyDict_SetItem(interned, key, address)) self->key = Py_NewRef(key);
        else Py_CLEAR(self);
        Py_XDECREF(address);
    }
    Py_XDECREF(key);
    return self;
}

static PyObject *type_new(PyTypeObject *Py_UNUSED(class), PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *kind, *words, *layout = NULL;
    if (!PyArg_ParseTuple(args, "OO!|O", &kind, &PyTuple_Type, &words, &layout)) return NULL;
    Trace *trace = trace_within(words);
    PyObject *values = trace ? concrete(words, false) : Py_NewRef(words);
    ArrayType *self = values ? intern(kind, values) : NULL;
    Py_XDECREF(values);
    if (self && trace) {
        ArrayType *plain = self;
        if (!(self = allocated(kind, words))) Py_DECREF(plain);
        else self->concrete = plain, self->trace = trace, trace->users++;
    }
    if (self && !self->layout) self->layout = Py_XNewRef(layout);
    return (PyObject *)self;
}

static void type_dealloc(PyObject *object) {
    ArrayType *self = (ArrayType *)object;
    if (self->key) PyDict_DelItem(interned, self->key);
    if (self->trace) trace_release(self->trace);
    PyObject *parts[] = {self->key,   self->kind,  self->words,  self->layout,
                         self->dtype, self->shape, self->format, (PyObject *)self->concrete};
    for (size_t n = 0; n < sizeof parts / sizeof *parts; n++) Py_XDECREF(parts[n]);
    free_object(object);
}

PyObject *type_layout(ArrayType *self) {
    if (self->layout) return Py_NewRef(self->layout);
    PyObject *layout = PyObject_CallMethodObjArgs(self->kind, layout_of_name, self->words, NULL);
    if (layout && !self->layout) self->layout = Py_NewRef(layout);
    return layout;
}

static PyObject *get_layout(PyObject *self, void *Py_UNUSED(closure)) { return type_layout((ArrayType *)self); }

static PyObject *get_word(PyObject *self, void *number) {
    return Py_NewRef(PyTuple_GetItem(((ArrayType *)self)->words, (Py_ssize_t)number));
}

static PyGetSetDef properties[] = {
    {"layout", get_layout, NULL, NULL, NULL},
    {"size", get_word, NULL, NULL, (void *)SIZE},
    {"nbytes", get_word, NULL, NULL, (void *)NBYTES},
    {"first", get_word, NULL, NULL, (void *)FIRST},
    {0},
};

static PyMemberDef members[] = {
    {"kind", T_OBJECT, offsetof(ArrayType, kind), READONLY, NULL},
    {"dtype", T_OBJECT, offsetof(ArrayType, dtype), READONLY, NULL},
    {"shape", T_OBJECT, offsetof(ArrayType, shape), READONLY, NULL},
    {"strided", T_BOOL, offsetof(ArrayType, strided), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, type_new}, {Py_tp_dealloc, type_dealloc}, {Py_tp_members, members}, {Py_tp_getset, properties}, {0}};

static PyType_Spec spec = {"ndlayout._core.ArrayType", sizeof(ArrayType), sizeof(Py_ssize_t), SEALED, slots};

int array_type_register(PyObject *module) {
    return !(interned = PyDict_New()) || !(facts_name = PyUnicode_InternFromString("facts")) ||
           !(layout_of_name = PyUnicode_InternFromString("layout_of")) || !(array_type_class = add_type(module, &spec));
}
