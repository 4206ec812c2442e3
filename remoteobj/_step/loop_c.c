// The hot path of a step. loop_py.py defines and explains what each function does.
//
// An env's values may be anything, and may run any code when they are compared or frozen. So each
// is checked for its exact type, and held by a reference of our own for as long as it is in use.
// Our own objects (writers, runners, layouts) are trusted. Arrays are read as buffers, so that
// building this needs no NumPy, and one build serves all its versions.

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <math.h>
#include <poll.h>
#include <sched.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

// As in rows.py, layout.py, records.py and obs_buffer.py.
enum { DONE = 1, TERMINATED = 2, TRUNCATED = 4, REPLAYED = 8, WAS_RESET = 16, RAISED = 32 };
enum { CRASHED = 64, COUNTED = 128, NO_SLOT = 255 };
enum { KIND, KEYS, PARTS, BRANCH_FIELDS };
enum { DTYPE = 1, SHAPE, START, SIZE };
enum { INFO_LAYOUT, INFO_SCHEMA, INFO_SIZE };
enum { SLOT_NUMBER, SLOT_LAYOUT, SLOT_WIDTH, SLOT_MEMORY };

typedef struct {
    uint8_t flags, slot, reward_type, reward_is_total;
    uint32_t env;
    double reward, total;
    int64_t length, steps, episodes;
    double seconds;
    int64_t padding;
} Row;

#define NAMES(X) \
    X(carry_obs) X(copy) X(dtype) X(freeze_info) X(id) X(info_form) X(infos) X(metadata) \
    X(packing) X(plain_env) X(record) X(row) X(runner) X(slot) X(step) X(waiting) \
    X(acquire) X(load_for_step) X(loaded) X(lock) X(own) X(python_attributes) X(python_stream) \
    X(release) X(saved) X(steps_with_torch) X(streams) X(switchboard) X(views) X(with_torch)
#define DECLARE(name) PyObject *name;
static struct { NAMES(DECLARE) } names;

static PyObject *ndarray, *empty_array, *numpy_false, *float_dtype, *bool_dtype;
static PyObject *reward_types, *record_tag;

#define ITEM PyTuple_GET_ITEM
#define SIZE_AT(tuple, index) PyLong_AsSsize_t(ITEM(tuple, index))

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static int has_arguments(Py_ssize_t found, Py_ssize_t wanted) {
    if (found != wanted) PyErr_Format(PyExc_TypeError, "expected %zd arguments", wanted);
    return found == wanted;
}

// Storing a value by its layout. Each of these returns 1 if it fits, 0 if not, and -1 on an error.

static int has_dtype(PyObject *array, PyObject *wanted) {
    PyObject *found = PyObject_GetAttr(array, names.dtype), *metadata = NULL;
    int fits = found ? PyObject_RichCompareBool(found, wanted, Py_EQ) : -1;
    if (fits == 1 && found != wanted) {
        metadata = PyObject_GetAttr(found, names.metadata);
        fits = metadata ? metadata == Py_None : -1;
    }
    Py_XDECREF(metadata);
    Py_XDECREF(found);
    return fits;
}

static int store_buffer(PyObject *leaf, PyObject *value, char *target) {
    PyObject *shape = ITEM(leaf, SHAPE);
    Py_buffer view;
    if (PyObject_GetBuffer(value, &view, PyBUF_STRIDES)) return -1;
    int fits = view.ndim == PyTuple_GET_SIZE(shape) && view.len == SIZE_AT(leaf, SIZE);
    for (int axis = 0; fits && axis < view.ndim; axis++) {
        fits = view.shape[axis] == SIZE_AT(shape, axis);
    }
    if (fits && PyBuffer_IsContiguous(&view, 'C')) {
        memcpy(target, view.buf, (size_t)view.len);
    } else if (fits) {  // NumPy gathers much faster than Python does.
        PyObject *copy = PyObject_CallMethodNoArgs(value, names.copy);
        fits = copy ? store_buffer(leaf, copy, target) : -1;
        Py_XDECREF(copy);
    }
    PyBuffer_Release(&view);
    return fits;
}

