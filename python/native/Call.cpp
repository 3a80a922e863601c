// The tables here are guarded by the interpreter's lock, and are never emptied.
#include "Call.h"

#include "DLPack.h"
#include "Hooks.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <string>
#include <unordered_map>

namespace gemmc::python {
namespace {

constexpr uintptr_t keyedAlignment = 16;

/// How to read the values of one Python type.
struct Reader {
  enum class Method : uint8_t { Torch, Described, DLPack, Int, Float, Other };

  Method method = Method::Other;
  /// For `Torch` it gives the current stream; for `Described` and `DLPack` it reads the value.
  PyObject *function = nullptr;
  /// PyTorch's C entry point, where it has one.
  decltype(dlpack::ExchangeApi::borrow) borrow = nullptr;
};

Reader makeReader(PyObject *type) {
  using Method = Reader::Method;
  Reference answer = invoke(hooks.readerFor, type);
  const char *name = nullptr;
  Reader reader;
  if (!PyArg_ParseTuple(answer.get(), "sO", &name, &reader.function))
    throw PythonError();
  for (auto [spelling, method] : {std::pair{"torch", Method::Torch},
                                  {"view", Method::Described},
                                  {"dlpack", Method::DLPack},
                                  {"int", Method::Int},
                                  {"float", Method::Float}})
    if (std::string_view(name) == spelling)
      reader.method = method;
  if (reader.method == Method::Torch) {
    PyObject *capsule = nullptr;
    if (!PyArg_ParseTuple(reader.function, "OO", &capsule, &reader.function))
      throw PythonError();
    constexpr const char *capsuleName = "dlpack_exchange_api";
    if (PyCapsule_IsValid(capsule, capsuleName)) {
      auto *api = static_cast<dlpack::ExchangeApi *>(PyCapsule_GetPointer(capsule, capsuleName));
      if (api->major == dlpack::majorVersion)
        reader.borrow = api->borrow;
    }
  }
  Py_INCREF(reader.function);
  return reader;
}

const Reader &readerOf(PyObject *object) {
  static std::unordered_map<PyObject *, Reader> readers;
  auto *type = reinterpret_cast<PyObject *>(Py_TYPE(object));
  if (auto found = readers.find(type); found != readers.end())
    return found->second;
  Reader reader = makeReader(type);
  // Kept alive, or another type could take its address.
  Py_INCREF(type);
  return readers.emplace(type, reader).first->second;
}

/// Equal names get the same pointer, which then stands for the dtype in keys.
const char *intern(std::string_view name) {
  static std::set<std::string> names;
  return names.emplace(name).first->c_str();
}

std::string spell(const dlpack::Tensor &tensor) {
  using Code = dlpack::TypeCode;
  std::string bits = std::to_string(tensor.bits);
  switch (tensor.code) {
  case Code::Int:
    return (tensor.bits == 16 ? "int" : "i") + bits;
  case Code::UInt:
    return (tensor.bits == 8 ? "u" : "uint") + bits;
  case Code::Float:
    return (tensor.bits > 32 ? "float" : "f") + bits;
  case Code::BFloat:
    return "bf" + bits;
  case Code::Complex:
    return "complex" + bits;
  case Code::Bool:
    return "bool";
  case Code::E4M3:
    return "e4m3";
  case Code::E5M2:
    return "e5m2";
  case Code::E8M0:
    return "e8m0";
  }
  return "a " + bits + "-bit type with DLPack code " +
         std::to_string(static_cast<int>(tensor.code));
}

const char *dtypeOf(const dlpack::Tensor &tensor) {
  static std::unordered_map<uint32_t, const char *> names;
  uint32_t id = static_cast<uint32_t>(tensor.code) << 24 | tensor.bits << 16 | tensor.lanes;
  const char *&name = names[id];
  if (!name)
    name = intern(spell(tensor) + (tensor.lanes == 1 ? "" : "x" + std::to_string(tensor.lanes)));
  return name;
}

const char *dtypeOf(PyObject *torchDtype) {
  static std::unordered_map<PyObject *, const char *> names;
  if (auto found = names.find(torchDtype); found != names.end())
    return found->second;
  const char *name = intern(toText(invoke(hooks.dtypeName, torchDtype).get()));
  Py_INCREF(torchDtype);
  return names[torchDtype] = name;
}

PyObject *identifier(const char *name) { return own(PyUnicode_InternFromString(name)).release(); }

Reference callMethod(PyObject *object, PyObject *name) {
  return own(PyObject_CallMethodObjArgs(object, name, nullptr));
}

bool isTrue(PyObject *object, PyObject *attribute) {
  return own(PyObject_GetAttr(object, attribute)).get() == Py_True;
}

/// The imaginary part of a conjugate is a view whose memory holds the opposite values.
void refuseNegatedView(PyObject *tensor, const char *dtype) {
  static PyObject *const isNeg = identifier("is_neg");
  if (dtype[0] == 'f' && callMethod(tensor, isNeg).get() == Py_True)
    raise(PyExc_ValueError, "it is negated lazily; call resolve_neg() first");
}

/// Turns the pending exception into words, which are reported once the argument's name is known.
Reference explainFailure(PyObject *object) {
  if (!PyErr_ExceptionMatches(PyExc_Exception) || PyErr_ExceptionMatches(PyExc_MemoryError))
    throw PythonError();
  PyObject *type = nullptr, *error = nullptr, *traceback = nullptr;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  Reference owners[] = {Reference(type), Reference(error), Reference(traceback)};
  Reference message = own(PyObject_Str(error));
  // PyTorch appends its C++ stack.
  std::string_view text = toText(message.get());
  std::string firstLine(text.substr(0, text.find('\n')));
  return own(
      PyUnicode_FromFormat("a %R that cannot be used: %s", Py_TYPE(object), firstLine.c_str()));
}

Reference toTuple(const int64_t *values, int32_t count) {
  Reference tuple = own(PyTuple_New(count));
  for (int32_t i = 0; i < count; ++i)
    PyTuple_SetItem(tuple.get(), i, own(PyLong_FromLongLong(values[i])).release());
  return tuple;
}

} // namespace

Call::Call(std::span<PyObject *const> objects, bool asMatrices)
    : streamGetter(hooks.currentStream), asMatrices(asMatrices) {
  constexpr size_t usualExtents = 6;
  values.reserve(objects.size());
  arguments.reserve(objects.size());
  extents.reserve(objects.size() * usualExtents);
  readAll(objects);
  if (managedDevice != GEMMC_HOST)
    moveManagedMemory(objects);
  finish();
}

Call::Call(const Call &source, const Call &layout)
    : arguments(layout.arguments), extents(layout.extents), streamGetter(source.streamGetter),
      dlpackIsUsed(source.dlpackIsUsed), asMatrices(false) {
  std::span<const gemmc_argument> given = source.launchArguments();
  if (given.size() != arguments.size() || layout.values.size() != arguments.size())
    raise(PyExc_ValueError, "the layout must have one tensor for each argument");
  values.reserve(arguments.size());
  for (const Value &value : source.values) {
    if (value.kind == Kind::None)
      continue;
    size_t i = values.size();
    values.push_back({Kind::Tensor, share(value.owner.get()), layout.values[i].firstExtent});
    arguments[i].data = given[i].data;
  }
  finish();
}

void Call::finish() {
  gemmc_argument *argument = arguments.data();
  for (const Value &value : values) {
    if (value.kind == Kind::None)
      continue;
    argument->sizes = extents.data() + value.firstExtent;
    argument->strides = argument->sizes + argument->rank;
    ++argument;
  }
  makeKey();
}

/// Managed memory belongs to no one GPU. It was exported for the current one, and is exported again
/// if other tensors put the call on another, as its framework must be told the right stream.
void Call::moveManagedMemory(std::span<PyObject *const> objects) {
  auto other = std::ranges::find_if(arguments, [&](const gemmc_argument &argument) {
    return argument.kind == GEMMC_TENSOR && argument.dtype && argument.device != GEMMC_HOST &&
           argument.device != managedDevice;
  });
  if (other == arguments.end())
    return;
  managedDevice = other->device;
  values.clear();
  arguments.clear();
  extents.clear();
  readAll(objects);
}

void Call::readAll(std::span<PyObject *const> objects) {
  for (PyObject *object : objects) {
    Value &value = values.emplace_back(Value{Kind::None, nullptr, extents.size()});
    if (object == Py_None)
      continue;
    gemmc_argument &argument = arguments.emplace_back();
    try {
      read(object, value, argument);
      if (asMatrices && argument.rank > 2)
        mergeLeadingDimensions(argument);
    } catch (const PythonError &) {
      value.kind = Kind::Other;
      value.owner = explainFailure(object);
      argument = {};
    }
  }
}

void Call::read(PyObject *object, Value &value, gemmc_argument &argument) {
  const Reader &reader = readerOf(object);
  value.kind = Kind::Tensor;
  value.owner = share(object);
  switch (reader.method) {
  case Reader::Method::Torch:
    streamGetter = reader.function;
    if (dlpack::Tensor tensor{}; !reader.borrow)
      readTorchAttributes(object, argument);
    else if (reader.borrow(object, &tensor) == 0)
      readDLPack(tensor, argument);
    else
      throw PythonError();
    return refuseNegatedView(object, argument.dtype);
  case Reader::Method::Described:
    return readDescription(invoke(reader.function, object).get(), argument);
  case Reader::Method::DLPack: {
    dlpackIsUsed = true;
    value.owner = own(PyObject_CallFunction(reader.function, "Oi", object, managedDevice));
    PyObject *capsule = nullptr;
    if (!PyArg_ParseTuple(value.owner.get(), "Oi", &capsule, &managedDevice))
      throw PythonError();
    return readCapsule(capsule, argument);
  }
  case Reader::Method::Int: {
    static const char *const i32 = intern("i32");
    value.kind = Kind::Int;
    argument = {GEMMC_INTEGER, GEMMC_HOST, i32};
    argument.integer = toInteger(object);
    return;
  }
  case Reader::Method::Float: {
    static const char *const f32 = intern("f32");
    value.kind = Kind::Float;
    argument = {GEMMC_REAL, GEMMC_HOST, f32};
    argument.real = PyFloat_AsDouble(object);
    if (argument.real == -1 && PyErr_Occurred())
      throw PythonError();
    return;
  }
  case Reader::Method::Other:
    value.kind = Kind::Other;
    value.owner = own(PyUnicode_FromFormat("a %R", Py_TYPE(object)));
  }
}

void Call::readDLPack(const dlpack::Tensor &tensor, gemmc_argument &argument) {
  if (tensor.deviceType == dlpack::cuda)
    argument.device = tensor.deviceId;
  else if (tensor.deviceType == dlpack::managed)
    argument.device = managedDevice == GEMMC_HOST ? tensor.deviceId : managedDevice;
  else if (tensor.deviceType == dlpack::cpu || tensor.deviceType == dlpack::pinnedHost)
    argument.device = GEMMC_HOST;
  else
    raise(PyExc_ValueError, "it is on neither the CPU nor a CUDA device");
  argument.dtype = dtypeOf(tensor);
  argument.data =
      reinterpret_cast<void *>(reinterpret_cast<uintptr_t>(tensor.data) + tensor.byteOffset);
  argument.rank = tensor.rank;
  extents.insert(extents.end(), tensor.sizes, tensor.sizes + tensor.rank);
  if (tensor.strides) {
    extents.insert(extents.end(), tensor.strides, tensor.strides + tensor.rank);
    return;
  }
  extents.resize(extents.size() + tensor.rank);
  auto slot = extents.rbegin();
  for (int64_t d = tensor.rank - 1, stride = 1; d >= 0; stride *= tensor.sizes[d--])
    *slot++ = stride;
}

/// The capsule stays unconsumed, so releasing it runs the producer's deleter.
void Call::readCapsule(PyObject *capsule, gemmc_argument &argument) {
  if (PyCapsule_IsValid(capsule, "dltensor"))
    return readDLPack(*static_cast<dlpack::Tensor *>(PyCapsule_GetPointer(capsule, "dltensor")),
                      argument);
  auto *exported =
      static_cast<dlpack::VersionedTensor *>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
  if (!exported)
    throw PythonError();
  if (exported->major != dlpack::majorVersion)
    raise(PyExc_ValueError, "it speaks DLPack %u, not 1", exported->major);
  readDLPack(exported->tensor, argument);
  argument.read_only = (exported->flags & dlpack::readOnlyFlag) != 0;
}

void Call::readTorchAttributes(PyObject *tensor, gemmc_argument &argument) {
  static PyObject *const getDevice = identifier("get_device"),
                         *const isCuda = identifier("is_cuda"), *const isCpu = identifier("is_cpu"),
                         *const dtype = identifier("dtype"),
                         *const dataPtr = identifier("data_ptr"),
                         *const shape = identifier("shape"), *const stride = identifier("stride");
  if (isTrue(tensor, isCuda))
    argument.device = static_cast<int32_t>(toInteger(callMethod(tensor, getDevice).get()));
  else if (isTrue(tensor, isCpu))
    argument.device = GEMMC_HOST;
  else
    raise(PyExc_ValueError, "it is on neither the CPU nor a CUDA device");
  argument.dtype = dtypeOf(own(PyObject_GetAttr(tensor, dtype)).get());
  argument.data = reinterpret_cast<void *>(toInteger(callMethod(tensor, dataPtr).get()));
  readExtents(own(PyObject_GetAttr(tensor, shape)).get(), callMethod(tensor, stride).get(),
              argument);
}

void Call::readDescription(PyObject *description, gemmc_argument &argument) {
  PyObject *address = nullptr, *dtype = nullptr, *sizes = nullptr, *strides = nullptr;
  argument.device = GEMMC_HOST;
  if (!PyArg_ParseTuple(description, "OOOOp|i", &address, &dtype, &sizes, &strides,
                        &argument.read_only, &argument.device))
    throw PythonError();
  argument.dtype = intern(toText(dtype));
  argument.data = reinterpret_cast<void *>(toInteger(address));
  readExtents(sizes, strides, argument);
}

void Call::readExtents(PyObject *sizes, PyObject *strides, gemmc_argument &argument) {
  Py_ssize_t rank = PyTuple_Size(sizes);
  if (rank < 0 || rank != PyTuple_Size(strides))
    raise(PyExc_ValueError, "its shape and strides are not tuples of one length");
  argument.rank = static_cast<int32_t>(rank);
  for (PyObject *tuple : {sizes, strides})
    for (Py_ssize_t d = 0; d < rank; ++d)
      extents.push_back(toInteger(PyTuple_GetItem(tuple, d)));
}

/// `argument` was read last, so its sizes and strides are the end of `extents`.
void Call::mergeLeadingDimensions(gemmc_argument &argument) {
  size_t rank = argument.rank, first = extents.size() - 2 * rank;
  const int64_t *sizes = &extents[first], *strides = sizes + rank;
  int64_t columns = sizes[rank - 1], step = strides[rank - 1], rows = 1, pitch = columns * step;
  for (size_t d = rank - 1; d-- > 0;) {
    if (sizes[d] == 1)
      continue;
    if (rows == 1)
      pitch = strides[d];
    else if (strides[d] != rows * pitch)
      return;
    rows *= sizes[d];
  }
  extents.resize(first);
  extents.insert(extents.end(), {rows, columns, pitch, step});
  argument.rank = 2;
}

void Call::makeKey() {
  struct Header {
    const char *dtype;
    int32_t device;
    int16_t rank;
    Kind kind;
    uint8_t misalignment;
  };
  static_assert(std::has_unique_object_representations_v<Header>, "padding would enter the key");

  size_t extentBytes = extents.size() * sizeof(int64_t);
  keyBytes = own(PyBytes_FromStringAndSize(
      nullptr, static_cast<Py_ssize_t>(values.size() * sizeof(Header) + extentBytes)));
  char *next = PyBytes_AsString(keyBytes.get());
  const gemmc_argument *argument = arguments.data();
  for (const Value &value : values) {
    Header header{.kind = value.kind};
    if (value.kind != Kind::None) {
      header = {argument->dtype, argument->device, static_cast<int16_t>(argument->rank), value.kind,
                static_cast<uint8_t>(reinterpret_cast<uintptr_t>(argument->data) % keyedAlignment)};
      ++argument;
    }
    std::memcpy(next, &header, sizeof(header));
    next += sizeof(header);
  }
  if (extentBytes)
    std::memcpy(next, extents.data(), extentBytes);
}

std::span<const gemmc_argument> Call::launchArguments() const {
  for (size_t i = 0; i < values.size(); ++i)
    if (values[i].kind == Kind::Other)
      raise(errorFor(GEMMC_ERROR_ARGUMENT), "argument %zu must be a tensor or a number, but is %U",
            i + 1, values[i].owner.get());
  return arguments;
}

int32_t Call::device() const {
  for (const gemmc_argument &argument : arguments)
    if (argument.kind == GEMMC_TENSOR)
      return argument.device;
  return GEMMC_HOST;
}

void *Call::currentStream() const {
  Reference stream = invoke(streamGetter, own(PyLong_FromLong(device())).get());
  return reinterpret_cast<void *>(toInteger(stream.get()));
}

bool Call::hasReadOnly() const {
  return std::ranges::any_of(arguments, &gemmc_argument::read_only);
}

Reference Call::describe() const {
  static constexpr const char *kindNames[] = {"tensor", "int", "float", "none", "other"};
  static constexpr gemmc_argument none{.device = GEMMC_HOST, .dtype = ""};
  Reference result = own(PyTuple_New(std::ssize(values)));
  const gemmc_argument *next = arguments.data();
  Py_ssize_t position = 0;
  for (const Value &value : values) {
    const gemmc_argument &argument = value.kind == Kind::None ? none : *next++;
    bool other = value.kind == Kind::Other;
    Reference described = own(PyObject_CallFunction(
        hooks.argumentType, "ssOOLi", kindNames[static_cast<int>(value.kind)],
        other ? toText(value.owner.get()).data() : argument.dtype,
        toTuple(argument.sizes, argument.rank).get(),
        toTuple(argument.strides, argument.rank).get(), reinterpret_cast<long long>(argument.data),
        other ? GEMMC_HOST : argument.device));
    PyTuple_SetItem(result.get(), position++, described.release());
  }
  return result;
}

} // namespace gemmc::python
