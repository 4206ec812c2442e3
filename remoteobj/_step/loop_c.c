// The hot path of a step, compiled. Its twin, loop_py.py, defines and explains what each function
// does. Change both together: tests/step/test_loop.py checks that they agree.
//
// An env's values may be anything, and may run any code when they are compared or frozen. So each
// is checked for its exact type, and we keep a reference to it for as long as it is in use. The
// library's own objects (writers, runners, layouts) are trusted. Arrays are read as buffers, so
// that building this needs no NumPy, and one build serves all its versions.
//
// As in Python's C API, a function that fails sets an exception, and returns NULL or -1.

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <math.h>
#include <poll.h>
#include <sched.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

// As in rows.py, which says how to add a column.
enum {
    DONE = 1,
    TERMINATED = 2,
    TRUNCATED = 4,
    REPLAYED = 8,
    WAS_RESET = 16,
    RAISED = 32,
    CRASHED = 64,
    COUNTED = 128,
};
enum { ROW_BYTES = 64 };

typedef struct {
    uint8_t flags;
    uint8_t slot;
    uint8_t reward_type;
    uint8_t reward_is_total;
    uint32_t env;
    double reward;
    double total;
    int64_t length;
    int64_t steps;
    int64_t episodes;
    double seconds;
    char unused[8];
} Row;

_Static_assert(sizeof(Row) == ROW_BYTES, "the columns and `unused` must add up to ROW_BYTES");

// As in obs_buffer.py.
enum { NO_SLOT = 255 };

// The positions of the fields in some of Python's tuples.
enum { BRANCH_KIND, BRANCH_KEYS, BRANCH_CHILDREN, BRANCH_FIELDS };  // `Branch`
enum { LEAF_KIND, LEAF_DTYPE, LEAF_SHAPE, LEAF_START, LEAF_SIZE };  // `Leaf`
enum { PACKING_LAYOUT, PACKING_SCHEMA, PACKING_SIZE };              // `Form.packing`
enum { SLOT_NUMBER, SLOT_LAYOUT, SLOT_WIDTH, SLOT_MEMORY };         // `Slot`
enum { STEP_OBS, STEP_REWARD, STEP_TERMINATED, STEP_TRUNCATED, STEP_INFO, STEP_FIELDS };

// The Python attributes that this file uses, each interned once as `names.<attribute>`.
#define FOR_EACH_NAME(X) \
    /* Of an array or a dtype. */ \
    X(copy) X(dtype) X(metadata) \
    /* Of a RowWriter. */ \
    X(carry_obs) X(freeze_info) X(infos) X(runner) X(slot) X(switchboard) X(waiting) \
    /* Of an EnvRunner, and of its Form. */ \
    X(id) X(info_form) X(plain_env) X(record) X(row) X(step) X(streams) X(packing) \
    /* Of the Switchboard, and of its lock. */ \
    X(load_for_step) X(loaded) X(lock) X(own) X(python_stream) X(views) X(with_torch) \
    X(acquire) X(release) \
    /* Of Streams. */ \
    X(python_attributes) X(saved) X(steps_with_torch)
#define DECLARE(name) PyObject *name;
static struct { FOR_EACH_NAME(DECLARE) } names;

// These are imported once: see PyInit_loop_c.
static PyObject *ndarray, *empty_array, *numpy_false, *float_dtype, *bool_dtype;
static PyObject *reward_types, *record_tag;

#define ITEM PyTuple_GET_ITEM
#define INTEGER_AT(tuple, index) PyLong_AsSsize_t(ITEM(tuple, index))

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static int has_arguments(Py_ssize_t found, Py_ssize_t wanted) {
    if (found != wanted) PyErr_Format(PyExc_TypeError, "expected %zd arguments", wanted);
    return found == wanted;
}

// A borrowed reference to a plain field of one of the library's objects, which keeps it alive.
static PyObject *borrow_field(PyObject *owner, PyObject *name) {
    PyObject *value = PyObject_GetAttr(owner, name);
    Py_XDECREF(value);
    return value;
}

