// GPU memory for the steps of an op whose arrays come with no allocator.
#ifndef GEMMC_PYTHON_NATIVE_SCRATCH_H
#define GEMMC_PYTHON_NATIVE_SCRATCH_H

#include "Reference.h"

namespace gemmc::python {

/// Like a plan's workspaces, it comes from the runtime's pool and is freed in stream order, so it
/// may be dropped as soon as the last kernel that uses it is launched on that stream.
class Scratch {
public:
  /// `streamOwner` is kept alive until the memory is freed.
  Scratch(int32_t ordinal, size_t bytes, void *stream, Reference streamOwner);
  Scratch(const Scratch &) = delete;
  Scratch &operator=(const Scratch &) = delete;
  ~Scratch();

  uint64_t address() const { return start; }

private:
  int32_t ordinal;
  void *stream;
  Reference streamOwner;
  uint64_t start = 0;
};

} // namespace gemmc::python

#endif // GEMMC_PYTHON_NATIVE_SCRATCH_H
