/* An array is an address, an owner, flags and a type, which holds all that Python worked out. */
#include "gpu.h"
#include "trace.h"

PyTypeObject *array_class;

#define DESCR(type) ((PyArray_Descr *)(type)->dtype)
#define TYPE(object) (((Array *)(object))->type)

/* Making arrays */

static Array *array_at(char *address, ArrayType *type, PyObject *owner, int flags) {
    Array *self = PyObject_Malloc(sizeof(Array));
    if (!self) return (Array *)PyErr_NoMemory();
    *self = (Array){.address = address, .type = (ArrayType *)Py_NewRef((PyObject *)type),
                    .owner = Py_XNewRef(owner), .flags = flags & ~ZEROED};
    return (Array *)PyObject_Init((PyObject *)self, array_class);
}

Array *array_new(ArrayType *type, int flags) {
    Array *self = array_at(NULL, type, NULL, flags);
    if (!self) return NULL;
    if (flags & DEVICE) {
        if (!(self->owner = gpu_allocate(type->nbytes, flags, &self->address))) Py_CLEAR(self);
        return self;
    }
    self->block = allocator_take((size_t)type->nbytes, flags & ZEROED);
    if ((self->address = self->block.address)) return self;
    Py_DECREF(self);
    PyErr_Format(PyExc_MemoryError, "cannot allocate %zd bytes for an array", type->nbytes);
    return NULL;
}

PyObject *array_stand_in(Array *array, ArrayType *symbolic_type) {
    if (!symbolic_type->concrete) return Py_NewRef((PyObject *)array);
    Array *self = array_at(array->address, array->type, (PyObject *)array, array->flags);
    if (self) self->symbolic_type = (ArrayType *)Py_NewRef((PyObject *)symbolic_type);
    return (PyObject *)self;
}

/* Sharers hold the bytes and not the array, so what an array caches of them makes no cycle. */
PyObject *array_owner(Array *self) {
    if (self->symbolic_type) return array_owner((Array *)self->owner);
    if (!self->owner) self->owner = memory_taking(self->block, self->type->nbytes);
    return self->owner;
}

static bool fits(Py_ssize_t start, const ArrayType *type, Py_ssize_t room) {
    if (start >= 0 && start <= room && type->nbytes <= room - start) return true;
    PyErr_Format(PyExc_ValueError, "%zd bytes at offset %zd lie outside a buffer of %zd",
                 type->nbytes, start, room);
    return false;
}

PyObject *array_view(Array *self, Py_ssize_t start, ArrayType *type, int flags) {
    if (!fits(start, type, self->type->nbytes) || !array_owner(self)) return NULL;
    flags |= self->flags & (READ_ONLY | DEVICE);
    return (PyObject *)array_at(self->address + start, type, array_owner(self), flags);
}

static bool is_array(PyObject *object) { return Py_IS_TYPE(object, array_class); }
static bool is_type(PyObject *object) {
    return Py_IS_TYPE(object, array_type_class) && !((ArrayType *)object)->concrete;
}

/* Every way from an array to its bytes leads through here. */
static bool on_host(const Array *self) {
    if (self->flags & DEVICE)
        PyErr_Format(PyExc_TypeError,
                     "the array is on cuda:%d, and this needs its values on the host; "
                     "copy them with .to_device('cpu')", (self->flags & DEVICE) / FIRST_GPU - 1);
    return !(self->flags & DEVICE);
}

bool is_on_host(PyObject *array) { return is_array(array) ? on_host((Array *)array) : (wrong_arguments(), false); }

bool parse_view(PyObject *const *args, View *view) {
    Py_ssize_t start = PyLong_AsSsize_t(args[1]);
    if (!is_array(args[0]) || !is_type(args[2])) return wrong_arguments(), false;
    *view = (View){(Array *)args[0], NULL, (ArrayType *)args[2]};
    if (!on_host(view->array) || !fits(start, view->type, view->array->type->nbytes)) return false;
    view->address = view->array->address + start;
    return true;
}