// Drops the result of a call that was made only for its effect. Returns 0, or -1 if it failed.
static int discard(PyObject *result) {
    if (!result) return -1;
    Py_DECREF(result);
    return 0;
}

// ---- Storing a value by its layout. Each of these returns 1 if it fits, and 0 if not. ----

static int has_dtype(PyObject *array, PyObject *wanted) {
    PyObject *found = PyObject_GetAttr(array, names.dtype);
    if (!found) return -1;
    int fits = PyObject_RichCompareBool(found, wanted, Py_EQ);
    if (fits == 1 && found != wanted) {  // Equality ignores metadata, which would be lost.
        PyObject *metadata = PyObject_GetAttr(found, names.metadata);
        fits = metadata ? metadata == Py_None : -1;
        Py_XDECREF(metadata);
    }
    Py_DECREF(found);
    return fits;
}

// `value` is an array, or one of NumPy's scalars.
static int store_buffer(PyObject *leaf, PyObject *value, char *target) {
    PyObject *shape = ITEM(leaf, LEAF_SHAPE);
    Py_buffer view;
    if (PyObject_GetBuffer(value, &view, PyBUF_STRIDES) < 0) return -1;
    int fits = view.ndim == PyTuple_GET_SIZE(shape) && view.len == INTEGER_AT(leaf, LEAF_SIZE);
    for (int axis = 0; fits && axis < view.ndim; axis++) {
        fits = view.shape[axis] == INTEGER_AT(shape, axis);
    }
    if (fits && PyBuffer_IsContiguous(&view, 'C')) {
        memcpy(target, view.buf, (size_t)view.len);
    } else if (fits) {  // NumPy gathers a strided array much faster than Python does.
        PyObject *copy = PyObject_CallMethodNoArgs(value, names.copy);
        fits = copy ? store_buffer(leaf, copy, target) : -1;
        Py_XDECREF(copy);
    }
    PyBuffer_Release(&view);
    return fits;
}

// `value` has exactly the leaf's type.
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
    if ((PyObject *)Py_TYPE(value) == ndarray) {
        int fits = has_dtype(value, ITEM(leaf, LEAF_DTYPE));
        if (fits != 1) return fits;
    }
    return store_buffer(leaf, value, target);
}

static int has_keys(PyObject *value, PyObject *keys) {
    if (PyTuple_Check(value)) return PyTuple_GET_SIZE(value) == PyTuple_GET_SIZE(keys);
    PyObject *found = PySequence_Tuple(value);
    if (!found) return -1;
    int fits = PyObject_RichCompareBool(found, keys, Py_EQ);
    // Equal keys may differ in type, as a StrEnum and its text do.
    for (Py_ssize_t index = 0; fits == 1 && index < PyTuple_GET_SIZE(keys); index++) {
        fits = Py_TYPE(ITEM(found, index)) == Py_TYPE(ITEM(keys, index));
    }
    Py_DECREF(found);
    return fits;
}

// Whatever the layout has no place for is added to `*carried`: a list, or NULL until one is needed.
static int store(PyObject *layout, PyObject *value, char *base, PyObject **carried) {
    if (layout == Py_None) {
        if (!*carried) *carried = PyList_New(0);
        if (!*carried || PyList_Append(*carried, value) < 0) return -1;
        return 1;
    }
    PyObject *kind = (PyObject *)Py_TYPE(value);
    if (PyTuple_GET_SIZE(layout) != BRANCH_FIELDS) {
        if (kind != ITEM(layout, LEAF_KIND)) return 0;
        return store_leaf(layout, value, base + INTEGER_AT(layout, LEAF_START));
    }
    if (kind != ITEM(layout, BRANCH_KIND)) return 0;
    PyObject *keys = ITEM(layout, BRANCH_KEYS);
    PyObject *children = ITEM(layout, BRANCH_CHILDREN);
    int fits = has_keys(value, keys);
    for (Py_ssize_t index = 0; fits == 1 && index < PyTuple_GET_SIZE(keys); index++) {
        PyObject *item = PyObject_GetItem(value, ITEM(keys, index));
        if (!item) return -1;
        fits = store(ITEM(children, index), item, base, carried);
        Py_DECREF(item);
    }
    return fits;
}

