// The compiled part of floor.py. It trusts its envs, and checks only that they did not raise.

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <sched.h>
#include <stdatomic.h>
#include <time.h>

enum { OBS, REWARDS, TERMINATED, TRUNCATED, COLUMNS };

static void copy_obs(PyObject *obs, char *target) {
    Py_buffer source;
    if (PyLong_Check(obs)) {
        *(int64_t *)target = PyLong_AsLongLong(obs);
    } else if (!PyObject_GetBuffer(obs, &source, PyBUF_C_CONTIGUOUS)) {
        memcpy(target, source.buf, (size_t)source.len);
        PyBuffer_Release(&source);
    }
}

// step(methods, actions, columns): `methods` has each env's step and reset, and `columns` are
// memoryviews of those envs' rows. Returns copies of the infos that are not empty.
static PyObject *step(PyObject *Py_UNUSED(self), PyObject *const *args, Py_ssize_t Py_UNUSED(n)) {
    Py_buffer *column[COLUMNS];
    for (int i = 0; i < COLUMNS; i++) column[i] = PyMemoryView_GET_BUFFER(PyList_GET_ITEM(args[2], i));
    char *terminated = column[TERMINATED]->buf, *truncated = column[TRUNCATED]->buf;
    PyObject *infos = PyList_New(0);
    for (Py_ssize_t env = 0; env < PyList_GET_SIZE(args[0]); env++) {
        int is_over = terminated[env] || truncated[env];
        PyObject *method = PyTuple_GET_ITEM(PyList_GET_ITEM(args[0], env), is_over);
        PyObject *action = is_over ? NULL : PySequence_GetItem(args[1], env);
        PyObject *result = PyObject_Vectorcall(method, &action, !is_over, NULL);
        if (!result) return NULL;
        PyObject **fields = PySequence_Fast_ITEMS(result), *info = fields[is_over ? 1 : 4];
        copy_obs(fields[0], (char *)column[OBS]->buf + env * column[OBS]->strides[0]);
        ((double *)column[REWARDS]->buf)[env] = is_over ? 0 : PyFloat_AsDouble(fields[1]);
        terminated[env] = !is_over && PyObject_IsTrue(fields[2]);
        truncated[env] = !is_over && PyObject_IsTrue(fields[3]);
        if (PyDict_GET_SIZE(info)) {
            PyList_Append(infos, info = PyDict_Copy(info));
            Py_DECREF(info);
        }
        Py_XDECREF(action);
        Py_DECREF(result);
    }
    return infos;
}

// increment(counter): adds one to the integer in a memoryview, and returns the sum.
static PyObject *increment(PyObject *Py_UNUSED(self), PyObject *counter) {
    return PyLong_FromLong(++*(atomic_long *)PyMemoryView_GET_BUFFER(counter)->buf);
}

// spin(counter, value): returns whether the counter reached the value within 0.2 ms.
static PyObject *spin(PyObject *Py_UNUSED(self), PyObject *const *args, Py_ssize_t Py_UNUSED(n)) {
    atomic_long *counter = PyMemoryView_GET_BUFFER(args[0])->buf;
    long value = PyLong_AsLong(args[1]), waited = 0;
    struct timespec start, now;
    clock_gettime(CLOCK_MONOTONIC, &start);
    while (*counter != value && waited < 200000) {
        sched_yield();
        clock_gettime(CLOCK_MONOTONIC, &now);
        waited = (now.tv_sec - start.tv_sec) * 1000000000 + now.tv_nsec - start.tv_nsec;
    }
    return PyBool_FromLong(*counter == value);
}

static PyMethodDef functions[] = {
    {"step", (PyCFunction)(void (*)(void))step, METH_FASTCALL, NULL},
    {"spin", (PyCFunction)(void (*)(void))spin, METH_FASTCALL, NULL},
    {"increment", increment, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "floor_loop", .m_size = -1, .m_methods = functions,
};

PyMODINIT_FUNC PyInit_floor_loop(void) { return PyModule_Create(&definition); }