FUNCTION(new) {
    if (count != 2 || !is_type(args[0]) || !PyLong_CheckExact(args[1])) return wrong_arguments();
    return (PyObject *)array_new((ArrayType *)args[0], (int)PyLong_AsLong(args[1]));
}

FUNCTION(scalar) {
    if (count != 3 || !is_type(args[1]) || !PyLong_CheckExact(args[2])) return wrong_arguments();
    Array *self = array_new((ArrayType *)args[1], (int)PyLong_AsLong(args[2]));
    if (self && PyArray_Pack(DESCR(self->type), self->address, args[0]) < 0) Py_CLEAR(self);
    return (PyObject *)self;
}

FUNCTION(view) {
    if (count != 4 || !is_type(args[2])) return wrong_arguments();
    Py_ssize_t start = PyLong_AsSsize_t(args[1]);
    int flags = (int)PyLong_AsLong(args[3]);
    ArrayType *type = (ArrayType *)args[2];
    if (PyErr_Occurred()) return NULL;
    if (is_array(args[0])) return array_view((Array *)args[0], start, type, flags);
    if (PyArray_Check(args[0])) {
        PyArrayObject *from = (PyArrayObject *)args[0];
        flags |= PyArray_ISWRITEABLE(from) ? 0 : READ_ONLY;
        return (PyObject *)array_at(PyArray_BYTES(from) + start, type, args[0], flags);
    }
    if (!Py_IS_TYPE(args[0], memory_class)) return wrong_arguments();
    Memory *from = (Memory *)args[0];
    if (!fits(start, type, from->nbytes)) return NULL;
    flags |= from->readonly ? READ_ONLY : 0;
    return (PyObject *)array_at(from->address + start, type, from->owner ? from->owner : args[0], flags);
}

FUNCTION(on_gpu) {
    if (count != 5 || !is_type(args[2])) return wrong_arguments();
    char *address = PyLong_AsVoidPtr(args[1]);
    int flags = (int)PyLong_AsLong(args[3]);
    ArrayType *type = (ArrayType *)args[2];
    if (!address && !PyErr_Occurred()) PyErr_SetString(PyExc_BufferError, "the array on the GPU has elements, but no memory");
    PyObject *owner = PyErr_Occurred() ? NULL : gpu_borrow(args[0], address, type->nbytes, flags, args[4] == Py_True);
    Array *self = owner ? array_at(address, type, owner, flags) : NULL;
    Py_XDECREF(owner);
    return (PyObject *)self;
}

/* Looking at them */

static PyObject *memory_of(Array *self) {
    if (!on_host(self) || !array_owner(self)) return NULL;
    return memory_at(self->address, self->type->nbytes, self->flags & READ_ONLY, array_owner(self));
}

static PyObject *ndarray_of(View view, bool for_user) {
    ArrayType *type = view.type;
    if (!type->strided) return wrong_arguments();
    bool readonly = view.array->flags & READ_ONLY;
    /* NumPy asks the base whether an ndarray may be made writable. */
    PyObject *base = for_user || readonly ? memory_of(view.array) : Py_XNewRef(array_owner(view.array));
    if (!base) return NULL;
    PyObject *result = PyArray_NewFromDescr(
        &PyArray_Type, (PyArray_Descr *)Py_NewRef(type->dtype), (int)type->ndim, type->extents,
        type->extents + type->ndim, view.address + type->first, readonly ? 0 : NPY_ARRAY_WRITEABLE, NULL);
    if (!result) Py_DECREF(base);
    else if (PyArray_SetBaseObject((PyArrayObject *)result, base) < 0) Py_CLEAR(result);
    return result;
}

FUNCTION(ndarray) {
    View view;
    return count == 3 && parse_view(args, &view) ? ndarray_of(view, false) : wrong_arguments();
}

FUNCTION(distance) {
    if (count != 2 || !is_array(args[0]) || !is_array(args[1])) return wrong_arguments();
    const Array *a = (Array *)args[0], *b = (Array *)args[1];
    Py_ssize_t apart = (Py_ssize_t)((uintptr_t)a->address - (uintptr_t)b->address);
    bool overlap = a->type->nbytes && b->type->nbytes && -a->type->nbytes < apart && apart < b->type->nbytes;
    return overlap ? PyLong_FromSsize_t(apart) : Py_NewRef(Py_None);
}