static int store_leaf(PyObject *leaf, PyObject *value, char *target) {
    if (PyFloat_Check(value)) {  // NumPy's float64 too.
        double number = PyFloat_AS_DOUBLE(value);
        memcpy(target, &number, sizeof number);
        return 1;
    }
    if (PyBool_Check(value)) {
        *target = value == Py_True;
        return 1;
    }
    if (PyLong_Check(value)) {
        int overflow;
        int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
        memcpy(target, &number, sizeof number);
        return !overflow;
    }
    int fits = (PyObject *)Py_TYPE(value) == ndarray ? has_dtype(value, ITEM(leaf, DTYPE)) : 1;
    return fits == 1 ? store_buffer(leaf, value, target) : fits;
}

static int has_keys(PyObject *value, PyObject *keys) {
    if (PyTuple_Check(value)) return PyTuple_GET_SIZE(value) == PyTuple_GET_SIZE(keys);
    PyObject *found = PySequence_Tuple(value);
    int fits = found ? PyObject_RichCompareBool(found, keys, Py_EQ) : -1;
    // Equal keys may differ in type, as a StrEnum and its text do.
    for (Py_ssize_t index = 0; fits == 1 && index < PyTuple_GET_SIZE(keys); index++) {
        fits = Py_TYPE(ITEM(found, index)) == Py_TYPE(ITEM(keys, index));
    }
    Py_XDECREF(found);
    return fits;
}

// `others` is a list, or NULL until one is needed.
static int store(PyObject *layout, PyObject *value, char *base, PyObject **others) {
    if (layout == Py_None) {
        if (!*others && !(*others = PyList_New(0))) return -1;
        return PyList_Append(*others, value) ? -1 : 1;
    }
    if ((PyObject *)Py_TYPE(value) != ITEM(layout, KIND)) return 0;
    if (PyTuple_GET_SIZE(layout) != BRANCH_FIELDS) {
        return store_leaf(layout, value, base + SIZE_AT(layout, START));
    }
    PyObject *keys = ITEM(layout, KEYS);
    int fits = has_keys(value, keys);
    for (Py_ssize_t index = 0; fits == 1 && index < PyTuple_GET_SIZE(keys); index++) {
        PyObject *part = PyObject_GetItem(value, ITEM(keys, index));
        fits = part ? store(ITEM(ITEM(layout, PARTS), index), part, base, others) : -1;
        Py_XDECREF(part);
    }
    return fits;
}

// Rows.

// `out.<table>[runner.id] = value`. Returns 0, or -1 on an error.
static int put(PyObject *out, PyObject *table, PyObject *runner, PyObject *value) {
    PyObject *by_env = PyObject_GetAttr(out, table);
    PyObject *env = by_env ? PyObject_GetAttr(runner, names.id) : NULL;
    int failed = !env || PyObject_SetItem(by_env, env, value);
    Py_XDECREF(env);
    Py_XDECREF(by_env);
    return -failed;
}

// What `freeze_info` would return for an info of this form, or None if it is of another.
static PyObject *pack_info(PyObject *form, PyObject *info) {
    PyObject *packing = PyObject_GetAttr(form, names.packing), *others = NULL, *result = NULL;
    PyObject *data = packing ? PyBytes_FromStringAndSize(NULL, SIZE_AT(packing, INFO_SIZE)) : NULL;
    int fits = data ? store(ITEM(packing, INFO_LAYOUT), info, PyBytes_AS_STRING(data), &others) : -1;
    if (fits == 1) result = PyTuple_Pack(3, record_tag, ITEM(packing, INFO_SCHEMA), data);
    if (fits == 0) Py_INCREF(result = Py_None);
    Py_XDECREF(others);
    Py_XDECREF(data);
    Py_XDECREF(packing);
    return result;
}

static PyObject *freeze_info(PyObject *out, PyObject *runner, PyObject *info) {
    PyObject *form = PyObject_GetAttr(runner, names.info_form), *frozen = form;
    if (form && form != Py_None) {
        frozen = pack_info(form, info);
        Py_DECREF(form);
    }
    if (frozen != Py_None) return frozen;
    Py_DECREF(frozen);
    return PyObject_CallMethodObjArgs(out, names.freeze_info, runner, info, NULL);
}

