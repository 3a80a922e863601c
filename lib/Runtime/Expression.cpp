#include "gemmc/Runtime/Expression.h"

#include <algorithm>
#include <limits>

namespace gemmc::runtime {
namespace {

using Op = Expression::Op;

struct Evaluator {
  const Bindings &bindings;
  bool failed = false;

  int64_t evaluate(const Expression &node) {
    switch (node.op) {
    case Op::Constant:
      return node.value;
    case Op::Size:
      return bindings.arguments[node.index].sizes[node.value];
    case Op::Stride:
      return bindings.arguments[node.index].strides[node.value];
    case Op::Address:
      return reinterpret_cast<intptr_t>(bindings.arguments[node.index].data);
    case Op::Scalar:
      return bindings.arguments[node.index].integer;
    case Op::Workspace:
      return static_cast<int64_t>(bindings.workspaces[node.index]);
    case Op::ResidentClusters:
      return bindings.residentClusters;
    case Op::And:
      return evaluate(node.operands[0]) && evaluate(node.operands[1]);
    case Op::Or:
      return evaluate(node.operands[0]) || evaluate(node.operands[1]);
    case Op::Select:
      return evaluate(node.operands[evaluate(node.operands[0]) ? 1 : 2]);
    default:
      return apply(node.op, evaluate(node.operands[0]), evaluate(node.operands[1]));
    }
  }

  int64_t apply(Op op, int64_t x, int64_t y) {
    int64_t result = 0;
    switch (op) {
    case Op::Add:
      failed |= __builtin_add_overflow(x, y, &result);
      return result;
    case Op::Subtract:
      failed |= __builtin_sub_overflow(x, y, &result);
      return result;
    case Op::Multiply:
      failed |= __builtin_mul_overflow(x, y, &result);
      return result;
    case Op::Min:
      return std::min(x, y);
    case Op::Max:
      return std::max(x, y);
    case Op::Equal:
      return x == y;
    case Op::NotEqual:
      return x != y;
    case Op::Less:
      return x < y;
    case Op::LessEqual:
      return x <= y;
    default:
      return divide(op, x, y);
    }
  }

  int64_t divide(Op op, int64_t x, int64_t y) {
    if (y == 0 || (y == -1 && x == std::numeric_limits<int64_t>::min())) {
      failed = true;
      return 0;
    }
    int64_t quotient = x / y, remainder = x % y;
    if (op == Op::Remainder)
      return remainder;
    bool negative = (x < 0) != (y < 0);
    if (remainder && op == Op::CeilDivide && !negative)
      return quotient + 1;
    if (remainder && op == Op::FloorDivide && negative)
      return quotient - 1;
    return quotient;
  }
};

} // namespace

std::optional<int64_t> evaluate(const Expression &expression, const Bindings &bindings) {
  Evaluator evaluator{bindings};
  int64_t value = evaluator.evaluate(expression);
  return evaluator.failed ? std::nullopt : std::optional(value);
}

void Expression::collectArguments(std::vector<uint32_t> &arguments) const {
  bool readsArgument = op == Op::Size || op == Op::Stride || op == Op::Address || op == Op::Scalar;
  if (readsArgument && std::find(arguments.begin(), arguments.end(), index) == arguments.end())
    arguments.push_back(index);
  for (const Expression &operand : operands)
    operand.collectArguments(arguments);
}

bool Expression::uses(Op leaf) const {
  return op == leaf || std::any_of(operands.begin(), operands.end(),
                                   [&](const Expression &operand) { return operand.uses(leaf); });
}

} // namespace gemmc::runtime
