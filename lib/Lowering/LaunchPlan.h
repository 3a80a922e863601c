// The kernel's side of the contract with the runtime: its parameters, and the JSON that describes
// them.
#pragma once

#include "dialects/Pipe/Pipe.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "llvm/Support/JSON.h"

namespace gemmc {

class LaunchPlan {
public:
  LaunchPlan(func::FuncOp kernel, LLVM::LLVMFuncOp entry) : kernel(kernel), entry(entry) {}

  // Each becomes a parameter of the entry when it is first asked for.
  Value getScalar(Value argument);
  Value getAddress(Value view);
  Value getSize(Value view, int64_t dim);
  Value getStride(Value view, int64_t dim);
  Value getTensorMap(pipe::TensorMapOp map);

  /// Each returns its number in the timeline.
  int64_t addTimelineLane(StringRef name);
  int64_t addTimelineEvent(StringRef name, Location loc);

  /// Gives the entry its signature, and returns the plan's text.
  FailureOr<std::string> finish(int64_t threads, int64_t sharedMemory);

private:
  Value getParameter(Type type, llvm::json::Object description, DictionaryAttr attributes = {});
  void guardView(Value view, const llvm::json::Value &hasNoWork);

  func::FuncOp kernel;
  LLVM::LLVMFuncOp entry;
  llvm::json::Array parameters, guards, lanes, events;
  SmallVector<DictionaryAttr> parameterAttributes;
};

} // namespace gemmc
