// gemmc._native: the runtime's C API for Python, through the stable ABI. See _native.pyi.
#include "Call.h"
#include "Hooks.h"
#include "Scratch.h"

#include "gemmc/Runtime/CudaDevice.h"

#include <algorithm>
#include <limits>

namespace gemmc::python {
namespace {

struct DestroyKernel {
  void operator()(gemmc_kernel *kernel) const { gemmc_kernel_destroy(kernel); }
};
using Kernel = std::unique_ptr<gemmc_kernel, DestroyKernel>;

/// A Python object that holds a `T`.
template <typename T> struct Box {
  PyObject base;
  T value;

  static inline PyTypeObject *type = nullptr;

  static T &open(PyObject *self) { return reinterpret_cast<Box *>(self)->value; }

  static Reference make(T value) {
    Reference self = own(PyType_GenericAlloc(type, 0));
    std::construct_at(&open(self.get()), std::move(value));
    return self;
  }

  static void destroy(PyObject *self) {
    std::destroy_at(&open(self));
    PyObject_Free(self);
    Py_DECREF(type);
  }

  static void define(PyObject *module, const char *name, PyType_Slot members) {
    PyType_Slot slots[] = {members, {Py_tp_dealloc, reinterpret_cast<void *>(destroy)}, {}};
    PyType_Spec spec{name, sizeof(Box), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                     slots};
    type = reinterpret_cast<PyTypeObject *>(own(PyType_FromSpec(&spec)).release());
    if (PyModule_AddType(module, type) < 0)
      throw PythonError();
  }
};

/// Calls the runtime while other Python threads run, and raises its error.
template <typename Function, typename... Values>
void callRuntime(Function function, Values... values) {
  PyThreadState *state = PyEval_SaveThread();
  gemmc_status status = function(values...);
  PyEval_RestoreThread(state);
  if (status != GEMMC_OK)
    raise(errorFor(status), "%s", gemmc_last_error());
}

int32_t toInt32(PyObject *object) {
  using Limits = std::numeric_limits<int32_t>;
  return static_cast<int32_t>(std::clamp<int64_t>(toInteger(object), Limits::min(), Limits::max()));
}

int32_t readSmLimit(PyObject *object) {
  if (object == Py_None)
    return 0;
  if (!PyIndex_Check(object) || PyBool_Check(object) || PyNumber_AsSsize_t(object, nullptr) < 1)
    raise(errorFor(GEMMC_ERROR_ARGUMENT), "`num_sms` must be a positive integer or None, not %R",
          object);
  return static_cast<int32_t>(std::min<Py_ssize_t>(PyNumber_AsSsize_t(object, nullptr),
                                                   std::numeric_limits<int32_t>::max()));
}

const Call &asCall(PyObject *object) {
  if (Py_TYPE(object) != Box<Call>::type)
    raise(PyExc_TypeError, "expected a Call, not %R", object);
  return Box<Call>::open(object);
}

/// The arguments of `call` and then those of `more`, which may be None. `joined` may hold them.
std::span<const gemmc_argument> join(const Call &call, PyObject *more,
                                     std::vector<gemmc_argument> &joined) {
  std::span<const gemmc_argument> first = call.launchArguments();
  if (more == Py_None)
    return first;
  std::span<const gemmc_argument> second = asCall(more).launchArguments();
  joined.assign(first.begin(), first.end());
  joined.insert(joined.end(), second.begin(), second.end());
  return joined;
}

PyObject *workspaceBytes(PyObject *self, PyObject *const *objects, Py_ssize_t count) {
  return entryPoint([&] {
    if (count != 2)
      raise(PyExc_TypeError, "workspace_bytes takes a Call, and another or None");
    std::vector<gemmc_argument> joined;
    std::span<const gemmc_argument> arguments = join(asCall(objects[0]), objects[1], joined);
    size_t bytes = 0;
    callRuntime(gemmc_workspace_bytes, Box<Kernel>::open(self).get(), arguments.data(),
                arguments.size(), &bytes);
    return own(PyLong_FromSize_t(bytes));
  });
}

PyObject *launch(PyObject *self, PyObject *const *objects, Py_ssize_t count) {
  return entryPoint([&] {
    if (count < 1 || count == 4 || count > 5)
      raise(PyExc_TypeError, "launch takes a Call and, optionally, num_sms, another Call, and a "
                             "workspace's address and size");
    const Call &call = asCall(objects[0]);
    std::vector<gemmc_argument> joined;
    std::span<const gemmc_argument> arguments =
        join(call, count > 2 ? objects[2] : Py_None, joined);
    gemmc_launch_options options{sizeof(options)};
    if (count == 5) {
      options.workspace = reinterpret_cast<void *>(toInteger(objects[3]));
      options.workspace_bytes = toInteger(objects[4]);
    }
    options.sm_limit = count > 1 ? readSmLimit(objects[1]) : 0;
    if (call.device() != GEMMC_HOST) {
      options.stream = call.currentStream();
    } else if (Reference emulation = invoke(hooks.emulation); emulation.get() != Py_None) {
      if (!PyArg_ParseTuple(emulation.get(), "iK", &options.emulator_sms, &options.emulator_seed))
        throw PythonError();
    }
    callRuntime(gemmc_launch, Box<Kernel>::open(self).get(), arguments.data(), arguments.size(),
                &options);
    return share(Py_None);
  });
}

PyObject *load(PyObject *self, PyObject *device) {
  return entryPoint([&] {
    callRuntime(gemmc_kernel_load, Box<Kernel>::open(self).get(), toInt32(device));
    return share(Py_None);
  });
}

PyObject *retype(PyObject *, PyObject *const *objects, Py_ssize_t count) {
  return entryPoint([&] {
    if (count != 2)
      raise(PyExc_TypeError, "retype takes two Calls");
    return Box<Call>::make(Call(asCall(objects[0]), asCall(objects[1])));
  });
}

PyObject *key(PyObject *self, void *) { return Box<Call>::open(self).key().release(); }

PyObject *describe(PyObject *self, void *) {
  return entryPoint([&] { return Box<Call>::open(self).describe(); });
}

PyObject *hasDLPack(PyObject *self, void *) {
  return PyBool_FromLong(Box<Call>::open(self).hasDLPack());
}

PyObject *hasReadOnly(PyObject *self, void *) {
  return PyBool_FromLong(Box<Call>::open(self).hasReadOnly());
}

using ScratchBox = Box<std::unique_ptr<Scratch>>;

PyObject *allocate(PyObject *, PyObject *objects) {
  return entryPoint([&] {
    int32_t device = 0;
    unsigned long long bytes = 0, stream = 0;
    PyObject *streamOwner = nullptr;
    if (!PyArg_ParseTuple(objects, "iKKO", &device, &bytes, &stream, &streamOwner))
      throw PythonError();
    return ScratchBox::make(std::make_unique<Scratch>(
        device, bytes, reinterpret_cast<void *>(stream), share(streamOwner)));
  });
}

PyObject *address(PyObject *self, void *) {
  return PyLong_FromUnsignedLongLong(ScratchBox::open(self)->address());
}

template <bool asMatrices> PyObject *bind(PyObject *, PyObject *const *objects, Py_ssize_t count) {
  return entryPoint(
      [&] { return Box<Call>::make(Call({objects, static_cast<size_t>(count)}, asMatrices)); });
}

PyObject *createKernel(PyObject *, PyObject *objects) {
  return entryPoint([&] {
    const char *plan = nullptr, *ptx = nullptr, *cubin = nullptr;
    Py_ssize_t cubinBytes = 0;
    if (!PyArg_ParseTuple(objects, "ssz#", &plan, &ptx, &cubin, &cubinBytes))
      throw PythonError();
    gemmc_kernel *kernel = nullptr;
    callRuntime(gemmc_kernel_create, plan, ptx, cubin, cubinBytes, &kernel);
    return Box<Kernel>::make(Kernel(kernel));
  });
}

PyObject *deviceCount(PyObject *, PyObject *) {
  return entryPoint([&] {
    int32_t count = 0;
    callRuntime(gemmc_device_count, &count);
    return own(PyLong_FromLong(count));
  });
}

PyObject *queryDevice(PyObject *, PyObject *device) {
  return entryPoint([&] {
    gemmc_device_info info{};
    callRuntime(gemmc_device_query, toInt32(device), &info);
    const runtime::CudaDevice::Rates &rates = runtime::CudaDevice::get(toInt32(device)).rates;
    return own(Py_BuildValue("siiiLi", info.name, info.sm_count, info.shared_memory,
                             rates.clockKilohertz,
                             static_cast<long long>(rates.memoryBytesPerSecond), rates.l2Bytes));
  });
}

PyObject *install(PyObject *, PyObject *objects) {
  if (!PyArg_ParseTuple(objects, "OOOOOO", &hooks.argumentType, &hooks.errors, &hooks.emulation,
                        &hooks.readerFor, &hooks.dtypeName, &hooks.currentStream))
    return nullptr;
  // The tuple keeps them all alive.
  Py_INCREF(objects);
  return share(Py_None).release();
}

template <typename Function> PyMethodDef fastMethod(const char *name, Function function) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
          METH_FASTCALL};
}

