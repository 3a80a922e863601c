// The pipe dialect: how a kernel runs.
#pragma once

#include "dialects/Pipe/Layout.h"
#include "dialects/Tile/Tile.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/Support/FormatVariadic.h"

namespace gemmc {
struct Measurements;
} // namespace gemmc

namespace gemmc::pipe {

/// What the command line says about a compilation. Every pass finds it through the dialect, so a
/// pass run alone behaves as it does in the pipeline.
struct CompileOptions {
  std::string target = "h100";
  std::optional<int64_t> maxSharedMemory;
  /// Lets programs past the verifiers, to test that ptxas or the emulator objects too.
  bool skipVerifiers = false;
  /// Receives each choice made, with its reason.
  std::function<void(Location, StringRef)> explain;
  /// From --target-file; null for the built-in ones.
  const Measurements *measurements = nullptr;
};

} // namespace gemmc::pipe

#include "dialects/Pipe/Dialect.h.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/Pipe/Attributes.h.inc"
#define GET_TYPEDEF_CLASSES
#include "dialects/Pipe/Types.h.inc"

namespace gemmc::pipe {
class RingOp;
} // namespace gemmc::pipe

#define GET_OP_CLASSES
#include "dialects/Pipe/Ops.h.inc"

namespace gemmc::pipe {

const CompileOptions &getOptions(Operation *op);

/// Reports a choice under --explain.
template <typename... Args> void explain(Operation *op, const char *format, Args &&...args) {
  if (const auto &sink = getOptions(op).explain)
    sink(op->getLoc(), llvm::formatv(format, std::forward<Args>(args)...).str());
}

/// The layout of a tile or of an MMA in flight; null if it has none.
LayoutAttr getLayoutAttr(Type type);
Layout getLayout(Value value);
/// A tile or in-flight type with this layout and its shape.
Type withLayout(Type type, const Layout &layout);

} // namespace gemmc::pipe