// ---- Rows. ----

// `getattr(out, dict_name)[runner.id] = value`. Returns 0.
static int set_for_env(PyObject *out, PyObject *dict_name, PyObject *runner, PyObject *value) {
    PyObject *by_env = PyObject_GetAttr(out, dict_name);
    if (!by_env) return -1;
    PyObject *env_id = PyObject_GetAttr(runner, names.id);
    int status = env_id ? PyObject_SetItem(by_env, env_id, value) : -1;
    Py_XDECREF(env_id);
    Py_DECREF(by_env);
    return status;
}

// Returns `info` frozen as a record of this form, or None if it does not fit.
static PyObject *pack_record(PyObject *form, PyObject *info) {
    PyObject *packing = borrow_field(form, names.packing);
    if (!packing) return NULL;
    PyObject *data = PyBytes_FromStringAndSize(NULL, INTEGER_AT(packing, PACKING_SIZE));
    if (!data) return NULL;
    PyObject *carried = NULL;  // A record's layout has a place for everything.
    int fits = store(ITEM(packing, PACKING_LAYOUT), info, PyBytes_AS_STRING(data), &carried);
    Py_XDECREF(carried);
    PyObject *record = NULL;
    if (fits == 1) {
        record = PyTuple_Pack(3, record_tag, ITEM(packing, PACKING_SCHEMA), data);
    } else if (fits == 0) {
        record = Py_None;
        Py_INCREF(record);
    }
    Py_DECREF(data);
    return record;
}

// Tries the form of the env's last info, and leaves any other info to Python.
static PyObject *freeze_info(PyObject *out, PyObject *runner, PyObject *info) {
    PyObject *form = PyObject_GetAttr(runner, names.info_form);
    if (!form) return NULL;
    if (form != Py_None) {
        PyObject *record = pack_record(form, info);
        if (record != Py_None) {  // A record, or an error.
            Py_DECREF(form);
            return record;
        }
        Py_DECREF(record);
    }
    Py_DECREF(form);
    return PyObject_CallMethodObjArgs(out, names.freeze_info, runner, info, NULL);
}

static int carry_obs(PyObject *out, PyObject *runner, PyObject *value) {
    return discard(PyObject_CallMethodObjArgs(out, names.carry_obs, runner, value, NULL));
}

// Returns the number of the slot that has the observation, or NO_SLOT if it is carried whole.
static int add_obs(PyObject *out, PyObject *slot, PyObject *runner, Py_ssize_t env, PyObject *obs) {
    PyObject *layout = ITEM(slot, SLOT_LAYOUT);
    PyObject *carried = NULL;
    int fits = 0;
    if (layout != Py_None) {
        Py_buffer *memory = PyMemoryView_GET_BUFFER(ITEM(slot, SLOT_MEMORY));
        Py_ssize_t width = INTEGER_AT(slot, SLOT_WIDTH);
        if ((env + 1) * width > memory->len) {
            PyErr_Format(PyExc_IndexError, "the observation buffer has no room for env %zd", env);
            return -1;
        }
        fits = store(layout, obs, (char *)memory->buf + env * width, &carried);
    }
    int used_slot = -1;
    if (fits == 0 && carry_obs(out, runner, obs) == 0) {
        used_slot = NO_SLOT;
    } else if (fits == 1 && (!carried || carry_obs(out, runner, carried) == 0)) {
        used_slot = (int)INTEGER_AT(slot, SLOT_NUMBER);
    }
    Py_XDECREF(carried);
    return used_slot;
}

// Returns whether a float can stand for the reward exactly. If so, sets `*number` to that float
// and `*type_index` to the index of the reward's type. It raises nothing.
static int read_reward(PyObject *reward, double *number, int *type_index) {
    int types = (int)PyTuple_GET_SIZE(reward_types);
    int index = 0;
    while (index < types && ITEM(reward_types, index) != (PyObject *)Py_TYPE(reward)) index++;
    if (index == types) return 0;
    *type_index = index;
    *number = PyFloat_AsDouble(reward);
    if (*number == -1.0 && PyErr_Occurred()) {  // An integer that is too large.
        PyErr_Clear();
        return 0;
    }
    return PyFloat_CheckExact(reward) || fabs(*number) < 0x1p53;
}

