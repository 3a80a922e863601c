// The operations that touch views, and the work loop.

#include "dialects/Tile/Tile.h"

using namespace gemmc;
using namespace gemmc::tile;

Access Access::get(Value view, ValueRange indices, std::optional<ArrayRef<int64_t>> along,
                   std::optional<ArrayRef<int64_t>> block, ArrayRef<int64_t> shape) {
  int64_t rank = cast<MemRefType>(view.getType()).getRank();
  Access access{view, llvm::to_vector(indices), {}, {}, llvm::to_vector(shape)};
  if (along)
    access.along.assign(along->begin(), along->end());
  else
    for (int64_t dim = 0; dim < rank; ++dim)
      access.along.push_back(std::max<int64_t>(dim - rank + int64_t(shape.size()), -1));
  access.block = block ? llvm::to_vector(*block) : SmallVector<int64_t>(rank, 1);
  return access;
}

bool Access::isGather() const {
  return llvm::any_of(indices, [](Value index) { return isa<TensorType>(index.getType()); });
}

bool Access::isBlocked() const {
  return llvm::any_of(block, [](int64_t size) { return size != 1; });
}

std::optional<int64_t> Access::getViewDim(int64_t tileDim) const {
  const int64_t *found = llvm::find(along, tileDim);
  return found == along.end() ? std::nullopt : std::optional<int64_t>(found - along.begin());
}

std::optional<int64_t> Access::getContiguousTileDim() const {
  std::optional<int64_t> dim = Argument(view).getContiguousDim();
  return dim && along[*dim] >= 0 ? std::optional(along[*dim]) : std::nullopt;
}

static bool isKernelView(Value view) {
  auto argument = dyn_cast<BlockArgument>(view);
  return argument && argument.getOwner()->isEntryBlock() &&
         isa<func::FuncOp>(argument.getOwner()->getParentOp()) &&
         cast<MemRefType>(view.getType()).isStrided();
}

LogicalResult Access::verify(Operation *op) const {
  if (!isKernelView(view))
    return op->emitOpError("needs a view that is a strided argument of the kernel");
  size_t rank = cast<MemRefType>(view.getType()).getRank();
  if (indices.size() != rank || along.size() != rank || block.size() != rank)
    return op->emitOpError("needs one index, `along` entry and `block` size for each of the ")
           << rank << " dimensions of `" << Argument(view).getName() << "`";
  if (bool(until) != untilDim.has_value() || untilDim.value_or(0) >= std::max<size_t>(rank, 1))
    return op->emitOpError("needs one of the view's dimensions for `until`");
  for (int64_t tileDim : along)
    if (tileDim < -1 || tileDim >= int64_t(shape.size()) ||
        (tileDim >= 0 && llvm::count(along, tileDim) > 1))
      return op->emitOpError("`along` must hold -1 or distinct dimensions of the tile");
  if (llvm::any_of(block, [](int64_t size) { return size < 1 || size > (1 << 30); }))
    return op->emitOpError("`block` sizes must be from 1 to 2^30");
  for (Value index : indices) {
    if (!isa<TensorType>(index.getType()))
      continue;
    ArrayRef<int64_t> indexShape = getShape(index.getType());
    if (indexShape.size() != shape.size() ||
        !llvm::all_of_zip(indexShape, shape,
                          [](int64_t has, int64_t needs) { return has == 1 || has == needs; }))
      return op->emitOpError("has an index of type ")
             << index.getType() << ", which does not broadcast to the tile";
  }
  return success();
}

ParseResult tile::parseIndices(OpAsmParser &parser,
                               SmallVectorImpl<OpAsmParser::UnresolvedOperand> &indices,
                               SmallVectorImpl<Type> &types) {
  return parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, [&]() -> ParseResult {
    types.push_back(parser.getBuilder().getI32Type());
    if (parser.parseOperand(indices.emplace_back()))
      return failure();
    return succeeded(parser.parseOptionalColon()) ? parser.parseType(types.back()) : success();
  });
}

void tile::printIndices(OpAsmPrinter &printer, Operation *, OperandRange indices, TypeRange) {
  printer << '[';
  llvm::interleaveComma(indices, printer, [&](Value index) {
    printer << index;
    if (isa<TensorType>(index.getType()))
      printer << " : " << index.getType();
  });
  printer << ']';
}

