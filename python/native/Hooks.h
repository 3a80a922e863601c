// The Python objects that `gemmc.runtime` installs at import. They are never released.
#ifndef GEMMC_PYTHON_NATIVE_HOOKS_H
#define GEMMC_PYTHON_NATIVE_HOOKS_H

#include "Reference.h"

#include "gemmc/gemmc.h"

namespace gemmc::python {

struct Hooks {
  /// The named tuple that `Call.arguments` holds.
  PyObject *argumentType;
  /// The exception for each `gemmc_status` from 1 up.
  PyObject *errors;
  /// () -> (SMs, seed), or None outside `gemmc.emulate`.
  PyObject *emulation;
  /// (type) -> (how to read its values, what that way needs).
  PyObject *readerFor;
  /// (a library's dtype) -> its name.
  PyObject *dtypeName;
  /// (device) -> a stream, for calls that have no PyTorch tensor.
  PyObject *currentStream;
};

inline Hooks hooks{};

inline PyObject *errorFor(gemmc_status status) {
  return status > PyTuple_Size(hooks.errors) ? PyExc_MemoryError
                                             : PyTuple_GetItem(hooks.errors, status - 1);
}

} // namespace gemmc::python

#endif // GEMMC_PYTHON_NATIVE_HOOKS_H
