/* While Python serves a call for the first time, what it does through `derive` and `observe` is
   written to a tape. Whatever else could matter spoils the recording, and nothing is stored. */
#include "trace.h"

#include <stdlib.h>
#include <string.h>

#define MOST_REGISTERS 8192

typedef struct {
    Signature signature;
    Tracing *tracing;                     /* NULL unless its sizes are symbols */
    PyObject *values, *constants, *holes; /* lists; the first has what each register holds */
    PyObject *caller, *body; /* the frame that made the call, borrowed, and the code that serves it */
    Attempt *attempt;
    intptr_t *words;
    size_t length, room;
    TapeHeader header;
    bool spoiled, committed, concluded;
    bool by_accident; /* whether what spoiled it need not happen again */
} Recording;

static Py_tss_t *current; /* each thread's Recording */
static int recordings;    /* in all threads */
static PyObject *back_name, *code_name, *globals_name, *name_name, *make_name, *package_prefix, *trusted_packages;

static Recording *innermost(void) { return recordings ? PyThread_tss_get(current) : NULL; }

void *recording_pause(void) {
    Recording *self = innermost();
    if (self) PyThread_tss_set(current, NULL);
    return self;
}

void recording_resume(void *paused) {
    if (paused) PyThread_tss_set(current, paused);
}

static bool is_ours(PyObject *frame) {
    PyObject *globals = PyObject_GetAttr(frame, globals_name);
    PyObject *name = globals ? PyDict_GetItem(globals, name_name) : NULL;
    bool ours = name && PyUnicode_Check(name) && PyUnicode_Tailmatch(name, package_prefix, 0, PY_SSIZE_T_MAX, -1) == 1;
    Py_XDECREF(globals);
    return ours;
}

/* A signal handler, a finaliser or a debugger can run in the middle of a call. What it does is no
   part of that call, and shows as a frame of other code above the caller's. */
static bool is_interrupted(const Recording *self) {
    PyObject *frame = Py_XNewRef((PyObject *)PyEval_GetFrame());
    while (frame && frame != Py_None && frame != self->caller) {
        PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
        PyObject *back = code == self->body || is_ours(frame) ? PyObject_GetAttr(frame, back_name) : NULL;
        Py_DECREF(code);
        Py_DECREF(frame);
        frame = back;
    }
    if (!frame) return PyErr_Clear(), true;
    Py_DECREF(frame);
    return false;
}

static bool is_trusted(PyObject *frame) {
    PyObject *globals = PyObject_GetAttr(frame, globals_name);
    PyObject *name = globals ? PyDict_GetItem(globals, name_name) : NULL; /* a fused function's copy has none */
    PyObject *parts = name ? PyObject_CallMethod(name, "partition", "s", ".") : NULL;
    bool trusted = parts ? PySet_Contains(trusted_packages, PyTuple_GetItem(parts, 0)) == 1 : !name;
    PyErr_Clear();
    Py_XDECREF(parts);
    Py_XDECREF(globals);
    return trusted;
}

static bool has_foreign_frame(PyObject *traceback) {
    bool foreign = false;
    for (PyObject *entry = Py_XNewRef(traceback), *next; entry; entry = next) {
        PyObject *frame = entry == Py_None ? NULL : PyObject_GetAttrString(entry, "tb_frame");
        foreign = frame && !is_trusted(frame);
        next = frame && !foreign ? PyObject_GetAttrString(entry, "tb_next") : NULL;
        Py_XDECREF(frame);
        Py_DECREF(entry);
    }
    return foreign;
}

/* A GPU's failed check is raised only once, so calling again would lose it. */
static bool is_of_an_earlier_call(void) {
    PyObject *class, *value, *traceback;
    PyErr_Fetch(&class, &value, &traceback);
    bool is_marked = value && PyObject_HasAttrString(value, "_is_of_an_earlier_call");
    PyErr_Restore(class, value, traceback);
    return is_marked;
}

