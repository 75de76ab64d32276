/* Replayed: a function whose repeated calls run from a tape, and do not enter Python. */
#include "trace.h"

/* Vectorcall joined the stable ABI in 3.12, with the values that it has in 3.11. */
#define HAS_VECTORCALL (1UL << 11)
#define COUNT_BITS (~(size_t)0 >> 1)

int replay_pauses;

typedef struct {
    PyObject_HEAD
    PyObject *function, *number_names, *dict, *weak_references;
    PyObject *families; /* a dict, by general signature; NULL if its calls have no classes */
    PyObject *(*vectorcall)(PyObject *, PyObject *const *, size_t, PyObject *);
    intptr_t serial;
    long numbers;
    Record *tapes;
} Replayed;

/* Apart from its caller, so that a signature leaves the stack before Python is entered. */
NPY_NOINLINE PyObject *replay(const Call *call, bool *recordable, bool *is_new) {
    Signature signature;
    signature.kept = signature.sizes = NULL;
    if (!(*recordable = signature_of(&signature, call))) return NULL;
    int way = 0;
    for (Record *record; (record = table_find(&signature.key, &way));) {
        const TapeHeader *header = (const TapeHeader *)(record->words + record->key_length);
        *is_new = false;
        if (header->is_refusal) {
            *recordable = false;
            table_release(record, false);
            continue;
        }
        PyObject *result = tape_play(header, &signature);
        table_release(record, result);
        /* Python code may have run, and changed a list that the leaves are borrowed from. */
        if (result || PyErr_Occurred() || !signature_of(&signature, call))
            return result;
    }
    return NULL;
}

static PyObject *vectorcall(PyObject *object, PyObject *const *args, size_t count, PyObject *keywords) {
    Replayed *self = (Replayed *)object;
    Call call = {self->function, self->serial, self->numbers, self->number_names,
                 args, (Py_ssize_t)(count & COUNT_BITS), keywords, &self->tapes};
    bool recordable = false, is_new = true;
    /* Within a recording, the steps of this call join the tape of the outer one. */
    int records = is_recording();
    if (records < 0) return NULL;
    if (!replay_pauses && !records) {
        PyObject *result = replay(&call, &recordable, &is_new);
        /* Where a tape's own guard has failed, Python has to look at this very call. */
        if (!result && recordable && is_new && self->families) result = serve_by_class(&call, self->families);
        if (result || PyErr_Occurred()) return result;
    }
    return recordable ? record_call(&call, NULL) : call_python(&call);
}

static PyObject *replayed_call(PyObject *self, PyObject *args, PyObject *kwargs) {
    return PyObject_Call(((Replayed *)self)->function, args, kwargs);
}

static PyObject *method_class;

static PyObject *replayed_get(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(owner)) {
    if (!instance || instance == Py_None) return Py_NewRef(self);
    return PyObject_CallFunctionObjArgs(method_class, self, instance, NULL);
}

static PyObject *replayed_new(PyTypeObject *class, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    static intptr_t serials;
    PyObject *function, *names;
    long numbers;
    int has_classes = true;
    if (!PyArg_ParseTuple(args, "OlO!|p", &function, &numbers, &PyFrozenSet_Type, &names, &has_classes)) return NULL;
    Replayed *self = (Replayed *)PyType_GenericAlloc(class, 0);
    if (!self) return NULL;
    self->function = Py_NewRef(function), self->vectorcall = vectorcall;
    self->numbers = numbers, self->number_names = Py_NewRef(names), self->serial = --serials;
    if (has_classes && !(self->families = PyDict_New())) Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *replayed_repr(PyObject *self) { return PyObject_Repr(((Replayed *)self)->function); }

static int replayed_traverse(PyObject *object, visitproc visit, void *arg) {
    Py_VISIT((PyObject *)Py_TYPE(object));
    Py_VISIT(((Replayed *)object)->function);
    Py_VISIT(((Replayed *)object)->dict);
    Py_VISIT(((Replayed *)object)->families);
    /* A fused function's tapes hold its globals, which in turn hold the function. */
    for (Record *record = ((Replayed *)object)->tapes; record; record = record->next) Py_VISIT(record->kept);
    return 0;
}

static int replayed_clear(PyObject *object) {
    while (((Replayed *)object)->tapes) table_drop(((Replayed *)object)->tapes);
    return 0;
}

static void replayed_dealloc(PyObject *object) {
    Replayed *self = (Replayed *)object;
    PyObject_GC_UnTrack(object);
    if (self->weak_references) PyObject_ClearWeakRefs(object);
    replayed_clear(object);
    Py_XDECREF(self->function);
    Py_XDECREF(self->number_names);
    Py_XDECREF(self->dict);
    Py_XDECREF(self->families);
    free_object(object);
}

static PyMemberDef members[] = {
    {"__dictoffset__", T_PYSSIZET, offsetof(Replayed, dict), READONLY, NULL},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Replayed, weak_references), READONLY, NULL},
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(Replayed, vectorcall), READONLY, NULL},
    {"_function", T_OBJECT, offsetof(Replayed, function), READONLY, NULL},
    {"_numbers", T_LONG, offsetof(Replayed, numbers), READONLY, NULL},
    {"_number_names", T_OBJECT, offsetof(Replayed, number_names), READONLY, NULL},
    {0},
};

