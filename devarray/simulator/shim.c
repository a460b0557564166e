/* A libcuda.so.1 that forwards every call to Python.
 *
 * Each driver function that the simulator has takes at most eight integers or pointers, so one
 * signature serves them all. A numbered stub tells Python which function was called.
 */
#include <stdint.h>

typedef uint64_t word;

/* From the running interpreter; declared here so that no Python headers are needed. */
int Py_IsInitialized(void);
int PyGILState_Ensure(void);
void PyGILState_Release(int);
void PyErr_Fetch(void **, void **, void **);
void PyErr_Restore(void *, void *, void *);
void PyErr_SetInterrupt(void);
void *PyObject_CallFunction(void *, const char *, ...);
long PyLong_AsLong(void *);
void Py_DecRef(void *);

enum { CUDA_ERROR_UNKNOWN = 999 };

void *dispatch; /* a Python function */

#define PARAMETERS word a, word b, word c, word d, word e, word f, word g, word h
#define ARGUMENTS a, b, c, d, e, f, g, h

static int forward(int number, PARAMETERS) {
    /* Destructors release handles after the interpreter has gone. */
    if (!Py_IsInitialized()) return 0;
    int gil = PyGILState_Ensure();
    /* They also run while an exception unwinds, which must survive the call. */
    void *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    void *result = PyObject_CallFunction(dispatch, "iKKKKKKKK", number, ARGUMENTS);
    int status = result ? PyLong_AsLong(result) : CUDA_ERROR_UNKNOWN;
    Py_DecRef(result);
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(gil);
    /* Only Ctrl-C escapes from `dispatch`. Deliver it again, to the caller. */
    if (!result) PyErr_SetInterrupt();
    return status;
}

#define ROW(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7) \
                  X(n##8) X(n##9) X(n##A) X(n##B) X(n##C) X(n##D) X(n##E) X(n##F)
#define EACH(X) ROW(X, 0) ROW(X, 1) ROW(X, 2) ROW(X, 3) ROW(X, 4) ROW(X, 5) ROW(X, 6) ROW(X, 7) \
                ROW(X, 8) ROW(X, 9) ROW(X, A) ROW(X, B) ROW(X, C) ROW(X, D) ROW(X, E) ROW(X, F)
#define DEFINE(n) static int stub##n(PARAMETERS) { return forward(0x##n, ARGUMENTS); }
#define LIST(n) stub##n,

EACH(DEFINE)
void *stubs[] = {EACH(LIST)};

/* Called as a thread ends, when taking the GIL could race with the interpreter's exit. */
int release_context(void) { return 0; }

int cuGetProcAddress_v2(word name, word out, word version, word flags, word status) {
    return forward(0, name, out, version, flags, status, 0, 0, 0);
}