// Returns the slot that has the observation, or -1 on an error.
static int add_obs(PyObject *out, PyObject *slot, PyObject *runner, Py_ssize_t env, PyObject *obs) {
    PyObject *layout = ITEM(slot, SLOT_LAYOUT), *others = NULL;
    int fits = 0;
    if (layout != Py_None) {
        Py_buffer *memory = PyMemoryView_GET_BUFFER(ITEM(slot, SLOT_MEMORY));
        Py_ssize_t width = SIZE_AT(slot, SLOT_WIDTH);
        if ((env + 1) * width > memory->len) {
            PyErr_SetString(PyExc_IndexError, "this env has no place in the slot");
            return -1;
        }
        fits = store(layout, obs, (char *)memory->buf + env * width, &others);
    }
    if (fits == 0 || (fits == 1 && others)) {
        PyObject *carried = fits ? others : obs;
        PyObject *none = PyObject_CallMethodObjArgs(out, names.carry_obs, runner, carried, NULL);
        if (!none) fits = -1;
        Py_XDECREF(none);
    }
    Py_XDECREF(others);
    return fits < 0 ? -1 : fits ? (int)SIZE_AT(slot, SLOT_NUMBER) : NO_SLOT;
}

// Returns the index of its type; or -1 if a float cannot stand for it.
static int read_reward(PyObject *reward, double *number) {
    Py_ssize_t type = 0, types = PyTuple_GET_SIZE(reward_types);
    while (type < types && ITEM(reward_types, type) != (PyObject *)Py_TYPE(reward)) type++;
    if (type == types) return -1;
    *number = PyFloat_AsDouble(reward);
    if (*number == -1.0 && PyErr_Occurred()) {  // An integer that is too large.
        PyErr_Clear();
        return -1;
    }
    return !type || fabs(*number) < 0x1p53 ? (int)type : -1;
}

static void count(Row *row, int flags) {
    int was_over = row->flags & DONE, ends_episode = 0;
    if (flags == WAS_RESET) {
        row->total = 0;
        row->length = 0;
    } else if (flags & (REPLAYED | RAISED | CRASHED)) {
        ends_episode = row->length && !(flags & REPLAYED || was_over);
    } else {
        row->total = row->reward_is_total ? row->reward : (was_over ? 0 : row->total) + row->reward;
        row->length = (was_over ? 0 : row->length) + 1;
        row->steps++;
        ends_episode = flags & DONE;
    }
    row->episodes += !!ends_episode;
    row->flags = (uint8_t)(ends_episode ? flags | COUNTED : flags);
}

// A runner has one row for life, so this is good for as long as the runner is.
static Row *row_of(PyObject *runner) {
    PyObject *view = PyObject_GetAttr(runner, names.row);
    if (!view) return NULL;
    int is_row = PyMemoryView_Check(view) && PyMemoryView_GET_BUFFER(view)->len == sizeof(Row);
    Row *row = is_row ? PyMemoryView_GET_BUFFER(view)->buf : NULL;
    if (!row) PyErr_SetString(PyExc_TypeError, "a runner's row must be a view of a packed Row");
    Py_DECREF(view);
    return row;
}

// Returns 1 if the row was added, 0 if its reward is unusual, and -1 on an error.
static int write_row(PyObject *out, PyObject *slot, PyObject *runner, Row *row, PyObject *obs,
                     PyObject *reward, int flags, PyObject *info) {
    double number;
    int reward_type = read_reward(reward, &number);
    if (reward_type < 0) return 0;
    PyObject *frozen_info = NULL;
    if (PyDict_GET_SIZE(info) && !(frozen_info = freeze_info(out, runner, info))) return -1;
    int used_slot = add_obs(out, slot, runner, row->env, obs);
    int failed = used_slot < 0 || (frozen_info && put(out, names.infos, runner, frozen_info));
    Py_XDECREF(frozen_info);
    if (failed) return -1;
    row->slot = (uint8_t)used_slot;
    row->reward_type = (uint8_t)reward_type;
    row->reward = number;
    count(row, flags);
    return 1;
}

