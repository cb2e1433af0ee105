// What Python's ctypes cannot do alone: release the GIL, and still run signal handlers during a wait.
//
// It is loaded with ctypes.PyDLL, which raises an exception that a handler has left pending.
#include "loader.h"

#define EXPORT __attribute__((visibility("default")))

// From Python's stable ABI. Declared here, so that one build serves every Python and needs no headers.
void* PyEval_SaveThread(void);
void PyEval_RestoreThread(void* state);
int PyGILState_Ensure(void);
void PyGILState_Release(int state);
void* PyErr_Occurred(void);
int PyErr_CheckSignals(void);

// Python compares it with the version that its declarations were generated from.
EXPORT int shoal_python_core_version(void) { return SHOAL_CORE_VERSION; }

#define FORWARD(name, parameters, arguments)                 \
  EXPORT int shoal_python_##name parameters {                \
    void* thread = PyEval_SaveThread();                      \
    const shoal_core* core = shoal_load_core(e);             \
    int status = core ? core->name arguments : SHOAL_SYSTEM; \
    PyEval_RestoreThread(thread);                            \
    return status;                                           \
  }

SHOAL_CORE_FUNCTIONS(FORWARD)

// The idle function of the main thread's waits. It cancels one if a handler raises, as Ctrl-C's does.
EXPORT int shoal_python_interrupted(void* unused) {
  (void)unused;
  int state = PyGILState_Ensure();
  int raised = PyErr_Occurred() || PyErr_CheckSignals();
  PyGILState_Release(state);
  return raised;
}
