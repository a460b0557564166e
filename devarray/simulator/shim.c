/* A CUDA driver library that forwards every call to Python.
 *
 * Each driver function that the simulator has takes at most eight integers or pointers, so one
 * signature serves them all. A numbered stub tells Python which function was called.
 */
#include <stdint.h>

typedef uint64_t word;

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT
#endif

/* _shim.py fills these in, so that building needs neither Python's headers nor its library. */
EXPORT void (*our_Py_DecRef)(void *);
EXPORT int (*our_Py_IsInitialized)(void);
EXPORT void (*our_PyErr_Fetch)(void **, void **, void **);
EXPORT void (*our_PyErr_Restore)(void *, void *, void *);
EXPORT void (*our_PyErr_SetInterrupt)(void);
EXPORT int (*our_PyGILState_Ensure)(void);
EXPORT void (*our_PyGILState_Release)(int);
EXPORT long (*our_PyLong_AsLong)(void *);
EXPORT void *(*our_PyObject_CallFunction)(void *, const char *, ...);

enum { CUDA_ERROR_UNKNOWN = 999 };

EXPORT void *dispatch; /* a Python function */

#define PARAMETERS word a, word b, word c, word d, word e, word f, word g, word h
#define ARGUMENTS a, b, c, d, e, f, g, h

static int forward(int number, PARAMETERS) {
    /* Destructors release handles after the interpreter has gone. */
    if (!our_Py_IsInitialized()) return 0;
    int gil = our_PyGILState_Ensure();
    /* They also run while an exception unwinds, which must survive the call. */
    void *type, *value, *traceback;
    our_PyErr_Fetch(&type, &value, &traceback);
    void *result = our_PyObject_CallFunction(dispatch, "iKKKKKKKK", number, ARGUMENTS);
    int status = result ? our_PyLong_AsLong(result) : CUDA_ERROR_UNKNOWN;
    our_Py_DecRef(result);
    our_PyErr_Restore(type, value, traceback);
    our_PyGILState_Release(gil);
    /* Only Ctrl-C escapes from `dispatch`. Deliver it again, to the caller. */
    if (!result) our_PyErr_SetInterrupt();
    return status;
}

#define ROW(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7) \
                  X(n##8) X(n##9) X(n##A) X(n##B) X(n##C) X(n##D) X(n##E) X(n##F)
#define EACH(X) ROW(X, 0) ROW(X, 1) ROW(X, 2) ROW(X, 3) ROW(X, 4) ROW(X, 5) ROW(X, 6) ROW(X, 7) \
                ROW(X, 8) ROW(X, 9) ROW(X, A) ROW(X, B) ROW(X, C) ROW(X, D) ROW(X, E) ROW(X, F)
#define DEFINE(n) static int stub##n(PARAMETERS) { return forward(0x##n, ARGUMENTS); }
#define LIST(n) stub##n,

EACH(DEFINE)
EXPORT void *stubs[] = {EACH(LIST)};

/* Called as a thread ends, when taking the GIL could race with the interpreter's exit. */
EXPORT int release_context(void) { return 0; }

EXPORT int cuGetProcAddress_v2(word name, word out, word version, word flags, word status) {
    return forward(0, name, out, version, flags, status, 0, 0, 0);
}