static PyObject *add_row(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    if (!has_arguments(given, 6)) return NULL;
    PyObject *out = args[0], *runner = args[1], *obs = args[2], *reward = args[3], *info = args[5];
    if (!PyDict_Check(info)) return PyErr_Format(PyExc_TypeError, "an info must be a dict");
    int flags = (int)PyLong_AsLong(args[4]);
    Row *row = PyErr_Occurred() ? NULL : row_of(runner);
    PyObject *slot = row ? PyObject_GetAttr(out, names.slot) : NULL;
    int added = slot ? write_row(out, slot, runner, row, obs, reward, flags, info) : -1;
    Py_XDECREF(slot);
    return added < 0 ? NULL : PyBool_FromLong(added);
}

// Global random streams.

// A field of one of our own objects, which keeps it alive. Returns NULL on an error.
static PyObject *field(PyObject *owner, PyObject *name) {
    PyObject *value = owner ? PyObject_GetAttr(owner, name) : NULL;
    Py_XDECREF(value);
    return value;
}

// Returns 0, or -1 on an error.
static int exchange_streams(PyObject *board, PyObject *new) {
    PyObject *old, *views, *stream, *old_saved, *new_saved;
    if (!(old = field(board, names.loaded)) || !(views = field(board, names.views)) ||
        !(stream = field(board, names.python_stream)) || !(old_saved = field(old, names.saved)) ||
        !(new_saved = field(new, names.saved)))
        return -1;
    char *to = PyMemoryView_GET_BUFFER(old_saved)->buf;
    char *from = PyMemoryView_GET_BUFFER(new_saved)->buf;
    for (Py_ssize_t index = 0, at = 0; index < PyTuple_GET_SIZE(views); index++) {
        Py_buffer *view = PyMemoryView_GET_BUFFER(ITEM(views, index));
        memcpy(to + at, view->buf, (size_t)view->len);
        memcpy(view->buf, from + at, (size_t)view->len);
        at += view->len;
    }
    PyObject *attributes = PyObject_GenericGetDict(stream, NULL);
    int failed = !attributes || PyObject_SetAttr(old, names.python_attributes, attributes);
    Py_XDECREF(attributes);
    if (failed || !(attributes = field(new, names.python_attributes))) return -1;
    if (PyObject_GenericSetDict(stream, attributes, NULL)) return -1;
    return PyObject_SetAttr(board, names.loaded, new);
}

// Returns 0, or -1 on an error.
static int exchange_under_lock(PyObject *board, PyObject *new) {
    // The lock takes as long as the exchange, and only another thread can be holding it.
    PyThreadState *newest = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
    if (!PyThreadState_Next(newest)) return exchange_streams(board, new);

    PyObject *lock = PyObject_GetAttr(board, names.lock), *released = NULL;
    PyObject *acquired = lock ? PyObject_CallMethodNoArgs(lock, names.acquire) : NULL;
    int failed = !acquired || exchange_streams(board, new);
    if (acquired) {
        PyObject *type, *error, *traceback;
        PyErr_Fetch(&type, &error, &traceback); // The lock is released after an error too.
        released = PyObject_CallMethodNoArgs(lock, names.release);
        if (failed) PyErr_Restore(type, error, traceback);
    }
    failed = failed || !released;
    Py_XDECREF(released);
    Py_XDECREF(acquired);
    Py_XDECREF(lock);
    return -failed;
}

static PyObject *load_streams(PyObject *Py_UNUSED(module), PyObject *const *args,
                              Py_ssize_t given) {
    if (!has_arguments(given, 2) || exchange_under_lock(args[0], args[1])) return NULL;
    Py_RETURN_NONE;
}

