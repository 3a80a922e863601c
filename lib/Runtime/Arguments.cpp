#include "gemmc/Runtime/Arguments.h"

#include "gemmc/Runtime/Failure.h"
#include "gemmc/Runtime/Overlap.h"

namespace gemmc::runtime {
namespace {

using Arguments = std::span<const gemmc_argument>;

/// TMA and vector accesses need no more.
constexpr int64_t usefulAlignment = 16;

View viewOf(const ArgumentSpec &spec, const gemmc_argument &tensor) {
  auto rank = static_cast<size_t>(tensor.rank);
  return {reinterpret_cast<intptr_t>(tensor.data),
          spec.elementBytes,
          {tensor.sizes, rank},
          {tensor.strides, rank}};
}

std::string tuple(std::span<const int64_t> values) {
  std::string text;
  for (int64_t value : values)
    text += concat(text.empty() ? "" : ", ", value);
  return concat("(", text, values.size() == 1 ? ",)" : ")");
}

std::string describe(const ArgumentSpec &spec, const gemmc_argument &argument) {
  if (argument.kind != GEMMC_TENSOR)
    return concat("`", spec.name, "` is ",
                  argument.kind == GEMMC_REAL ? concat(argument.real) : concat(argument.integer));
  View view = viewOf(spec, argument);
  std::string text = concat("`", spec.name, "` has shape ", tuple(view.sizes), " and strides ",
                            tuple(view.strides));
  if (int64_t offset = view.address % usefulAlignment)
    text += concat(", at an address that is ", offset, " modulo ", usefulAlignment);
  return text;
}

std::string place(int32_t device) {
  return device == GEMMC_HOST ? "the CPU" : concat("cuda:", device);
}

void checkScalar(const ArgumentSpec &spec, const gemmc_argument &argument) {
  if (argument.kind != GEMMC_INTEGER && argument.kind != GEMMC_REAL)
    refuse("`", spec.name, "` must be a number, not a tensor");
  if (spec.dtype == "i32" &&
      (argument.kind == GEMMC_REAL || argument.integer != static_cast<int32_t>(argument.integer)))
    refuse("`", spec.name, "` must be a 32-bit integer; ", describe(spec, argument));
}

void checkTensor(const ArgumentSpec &spec, const gemmc_argument &tensor) {
  const std::string &name = spec.name;
  if (tensor.kind != GEMMC_TENSOR)
    refuse("`", name, "` must be a tensor, not a number");
  if (!tensor.dtype || tensor.rank < 0 || (tensor.rank > 0 && !(tensor.sizes && tensor.strides)))
    refuse("`", name, "` needs a dtype, a rank, sizes and strides");
  if (spec.dtype != tensor.dtype)
    refuse("`", name, "` must have dtype ", spec.dtype, ", not ", tensor.dtype);
  if (tensor.rank != spec.rank)
    refuse("`", name, "` must have rank ", spec.rank, "; ", describe(spec, tensor));
  View view = viewOf(spec, tensor);
  for (int64_t size : view.sizes)
    if (size < 0)
      refuse("`", name, "` has a negative size; ", describe(spec, tensor));
  std::optional<ByteRange> range = byteRange(view);
  if (!range)
    refuse("`", name, "` reaches outside the address space; ", describe(spec, tensor));
  if (range->empty() || !spec.accessed)
    return;
  if (!tensor.data)
    refuse("`", name, "` has no data: its address is null");
  if (view.address & (view.elementBytes - 1))
    refuse("`", name, "` must be aligned to its elements; ", describe(spec, tensor));
  if (spec.written && tensor.read_only)
    refuse("`", name, "` is read-only, but the kernel writes it");
  if (spec.written && mayOverlapItself(view))
    refuse("`", name, "` is written, so it must not overlap itself; ", describe(spec, tensor));
}

int32_t commonDevice(const Plan &plan, Arguments arguments) {
  std::optional<size_t> first;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!plan.arguments[i].isTensor)
      continue;
    if (!first)
      first = i;
    if (arguments[i].device != arguments[*first].device)
      refuse("`", plan.arguments[i].name, "` is on ", place(arguments[i].device), ", but `",
             plan.arguments[*first].name, "` is on ", place(arguments[*first].device));
  }
  if (!first)
    refuse("`", plan.name, "` has no tensor to say which device it runs on");
  return arguments[*first].device;
}

void checkGuards(const Plan &plan, Arguments arguments) {
  for (const Guard &guard : plan.guards) {
    std::optional<int64_t> holds = evaluate(guard.check, {arguments});
    if (holds.value_or(0))
      continue;
    refuse(guard.argument ? concat("`", plan.arguments[*guard.argument].name, "` ") : "",
           guard.message, holds ? "" : " (the check overflows or divides by zero)",
           describeInputs(plan, arguments, guard.check, guard.argument));
  }
}

void checkOverlap(const Plan &plan, Arguments arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const ArgumentSpec &output = plan.arguments[i];
    for (size_t j = 0; output.written && j < arguments.size(); ++j) {
      const ArgumentSpec &other = plan.arguments[j];
      // A launch writes only once the launches before it have ended.
      bool isDoneWith = !other.written && other.lastLaunch < output.firstLaunch;
      if (j != i && other.accessed && !isDoneWith &&
          mayOverlap(viewOf(output, arguments[i]), viewOf(other, arguments[j])))
        refuse("`", output.name, "` is written, so it must not overlap `", other.name, "`; ",
               describe(output, arguments[i]), "; ", describe(other, arguments[j]));
    }
  }
}

} // namespace

int32_t checkArguments(const Plan &plan, Arguments arguments) {
  if (arguments.size() != plan.arguments.size()) {
    std::string names;
    for (const ArgumentSpec &spec : plan.arguments)
      names += concat(names.empty() ? "" : ", ", spec.name);
    refuse("`", plan.name, "` takes ", plan.arguments.size(), " arguments (", names, "), not ",
           arguments.size());
  }
  for (size_t i = 0; i < arguments.size(); ++i)
    (plan.arguments[i].isTensor ? checkTensor : checkScalar)(plan.arguments[i], arguments[i]);
  int32_t device = commonDevice(plan, arguments);
  checkGuards(plan, arguments);
  checkOverlap(plan, arguments);
  return device;
}

std::string describeInputs(const Plan &plan, Arguments arguments, const Expression &expression,
                           std::optional<uint32_t> first) {
  std::vector<uint32_t> inputs;
  if (first)
    inputs.push_back(*first);
  expression.collectArguments(inputs);
  std::string text;
  for (uint32_t index : inputs)
    text += "; " + describe(plan.arguments[index], arguments[index]);
  return text;
}

} // namespace gemmc::runtime
