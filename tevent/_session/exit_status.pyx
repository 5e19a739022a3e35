"""Learns the status with which a SystemExit ends the process, which Python tells no exit handler.

The interpreter reads `code` from the SystemExit that nothing has caught, just before it runs the
exit handlers. No other reader of that attribute is without a Python frame. So the attribute is
replaced by one that does the same, and notes such a read.
"""

import gc
import sys

from cpython.object cimport PyObject

cdef extern from *:
    """
    static PyObject *plain_code; /* the descriptor that is replaced */
    static int exit_failed;

    static PyObject *get_code(PyObject *error, void *unused) {
        PyObject *code = Py_TYPE(plain_code)->tp_descr_get(plain_code, error, PyExc_SystemExit);
        if (code && !PyEval_GetFrame())
            exit_failed = code != Py_None && (!PyLong_Check(code) || PyObject_IsTrue(code));
        return code;
    }

    static int set_code(PyObject *error, PyObject *code, void *unused) {
        return Py_TYPE(plain_code)->tp_descr_set(plain_code, error, code);
    }

    static PyObject *watching_code(PyObject *plain) {
        static PyGetSetDef definition = {"code", get_code, set_code, "exception code", NULL};
        plain_code = Py_NewRef(plain);
        return PyDescr_NewGetSet((PyTypeObject *)PyExc_SystemExit, &definition);
    }

    /* Before Python 3.12, sys.exit() raises a bare status, and the exception is made only if a
       handler meets it. The function is changed in place, since scripts import it by name. */
    static PyCFunction plain_exit;

    static PyObject *exit_with_exception(PyObject *self, PyObject *const *args, Py_ssize_t count) {
        PyObject *type, *value, *traceback;
        ((PyObject *(*)(PyObject *, PyObject *const *, Py_ssize_t))plain_exit)(self, args, count);
        PyErr_Fetch(&type, &value, &traceback);
        /* The exception would unpack such a tuple, and so change the status. */
        if (!(value && PyTuple_Check(value) && PyTuple_GET_SIZE(value) < 2))
            PyErr_NormalizeException(&type, &value, &traceback);
        PyErr_Restore(type, value, traceback);
        return NULL;
    }

    static void make_exceptions(PyObject *function) {
        static PyMethodDef definition;
        if (PY_VERSION_HEX >= 0x030C0000 || !PyCFunction_Check(function)) return;
        PyMethodDef **own = &((PyCFunctionObject *)function)->m_ml;
        if ((*own)->ml_flags != METH_FASTCALL || strcmp((*own)->ml_name, "exit")) return;
        definition = **own;
        plain_exit = definition.ml_meth;
        definition.ml_meth = (PyCFunction)exit_with_exception;
        *own = &definition;
    }
    """
    PyObject *plain_code
    bint exit_failed
    object watching_code(object plain)
    void make_exceptions(object function)
    void PyType_Modified(type kind)


def watch():
    if plain_code == NULL:
        (attributes,) = gc.get_referents(vars(SystemExit))  # the dict behind the read-only view
        attributes["code"] = watching_code(attributes["code"])
        PyType_Modified(SystemExit)
        make_exceptions(sys.exit)


def is_failure():
    return exit_failed
