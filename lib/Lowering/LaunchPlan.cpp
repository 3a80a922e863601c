// Writes the format that docs/launch-plan.md describes.

#include "LaunchPlan.h"

#include "gemmc/Analysis/Footprint.h"
#include "gemmc/Analysis/Scalars.h"
#include "gemmc/Runtime/Plan.h"

#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/Path.h"

using namespace gemmc;
using llvm::formatv;
using llvm::json::Array;
using llvm::json::Object;
using Json = llvm::json::Value;

static constexpr int kFormatVersion = 1;

static std::string nameOf(Value argument) {
  return llvm::json::fixUTF8(tile::Argument(argument).getName());
}

static Json apply(StringRef op, Json a, Json b) { return Array{op, std::move(a), std::move(b)}; }
static Json addressOf(Value view) { return Array{"address", nameOf(view)}; }
static Json actualSize(Value view, int64_t dim) { return apply("size", nameOf(view), dim); }
static Json actualStride(Value view, int64_t dim) { return apply("stride", nameOf(view), dim); }

static StringRef spellType(Value argument) {
  Type type = getElementTypeOrSelf(argument);
  if (type.isInteger(8) && tile::Argument(argument).isUnsigned())
    return "u8";
  return llvm::TypeSwitch<Type, StringRef>(type)
      .Case([](Float8E4M3FNType) { return "e4m3"; })
      .Case([](Float8E5M2Type) { return "e5m2"; })
      .Case([](Float8E8M0FNUType) { return "e8m0"; })
      .Case([](BFloat16Type) { return "bf16"; })
      .Case([](Float16Type) { return "f16"; })
      .Case([](Float32Type) { return "f32"; })
      .Default([](Type integer) {
        return integer.isInteger(8) ? "i8" : integer.isInteger(32) ? "i32" : "i64";
      });
}

namespace {
/// Translates scalars that the host can compute.
class HostExpressions {
public:
  std::optional<Json> translate(Value value) {
    if (!isKnownToHost(value))
      return std::nullopt;
    Json expression = of(value);
    return nodes > kMaxNodes ? std::nullopt : std::optional(expression);
  }

private:
  /// Expressions are trees, so a value used twice is written twice.
  static constexpr int kMaxNodes = 2000;

  Json compare(arith::CmpIOp op) {
    Json a = of(op.getLhs()), b = of(op.getRhs());
    using enum arith::CmpIPredicate;
    arith::CmpIPredicate predicate = op.getPredicate();
    if (predicate == eq || predicate == ne)
      return apply(predicate == eq ? "==" : "!=", a, b);
    if (llvm::is_contained({ult, ule, ugt, uge}, predicate))
      for (Json *side : {&a, &b})
        *side = apply("%", apply("+", *side, int64_t(1) << 32), int64_t(1) << 32);
    if (llvm::is_contained({sgt, sge, ugt, uge}, predicate))
      std::swap(a, b);
    return apply(llvm::is_contained({slt, sgt, ult, ugt}, predicate) ? "<" : "<=", a, b);
  }

  Json of(Value value) {
    if (++nodes > kMaxNodes)
      return 0;
    if (std::optional<int64_t> constant = getConstantIntValue(value))
      return value.getType().isInteger(1) ? int64_t(*constant != 0) : *constant;
    Operation *op = value.getDefiningOp();
    if (!op)
      return Array{"scalar", nameOf(value)};
    if (auto dim = dyn_cast<tile::DimOp>(op))
      return actualSize(dim.getView(), dim.getDim());
    if (auto comparison = dyn_cast<arith::CmpIOp>(op))
      return compare(comparison);
    Array expression{llvm::StringSwitch<StringRef>(op->getName().stripDialect())
                         .Case("addi", "+")
                         .Case("subi", "-")
                         .Case("muli", "*")
                         .Case("divsi", "/")
                         .Case("remsi", "%")
                         .Case("ceildivsi", "cdiv")
                         .Case("floordivsi", "floordiv")
                         .Case("minsi", "min")
                         .Case("maxsi", "max")
                         .Case("andi", "and")
                         .Case("ori", "or")
                         .Case("xori", "!=")
                         .Default("select")};
    for (Value operand : op->getOperands())
      expression.push_back(of(operand));
    return expression;
  }

  int nodes = 0;
};
} // namespace

Value LaunchPlan::getParameter(Type type, Object description) {
  Json parameter(std::move(description));
  Value &argument = known[formatv("{0}", parameter).str()];
  if (!argument) {
    parameters.push_back(std::move(parameter));
    argument = entry.getBody()->addArgument(type, kernel.getLoc());
  }
  return argument;
}

Value LaunchPlan::getScalar(Value argument) {
  if (argument.getType().isF32())
    return getParameter(argument.getType(),
                        Object{{"kind", "f32"}, {"argument", nameOf(argument)}});
  return getParameter(argument.getType(),
                      Object{{"kind", "i32"}, {"value", Array{"scalar", nameOf(argument)}}});
}

