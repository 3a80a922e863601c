// The integer expressions of a launch plan.
#ifndef GEMMC_RUNTIME_EXPRESSION_H
#define GEMMC_RUNTIME_EXPRESSION_H

#include "gemmc/gemmc.h"

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace gemmc::runtime {

struct Expression {
  enum class Op : uint8_t {
    Constant,
    Size,
    Stride,
    Address,
    Scalar,
    Workspace,
    ResidentClusters,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    CeilDivide,
    FloorDivide,
    Min,
    Max,
    Equal,
    NotEqual,
    Less,
    LessEqual,
    And,
    Or,
    Select
  };

  Op op = Op::Constant;
  /// The argument or workspace that a leaf reads.
  uint32_t index = 0;
  /// A constant's value, or the dimension of a size or stride.
  int64_t value = 0;
  std::vector<Expression> operands;

  /// Appends the arguments that this reads, unless `arguments` has them.
  void collectArguments(std::vector<uint32_t> &arguments) const;
  bool uses(Op leaf) const;
};

/// What the leaves read. The arguments' kinds and ranks must have been checked.
struct Bindings {
  std::span<const gemmc_argument> arguments;
  std::span<const uint64_t> workspaces;
  int64_t residentClusters = 0;
};

/// Empty on overflow or division by zero. `and`, `or` and `select` skip what they do not need.
std::optional<int64_t> evaluate(const Expression &expression, const Bindings &bindings);

} // namespace gemmc::runtime

#endif // GEMMC_RUNTIME_EXPRESSION_H
