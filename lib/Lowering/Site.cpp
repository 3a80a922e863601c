#include "Site.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace gemmc;

static Frame findFrame(Operation *op, const KernelState &kernel) {
  for (Block *block = op->getBlock();; block = block->getParentOp()->getBlock())
    if (auto found = kernel.frames.find(block); found != kernel.frames.end())
      return found->second;
}

Site::Site(Operation *op, ArrayRef<ValueRange> operands, ConversionPatternRewriter &rewriter,
           KernelState &kernel)
    : Emitter(op->getLoc(), rewriter), kernel(kernel), op(op), operands(operands),
      rewriter(rewriter), frame(findFrame(op, kernel)) {}

Registers Site::get(Value value) {
  if (isa<BlockArgument>(value) && value.getParentBlock() == &kernel.source.front())
    return {kernel.plan.getScalar(value)};
  for (auto [operand, registers] : llvm::zip_equal(op->getOperands(), operands))
    if (operand == value)
      return registers;
  assert(value.getType().isIntOrFloat() && "a pattern gets only its own operands' tiles");
  return {rewriter.getRemappedValue(value)};
}

Buffer Site::getBuffer(Value value) {
  Registers registers = get(value);
  return {integer(registers[0]), integer(registers[1]), integer(registers[2])};
}

Registers Site::getAllOperands() {
  Registers all;
  for (Value operand : op->getOperands())
    llvm::append_range(all, get(operand));
  return all;
}

int64_t Site::getClusterStride(int64_t axis) const {
  return computeStrides(kernel.schedule.getClusterShape())[axis];
}

Int Site::getClusterRank(int64_t axis) {
  return cta() / getClusterStride(axis) % kernel.schedule.getClusterShape()[axis];
}

Int Site::getFirstInLine(int64_t axis) {
  return cta() % kernel.schedule.getClusterSize() - getClusterRank(axis) * getClusterStride(axis);
}

Value Site::getVariable(Operation *owner, StringRef name, Type type, int64_t index) {
  Value &variable = kernel.variables[{frame.role, owner, name, index}];
  if (variable)
    return variable;
  InsertionGuard guard(*this);
  setInsertionPointToStart(kernel.entry.getBody());
  return variable = thread::VariableOp::create(*this, type, /*zeroed=*/type.isInteger());
}

std::pair<Int, Int> Site::advance(Operation *owner, int64_t length) {
  Value position = getVariable(owner, "position", getI32Type());
  Value round = getVariable(owner, "parity", getI32Type());
  Int index = length == 1 ? integer(0) : read(position), parity = read(round);
  Int wraps = index.equals(length - 1);
  write(position, wraps.select(integer(0), index + 1));
  write(round, wraps.select(parity ^ 1, parity));
  return {index, parity};
}

Int Site::getAddress(pipe::SharedMemoryOpInterface owner) {
  return integer(kernel.shared) + owner.getPlaceAttr().getBuffers();
}

Int Site::getBarrier(pipe::SharedMemoryOpInterface owner, Int index) {
  return index * pipe::kBarrierBytes +
         (integer(kernel.shared) + owner.getPlaceAttr().getBarriers());
}

Buffer Site::makeBuffer(int64_t offset, Int slot, int64_t stride) {
  return {slot * stride + kernel.shared + offset,
          slot * (stride / 16) + kernel.sharedDescriptor + offset / 16, slot};
}

namespace {
struct FunctionPattern : ConversionPattern {
  using AnyOp = MatchAnyOpTypeTag;

  template <typename Root>
  FunctionPattern(const TypeConverter &types, Root root, unsigned benefit, KernelState &kernel,
                  Patterns::Predicate applies, Patterns::Function lower)
      : ConversionPattern(types, root, benefit, kernel.source.getContext()), kernel(kernel),
        applies(applies), lower(std::move(lower)) {
    // What it makes is legal, although it may have the same name as what it replaces.
    setHasBoundedRewriteRecursion();
  }

  LogicalResult matchAndRewrite(Operation *op, ArrayRef<ValueRange> operands,
                                ConversionPatternRewriter &rewriter) const override {
    if (applies && !applies(op))
      return failure();
    Site site(op, operands, rewriter, kernel);
    Registers result = lower(op, site);
    if (op->getNumResults() == 0)
      rewriter.eraseOp(op);
    else
      rewriter.replaceOpWithMultiple(op, {std::move(result)});
    return success();
  }

  KernelState &kernel;
  Patterns::Predicate applies;
  Patterns::Function lower;
};
} // namespace

void Patterns::add(StringRef name, Function lower) {
  set.add<FunctionPattern>(types, name, /*benefit=*/2, kernel, nullptr, std::move(lower));
}

void Patterns::addWhere(Predicate applies, Function lower, unsigned benefit) {
  set.add<FunctionPattern>(types, FunctionPattern::AnyOp(), benefit, kernel, applies,
                           std::move(lower));
}