FUNCTION(alignment_offset) {
    Py_ssize_t unit = count ? PyLong_AsSsize_t(args[0]) : 0;
    uintptr_t bits = 0;
    for (Py_ssize_t n = 1; n < count; n++) {
        if (!is_array(args[n])) return wrong_arguments();
        bits |= (uintptr_t)((Array *)args[n])->address;
    }
    return unit > 0 ? PyLong_FromSize_t(bits & (uintptr_t)(unit - 1)) : wrong_arguments();
}

static PyObject *array_ndarray(PyObject *object, PyObject *Py_UNUSED(args)) {
    Array *self = (Array *)object;
    return !spoil_recording() && on_host(self) ? ndarray_of((View){self, self->address, self->type}, true) : NULL;
}

/* What is no plain strided request goes to a stand-in, which then owns the view. */
static int array_getbuffer(PyObject *object, Py_buffer *view, int flags) {
    Array *self = (Array *)object;
    ArrayType *type = self->type;
    view->obj = NULL;
    if (spoil_recording() || !on_host(self)) return -1;
    int demands = PyBUF_WRITABLE | PyBUF_C_CONTIGUOUS | PyBUF_F_CONTIGUOUS | PyBUF_ANY_CONTIGUOUS;
    if (type->strided && PyBytes_Check(type->format) && (flags & demands) == PyBUF_STRIDES) {
        Py_ssize_t itemsize = PyDataType_ELSIZE(DESCR(type));
        *view = (Py_buffer){
            .buf = self->address + type->first, .obj = Py_NewRef(object),
            .len = type->size * itemsize, .itemsize = itemsize,
            .readonly = self->flags & READ_ONLY, .ndim = (int)type->ndim,
            .format = flags & PyBUF_FORMAT ? PyBytes_AsString(type->format) : NULL,
            .shape = type->extents, .strides = type->extents + type->ndim,
        };
        return 0;
    }
    PyObject *stand_in = PyObject_CallMethod(object, "_buffer_for", "i", flags);
    int status = stand_in ? PyObject_GetBuffer(stand_in, view, flags) : -1;
    Py_XDECREF(stand_in);
    return status;
}

/* There is nothing to release. The slot tells `np.frombuffer` to hold its view, and so a snapshot. */
static void array_releasebuffer(PyObject *Py_UNUSED(object), Py_buffer *Py_UNUSED(view)) {}

static ArrayType *shown_type(PyObject *self) {
    ArrayType *symbolic = ((Array *)self)->symbolic_type;
    return symbolic && !symbolic->trace->is_over ? symbolic : TYPE(self);
}

static Py_ssize_t array_length(PyObject *self) {
    if (shown_type(self) != TYPE(self) && TYPE(self)->ndim)
        return PyNumber_AsSsize_t(PyTuple_GetItem(shown_type(self)->shape, 0), NULL);
    if (TYPE(self)->ndim) return TYPE(self)->extents[0];
    PyErr_SetString(PyExc_TypeError, "len() of a 0-d array");
    return -1;
}

static PyObject *array_item(PyObject *self, Py_ssize_t position) {
    PyObject *index = PyLong_FromSsize_t(position), *item = index ? array_subscript(self, index) : NULL;
    Py_XDECREF(index);
    return item;
}

#define GETTER(name, value) \
    static PyObject *get_##name(PyObject *self, void *Py_UNUSED(closure)) { return value; }
GETTER(type, Py_NewRef((PyObject *)shown_type(self)))
GETTER(shape, Py_NewRef(shown_type(self)->shape))
GETTER(dtype, Py_NewRef(TYPE(self)->dtype))
GETTER(layout, type_layout(shown_type(self)))
GETTER(ndim, PyLong_FromSsize_t(TYPE(self)->ndim))
GETTER(size, Py_NewRef(PyTuple_GetItem(shown_type(self)->words, 0)))
GETTER(owner, Py_XNewRef(array_owner((Array *)self)))
GETTER(address, spoil_recording() ? NULL : PyLong_FromVoidPtr(((Array *)self)->address))
GETTER(memory, spoil_recording() ? NULL : memory_of((Array *)self))

