// The kernel's side of the contract with the runtime: its parameters, and the JSON that describes
// them.
#pragma once

#include "dialects/Pipe/Pipe.h"
#include "dialects/Thread/Thread.h"

#include "llvm/Support/JSON.h"

namespace gemmc {

class LaunchPlan {
public:
  LaunchPlan(func::FuncOp kernel, thread::KernelOp entry) : kernel(kernel), entry(entry) {}

  /// Reads the arguments, guards and grid from the pipe kernel, which must still be whole.
  LogicalResult describeKernel();

  // Each becomes a parameter of the entry when it is first asked for.
  Value getScalar(Value argument);
  Value getAddress(Value view);
  Value getSize(Value view, int64_t dim);
  Value getStride(Value view, int64_t dim);
  Value getTensorMap(pipe::TensorMapOp map);

  /// Returns the number of the role's first lane.
  int64_t addTimelineLanes(pipe::RoleOp role);
  /// Returns the event's number.
  int64_t addTimelineEvent(StringRef name, Location loc);

  /// Gives the entry its `thread.plan`, once all its parameters are known.
  LogicalResult attach();

private:
  Value getParameter(Type type, llvm::json::Object description);
  void guardView(Value view, const llvm::json::Value &hasNoWork);

  func::FuncOp kernel;
  thread::KernelOp entry;
  llvm::json::Array parameters, guards, lanes, events;
  llvm::json::Object plan, launch;
  /// Each parameter by its description.
  llvm::StringMap<Value> known;
};

} // namespace gemmc
