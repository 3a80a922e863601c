// A launch plan in memory. docs/launch-plan.md gives the meaning of each field.
#ifndef GEMMC_RUNTIME_PLAN_H
#define GEMMC_RUNTIME_PLAN_H

#include "gemmc/Runtime/Expression.h"

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gemmc::runtime {

// The reader enforces these limits, so that a launch needs no heap.
constexpr size_t maxRank = 16;
constexpr size_t maxWorkspaces = 64;
constexpr size_t maxLaunches = 64;
constexpr size_t maxParameters = 256;
constexpr size_t maxParameterBytes = 16384;

constexpr size_t maxTensorMapRank = 5;
constexpr size_t tensorMapBytes = 128;

struct ArgumentSpec {
  std::string name;
  std::string dtype;
  bool isTensor = false;
  uint32_t elementBytes = 0;
  int32_t rank = 0;
  bool accessed = false;
  bool written = false;
  bool constant = false;
  /// No launch outside this range touches it.
  uint32_t firstLaunch = 0, lastLaunch = maxLaunches - 1;
};

struct Guard {
  std::optional<uint32_t> argument;
  Expression check;
  std::string message;
};

struct Workspace {
  Expression bytes;
  bool zeroed = false;
};

struct TensorMapRecipe {
  uint32_t elementBytes = 0;
  bool addsF32 = false;
  std::vector<Expression> sizes;
  std::vector<Expression> strides;
  std::vector<uint32_t> box;
  uint32_t swizzle = 0;
  uint32_t l2Promotion = 0;
};

struct Parameter {
  enum class Kind : uint8_t { I32, I64, F32, TensorMap };

  Kind kind = Kind::I64;
  /// An integer's value, or a tensor map's address.
  Expression value;
  /// The scalar that an f32 passes.
  uint32_t argument = 0;
  TensorMapRecipe tensorMap;
  /// Its place in one buffer that holds the parameters of all the plan's launches.
  uint32_t offset = 0;
  uint32_t bytes = 0;
};

struct LaunchSpec {
  std::string entry;
  uint32_t threads = 0;
  uint32_t cluster = 1;
  uint32_t ctasPerSm = 1;
  uint32_t sharedMemory = 0;
  bool dependentLaunch = false;
  Expression grid;
  /// Whether the grid follows the number of resident clusters, and so the limit on SMs.
  bool persistent = false;
  std::vector<Parameter> parameters;
};

struct Plan {
  std::string name;
  std::vector<ArgumentSpec> arguments;
  std::vector<Guard> guards;
  std::vector<Workspace> workspaces;
  std::vector<LaunchSpec> launches;
};

/// Fails on anything malformed, so that launches can trust every index in the result.
Plan readPlan(std::string_view json);

} // namespace gemmc::runtime

#endif // GEMMC_RUNTIME_PLAN_H