static PyGetSetDef properties[] = {
    {"shape", get_shape, NULL, "The logical shape.", NULL},
    {"dtype", get_dtype, NULL, "A NumPy dtype; bfloat16, float8 and 4-bit ones are ml_dtypes'.", NULL},
    {"layout", get_layout, NULL, "Where each element lies in `storage`.", NULL},
    {"ndim", get_ndim, NULL, "The number of logical axes.", NULL},
    {"size", get_size, NULL, "The number of elements, without padding.", NULL},
    {"_type", get_type, NULL, NULL, NULL},
    {"_owner", get_owner, NULL, NULL, NULL},
    {"_address", get_address, NULL, NULL, NULL},
    {"_memory", get_memory, NULL, NULL, NULL},
    {0},
};

static void array_dealloc(PyObject *object) {
    Array *self = (Array *)object;
    if (self->weak_references) PyObject_ClearWeakRefs(object);
    Py_XDECREF(self->native);
    Py_XDECREF(self->snapshots);
    if (self->owner) Py_DECREF(self->owner);
    else if (self->block.address) allocator_give(self->block);
    Py_DECREF(self->type);
    Py_XDECREF((PyObject *)self->symbolic_type);
    free_object(object);
}

static PyMemberDef members[] = {
    {"_flags", T_INT, offsetof(Array, flags), READONLY, NULL},
    {"_native", T_OBJECT_EX, offsetof(Array, native), 0, NULL},
    {"_snapshots", T_OBJECT_EX, offsetof(Array, snapshots), 0, NULL},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Array, weak_references), READONLY, NULL},
    {0},
};

static PyMethodDef methods[] = {{"_ndarray", array_ndarray, METH_NOARGS, NULL}, {0}};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, array_dealloc},     {Py_tp_getset, properties},
    {Py_tp_members, members},           {Py_tp_methods, methods},
    {Py_sq_length, array_length},       {Py_bf_getbuffer, array_getbuffer},
    {Py_mp_subscript, array_subscript}, {Py_mp_ass_subscript, array_assign_subscript},
    {Py_sq_item, array_item},           {Py_bf_releasebuffer, array_releasebuffer},
    {0},
};

static PyType_Spec spec = {"ndlayout._core.ArrayBase", sizeof(Array), 0,
                           SEALED | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};

/* A class statement would give every array a place in the cycle collector, at twice the cost. */
static PyObject *array_subclass(PyObject *Py_UNUSED(module), PyObject *bases) {
    static PyType_Slot own[] = {{Py_tp_dealloc, array_dealloc}, {0}};
    static PyType_Spec subclass = {"ndlayout.Array", 0, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, own};
    PyTypeObject *class = (PyTypeObject *)PyType_FromSpecWithBases(&subclass, bases);
    if (!class || !PyType_IsSubtype(class, array_class) || PyType_IS_GC(class)) return wrong_arguments();
    return Py_NewRef((PyObject *)(array_class = class));
}

static PyMethodDef functions[] = {
    FAST("new", new),
    FAST("scalar", scalar),
    FAST("view", view),
    FAST("on_gpu", on_gpu),
    FAST("ndarray", ndarray),
    FAST("distance", distance),
    FAST("alignment_offset", alignment_offset),
    {"array_subclass", array_subclass, METH_O, NULL},
    {0},
};

int array_register(PyObject *module) {
    if (!(array_class = add_type(module, &spec))) return -1;
    return PyModule_AddIntMacro(module, READ_ONLY) || PyModule_AddIntMacro(module, SCALAR) ||
           PyModule_AddIntMacro(module, ZEROED) || PyModule_AddIntMacro(module, FIRST_GPU) ||
           PyModule_AddIntMacro(module, DEVICE) || PyModule_AddFunctions(module, functions);
}