// Returns 0, or -1 on an error.
static int load_for_step(PyObject *board, PyObject *runner) {
    PyObject *new, *steps, *with_torch, *own;
    if (!(new = field(runner, names.streams)) || !(steps = field(new, names.steps_with_torch)) ||
        !(with_torch = field(board, names.with_torch)) || !(own = field(board, names.own)))
        return -1;
    if (with_torch == own && PyObject_Not(steps) == 1) return exchange_under_lock(board, new);
    PyObject *result = PyObject_CallMethodOneArg(board, names.load_for_step, new);
    Py_XDECREF(result);
    return -!result;
}

// Stepping.

static int is_false(PyObject *flag) { return flag == Py_False || flag == numpy_false; }

// Returns what is left to await, or None.
static PyObject *step_plain(PyObject *out, PyObject *slot, PyObject *runner, PyObject *env,
                            PyObject *action) {
    Row *row = row_of(runner);
    double start = now();
    PyObject *result = row ? PyObject_CallMethodOneArg(env, names.step, action) : NULL, *rest = NULL;
    if (!result) return NULL;
    row->seconds += now() - start;
    int added = 0;
    if (PyTuple_CheckExact(result) && PyTuple_GET_SIZE(result) == 5 && is_false(ITEM(result, 2)) &&
        is_false(ITEM(result, 3)) && PyDict_CheckExact(ITEM(result, 4))) {
        added = write_row(out, slot, runner, row, ITEM(result, 0), ITEM(result, 1), 0, ITEM(result, 4));
    }
    if (added == 1) Py_INCREF(rest = Py_None);
    if (added == 0) rest = PyObject_CallMethodObjArgs(runner, names.record, out, result, NULL);
    Py_DECREF(result);
    return rest;
}

// Returns 0, or -1 on an error.
static int step_row(PyObject *out, PyObject *slot, PyObject *runner, PyObject *action) {
    if (PyObject_SetAttr(out, names.runner, runner)) return -1;
    PyObject *board = field(out, names.switchboard);
    if (!board || (board != Py_None && load_for_step(board, runner))) return -1;
    PyObject *env = PyObject_GetAttr(runner, names.plain_env);
    if (!env) return -1;
    PyObject *rest = env == Py_None
                         ? PyObject_CallMethodObjArgs(runner, names.step, out, action, NULL)
                         : step_plain(out, slot, runner, env, action);
    int failed = !rest || (rest != Py_None && put(out, names.waiting, runner, rest));
    Py_XDECREF(rest);
    Py_DECREF(env);
    return -failed;
}

static PyObject *step_rows(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    if (!has_arguments(given, 2)) return NULL;
    PyObject *out = args[0], *steps = args[1];
    if (!PyIter_Check(steps)) return PyErr_Format(PyExc_TypeError, "steps must be an iterator");
    PyObject *slot = PyObject_GetAttr(out, names.slot), *pair;
    for (int failed = !slot; !failed && (pair = PyIter_Next(steps));) {
        // Envs that are compiled themselves would never let Ctrl-C in.
        failed = step_row(out, slot, ITEM(pair, 0), ITEM(pair, 1)) || PyErr_CheckSignals();
        Py_DECREF(pair);
    }
    Py_XDECREF(slot);
    if (PyErr_Occurred()) return NULL;
    Py_RETURN_NONE;
}

// The rows' rewards; or, given a flag, which of them have it.
static PyObject *column(const char *data, Py_ssize_t rows, int flag) {
    PyObject *length = PyLong_FromSsize_t(rows);
    PyObject *arguments[] = {length, flag ? bool_dtype : float_dtype};
    PyObject *array = length ? PyObject_Vectorcall(empty_array, arguments, 2, NULL) : NULL;
    Py_XDECREF(length);
    Py_buffer view;
    if (!array || PyObject_GetBuffer(array, &view, PyBUF_WRITABLE)) {
        Py_XDECREF(array);
        return NULL;
    }
    for (Py_ssize_t index = 0; index < rows; index++, data += sizeof(Row)) {
        if (flag) {
            ((char *)view.buf)[index] = !!(data[offsetof(Row, flags)] & flag);
        } else {
            memcpy((double *)view.buf + index, data + offsetof(Row, reward), sizeof(double));
        }
    }
    PyBuffer_Release(&view);
    return array;
}