static LogicalResult verifySameElement(Operation *op, Value view, Type tile) {
  Type stored = getElementTypeOrSelf(view), moved = getElementTypeOrSelf(tile);
  if (stored == moved)
    return success();
  return op->emitOpError("moves ")
         << moved << ", but `" << Argument(view).getName() << "` holds " << stored;
}

Access LoadOp::getAccess() {
  return Access::get(getView(), getIndices(), getAlong(), getBlock(), getShape(getType()));
}

LogicalResult LoadOp::verify() {
  return success(succeeded(getAccess().verify(*this)) &&
                 succeeded(verifySameElement(*this, getView(), getType())));
}

template <typename Op> static Access getWrittenAccess(Op op) {
  Access access = Access::get(op.getView(), op.getIndices(), op.getAlong(), std::nullopt,
                              getShape(op.getValue().getType()));
  access.until = op.getUntil();
  access.untilDim = op.getUntilDim();
  return access;
}

static LogicalResult verifyWrite(StoreOpInterface op) {
  Access access = op.getAccess();
  if (failed(access.verify(op)) ||
      failed(verifySameElement(op, op.getView(), op.getValue().getType())))
    return failure();
  Argument argument(op.getView());
  if (argument.isConstant())
    return op.emitOpError("writes `") << argument.getName() << "`, which is declared constant";
  for (auto [dim, size] : llvm::enumerate(access.shape))
    if (size > 1 && !access.getViewDim(dim) && !access.isGather())
      return op.emitOpError("writes all of the tile's dimension ") << dim << " to one place";
  return success();
}

Access StoreOp::getAccess() { return getWrittenAccess(*this); }

LogicalResult StoreOp::verify() { return verifyWrite(*this); }

Access AtomicOp::getAccess() { return getWrittenAccess(*this); }

LogicalResult AtomicOp::verify() {
  Type element = getValue().getType().getElementType();
  bool addsHalves = getCombiner() == Combiner::Sum && (element.isBF16() || element.isF16());
  if (!element.isF32() && !element.isInteger(32) && !element.isInteger(64) && !addsHalves)
    return emitOpError("takes f32, i32 or i64, or for a sum also bf16 or f16");
  return verifyWrite(*this);
}

LogicalResult DimOp::verify() {
  if (!isKernelView(getView()))
    return emitOpError("needs a view that is a strided argument of the kernel");
  if (getDim() >= uint64_t(getView().getType().getRank()))
    return emitOpError("names a dimension that the view does not have");
  return success();
}

OpFoldResult DimOp::fold(FoldAdaptor) {
  int64_t size = getView().getType().getDimSize(getDim());
  return ShapedType::isDynamic(size) ? OpFoldResult() : IntegerAttr::get(getType(), size);
}

ParseResult WorkOp::parse(OpAsmParser &parser, OperationState &state) {
  SmallVector<OpAsmParser::Argument> items;
  SmallVector<OpAsmParser::UnresolvedOperand> counts;
  Type i32 = parser.getBuilder().getI32Type();
  if (parser.parseArgumentList(items, AsmParser::Delimiter::Paren) || parser.parseKeyword("in") ||
      parser.parseOperandList(counts, items.size(), AsmParser::Delimiter::Paren) ||
      parser.resolveOperands(counts, i32, state.operands))
    return failure();
  for (OpAsmParser::Argument &item : items)
    item.type = i32;
  Region *region = state.addRegion();
  return failure(parser.parseRegion(*region, items) ||
                 parser.parseOptionalAttrDict(state.attributes));
}

void WorkOp::print(OpAsmPrinter &printer) {
  printer << " (" << getBody()->getArguments() << ") in (" << getCounts() << ") ";
  printer.printRegion(getRegion(), /*printEntryBlockArgs=*/false);
  printer.printOptionalAttrDict((*this)->getAttrs());
}

LogicalResult WorkOp::verify() {
  if (getCounts().empty() || !llvm::equal(getBody()->getArgumentTypes(), getCounts().getTypes()))
    return emitOpError("needs at least one axis, and one i32 for each");
  return success();
}
