// Reads the arguments of one call from Python objects.
#ifndef GEMMC_PYTHON_NATIVE_CALL_H
#define GEMMC_PYTHON_NATIVE_CALL_H

#include "Reference.h"

#include "gemmc/gemmc.h"

#include <span>
#include <vector>

namespace gemmc::python {

namespace dlpack {
struct Tensor;
} // namespace dlpack

/// Immutable once built, so a launch can read it without the interpreter's lock.
class Call {
public:
  /// With `asMatrices`, a tensor's leading dimensions become one, where its strides allow that.
  explicit Call(std::span<PyObject *const> objects, bool asMatrices = false);
  /// The memory of `source`'s arguments, with the dtypes, sizes and strides of `layout`'s.
  Call(const Call &source, const Call &layout);

  /// The values that are not None. Raises ArgumentError if one could not be read.
  std::span<const gemmc_argument> launchArguments() const;
  /// The device of the first tensor.
  int32_t device() const;
  void *currentStream() const;
  /// Whether a value is known only through DLPack.
  bool hasDLPack() const { return dlpackIsUsed; }
  bool hasReadOnly() const;

  Reference key() const { return share(keyBytes.get()); }
  Reference describe() const;

private:
  enum class Kind : uint8_t { Tensor, Int, Float, None, Other };

  struct Value {
    Kind kind;
    /// The object, or what keeps its memory alive; for `Other`, a string that says what it is.
    Reference owner;
    /// Where its sizes, and then its strides, start in `extents`.
    size_t firstExtent = 0;
  };

  void readAll(std::span<PyObject *const> objects);
  void moveManagedMemory(std::span<PyObject *const> objects);
  void read(PyObject *object, Value &value, gemmc_argument &argument);
  void readDLPack(const dlpack::Tensor &tensor, gemmc_argument &argument);
  void readCapsule(PyObject *capsule, gemmc_argument &argument);
  void readTorchAttributes(PyObject *tensor, gemmc_argument &argument);
  void readDescription(PyObject *description, gemmc_argument &argument);
  void readExtents(PyObject *sizes, PyObject *strides, gemmc_argument &argument);
  void mergeLeadingDimensions(gemmc_argument &argument);
  /// Once `extents` has stopped moving.
  void finish();
  void makeKey();

  std::vector<Value> values;
  /// One for each value that is not None.
  std::vector<gemmc_argument> arguments;
  std::vector<int64_t> extents;
  Reference keyBytes;
  /// Borrowed from the table of readers or the hooks.
  PyObject *streamGetter;
  /// The GPU that managed memory counts as being on, once the call has met any.
  int32_t managedDevice = GEMMC_HOST;
  bool dlpackIsUsed = false;
  bool asMatrices;
};

} // namespace gemmc::python

#endif // GEMMC_PYTHON_NATIVE_CALL_H