Value LaunchPlan::getAddress(Value view) {
  return getParameter(IntegerType::get(view.getContext(), 64),
                      Object{{"kind", "pointer"}, {"value", addressOf(view)}});
}

Value LaunchPlan::getSize(Value view, int64_t dim) {
  return getParameter(IntegerType::get(view.getContext(), 32),
                      Object{{"kind", "i32"}, {"value", actualSize(view, dim)}});
}

Value LaunchPlan::getStride(Value view, int64_t dim) {
  return getParameter(IntegerType::get(view.getContext(), 64),
                      Object{{"kind", "i64"}, {"value", actualStride(view, dim)}});
}

static bool addsToMemory(Operation *op) {
  auto store = dyn_cast<pipe::StagedStoreOp>(op);
  return store && store.getAdds();
}

Value LaunchPlan::getTensorMap(pipe::TensorMapOp map) {
  Value view = map.getView();
  tile::Argument argument(view);
  int64_t elementBytes = argument.getElementBytes();
  Array sizes, strides, box;
  for (int64_t dim : map.getOrder()) {
    int64_t size = argument.getType().getDimSize(dim), stride = argument.getStrides()[dim];
    sizes.push_back(ShapedType::isStatic(size) ? Json(size) : actualSize(view, dim));
    box.push_back(map.getBox()[dim]);
    if (dim == map.getOrder().front())
      continue;
    // The stride of a single row may be anything, but TMA wants a multiple of 16 all the same.
    if (size == 1 || ShapedType::isStatic(stride))
      strides.push_back(size == 1 ? 16 : stride * elementBytes);
    else
      strides.push_back(Array{"select", apply("==", sizes.back(), 1), 16,
                              apply("*", actualStride(view, dim), elementBytes)});
  }
  Object recipe{{"kind", "tensor_map"},
                {"address", addressOf(view)},
                {"element_bytes", elementBytes},
                {"sizes", std::move(sizes)},
                {"strides", std::move(strides)},
                {"box", std::move(box)},
                {"swizzle", int64_t(map.getSwizzle())},
                {"l2_promotion", 256}};
  if (llvm::any_of(map->getUsers(), addsToMemory))
    recipe["adds_f32"] = true;
  return getParameter(thread::TensorMapType::get(view.getContext()), std::move(recipe));
}

int64_t LaunchPlan::addTimelineLanes(pipe::RoleOp role) {
  int64_t first = lanes.size();
  if (!role.isConsumer())
    lanes.push_back(role.describe());
  for (int64_t group = 0; role.isConsumer() && group < role.getWarps() / 4; ++group)
    lanes.push_back("consumer " + std::to_string(*role.getFirstWarp() / 4 + group));
  return first;
}

int64_t LaunchPlan::addTimelineEvent(StringRef name, Location loc) {
  std::string place;
  if (auto line = loc->findInstanceOf<FileLineColLoc>())
    place = formatv("{0}:{1}", llvm::sys::path::filename(line.getFilename()), line.getLine());
  Json event = Object{{"name", name.str()}, {"location", llvm::json::fixUTF8(place)}};
  size_t index = llvm::find(events, event) - events.begin();
  if (index == events.size())
    events.push_back(event);
  return index;
}

void LaunchPlan::guardView(Value view, const Json &hasNoWork) {
  tile::Argument argument(view);
  MemRefType type = argument.getType();
  auto guard = [&](Json check, const Twine &message) {
    guards.push_back(Object{
        {"argument", nameOf(view)}, {"check", std::move(check)}, {"message", message.str()}});
  };
  for (auto [dim, size] : llvm::enumerate(type.getShape())) {
    Json actual = actualSize(view, dim);
    if (ShapedType::isStatic(size)) {
      guard(apply("==", actual, size),
            formatv("must have {0} elements along dimension {1}", size, dim));
      continue;
    }
    guard(apply("<", actual, int64_t(1) << 31),
          formatv("must have under 2^31 elements along dimension {0}", dim));
    guard(apply("or", apply("<", 0, actual), hasNoWork),
          formatv("may be empty along dimension {0} only if the kernel is compiled for that", dim));
  }
  if (llvm::is_contained(type.getShape(), 0) ||
      llvm::all_of(view.getUsers(), llvm::IsaPred<tile::DimOp>))
    return;

  // Nothing is assumed of an empty tensor, nor of the stride of a single row.
  auto unlessUnused = [&](Json check, std::optional<int64_t> along) {
    for (int64_t dim = 0; dim < type.getRank(); ++dim)
      if (type.isDynamicDim(dim))
        check =
            apply("or", std::move(check), apply("<=", actualSize(view, dim), along == dim ? 1 : 0));
    return check;
  };
  int64_t alignment = argument.getAlignment(), step = alignment / argument.getElementBytes();
  guard(unlessUnused(apply("==", apply("%", addressOf(view), alignment), 0), std::nullopt),
        formatv("must start on a multiple of {0} bytes", alignment));
  bool usesTma = llvm::any_of(view.getUsers(), llvm::IsaPred<pipe::TensorMapOp>);
  for (auto [dim, stride] : llvm::enumerate(argument.getStrides())) {
    Json actual = actualStride(view, dim);
    if (type.getDimSize(dim) == 1)
      continue;
    if (ShapedType::isStatic(stride))
      guard(unlessUnused(apply("==", actual, stride), dim),
            formatv("must have a stride of {0} along dimension {1}", stride, dim));
    if (ShapedType::isDynamic(stride) && step > 1)
      guard(unlessUnused(apply("==", apply("%", actual, step), 0), dim),
            formatv("must have a stride that is a multiple of {0} along dimension {1}", step, dim));
    if (ShapedType::isDynamic(stride) && usesTma)
      guard(unlessUnused(apply("<", 0, actual), dim),
            formatv("must have a positive stride along dimension {0}", dim));
  }
}

