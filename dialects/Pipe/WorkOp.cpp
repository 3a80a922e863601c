// pipe.work: its syntax, and the interfaces through which passes treat it as any other loop.

#include "dialects/Pipe/Pipe.h"

using namespace gemmc;
using namespace gemmc::pipe;

void WorkOp::build(OpBuilder &builder, OperationState &state, Value count, ValueRange inits) {
  state.addOperands(count);
  state.addOperands(inits);
  state.addTypes(inits.getTypes());
  Block &body = state.addRegion()->emplaceBlock();
  for (Value operand : state.operands)
    body.addArgument(operand.getType(), state.location);
}

void YieldOp::build(OpBuilder &, OperationState &) {}

ParseResult WorkOp::parse(OpAsmParser &parser, OperationState &state) {
  SmallVector<OpAsmParser::Argument> arguments(1);
  SmallVector<OpAsmParser::UnresolvedOperand> operands(1);
  SMLoc loc = parser.getCurrentLocation();
  if (parser.parseArgument(arguments[0]) || parser.parseKeyword("in") ||
      parser.parseOperand(operands[0]) ||
      (succeeded(parser.parseOptionalKeyword("iter_args")) &&
       (parser.parseAssignmentList(arguments, operands) || parser.parseArrowTypeList(state.types))))
    return failure();
  SmallVector<Type> types{parser.getBuilder().getI32Type()};
  llvm::append_range(types, state.types);
  if (parser.resolveOperands(operands, types, loc, state.operands) ||
      parser.parseOptionalAttrDictWithKeyword(state.attributes))
    return failure();
  for (auto [argument, type] : llvm::zip_equal(arguments, types))
    argument.type = type;
  Region *body = state.addRegion();
  if (parser.parseRegion(*body, arguments))
    return failure();
  ensureTerminator(*body, parser.getBuilder(), state.location);
  return success();
}

void WorkOp::print(OpAsmPrinter &printer) {
  printer << ' ' << getItem() << " in " << getCount();
  if (getNumResults() > 0) {
    printer << " iter_args(";
    llvm::interleaveComma(llvm::zip(getRegionIterArgs(), getInitArgs()), printer, [&](auto pair) {
      printer << std::get<0>(pair) << " = " << std::get<1>(pair);
    });
    printer << ") -> (" << getResultTypes() << ')';
  }
  printer.printOptionalAttrDictWithKeyword((*this)->getAttrs());
  printer << ' ';
  printer.printRegion(getRegion(), /*printEntryBlockArgs=*/false,
                      /*printBlockTerminators=*/getNumResults() > 0);
}

LogicalResult WorkOp::verifyRegions() {
  if (!llvm::equal(getBody()->getArgumentTypes(), getOperandTypes()))
    return emitOpError("needs an i32 for its item, and an argument for each value that it carries");
  return success();
}

SmallVector<Region *> WorkOp::getLoopRegions() { return {&getRegion()}; }

std::optional<SmallVector<Value>> WorkOp::getLoopInductionVars() {
  return SmallVector<Value>{getItem()};
}

MutableArrayRef<OpOperand> WorkOp::getInitsMutable() { return getInitArgsMutable(); }

Block::BlockArgListType WorkOp::getRegionIterArgs() {
  return getBody()->getArguments().drop_front(std::min(getBody()->getNumArguments(), 1U));
}

std::optional<MutableArrayRef<OpOperand>> WorkOp::getYieldedValuesMutable() {
  return getBody()->back().getOpOperands();
}

std::optional<ResultRange> WorkOp::getLoopResults() { return getResults(); }

FailureOr<LoopLikeOpInterface>
WorkOp::replaceWithAdditionalYields(RewriterBase &rewriter, ValueRange newInits,
                                    bool replaceInitUsesInLoop, const NewYieldValuesFn &getYields) {
  OpBuilder::InsertionGuard guard(rewriter);
  rewriter.setInsertionPoint(*this);
  SmallVector<Value> inits(getInitArgs());
  llvm::append_range(inits, newInits);
  WorkOp longer = create(rewriter, getLoc(), getCount(), inits);
  longer->setAttrs((*this)->getAttrDictionary());
  ArrayRef<BlockArgument> added = longer.getBody()->getArguments().take_back(newInits.size());

  Operation *yield = getBody()->getTerminator();
  rewriter.setInsertionPoint(yield);
  SmallVector<Value> yields = getYields(rewriter, getLoc(), added);
  rewriter.modifyOpInPlace(yield, [&] { yield->insertOperands(yield->getNumOperands(), yields); });
  rewriter.mergeBlocks(getBody(), longer.getBody(),
                       longer.getBody()->getArguments().drop_back(added.size()));
  if (replaceInitUsesInLoop)
    for (auto [init, argument] : llvm::zip_equal(newInits, added))
      rewriter.replaceUsesWithIf(
          init, argument, [&](OpOperand &use) { return longer->isProperAncestor(use.getOwner()); });
  rewriter.replaceOp(*this, longer.getResults().drop_back(added.size()));
  return cast<LoopLikeOpInterface>(longer.getOperation());
}

OperandRange WorkOp::getEntrySuccessorOperands(RegionSuccessor) { return getInitArgs(); }

void WorkOp::getSuccessorRegions(RegionBranchPoint, SmallVectorImpl<RegionSuccessor> &successors) {
  // A cluster may have no item at all, so the body and the exit both follow either point.
  successors.emplace_back(&getRegion(), getRegionIterArgs());
  successors.emplace_back(getOperation(), getResults());
}