// Updates the counts and the flags of a row that has its new reward, and still has its old flags.
static void count(Row *row, int flags) {
    int is_step = flags != WAS_RESET && !(flags & (REPLAYED | RAISED | CRASHED));
    int was_over = row->flags & DONE;
    int ends_episode;
    if (flags == WAS_RESET || (is_step && was_over)) {  // A new episode begins.
        row->total = 0;
        row->length = 0;
    }
    if (is_step) {
        row->total = row->reward_is_total ? row->reward : row->total + row->reward;
        row->length++;
        row->steps++;
        ends_episode = flags & DONE;
    } else {  // An episode that is cut short counts, unless it had no step or has been counted.
        ends_episode = row->length && !(flags & REPLAYED || was_over);
    }
    if (ends_episode) {
        flags |= COUNTED;
        row->episodes++;
    }
    row->flags = (uint8_t)flags;
}

// A runner has one row for life, so the pointer is good for as long as the runner is.
static Row *row_of(PyObject *runner) {
    PyObject *view = borrow_field(runner, names.row);
    if (!view) return NULL;
    if (!PyMemoryView_Check(view) || PyMemoryView_GET_BUFFER(view)->len != sizeof(Row)) {
        PyErr_SetString(PyExc_TypeError, "a runner's row must be a view of a packed Row");
        return NULL;
    }
    return PyMemoryView_GET_BUFFER(view)->buf;
}

// Returns 1 if the row was written, and 0 if a float cannot stand for the reward.
static int write_row(PyObject *out, PyObject *slot, PyObject *runner, Row *row, PyObject *obs,
                     PyObject *reward, int flags, PyObject *info) {
    double number;
    int reward_type;
    if (!read_reward(reward, &number, &reward_type)) return 0;
    PyObject *frozen_info = NULL;
    if (PyDict_GET_SIZE(info)) {
        frozen_info = freeze_info(out, runner, info);
        if (!frozen_info) return -1;
    }
    int used_slot = add_obs(out, slot, runner, row->env, obs);
    int failed = used_slot < 0;
    if (frozen_info) {
        failed = failed || set_for_env(out, names.infos, runner, frozen_info) < 0;
        Py_DECREF(frozen_info);
    }
    if (failed) return -1;
    row->slot = (uint8_t)used_slot;
    row->reward_type = (uint8_t)reward_type;
    row->reward = number;
    count(row, flags);
    return 1;
}

static PyObject *add_row(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    if (!has_arguments(given, 6)) return NULL;
    PyObject *out = args[0];
    PyObject *runner = args[1];
    PyObject *obs = args[2];
    PyObject *reward = args[3];
    int flags = (int)PyLong_AsLong(args[4]);
    PyObject *info = args[5];
    if (PyErr_Occurred()) return NULL;
    if (!PyDict_Check(info)) return PyErr_Format(PyExc_TypeError, "an info must be a dict");
    Row *row = row_of(runner);
    if (!row) return NULL;
    PyObject *slot = PyObject_GetAttr(out, names.slot);
    if (!slot) return NULL;
    int written = write_row(out, slot, runner, row, obs, reward, flags, info);
    Py_DECREF(slot);
    return written < 0 ? NULL : PyBool_FromLong(written);
}

// ---- Global random streams. Each of these that returns an int returns 0. ----