static PyGetSetDef properties[] = {{"__dict__", PyObject_GenericGetDict, NULL, NULL, NULL}, {0}};

static PyType_Slot slots[] = {
    {Py_tp_new, replayed_new},           {Py_tp_call, replayed_call},
    {Py_tp_descr_get, replayed_get},     {Py_tp_repr, replayed_repr},
    {Py_tp_traverse, replayed_traverse}, {Py_tp_dealloc, replayed_dealloc},
    {Py_tp_members, members},            {Py_tp_getset, properties},
    {Py_tp_clear, replayed_clear},       {0},
};

static PyType_Spec spec = {"ndlayout._core.Replayed", sizeof(Replayed), 0,
                           SEALED | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_METHOD_DESCRIPTOR | HAS_VECTORCALL, slots};

static PyTypeObject *replayed_class;

static PyObject *show_as_getter(PyObject *Py_UNUSED(module), PyObject *function) {
    PyObject *members = PyObject_GenericGetDict((PyObject *)replayed_class, NULL);
    PyType_Modified(replayed_class);
    bool is_set = members && !PyDict_SetItemString(members, "__get__", function);
    Py_XDECREF(members);
    return is_set ? Py_NewRef(Py_None) : NULL;
}

static PyObject *pause_replay(PyObject *Py_UNUSED(module), PyObject *paused) {
    replay_pauses += paused == Py_True ? 1 : -1;
    Py_RETURN_NONE;
}

static PyObject *forget(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    table_forget();
    families_forget();
    Py_RETURN_NONE;
}

static PyObject *tape_bytes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyLong_FromSize_t(table_bytes);
}

FUNCTION(has_signature) {
    Signature signature;
    signature.kept = signature.sizes = NULL;
    return PyBool_FromLong(signature_of(&signature, &(Call){.numbers = -1, .args = args, .count = count}));
}

static PyMethodDef functions[] = {FAST("has_signature", has_signature),
                                  {"pause_replay", pause_replay, METH_O, NULL},
                                  {"show_as_getter", show_as_getter, METH_O, NULL},
                                  {"forget", forget, METH_NOARGS, NULL},
                                  {"tape_bytes", tape_bytes, METH_NOARGS, NULL},
                                  {0}};

int replay_register(PyObject *module) {
    PyObject *types = PyImport_ImportModule("types");
    method_class = types ? PyObject_GetAttrString(types, "MethodType") : NULL;
    Py_XDECREF(types);
    return !method_class || !(replayed_class = add_type(module, &spec)) || !(static_classes = PySet_New(NULL)) ||
           PyModule_AddObjectRef(module, "static_classes", static_classes) ||
           !(composite_classes = PySet_New(NULL)) ||
           PyModule_AddObjectRef(module, "composite_classes", composite_classes) ||
           !(tensor_classes = PySet_New(NULL)) || PyModule_AddObjectRef(module, "tensor_classes", tensor_classes) ||
           !(parts_name = PyUnicode_InternFromString("_parts")) || PyModule_AddFunctions(module, functions);
}
