// Registers the thread dialect, and checks the operations whose operands come in groups.

#include "dialects/Thread/Thread.h"

#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace gemmc;
using namespace gemmc::thread;

#include "dialects/Thread/Dialect.cpp.inc"
#include "dialects/Thread/Enums.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/Thread/Attributes.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "dialects/Thread/Types.cpp.inc"
#define GET_OP_CLASSES
#include "dialects/Thread/Ops.cpp.inc"

void ThreadDialect::initialize() {
  addAttributes<PlanAttr>();
  addTypes<TensorMapType, VariableType>();
  addOperations<
#define GET_OP_LIST
#include "dialects/Thread/Ops.cpp.inc"
      >();
}

LogicalResult ThreadDialect::verifyOperationAttribute(Operation *op, NamedAttribute attribute) {
  if (attribute.getName() != kPlanAttr || !isa<PlanAttr>(attribute.getValue()))
    return op->emitError("the thread dialect's only attribute is 'thread.plan', a #thread.plan");
  return success();
}

static LogicalResult verifyWords(Operation *op, ValueRange words) {
  bool isVector = (words.size() == 2 || words.size() == 4) &&
                  llvm::all_of(words, [](Value word) { return word.getType().isInteger(32); });
  if (words.size() != 1 && !isVector)
    return op->emitOpError("moves one word, or two or four of i32");
  return success();
}

LogicalResult LoadGlobalOp::verify() { return verifyWords(*this, getWords()); }
LogicalResult StoreGlobalOp::verify() { return verifyWords(*this, getWords()); }
LogicalResult LoadSharedOp::verify() { return verifyWords(*this, getWords()); }
LogicalResult StoreSharedOp::verify() { return verifyWords(*this, getWords()); }
LogicalResult LoadMatricesOp::verify() { return verifyWords(*this, getWords()); }
LogicalResult StoreMatricesOp::verify() { return verifyWords(*this, getWords()); }

LogicalResult WgmmaOp::verify() {
  size_t each = getWidth() / 2, registers = getNumResults();
  if (getWidth() % 8 != 0 || each == 0 || registers == 0 || registers % each != 0)
    return emitOpError("needs a `width` that is a multiple of 8, and whole accumulators of it");
  size_t descriptors = getDescriptors().size(), perMma = getFragments().empty() ? 2 : 1;
  if (descriptors == 0 || descriptors % (perMma * registers / each) != 0 ||
      (perMma == 1 && getFragments().size() != 4 * descriptors))
    return emitOpError("needs two descriptors for each MMA, or one and four fragments, and as many "
                       "MMAs on each accumulator");
  if (getInitial().size() != registers && !(getInitial().empty() && getFromZero()))
    return emitOpError("needs an initial value for each register, unless it starts from zero");
  Type sum = tile::getSumType(getRowElement());
  auto isSum = [&](Type type) { return type == sum; };
  if (!llvm::all_of(getResultTypes(), isSum) || !llvm::all_of(getInitial().getTypes(), isSum))
    return emitOpError("accumulates in ") << sum;
  return tile::verifyMmaElements(*this, getRowElement(), getColumnElement(), /*depth=*/32);
}