static Json describeArgument(Value argument) {
  Object description{
      {"name", nameOf(argument)}, {"kind", "scalar"}, {"dtype", spellType(argument)}};
  if (auto view = dyn_cast<MemRefType>(argument.getType())) {
    bool read = isRead(argument), written = isWritten(argument);
    description["kind"] = "tensor";
    description["rank"] = view.getRank();
    description["access"] = written ? (read ? "readwrite" : "write") : (read ? "read" : "none");
    description["constant"] = tile::Argument(argument).isConstant();
  }
  return description;
}

LogicalResult LaunchPlan::describeKernel() {
  Json clusters = Array{"resident_clusters"}, hasNoWork = 0;
  Value limit = (*kernel.getOps<pipe::GridOp>().begin()).getLimit();
  if (std::optional<Json> items = limit ? HostExpressions().translate(limit) : std::nullopt) {
    clusters = apply("min", apply("max", *items, 0), clusters);
    hasNoWork = apply("<=", *items, 0);
  }
  for (Value argument : kernel.getArguments())
    if (isa<MemRefType>(argument.getType()))
      guardView(argument, hasNoWork);
  for (tile::RequireOp require : kernel.getOps<tile::RequireOp>()) {
    std::optional<Json> check = HostExpressions().translate(require.getCondition());
    if (!check)
      return require.emitError(
          "the host cannot check this; write it with fewer or plainer operations");
    Object guard{{"check", *check}, {"message", llvm::json::fixUTF8(require.getMessage())}};
    if (require.getArgument())
      guard["argument"] = llvm::json::fixUTF8(*require.getArgument());
    if (*check != Json(1))
      guards.push_back(std::move(guard));
  }

  tile::Schedule schedule = tile::Schedule::of(kernel);
  launch = Object{{"entry", entry.getSymName()},
                  {"grid", apply("*", schedule.getClusterSize(), clusters)},
                  {"cluster", schedule.getClusterSize()},
                  {"threads", entry.getThreads()},
                  {"ctas_per_sm", schedule.ctasPerSm.value_or(1)},
                  {"shared_memory", *getPlacedBytes(kernel)},
                  {"dependent_launch", schedule.dependentLaunch.value_or(false)}};
  plan = Object{{"format", "gemmc-plan"},
                {"version", kFormatVersion},
                {"name", llvm::json::fixUTF8(kernel.getName())},
                {"architecture", "sm_90a"},
                {"arguments", Array(llvm::map_range(kernel.getArguments(), describeArgument))},
                {"guards", std::move(guards)},
                {"workspaces", Array()}};
  return success();
}

LogicalResult LaunchPlan::attach() {
  size_t bytes = 0;
  for (Type type : entry.getBody()->getArgumentTypes()) {
    size_t own = type.isIntOrFloat() ? tile::getElementBytes(type) : runtime::tensorMapBytes;
    bytes = llvm::alignTo(bytes, own) + own;
  }
  if (parameters.size() > runtime::maxParameters || bytes > runtime::maxParameterBytes)
    return kernel.emitError("this kernel has too many arguments: their addresses, sizes, strides "
                            "and tensor maps make ")
           << parameters.size() << " parameters of " << bytes
           << " bytes, and a launch takes at most " << runtime::maxParameters << " of "
           << runtime::maxParameterBytes
           << "; stack tensors of one shape into one, or split the kernel";

  launch["parameters"] = std::move(parameters);
  plan["launches"] = Array{std::move(launch)};
  if (!lanes.empty())
    plan["timeline"] = Object{{"lanes", std::move(lanes)}, {"events", std::move(events)}};
  MLIRContext *context = entry.getContext();
  auto text = StringAttr::get(context, formatv("{0}\n", Json(std::move(plan))));
  entry->setAttr(thread::kPlanAttr, thread::PlanAttr::get(context, text));
  return success();
}
