// Ownership of Python objects, and Python's errors as C++ exceptions.
#ifndef GEMMC_PYTHON_NATIVE_REFERENCE_H
#define GEMMC_PYTHON_NATIVE_REFERENCE_H

#include <Python.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <string_view>

namespace gemmc::python {

/// Thrown while a Python exception is set.
struct PythonError : std::exception {};

struct Release {
  void operator()(PyObject *object) const { Py_DECREF(object); }
};
using Reference = std::unique_ptr<PyObject, Release>;

/// Takes the result of a function that returns a new reference, or null on failure.
inline Reference own(PyObject *object) {
  if (!object)
    throw PythonError();
  return Reference(object);
}

template <typename... Values>
[[noreturn]] void raise(PyObject *type, const char *format, Values... values) {
  PyErr_Format(type, format, values...);
  throw PythonError();
}

template <typename... Objects> Reference invoke(PyObject *function, Objects... arguments) {
  return own(PyObject_CallFunctionObjArgs(function, arguments..., nullptr));
}

inline int64_t toInteger(PyObject *object) {
  int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred())
    throw PythonError();
  return value;
}

/// Valid while `object` lives.
inline std::string_view toText(PyObject *object) {
  Py_ssize_t size = 0;
  const char *text = PyUnicode_AsUTF8AndSize(object, &size);
  if (!text)
    throw PythonError();
  return {text, static_cast<size_t>(size)};
}

/// Runs the body of a function that Python calls.
template <typename Body> PyObject *entryPoint(Body body) {
  try {
    return body().release();
  } catch (const PythonError &) {
    return nullptr;
  } catch (const std::bad_alloc &) {
    return PyErr_NoMemory();
  }
}

inline Reference share(PyObject *object) {
  Py_INCREF(object);
  return Reference(object);
}

} // namespace gemmc::python

#endif // GEMMC_PYTHON_NATIVE_REFERENCE_H