static int swap_streams(PyObject *switchboard, PyObject *new) {
    PyObject *old = borrow_field(switchboard, names.loaded);
    if (!old) return -1;
    PyObject *views = borrow_field(switchboard, names.views);
    if (!views) return -1;
    PyObject *python_stream = borrow_field(switchboard, names.python_stream);
    if (!python_stream) return -1;
    PyObject *old_saved = borrow_field(old, names.saved);
    if (!old_saved) return -1;
    PyObject *new_saved = borrow_field(new, names.saved);
    if (!new_saved) return -1;

    char *to_old = PyMemoryView_GET_BUFFER(old_saved)->buf;
    char *from_new = PyMemoryView_GET_BUFFER(new_saved)->buf;
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(views); index++) {
        Py_buffer *live = PyMemoryView_GET_BUFFER(ITEM(views, index));
        memcpy(to_old, live->buf, (size_t)live->len);
        memcpy(live->buf, from_new, (size_t)live->len);
        to_old += live->len;
        from_new += live->len;
    }

    PyObject *old_attributes = PyObject_GenericGetDict(python_stream, NULL);
    if (!old_attributes) return -1;
    int status = PyObject_SetAttr(old, names.python_attributes, old_attributes);
    Py_DECREF(old_attributes);
    if (status < 0) return -1;
    PyObject *new_attributes = borrow_field(new, names.python_attributes);
    if (!new_attributes) return -1;
    if (PyObject_GenericSetDict(python_stream, new_attributes, NULL) < 0) return -1;
    return PyObject_SetAttr(switchboard, names.loaded, new);
}

static int swap_under_lock(PyObject *switchboard, PyObject *new) {
    // Taking the lock costs as much as the swap, and is needless while there is only one thread.
    PyThreadState *newest = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
    if (!PyThreadState_Next(newest)) return swap_streams(switchboard, new);

    PyObject *lock = PyObject_GetAttr(switchboard, names.lock);
    if (!lock) return -1;
    int status = discard(PyObject_CallMethodNoArgs(lock, names.acquire));
    if (status == 0) {
        status = swap_streams(switchboard, new);
        PyObject *type, *error, *traceback;
        PyErr_Fetch(&type, &error, &traceback);  // The lock is released after an error too.
        int release_status = discard(PyObject_CallMethodNoArgs(lock, names.release));
        if (status < 0) {
            PyErr_Restore(type, error, traceback);
        } else {
            status = release_status;
        }
    }
    Py_DECREF(lock);
    return status;
}

static PyObject *load_streams(PyObject *Py_UNUSED(module), PyObject *const *args,
                              Py_ssize_t given) {
    if (!has_arguments(given, 2)) return NULL;
    if (swap_under_lock(args[0], args[1]) < 0) return NULL;
    Py_RETURN_NONE;
}

static int load_for_step(PyObject *switchboard, PyObject *runner) {
    PyObject *new = borrow_field(runner, names.streams);
    if (!new) return -1;
    PyObject *steps_with_torch = borrow_field(new, names.steps_with_torch);
    if (!steps_with_torch) return -1;
    PyObject *with_torch = borrow_field(switchboard, names.with_torch);
    if (!with_torch) return -1;
    PyObject *own = borrow_field(switchboard, names.own);
    if (!own) return -1;
    if (with_torch == own && PyObject_Not(steps_with_torch) == 1) {
        return swap_under_lock(switchboard, new);  // torch's stream stays as it is.
    }
    return discard(PyObject_CallMethodOneArg(switchboard, names.load_for_step, new));
}

// ---- Stepping. ----

static int is_false(PyObject *flag) { return flag == Py_False || flag == numpy_false; }

// Whether an env's `step` has returned Gymnasium's five values, and its episode goes on.
static int is_ordinary(PyObject *result) {
    return PyTuple_CheckExact(result) && PyTuple_GET_SIZE(result) == STEP_FIELDS &&
           is_false(ITEM(result, STEP_TERMINATED)) && is_false(ITEM(result, STEP_TRUNCATED)) &&
           PyDict_CheckExact(ITEM(result, STEP_INFO));
}

// Steps a runner's `plain_env`. Returns None, or else a coroutine that will add the row.
static PyObject *step_plain_env(PyObject *out, PyObject *slot, PyObject *runner, PyObject *env,
                                PyObject *action) {
    Row *row = row_of(runner);
    if (!row) return NULL;
    double start = now();
    PyObject *result = PyObject_CallMethodOneArg(env, names.step, action);
    if (!result) return NULL;
    row->seconds += now() - start;

    int written = 0;
    if (is_ordinary(result)) {
        written = write_row(out, slot, runner, row, ITEM(result, STEP_OBS),
                            ITEM(result, STEP_REWARD), 0, ITEM(result, STEP_INFO));
    }
    PyObject *coroutine = NULL;
    if (written == 1) {
        coroutine = Py_None;
        Py_INCREF(coroutine);
    } else if (written == 0) {
        coroutine = PyObject_CallMethodObjArgs(runner, names.record, out, result, NULL);
    }
    Py_DECREF(result);
    return coroutine;
}

