// Turns a plan and its arguments into grids and parameter bytes, the same way for every device.
#include "gemmc/Runtime/Arguments.h"
#include "gemmc/Runtime/Failure.h"
#include "gemmc/Runtime/Queue.h"

#include <algorithm>
#include <cstring>
#include <limits>

namespace gemmc::runtime {
namespace {

constexpr int64_t minI32 = std::numeric_limits<int32_t>::min();
constexpr int64_t maxI32 = std::numeric_limits<int32_t>::max();
constexpr int64_t minI64 = std::numeric_limits<int64_t>::min();
constexpr int64_t maxI64 = std::numeric_limits<int64_t>::max();

// What cuTensorMapEncodeTiled accepts.
constexpr int64_t maxMapSize = int64_t{1} << 32;
constexpr int64_t maxMapStride = (int64_t{1} << 40) - 1;
constexpr uint64_t mapAlignment = 16;

template <typename T> void store(std::byte *slot, T value) {
  std::memcpy(slot, &value, sizeof(value));
}

int64_t valueIn(const Plan &plan, const Bindings &bindings, const Expression &expression,
                const char *what, int64_t least, int64_t most) {
  std::optional<int64_t> value = evaluate(expression, bindings);
  if (!value)
    refuse(what, " of `", plan.name, "` overflows or divides by zero",
           describeInputs(plan, bindings.arguments, expression));
  if (*value < least || *value > most)
    refuse(what, " of `", plan.name, "` would be ", *value, ", outside its range of ", least,
           " to ", most, describeInputs(plan, bindings.arguments, expression));
  return *value;
}

/// At least one byte, and so few that all of a plan's can be added up.
uint64_t sizeOf(const Workspace &workspace, const Plan &plan, const Bindings &bindings) {
  return std::max<int64_t>(
      1, valueIn(plan, bindings, workspace.bytes, "a workspace's size", 0, maxI64 / maxWorkspaces));
}

uint64_t alignUp(uint64_t bytes) { return (bytes + workspaceAlignment - 1) & -workspaceAlignment; }

class Call {
public:
  Call(const Plan &plan, std::span<const gemmc_argument> arguments,
       const gemmc_launch_options &options, Queue &queue)
      : plan(plan), options(options), queue(queue), bindings{arguments},
        smLimit(options.sm_limit < queue.smCount() ? options.sm_limit : 0) {}

  void run() {
    std::array<uint32_t, maxLaunches> grids;
    bool anyWork = false;
    for (size_t i = 0; i < plan.launches.size(); ++i) {
      grids[i] = gridOf(i);
      anyWork |= grids[i] != 0;
    }
    if (!anyWork)
      return;

    std::array<uint64_t, maxWorkspaces> workspaces;
    for (size_t i = 0; i < plan.workspaces.size(); ++i)
      workspaces[i] = place(plan.workspaces[i]);
    bindings.workspaces = workspaces;

    alignas(tensorMapBytes) std::array<std::byte, maxParameterBytes> parameters;
    for (size_t i = 0; i < plan.launches.size(); ++i) {
      if (!grids[i])
        continue;
      bindings.residentClusters = residentClusters(i);
      for (const Parameter &parameter : plan.launches[i].parameters)
        fill(parameter, &parameters[parameter.offset]);
    }
    for (size_t i = 0; i < plan.launches.size(); ++i)
      if (grids[i])
        queue.launch(i, grids[i], parameters.data());
  }

private:
  int64_t valueOf(const Expression &expression, const char *what, int64_t least,
                  int64_t most) const {
    return valueIn(plan, bindings, expression, what, least, most);
  }

  uint64_t place(const Workspace &workspace) {
    uint64_t bytes = sizeOf(workspace, plan, bindings);
    if (!options.workspace || workspace.zeroed)
      return queue.allocate(bytes, workspace.zeroed);
    auto base = reinterpret_cast<uintptr_t>(options.workspace);
    uint64_t offset = alignUp(base + borrowedBytes) - base;
    borrowedBytes = offset + bytes;
    if (borrowedBytes > options.workspace_bytes)
      refuse("`options.workspace` has ", options.workspace_bytes, " bytes, but this call of `",
             plan.name, "` needs ", measureWorkspaces(plan, bindings.arguments));
    queue.borrow(static_cast<std::byte *>(options.workspace) + offset, bytes);
    return base + offset;
  }