bool is_foreign_error(void) {
    PyObject *class, *value, *traceback;
    PyErr_Fetch(&class, &value, &traceback);
    bool foreign = has_foreign_frame(traceback);
    PyErr_Restore(class, value, traceback);
    return foreign || is_of_an_earlier_call();
}

static PyObject *is_foreign(PyObject *Py_UNUSED(module), PyObject *traceback) {
    return PyBool_FromLong(has_foreign_frame(traceback));
}

/* A body never goes on with boxes but without a tape, unless it has had effects. */
int is_recording(void) {
    Recording *self = innermost();
    if (!self) return 0;
    bool may_restart = self->attempt->has_boxes && !self->attempt->has_acted;
    /* Whatever follows the last step may depend on its result, which can be anything. */
    self->spoiled |= self->concluded || self->attempt->is_abandoned || (self->tracing && self->tracing->trace->is_spoiled);
    if (self->spoiled && !may_restart) return 0;
    if (is_interrupted(self)) return self->spoiled = self->by_accident = true, 0;
    /* That walk can start the collector, whose finalisers may have spoiled the recording. */
    return !self->spoiled ? 1 : !may_restart ? 0 : (attempt_abandon(self->attempt), -1);
}

int spoil_recording(void) {
    Recording *self = innermost();
    if (self) self->spoiled = true;
    return is_recording();
}

/* Writing the tape. A failure only spoils it. */

static intptr_t spoiled(Recording *self) {
    PyErr_Clear();
    self->spoiled = true;
    return 0;
}

static intptr_t keep(Recording *self, PyObject *constant) {
    self->header.nbytes += (intptr_t)weight_of(constant);
    return PyList_Append(self->constants, constant) ? spoiled(self) : (intptr_t)constant;
}

/* A constant, or if it depends on sizes a hole. */
static intptr_t keep_or_leave_open(Recording *self, PyObject *value) {
    Trace *trace = trace_within(value);
    if (!trace) return keep(self, value);
    if (!self->tracing || trace != self->tracing->trace) return spoiled(self);
    Py_ssize_t number = position_in(self->holes, value);
    if (number < 0) number = PyList_Size(self->holes);
    return number == PyList_Size(self->holes) && PyList_Append(self->holes, value) ? spoiled(self) : 4 * number + 2;
}

static intptr_t next_register(Recording *self, PyObject *value) {
    Py_ssize_t number = PyList_Size(self->values);
    return number == MOST_REGISTERS || PyList_Append(self->values, value) ? spoiled(self) : 2 * number + 1;
}

static void append(Recording *self, const void *words, size_t nbytes) {
    size_t count = nbytes / sizeof(intptr_t);
    if (self->length + count > self->room) {
        intptr_t *more = realloc(self->words, 2 * (self->length + count + 32) * sizeof(intptr_t));
        if (!more) {
            spoiled(self);
            return;
        }
        self->words = more, self->room = 2 * (self->length + count + 32);
    }
    if (count) memcpy(self->words + self->length, words, nbytes);
    self->length += count;
}

static intptr_t operand_of(Recording *self, PyObject *value, bool is_result);

static void emit(Recording *self, Step *step, PyObject *const *args, bool is_result) {
    intptr_t *operands = PyMem_New(intptr_t, step->count);
    if (!operands || (self->concluded && step->kind != RETURN)) spoiled(self);
    for (intptr_t n = 0; n < step->count && !self->spoiled; n++)
        operands[n] = operand_of(self, args[n], is_result);
    if (step->function) keep(self, step->function);
    if (step->function && PyCFunction_Check(step->function) && PyCFunction_GetFlags(step->function) == METH_FASTCALL) {
        step->fast = (FastFunction)(void (*)(void))PyCFunction_GetFunction(step->function);
        step->self = PyCFunction_GetSelf(step->function);
    }
    if (step->count > self->header.most_operands) self->header.most_operands = step->count;
    append(self, step, sizeof *step);
    if (!self->spoiled) append(self, operands, (size_t)step->count * sizeof(intptr_t));
    PyMem_Free(operands);
}