// Returns 0.
static int step_one(PyObject *out, PyObject *slot, PyObject *runner, PyObject *action) {
    if (PyObject_SetAttr(out, names.runner, runner) < 0) return -1;
    PyObject *switchboard = borrow_field(out, names.switchboard);
    if (!switchboard) return -1;
    if (switchboard != Py_None && load_for_step(switchboard, runner) < 0) return -1;

    PyObject *env = PyObject_GetAttr(runner, names.plain_env);
    if (!env) return -1;
    PyObject *coroutine;
    if (env == Py_None) {
        coroutine = PyObject_CallMethodObjArgs(runner, names.step, out, action, NULL);
    } else {
        coroutine = step_plain_env(out, slot, runner, env, action);
    }
    int status = coroutine ? 0 : -1;
    if (coroutine && coroutine != Py_None) {
        status = set_for_env(out, names.waiting, runner, coroutine);
    }
    Py_XDECREF(coroutine);
    Py_DECREF(env);
    return status;
}

static PyObject *step_rows(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    if (!has_arguments(given, 2)) return NULL;
    PyObject *out = args[0];
    PyObject *steps = args[1];
    if (!PyIter_Check(steps)) return PyErr_Format(PyExc_TypeError, "steps must be an iterator");
    PyObject *slot = PyObject_GetAttr(out, names.slot);
    if (!slot) return NULL;
    int status = 0;
    while (status == 0) {
        PyObject *pair = PyIter_Next(steps);
        if (!pair) break;
        status = step_one(out, slot, ITEM(pair, 0), ITEM(pair, 1));
        // Ctrl-C: envs that are compiled themselves would never let it in.
        if (status == 0) status = PyErr_CheckSignals();
        Py_DECREF(pair);
    }
    Py_DECREF(slot);
    if (PyErr_Occurred()) return NULL;
    Py_RETURN_NONE;
}

// ---- Reading columns, in the caller. ----

enum { REWARDS = 0 };  // In place of a flag.

// A new array that says which of the packed rows have `flag`; or, for REWARDS, of their rewards.
static PyObject *column(const char *data, Py_ssize_t rows, int flag) {
    PyObject *length = PyLong_FromSsize_t(rows);
    if (!length) return NULL;
    PyObject *arguments[] = {length, flag == REWARDS ? float_dtype : bool_dtype};
    PyObject *array = PyObject_Vectorcall(empty_array, arguments, 2, NULL);
    Py_DECREF(length);
    if (!array) return NULL;
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_WRITABLE) < 0) {
        Py_DECREF(array);
        return NULL;
    }
    for (Py_ssize_t index = 0; index < rows; index++) {
        const char *row = data + index * ROW_BYTES;
        if (flag == REWARDS) {
            memcpy((double *)view.buf + index, row + offsetof(Row, reward), sizeof(double));
        } else {
            ((char *)view.buf)[index] = (row[offsetof(Row, flags)] & flag) != 0;
        }
    }
    PyBuffer_Release(&view);
    return array;
}

static PyObject *columns(PyObject *Py_UNUSED(module), PyObject *packed) {
    char *data;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(packed, &data, &size) < 0) return NULL;
    const int wanted[] = {REWARDS, TERMINATED, TRUNCATED};
    const int arrays = sizeof wanted / sizeof wanted[0];
    PyObject *result = PyTuple_New(arrays);
    if (!result) return NULL;
    for (int index = 0; index < arrays; index++) {
        PyObject *array = column(data, size / ROW_BYTES, wanted[index]);
        if (!array) {
            Py_DECREF(result);
            return NULL;
        }
        PyTuple_SET_ITEM(result, index, array);
    }
    return result;
}