Reference createModule() {
  static PyMethodDef functions[] = {fastMethod("bind", bind<false>),
                                    fastMethod("bind_matrices", bind<true>),
                                    fastMethod("retype", retype),
                                    {"allocate", allocate, METH_VARARGS},
                                    {"create_kernel", createKernel, METH_VARARGS},
                                    {"device_count", deviceCount, METH_NOARGS},
                                    {"query_device", queryDevice, METH_O},
                                    {"install", install, METH_VARARGS},
                                    {}};
  static PyMethodDef kernelMethods[] = {fastMethod("launch", launch),
                                        fastMethod("workspace_bytes", workspaceBytes),
                                        {"load", load, METH_O},
                                        {}};
  static PyGetSetDef callProperties[] = {{"key", key},
                                         {"arguments", describe},
                                         {"has_dlpack", hasDLPack},
                                         {"has_read_only", hasReadOnly},
                                         {}};
  static PyGetSetDef scratchProperties[] = {{"address", address}, {}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "gemmc._native", nullptr, -1, functions};

  Reference module = own(PyModule_Create(&definition));
  Box<Call>::define(module.get(), "gemmc._native.Call", {Py_tp_getset, callProperties});
  Box<Kernel>::define(module.get(), "gemmc._native.Kernel", {Py_tp_methods, kernelMethods});
  ScratchBox::define(module.get(), "gemmc._native.Scratch", {Py_tp_getset, scratchProperties});
  return module;
}

} // namespace
} // namespace gemmc::python

PyMODINIT_FUNC PyInit__native() { return gemmc::python::entryPoint(gemmc::python::createModule); }