/* A container is built anew in each call, unless it is a tuple of numbers. */
static intptr_t container(Recording *self, PyObject *value, int kind, bool is_result) {
    Py_ssize_t count = PyObject_Size(value) * (kind == DICT ? 2 : 1), position = 0;
    PyObject **entries = PyMem_New(PyObject *, count + 2);
    if (!entries) return spoiled(self);
    bool plain = kind == TUPLE;
    for (Py_ssize_t n = 0; n < count; n++) {
        if (kind == DICT) PyDict_Next(value, &position, entries + n, entries + n + 1), n++;
        else entries[n] = kind == TUPLE ? PyTuple_GetItem(value, n) : PyList_GetItem(value, n);
        plain = plain && (PyLong_CheckExact(entries[n]) || Py_IS_TYPE(entries[n], symbol_class));
    }
    if (!plain) emit(self, &(Step){.kind = kind, .count = count}, entries, is_result);
    PyMem_Free(entries);
    return plain ? keep_or_leave_open(self, value) : next_register(self, value);
}

static intptr_t operand_of(Recording *self, PyObject *value, bool is_result) {
    if (Py_IS_TYPE(value, box_class))
        return ((Box *)value)->attempt == self->attempt ? ((Box *)value)->operand : spoiled(self);
    if (PyTuple_CheckExact(value)) return container(self, value, TUPLE, is_result);
    if (PyList_CheckExact(value)) return container(self, value, LIST, is_result);
    if (PyDict_CheckExact(value)) return container(self, value, DICT, is_result);
    if (!Py_IS_TYPE(value, array_class) && !PyArray_Check(value))
        return !is_result || value == Py_None || PyUnicode_CheckExact(value) ? keep_or_leave_open(self, value) : spoiled(self);
    if (!PyArray_Check(value) && ((Array *)value)->symbolic_type) value = ((Array *)value)->owner;
    /* Nothing can read an Array's values unnoticed, so it needs no box, and is known by its identity. */
    Py_ssize_t number = PyArray_Check(value) ? -1 : position_in(self->values, value);
    if (number >= 0) return 2 * number + 1;
    return is_result || position_in(self->constants, value) < 0 ? spoiled(self) : (intptr_t)value;
}

/* Calls */

PyObject *call_with(PyObject *function, PyObject *const *args, Py_ssize_t count) {
    if (count <= 8) { /* this way makes no tuple */
        PyObject *a[8] = {0};
        for (Py_ssize_t n = 0; n < count; n++) a[n] = args[n];
        return PyObject_CallFunctionObjArgs(function, a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], NULL);
    }
    return call_python(&(Call){.function = function, .args = args, .count = count});
}

PyObject *call_python(const Call *call) {
    PyObject *args = PyTuple_New(call->count), *kwargs = call->keywords ? PyDict_New() : NULL;
    bool sound = args && (kwargs || !call->keywords);
    for (Py_ssize_t n = 0; sound && n < call->count; n++) PyTuple_SetItem(args, n, Py_NewRef(call->args[n]));
    for (Py_ssize_t n = 0; sound && kwargs && n < PyTuple_Size(call->keywords); n++)
        sound = !PyDict_SetItem(kwargs, PyTuple_GetItem(call->keywords, n), call->args[call->count + n]);
    PyObject *result = sound ? PyObject_Call(call->function, args, kwargs) : NULL;
    Py_XDECREF(args);
    Py_XDECREF(kwargs);
    return result;
}

static void release_all(PyObject **objects, Py_ssize_t count) {
    while (count--) Py_XDECREF(objects[count]);
    PyMem_Free(objects);
}

/* What becomes of symbols among the arguments: a tape has holes for them, and without one they are fixed. */
typedef enum { SYMBOLS_STAY, SYMBOLS_ARE_HOLES, SYMBOLS_ARE_FIXED } SymbolUse;