// ---- The table's sequence number and acks. Atomic loads and stores order all other memory. ----

static int all_are(const Py_buffer *numbers, long value) {
    _Atomic unsigned char *first = numbers->buf;
    for (Py_ssize_t index = 0; index < numbers->len; index++) {
        if (atomic_load(first + index) != value) return 0;
    }
    return 1;
}

static PyObject *publish(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    if (!has_arguments(given, 3)) return NULL;
    Py_ssize_t index = PyLong_AsSsize_t(args[1]);
    long value = PyLong_AsLong(args[2]);
    if (PyErr_Occurred()) return NULL;
    Py_buffer numbers;
    if (PyObject_GetBuffer(args[0], &numbers, PyBUF_WRITABLE) < 0) return NULL;
    if (index < 0 || index >= numbers.len) {
        PyBuffer_Release(&numbers);
        return PyErr_Format(PyExc_IndexError, "the table has no number at index %zd", index);
    }
    atomic_store((_Atomic unsigned char *)numbers.buf + index, (unsigned char)value);
    int result = all_are(&numbers, value);
    PyBuffer_Release(&numbers);
    return PyBool_FromLong(result);
}

// This runs without the GIL.
static int spin_until(const Py_buffer *numbers, long value, int fd, double deadline) {
    struct pollfd watched = {.fd = fd, .events = POLLIN};
    while (!all_are(numbers, value)) {
        if (now() > deadline) return 0;
        if (fd >= 0 && poll(&watched, 1, 0)) return 0;
        if (all_are(numbers, value)) break;  // A look is much cheaper than a second system call.
        sched_yield();
    }
    return 1;
}

static PyObject *spin(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    if (!has_arguments(given, 4)) return NULL;
    long value = PyLong_AsLong(args[1]);
    long fd = PyLong_AsLong(args[2]);
    double seconds = PyFloat_AsDouble(args[3]);
    if (PyErr_Occurred()) return NULL;
    Py_buffer numbers;
    if (PyObject_GetBuffer(args[0], &numbers, PyBUF_SIMPLE) < 0) return NULL;
    int result = all_are(&numbers, value);
    if (!result && seconds > 0) {
        Py_BEGIN_ALLOW_THREADS
        result = spin_until(&numbers, value, (int)fd, now() + seconds);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&numbers);
    return PyBool_FromLong(result);
}

// ---- The module. ----

#define FASTCALL(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}
static PyMethodDef methods[] = {
    FASTCALL(step_rows),
    FASTCALL(add_row),
    FASTCALL(load_streams),
    {"columns", columns, METH_O, NULL},
    FASTCALL(publish),
    FASTCALL(spin),
    {NULL, NULL, 0, NULL},
};
static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "remoteobj._step.loop_c",
    .m_size = -1,
    .m_methods = methods,
};

// `from module_name import name`, into `*target`. Returns 0.
static int import(PyObject **target, const char *module_name, const char *name) {
    PyObject *module = PyImport_ImportModule(module_name);
    if (!module) return -1;
    *target = PyObject_GetAttrString(module, name);
    Py_DECREF(module);
    return *target ? 0 : -1;
}

#define INTERN(name) \
    names.name = PyUnicode_InternFromString(#name); \
    if (!names.name) return NULL;

PyMODINIT_FUNC PyInit_loop_c(void) {
    FOR_EACH_NAME(INTERN)
    if (import(&ndarray, "numpy", "ndarray") < 0) return NULL;
    if (import(&empty_array, "numpy", "empty") < 0) return NULL;
    if (import(&numpy_false, "numpy", "False_") < 0) return NULL;
    if (import(&float_dtype, "remoteobj._step.rows", "FLOAT") < 0) return NULL;
    if (import(&bool_dtype, "remoteobj._step.rows", "BOOL") < 0) return NULL;
    if (import(&reward_types, "remoteobj._step.rows", "REWARD_TYPES") < 0) return NULL;
    if (import(&record_tag, "remoteobj._step.frozen", "RECORD") < 0) return NULL;
    return PyModule_Create(&definition);
}
