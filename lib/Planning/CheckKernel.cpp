// Refuses, at the author's line, what later passes cannot take.
// Needs: verified IR. Leaves: the same IR.
// Refuses: operations and types outside the language, and the races of Races.h.

#include "Races.h"
#include "Rewriting.h"

#include "llvm/ADT/StringSet.h"
#include "llvm/Support/JSON.h"

namespace gemmc {
#define GEN_PASS_DEF_CHECKKERNEL
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;

static constexpr int64_t kMaxSize = std::numeric_limits<int32_t>::max();

static bool isFp8(Type type) {
  return isa<Float8E4M3FNType, Float8E5M2Type, Float8E8M0FNUType>(type);
}

static bool isElement(Type type) {
  return isFp8(type) || type.isBF16() || type.isF16() || type.isF32() ||
         (type.isSignlessInteger() &&
          llvm::is_contained({1U, 8U, 16U, 32U, 64U}, type.getIntOrFloatBitWidth()));
}

static bool isValueType(Type type) {
  if (auto mma = dyn_cast<tile::InFlightType>(type))
    type = mma.getTile();
  auto tensor = dyn_cast<RankedTensorType>(type);
  if (!tensor)
    return isElement(type) || isa<pipe::PipeDialect>(type.getDialect());
  int64_t elements = 1;
  for (int64_t size : tensor.getShape()) {
    if (size < 1 || size > tile::kMaxTileElements / elements)
      return false;
    elements *= size;
  }
  pipe::LayoutAttr layout = pipe::getLayoutAttr(tensor);
  if (tensor.getEncoding() &&
      (!layout || ArrayRef<int64_t>(layout.getLayout().getShape()) != tensor.getShape()))
    return false;
  return tensor.getRank() > 0 && isElement(tensor.getElementType());
}

static LogicalResult checkArgument(func::FuncOp kernel, BlockArgument value) {
  tile::Argument argument(value);
  auto refuse = [&] { return kernel.emitError() << "argument `" << argument.getName() << "` "; };
  auto view = dyn_cast<MemRefType>(value.getType());
  if (!view) {
    if (value.getType().isF32() || value.getType().isSignlessInteger(32))
      return success();
    return refuse() << "must be a memref, an i32 or an f32, not " << value.getType();
  }
  Type element = view.getElementType();
  if (!isElement(element) || element.isInteger(1) || element.isInteger(16))
    return refuse() << "holds " << element << ", which a view cannot";
  if (!view.isStrided() || view.getStridesAndOffset().second != 0 || view.getMemorySpace() ||
      view.getRank() < 1 || view.getRank() > 8)
    return refuse() << "must be strided, with 1 to 8 dimensions, no offset and no memory space";
  if (llvm::any_of(view.getShape(), [](int64_t size) { return size > kMaxSize; }))
    return refuse() << "has a size of 2^31 or more";
  return success();
}

static LogicalResult checkSignature(func::FuncOp kernel) {
  if (kernel.isExternal() || kernel.getNumResults() != 0 || !kernel.getBody().hasOneBlock())
    return kernel.emitError("a kernel has a body of one block, and no results");
  llvm::StringSet<> names, views;
  for (BlockArgument argument : kernel.getArguments()) {
    if (failed(checkArgument(kernel, argument)))
      return failure();
    std::string name = tile::Argument(argument).getName();
    if (!llvm::json::isUTF8(name))
      return kernel.emitError("the name of argument ")
             << argument.getArgNumber() << " is not UTF-8";
    if (!names.insert(name).second)
      return kernel.emitError("two arguments are named `") << name << "`";
    if (isa<MemRefType>(argument.getType()))
      views.insert(name);
  }
  tile::Schedule schedule = tile::Schedule::of(kernel);
  for (DictionaryAttr choices : {schedule.transfers, schedule.eviction})
    for (NamedAttribute choice : choices ? choices.getValue() : ArrayRef<NamedAttribute>())
      if (!views.contains(choice.getName()))
        return kernel.emitError("the schedule names `")
               << choice.getName().getValue() << "`, which is not a tensor of this kernel";
  if (llvm::range_size(kernel.getOps<tile::WorkOp>()) +
          llvm::range_size(kernel.getOps<pipe::GridOp>()) !=
      1)
    return kernel.emitError(
        "a kernel needs exactly one work loop that stores something (tile.work, or a pipe.grid)");
  return success();
}

static LogicalResult checkArithmetic(Operation *op) {
  if (auto constant = dyn_cast<arith::ConstantOp>(op)) {
    if (!isa<IntegerAttr, FloatAttr, SplatElementsAttr>(constant.getValue()))
      return op->emitError("a constant tile must hold one value; use tile.iota or a view");
    return success();
  }
  if (isa<arith::RemFOp, arith::ScalingExtFOp, arith::ScalingTruncFOp>(op) ||
      op->getNumResults() != 1)
    return op->emitOpError("is not part of the tile language");
  Type result = getElementTypeOrSelf(op->getResult(0));
  Type operand = getElementTypeOrSelf(op->getOperand(0));
  if (isa<arith::TruncFOp>(op) && isa<Float8E8M0FNUType>(result))
    return op->emitError("nothing converts to E8M0; build its bits and use arith.bitcast");
  if (auto narrowing = dyn_cast<arith::TruncFOp>(op); narrowing && narrowing.getRoundingmode())
    return op->emitError("conversions round to nearest even only");
  if ((isFp8(result) || isFp8(operand)) &&
      !isa<arith::ExtFOp, arith::TruncFOp, arith::BitcastOp, arith::SelectOp>(op))
    return op->emitError("there is no arithmetic on FP8; convert to f32 first");
  return success();
}

static LogicalResult checkMath(Operation *op) {
  if (!isa<math::AbsFOp, math::AbsIOp, math::FmaOp, math::ExpOp, math::Exp2Op, math::LogOp,
           math::Log2Op, math::TanhOp, math::ErfOp, math::SqrtOp, math::RsqrtOp, math::FloorOp,
           math::CeilOp, math::RoundEvenOp, math::CopySignOp, math::SinOp, math::CosOp>(op))
    return op->emitOpError("is not part of the tile language");
  if (!isa<math::AbsIOp>(op) && !getElementTypeOrSelf(op->getResult(0)).isF32())
    return op->emitOpError("takes f32; convert first");
  return success();
}

static LogicalResult checkRequirement(tile::RequireOp require) {
  if (!isKnownToHost(require.getCondition()))
    return require.emitError("the host cannot check this; use only sizes and scalar arguments");
  auto isNamed = [&](Value argument) {
    return tile::Argument(argument).getName() == require.getArgument();
  };
  if (require.getArgument() && llvm::none_of(tile::getKernel(require).getArguments(), isNamed))
    return require.emitError("`") << *require.getArgument()
                                  << "` is not an argument of this kernel";
  return success();
}

/// The loop may end early only if its remaining iterations would do nothing.
static LogicalResult checkWhileLoop(scf::ForOp loop) {
  Block::OpListType &body = loop.getBody()->getOperations();
  auto branch = dyn_cast<scf::IfOp>(body.front());
  if (!branch || body.size() != 2 || branch.getCondition() != loop.getRegionIterArg(0) ||
      !llvm::equal(loop.getYieldedValues(), branch.getResults()) ||
      !llvm::hasSingleElement(*branch.elseBlock()) ||
      !llvm::equal(branch.elseYield().getOperands(), loop.getRegionIterArgs()))
    return loop.emitError("a 'tile.while' loop holds only an scf.if on its first variable, whose "
                          "`else` yields the variables as they are");
  return success();
}

static LogicalResult checkOperation(Operation *op) {
  if (isa<CallOpInterface>(op))
    return op->emitError("a call makes ptxas run every wgmma of the kernel one at a time "
                         "(C7510); inline it");
  for (Type type : op->getResultTypes())
    if (!isValueType(type))
      return op->emitError("a kernel cannot hold a value of type ")
             << type << "; tiles have 1 to " << tile::kMaxTileElements
             << " elements, and a layout has its tile's shape";
  if (auto loop = dyn_cast<scf::ForOp>(op)) {
    if (!loop.getStep().getType().isInteger(32) || loop.getUnsignedCmp() ||
        getConstantIntValue(loop.getStep()).value_or(0) < 1)
      return op->emitError("a loop counts in signed i32, by a positive constant step");
    // Planning adds to the body, but keeps its meaning.
    if (op->hasAttr(tile::kWhileAttr) && tile::getKernel(op).getOps<pipe::GridOp>().empty())
      return checkWhileLoop(loop);
    return success();
  }
  if (auto require = dyn_cast<tile::RequireOp>(op))
    return checkRequirement(require);
  if (isa<tile::StoreOpInterface>(op) && !op->getParentOfType<tile::WorkOp>() &&
      tile::getKernel(op).getOps<pipe::GridOp>().empty())
    return op->emitError("a store must be inside the work loop");
  if (isa<arith::ArithDialect>(op->getDialect()))
    return checkArithmetic(op);
  if (isa<math::MathDialect>(op->getDialect()))
    return checkMath(op);
  if (isa<tile::TileDialect, pipe::PipeDialect>(op->getDialect()) ||
      isa<scf::IfOp, scf::YieldOp, func::ReturnOp>(op))
    return success();
  return op->emitOpError("is not part of the tile language");
}

namespace {
struct CheckKernel : gemmc::impl::CheckKernelBase<CheckKernel> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    auto check = [](Operation *op) -> WalkResult {
      return op->getDialect() ? checkOperation(op) : op->emitOpError("is unknown");
    };
    if (failed(checkSignature(kernel)) ||
        kernel.getBody().walk<WalkOrder::PreOrder>(check).wasInterrupted() ||
        failed(checkRaces(kernel)))
      signalPassFailure();
  }
};
} // namespace