static PyObject *without_wrappers(PyObject *arg, bool has_boxes, SymbolUse use, const Trace *with_holes) {
    PyObject *value = has_boxes ? unboxed(arg, use == SYMBOLS_STAY) : Py_NewRef(arg);
    if (!value || !live_traces || use == SYMBOLS_STAY) return value;
    PyObject *plain = concrete_for(with_holes, value);
    Py_DECREF(value);
    return plain;
}

static PyObject *call_unrecorded(PyObject *const *args, Py_ssize_t count, SymbolUse use) {
    if (!count) return wrong_arguments();
    PyObject **plain = PyMem_Calloc((size_t)count, sizeof *plain), *result = NULL;
    if (!plain) return PyErr_NoMemory();
    Recording *self = recording_pause();
    Trace *trace = self && self->tracing && use == SYMBOLS_ARE_HOLES ? self->tracing->trace : NULL;
    Py_ssize_t ready = 0;
    while (ready < count && (plain[ready] = without_wrappers(args[ready], self, use, trace))) ready++;
    if (trace) trace->pauses++;
    if (ready == count) result = call_with(plain[0], plain + 1, count - 1);
    if (trace) trace->pauses--;
    release_all(plain, count);
    recording_resume(self);
    /* Python may catch the error, and a tape cannot. */
    if (self && !result) self->spoiled = self->by_accident = true;
    return result;
}

FUNCTION(unrecorded) { return call_unrecorded(args, count, SYMBOLS_STAY); }

/* A new array has the type that its step was given. */
static PyObject *traced_array(Recording *self, Array *array, PyObject *const *args, Py_ssize_t count) {
    for (Py_ssize_t n = 0; n < count; n++) {
        ArrayType *type = Py_IS_TYPE(args[n], array_type_class) ? (ArrayType *)args[n] : NULL;
        if (type && (type->concrete ? type->concrete : type) == array->type) return array_stand_in(array, type);
    }
    return box_new((PyObject *)array, self->attempt, 2 * PyList_Size(self->values) - 1, Py_None);
}

static PyObject *logged(PyObject *const *args, Py_ssize_t count, int kind, bool concludes) {
    int records = is_recording();
    PyObject *result = records < 0 ? NULL : call_unrecorded(args, count, records ? SYMBOLS_ARE_HOLES : SYMBOLS_ARE_FIXED);
    if (!result || !records) return result;

    Recording *self = innermost();
    Step step = {.kind = kind, .count = count - 1, .function = args[0]};
    if (kind == GUARD) step.expected = (PyObject *)keep(self, result);
    if (kind == GUARD && self->committed) spoiled(self);
    emit(self, &step, args + 1, false);
    if (kind == GUARD) return result;
    bool needs_box = !concludes && !(Py_IS_TYPE(result, array_class) && position_in(self->values, result) < 0);
    intptr_t operand = next_register(self, needs_box ? Py_None : result);
    self->concluded = concludes;
    if (concludes || !(needs_box || self->tracing)) return result;
    PyObject *shown = needs_box ? box_new(result, self->attempt, operand, self->tracing ? Py_None : NULL)
                                : traced_array(self, (Array *)result, args, count);
    Py_DECREF(result);
    return shown;
}

FUNCTION(derive) { return logged(args, count, CALL, false); }
FUNCTION(conclude) { return logged(args, count, CALL, true); }
FUNCTION(observe) { return logged(args, count, GUARD, false); }

FUNCTION(apply) {
    if (count != 3 || !PyTuple_Check(args[1]) || !PyDict_Check(args[2])) return wrong_arguments();
    return PyObject_Call(args[0], args[1], PyDict_Size(args[2]) ? args[2] : NULL);
}

static PyObject *constant(PyObject *Py_UNUSED(module), PyObject *value) {
    Recording *self = innermost();
    if (self && !self->spoiled) keep_or_leave_open(self, value);
    return Py_NewRef(value);
}