static PyObject *columns(PyObject *Py_UNUSED(module), PyObject *packed) {
    char *data;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(packed, &data, &size)) return NULL;
    const int flags[] = {0, TERMINATED, TRUNCATED};
    PyObject *result = PyTuple_New(3);
    for (int index = 0; result && index < 3; index++) {
        PyObject *array = column(data, size / (Py_ssize_t)sizeof(Row), flags[index]);
        PyTuple_SET_ITEM(result, index, array);
        if (!array) Py_CLEAR(result);
    }
    return result;
}

// Signalling.

static int all_are(const Py_buffer *marks, long value) {
    _Atomic unsigned char *mark = marks->buf;
    for (Py_ssize_t index = 0; index < marks->len; index++) {
        if (atomic_load(mark + index) != value) return 0;
    }
    return 1;
}

static PyObject *publish(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    if (!has_arguments(given, 3)) return NULL;
    Py_ssize_t index = PyLong_AsSsize_t(args[1]);
    long value = PyLong_AsLong(args[2]);
    Py_buffer marks;
    if (PyErr_Occurred() || PyObject_GetBuffer(args[0], &marks, PyBUF_WRITABLE)) return NULL;
    int is_inside = 0 <= index && index < marks.len;
    if (is_inside) atomic_store((_Atomic unsigned char *)marks.buf + index, (unsigned char)value);
    int result = all_are(&marks, value);
    PyBuffer_Release(&marks);
    return is_inside ? PyBool_FromLong(result) : PyErr_Format(PyExc_IndexError, "no such mark");
}

static int spin_until(const Py_buffer *marks, long value, int fd, double deadline) {
    struct pollfd watched = {.fd = fd, .events = POLLIN};
    while (!all_are(marks, value)) {
        if (now() > deadline || (fd >= 0 && poll(&watched, 1, 0))) return 0;
        if (all_are(marks, value)) break;
        sched_yield();
    }
    return 1;
}

static PyObject *spin(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    if (!has_arguments(given, 4)) return NULL;
    long value = PyLong_AsLong(args[1]), fd = PyLong_AsLong(args[2]);
    double seconds = PyFloat_AsDouble(args[3]);
    Py_buffer marks;
    if (PyErr_Occurred() || PyObject_GetBuffer(args[0], &marks, PyBUF_SIMPLE)) return NULL;
    int result = all_are(&marks, value);
    if (!result && seconds > 0) {
        Py_BEGIN_ALLOW_THREADS
        result = spin_until(&marks, value, (int)fd, now() + seconds);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&marks);
    return PyBool_FromLong(result);
}

// The module.

#define FAST(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}
static PyMethodDef methods[] = {
    FAST(step_rows), FAST(add_row), FAST(publish), FAST(spin), FAST(load_streams),
    {"columns", columns, METH_O, NULL}, {NULL, NULL, 0, NULL},
};
static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "remoteobj._step.loop_c", .m_size = -1, .m_methods = methods,
};

static PyObject *import(const char *module_name, const char *name) {
    PyObject *module = PyImport_ImportModule(module_name);
    PyObject *value = module ? PyObject_GetAttrString(module, name) : NULL;
    Py_XDECREF(module);
    return value;
}

PyMODINIT_FUNC PyInit_loop_c(void) {
#define INTERN(name) if (!(names.name = PyUnicode_InternFromString(#name))) return NULL;
    NAMES(INTERN)
    int has_all = (ndarray = import("numpy", "ndarray")) &&
                  (empty_array = import("numpy", "empty")) &&
                  (numpy_false = import("numpy", "False_")) &&
                  (float_dtype = import("remoteobj._step.rows", "FLOAT")) &&
                  (bool_dtype = import("remoteobj._step.rows", "BOOL")) &&
                  (reward_types = import("remoteobj._step.rows", "REWARD_TYPES")) &&
                  (record_tag = import("remoteobj._step.frozen", "RECORD"));
    return has_all ? PyModule_Create(&definition) : NULL;
}