  std::string inputsOf(const Expression &expression) const {
    return describeInputs(plan, bindings.arguments, expression);
  }

  int64_t residentClusters(size_t launch) const {
    const LaunchSpec &spec = plan.launches[launch];
    // The hardware spreads CTAs over idle SMs, so a limit on SMs is a limit on CTAs.
    int64_t ctas = smLimit ? smLimit : queue.smCount() * spec.ctasPerSm;
    return std::max<int64_t>(1, std::min(ctas / spec.cluster, queue.clusterCapacity(launch)));
  }

  uint32_t gridOf(size_t launch) {
    const LaunchSpec &spec = plan.launches[launch];
    bindings.residentClusters = residentClusters(launch);
    auto grid = static_cast<uint32_t>(valueOf(spec.grid, "the grid", 0, maxI32));
    if (grid % spec.cluster)
      fail(GEMMC_ERROR_KERNEL, "bad launch plan: a grid of ", grid,
           " is not a whole number of clusters of ", spec.cluster);
    if (grid && spec.persistent && smLimit && smLimit < spec.cluster)
      refuse("the limit on SMs (`num_sms`) is ", smLimit, ", but `", plan.name,
             "` runs in clusters of ", spec.cluster);
    return grid;
  }

  void fill(const Parameter &parameter, std::byte *slot) {
    switch (parameter.kind) {
    case Parameter::Kind::I32:
      return store(slot, static_cast<int32_t>(
                             valueOf(parameter.value, "a 32-bit parameter", minI32, maxI32)));
    case Parameter::Kind::I64:
      return store(slot, valueOf(parameter.value, "a parameter", minI64, maxI64));
    case Parameter::Kind::F32: {
      const gemmc_argument &scalar = bindings.arguments[parameter.argument];
      return store(slot, scalar.kind == GEMMC_REAL ? static_cast<float>(scalar.real)
                                                   : static_cast<float>(scalar.integer));
    }
    case Parameter::Kind::TensorMap:
      if (std::optional<std::string> error = queue.encode(tensorMapOf(parameter), slot))
        refuse("TMA cannot take an operand of `", plan.name, "`: ", *error,
               inputsOf(parameter.value));
    }
  }

  TensorMap tensorMapOf(const Parameter &parameter) {
    const TensorMapRecipe &recipe = parameter.tensorMap;
    TensorMap map{recipe};
    bool empty = false;
    for (size_t d = 0; d < recipe.sizes.size(); ++d) {
      map.sizes[d] = valueOf(recipe.sizes[d], "a tensor map's size", 0, maxMapSize);
      empty |= map.sizes[d] == 0;
    }
    map.strides.fill(mapAlignment);
    if (empty) {
      // TMA has no empty tensors. One private zero reads the same, and absorbs any store.
      map.sizes.fill(1);
      map.address = queue.allocate(mapAlignment, /*zeroed=*/true);
      return map;
    }
    map.address = valueOf(parameter.value, "a tensor map's address", 0, maxI64);
    for (size_t d = 0; d < recipe.strides.size(); ++d) {
      // Frameworks leave any stride on a dimension of size 1, where it is never used.
      uint64_t rowBytes =
          d ? map.strides[d - 1] * map.sizes[d] : map.sizes[0] * recipe.elementBytes;
      if (map.sizes[d + 1] == 1)
        map.strides[d] =
            std::min<uint64_t>(rowBytes + mapAlignment - 1, maxMapStride) & -mapAlignment;
      else
        map.strides[d] = valueOf(recipe.strides[d], "a tensor map's stride", 0, maxMapStride);
    }
    return map;
  }

  const Plan &plan;
  const gemmc_launch_options &options;
  Queue &queue;
  Bindings bindings;
  /// 0 if the call may use every SM.
  int64_t smLimit;
  uint64_t borrowedBytes = 0;
};

} // namespace

void runPlan(const Plan &plan, std::span<const gemmc_argument> arguments,
             const gemmc_launch_options &options, Queue &queue) {
  Call(plan, arguments, options, queue).run();
}

uint64_t measureWorkspaces(const Plan &plan, std::span<const gemmc_argument> arguments) {
  uint64_t bytes = 0;
  for (const Workspace &workspace : plan.workspaces)
    bytes += workspace.zeroed ? 0 : alignUp(sizeOf(workspace, plan, {arguments}));
  // The caller's memory may start anywhere.
  return bytes ? bytes + workspaceAlignment : 0;
}

} // namespace gemmc::runtime