static PyObject *commit(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    int records = is_recording();
    Recording *self = innermost();
    if (records > 0 && !self->committed) {
        self->committed = self->attempt->has_acted = true;
        if (self->tracing) self->tracing->trace->has_acted = true;
        emit(self, &(Step){.kind = COMMIT}, NULL, false);
    }
    return records < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *spoil(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return spoil_recording() ? NULL : Py_NewRef(Py_None);
}

static PyObject *recording(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    int records = is_recording();
    return records < 0 ? NULL : PyBool_FromLong(records);
}

/* Recording a call */

typedef struct {
    Recording *recording;
    bool takes_operands;
    PyObject *boxes[MOST_LEAVES]; /* and the stand-ins for Arrays */
} Boxing;

/* Borrowed; NULL unless the trace has them in symbols. */
static PyObject *sizes_of(const Recording *self, PyObject *sized) {
    if (!self->tracing) return NULL;
    PyObject *all = self->tracing->general->sized;
    for (Py_ssize_t n = 0; n < PyList_Size(all); n++) {
        if (PyList_GetItem(all, n) != sized) continue;
        /* Equal integers can be one object, but each has its own symbol. */
        if (PyLong_CheckExact(sized) || PySlice_Check(sized)) PyList_SetItem(all, n, Py_NewRef(Py_None));
        return PyTuple_GetItem(self->tracing->sizes, n);
    }
    return NULL;
}

static PyObject *boxed_leaf(PyObject *value, void *context);

static PyObject *composite_in_symbols(Boxing *self, PyObject *composite) {
    bool takes_operands = self->takes_operands;
    self->takes_operands = false;
    PyObject *parts = PyObject_GetAttr(composite, parts_name);
    PyObject *entries = parts ? replaced(parts, boxed_leaf, self, MOST_DEPTH) : NULL, *description, *arrays, *sizes;
    bool sound = entries && PyArg_ParseTuple(entries, "OOO", &description, &arrays, &sizes);
    PyObject *result = sound ? PyObject_CallMethodObjArgs(description, make_name, arrays, sizes, NULL) : NULL;
    self->takes_operands = takes_operands;
    Py_XDECREF(parts);
    Py_XDECREF(entries);
    return result;
}

/* Each number gets its own box, for equal ones can be one object. An array has just one. */
static PyObject *boxed_leaf(PyObject *value, void *context) {
    Boxing *self = context;
    Recording *recording = self->recording;
    bool is_array = Py_IS_TYPE(value, array_class);
    bool is_buffer = PyArray_CheckExact(value) || PyMemoryView_Check(value) || PySet_Contains(tensor_classes, (PyObject *)Py_TYPE(value)) == 1;
    if (recording->tracing && PySet_Contains(composite_classes, (PyObject *)Py_TYPE(value)) == 1)
        return composite_in_symbols(self, value);
    bool is_size = PySlice_Check(value) || (PyLong_CheckExact(value) && !self->takes_operands);
    PyObject *sizes = is_array ? sizes_of(recording, (PyObject *)((Array *)value)->type)
                      : is_buffer || is_size ? sizes_of(recording, value) : NULL;
    if (is_size || !(is_array ? sizes != NULL : is_buffer || self->takes_operands)) return Py_NewRef(sizes ? sizes : value);
    for (int n = 0; n < recording->signature.leaf_count; n++) {
        if (recording->signature.leaves[n] != value || (self->boxes[n] && !is_buffer && !is_array)) continue;
        if (!self->boxes[n])
            self->boxes[n] = is_array ? array_stand_in((Array *)value, (ArrayType *)sizes)
                                      : box_new(value, recording->attempt, 2 * n + 1, sizes);
        return Py_XNewRef(self->boxes[n]);
    }
    return Py_NewRef(value);
}

/* Another thread may have changed a list since the signatures were taken. */
static bool has_all_boxes(const Boxing *self) {
    const Signature *signature = &self->recording->signature;
    const Tracing *tracing = self->recording->tracing;
    bool sound = !tracing || tracing->general->leaf_count == signature->leaf_count;
    for (int n = 0; sound && n < signature->leaf_count; n++)
        sound = (self->boxes[n] || Py_IS_TYPE(signature->leaves[n], array_class)) &&
                (!tracing || tracing->general->leaves[n] == signature->leaves[n]);
    for (Py_ssize_t n = 0; sound && tracing && n < PyList_Size(tracing->general->sized); n++) {
        PyObject *unused = PyList_GetItem(tracing->general->sized, n);
        sound = !PyLong_CheckExact(unused) && !PySlice_Check(unused);
    }
    return sound;
}

static PyObject *call_with_boxes(Recording *self, const Call *call) {
    Py_ssize_t all = call->count + (call->keywords ? PyTuple_Size(call->keywords) : 0), ready = 0;
    PyObject **args = PyMem_Calloc((size_t)all + 1, sizeof *args), *result = NULL;
    void *outer = PyThread_tss_get(current);
    if (!args || PyThread_tss_set(current, self)) return PyMem_Free(args), PyErr_NoMemory();
    recordings++;
    Boxing boxing = {.recording = self};
    for (; ready < all; ready++) {
        boxing.takes_operands = takes_operands(call, ready);
        if (!(args[ready] = replaced(call->args[ready], boxed_leaf, &boxing, MOST_DEPTH))) break;
    }
    self->spoiled |= !has_all_boxes(&boxing);
    for (int n = 0; n < self->signature.leaf_count; n++) Py_XDECREF(boxing.boxes[n]);
    if (ready == all)
        result = call_python(&(Call){.function = call->function, .args = args, .count = call->count, .keywords = call->keywords});
    recordings--;
    PyThread_tss_set(current, outer);
    release_all(args, all);
    return result;
}

static bool finish(Recording *self, PyObject *result) {
    Py_ssize_t last = PyList_Size(self->values) - 1;
    if (self->concluded && result != PyList_GetItem(self->values, last)) return false;
    PyObject *returned = self->concluded ? box_new(result, self->attempt, 2 * last + 1, NULL) : Py_NewRef(result);
    if (!returned) return spoiled(self);
    emit(self, &(Step){.kind = RETURN, .count = 1}, &returned, true);
    Py_DECREF(returned);
    self->header.registers = PyList_Size(self->values);
    return !self->spoiled;
}

static void store(Recording *self, const Call *call) {
    memcpy(self->words, &self->header, sizeof self->header);
    PyObject *template = Py_BuildValue("y#O", (char *)self->words, (Py_ssize_t)(self->length * sizeof(intptr_t)), self->constants);
    PyObject *holes = template ? PyList_AsTuple(self->holes) : NULL, *values = holes ? concrete(holes, false) : NULL;
    PyObject *tape = values ? tape_filled(template, values) : NULL;
    if (tape) tape_store(tape, template, values, &self->signature, call);
    if (tape && self->tracing) {
        self->tracing->template = Py_NewRef(template), self->tracing->holes = Py_NewRef(holes);
        self->tracing->nbytes = (size_t)self->header.nbytes + self->length * sizeof(intptr_t);
    }
    PyErr_Clear();
    Py_XDECREF(tape);
    Py_XDECREF(values);
    Py_XDECREF(holes);
    Py_XDECREF(template);
}

static PyObject *attempt_call(Recording *self, const Call *call) {
    uint64_t version = table_version;
    PyObject *boxed = call_with_boxes(self, call), *result = NULL;
    Attempt *attempt = self->attempt;
    Trace *trace = self->tracing ? self->tracing->trace : NULL;
    bool keeps = boxed && !self->spoiled && !attempt->is_abandoned && !(trace && trace->is_spoiled) && finish(self, boxed);
    /* A box lacks most slots, so a TypeError may be its fault. Another error may be a signal handler's. */
    bool is_doubtful = boxed ? attempt->is_abandoned || (trace && !keeps)
                       : attempt->is_abandoned || (trace && (trace->is_spoiled || !is_foreign_error())) ? PyErr_ExceptionMatches(PyExc_Exception)
                                                                                 : PyErr_ExceptionMatches(PyExc_TypeError);
    bool restarts = is_doubtful && attempt->has_boxes && !attempt->has_acted && !is_of_an_earlier_call();
    attempt->has_acted = true;
    if (restarts && trace) trace_tell("started again");
    if (restarts) PyErr_Clear();
    else if (boxed) result = without_wrappers(boxed, !self->concluded || !keeps, trace ? SYMBOLS_ARE_HOLES : SYMBOLS_STAY, trace);
    Py_XDECREF(boxed);
    if (restarts && !trace) {
        PyList_SetSlice(self->values, self->signature.leaf_count, PY_SSIZE_T_MAX, NULL);
        void *outer = recording_pause();
        result = call_python(call);
        recording_resume(outer);
        keeps = !self->by_accident, self->header.is_refusal = true;
        self->length = sizeof self->header / sizeof(intptr_t);
    }
    if (keeps && result && version == table_version) store(self, call);
    return result;
}

PyObject *record_call(const Call *call, Tracing *tracing) {
    Recording *self = calloc(1, sizeof(Recording));
    if (!self) return PyErr_NoMemory();
    Signature *signature = &self->signature;
    self->caller = (PyObject *)PyEval_GetFrame(), self->tracing = tracing;
    if (!(self->body = PyObject_GetAttr(call->function, code_name))) PyErr_Clear();
    if (!(self->attempt = calloc(1, sizeof(Attempt))) || !(signature->kept = PyList_New(0)) ||
        !(self->values = PyList_New(0)) || !(self->constants = PyList_New(0)) || !(self->holes = PyList_New(0)) ||
        !signature_of(signature, call))
        spoiled(self);
    if (self->attempt) *self->attempt = (Attempt){.users = 1, .has_boxes = tracing != NULL};
    for (int n = 0; n < signature->leaf_count && !self->spoiled; n++) next_register(self, signature->leaves[n]);
    append(self, &self->header, sizeof self->header);
    PyObject *result = self->spoiled ? call_python(call) : attempt_call(self, call);
    if (self->attempt) attempt_release(self->attempt);
    Py_XDECREF(self->body);
    Py_XDECREF(signature->kept);
    Py_XDECREF(self->values);
    Py_XDECREF(self->constants);
    Py_XDECREF(self->holes);
    free(self->words);
    free(self);
    return result;
}

static PyMethodDef verbs[] = {
    FAST("derive", derive),
    FAST("conclude", conclude),
    FAST("observe", observe),
    FAST("unrecorded", unrecorded),
    {"constant", constant, METH_O, NULL},
    {"commit", commit, METH_NOARGS, NULL},
    {"spoil", spoil, METH_NOARGS, NULL},
    {"recording", recording, METH_NOARGS, NULL},
    {0},
};

static PyMethodDef functions[] = {FAST("apply", apply), {"is_foreign", is_foreign, METH_O, NULL}, {0}};

int recording_register(PyObject *module) {
    if (!(current = PyThread_tss_alloc()) || PyThread_tss_create(current)) return PyErr_NoMemory(), -1;
    PyObject *tape = PyModule_New("ndlayout._core.tape");
    int status = !tape || PyModule_AddFunctions(tape, verbs) || PyModule_AddObjectRef(module, "tape", tape) ||
                 !(back_name = PyUnicode_InternFromString("f_back")) ||
                 !(code_name = PyUnicode_InternFromString("__code__")) ||
                 !(globals_name = PyUnicode_InternFromString("f_globals")) ||
                 !(name_name = PyUnicode_InternFromString("__name__")) ||
                 !(make_name = PyUnicode_InternFromString("_make")) ||
                 !(package_prefix = PyUnicode_InternFromString("ndlayout.")) ||
                 !(trusted_packages = PySet_New(NULL)) || PyModule_AddObjectRef(module, "trusted_packages", trusted_packages) ||
                 PyModule_AddFunctions(module, functions);
    Py_XDECREF(tape);
    return status;
}
