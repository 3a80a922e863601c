// A loop runs over blocks of n if an access starts n elements further on in each iteration, and its
// tile is n long in that dimension. That dimension is then labelled with the loop's block size, and
// the label follows the tile through the operations that use it.

#include "Blocks.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace gemmc;
using namespace gemmc::model;

static std::optional<tile::Access> getAccess(Operation *op) {
  if (auto access = dyn_cast<tile::ViewAccessOpInterface>(op))
    return access.getAccess();
  return std::nullopt;
}

Blocks::Blocks(tile::WorkOp work) : work(work) {
  for (auto open : tile::getKernel(work).getOps<tile::OpenSizeOp>()) {
    openSizes[open] = int(sizes.size());
    sizes.push_back({open.getLabel().str(), open.getProbe(), /*isOpen=*/true,
                     llvm::to_vector(open.getAmong().value_or(ArrayRef<int64_t>())),
                     int64_t(open.getMultipleOf())});
  }
  for (BlockArgument index : work.getBody()->getArguments()) {
    slopes[index] = {{index, 1}};
    axes[index] = 1U << std::min(index.getArgNumber(), 31U);
  }
  work.getBody()->walk<WalkOrder::PreOrder>([&](Operation *op) { followScalars(op); });

  for (auto [index, count] : llvm::zip_equal(work.getBody()->getArguments(), work.getCounts()))
    findBlocks(index, count);
  work.walk<WalkOrder::PreOrder>(
      [&](scf::ForOp loop) { findBlocks(loop.getInductionVar(), loop.getUpperBound()); });

  // A loop's variable gets its labels from the end of the body, so its uses need a second pass.
  for (int pass = 0; pass < 2; ++pass)
    tile::getKernel(work).walk([&](Operation *op) {
      if (op->getNumRegions() == 0 && op->getNumResults() == 1)
        labels[op->getResult(0)] = label(op);
      if (!isa<scf::YieldOp>(op))
        return;
      for (auto [place, value] : llvm::enumerate(op->getOperands())) {
        Labels yielded = getLabels(value);
        if (llvm::all_of(yielded, [](int size) { return size == kNone; }))
          continue;
        labels[op->getParentOp()->getResult(place)] = yielded;
        if (auto loop = dyn_cast<scf::ForOp>(op->getParentOp()))
          labels[loop.getRegionIterArg(place)] = yielded;
      }
    });
}

void Blocks::followScalars(Operation *op) {
  unsigned used = 0;
  // What a branch or a loop gives may depend on anything in it.
  op->walk([&](Operation *inner) {
    for (Value operand : inner->getOperands())
      used |= getAxes(operand);
  });
  for (Value result : op->getResults())
    axes[result] = used;
  if (auto loop = dyn_cast<scf::ForOp>(op)) {
    Value index = loop.getInductionVar();
    slopes[index] = {{index, getConstantIntValue(loop.getStep()).value_or(1)}};
    axes[index] = getAxes(loop.getLowerBound());
    for (Value carried : loop.getRegionIterArgs())
      axes[carried] = used;
    return;
  }

  Slopes sum;
  auto add = [&](Value term, int64_t factor) {
    for (auto [index, slope] : slopes.lookup(term))
      if (std::abs(slope) <= tile::kMaxTileElements && sum.size() < 8)
        sum.emplace_back(index, slope * factor);
  };
  if (isa<arith::MulIOp>(op)) {
    for (int side : {0, 1})
      if (std::optional<int64_t> factor = getConstantIntValue(op->getOperand(side));
          factor && std::abs(*factor) <= tile::kMaxTileElements)
        add(op->getOperand(1 - side), *factor);
  } else if (isa<arith::AddIOp, arith::MinSIOp, arith::MaxSIOp, tile::SplatOp>(op)) {
    for (Value term : op->getOperands())
      add(term, 1);
  } else if (isa<arith::SubIOp, tile::ExpectOp>(op)) {
    add(op->getOperand(0), 1);
  }
  if (!sum.empty())
    slopes[op->getResult(0)] = sum;

  if (std::optional<tile::Access> access = getAccess(op))
    for (auto [dim, start] : llvm::enumerate(access->indices))
      for (auto [index, slope] : slopes.lookup(start))
        if (access->along[dim] >= 0 && slope == access->shape[access->along[dim]] &&
            slope > std::get<0>(strides[index]))
          strides[index] = {slope, access->view, dim};
}

void Blocks::findBlocks(Value index, Value count) {
  auto [stride, view, viewDim] = strides.lookup(index);
  Length length{count, 1, kNone, view, viewDim, getAxes(count)};
  auto quotient = count.getDefiningOp<arith::CeilDivSIOp>();
  auto open = quotient ? quotient.getRhs().getDefiningOp<tile::OpenSizeOp>() : nullptr;
  if (open) {
    length.elements = quotient.getLhs();
    length.size = openSizes.at(open);
  } else if (stride > 1) {
    if (quotient && getConstantIntValue(quotient.getRhs()) == stride)
      length.elements = quotient.getLhs();
    else
      length.factor = stride / slopes.at(index).front().second;
    length.size = int(sizes.size());
    sizes.push_back(
        {llvm::formatv("dimension {0} of `{1}`", viewDim, tile::Argument(view).getName()), stride,
         /*isOpen=*/false});
  }
  lengths[index] = length;
}

Value Blocks::getIndex(const tile::Access &access, int64_t dim) const {
  if (access.along[dim] >= 0)
    for (auto [index, slope] : slopes.lookup(access.indices[dim]))
      if (slope == access.shape[access.along[dim]] && getLength(index).size != kNone)
        return index;
  return nullptr;
}

Blocks::Labels Blocks::getLabels(Value tile) const {
  Labels found = labels.lookup(tile);
  found.resize(tile::getShape(tile.getType()).size(), kNone);
  return found;
}

static void merge(SmallVectorImpl<int> &into, ArrayRef<int> other) {
  for (auto [own, size] : llvm::zip(into, other))
    own = own == kNone ? size : own;
}

Blocks::Labels Blocks::label(const tile::Access &access) const {
  Labels result(access.shape.size(), kNone);
  for (auto [dim, start] : llvm::enumerate(access.indices)) {
    merge(result, getLabels(start));
    if (Value index = getIndex(access, int64_t(dim)))
      result[access.along[dim]] = getLength(index).size;
  }
  return result;
}

Blocks::Labels Blocks::label(Operation *op) const {
  ArrayRef<int64_t> shape = tile::getShape(op->getResult(0).getType());
  Labels result(shape.size(), kNone);
  if (auto load = dyn_cast<tile::LoadOp>(op))
    return label(load.getAccess());
  if (isa<tile::SplatOp>(op)) {
    // A block's coordinates are its start, plus an iota.
    for (auto [index, slope] : slopes.lookup(op->getResult(0)))
      if (shape.size() == 1 && slope == shape[0])
        result[0] = getLength(index).size;
  } else if (isa<tile::DotOp, tile::ScaledDotOp, tile::DotStartOp>(op)) {
    result = {getLabels(op->getOperand(0))[0],
              getLabels(op->getOperand(isa<tile::ScaledDotOp>(op) ? 2 : 1))[0]};
    if (!isa<tile::DotStartOp>(op))
      merge(result, getLabels(op->getOperands().back()));
  } else if (auto transpose = dyn_cast<tile::TransposeOp>(op)) {
    for (auto [dim, source] : llvm::enumerate(transpose.getOrder()))
      result[dim] = getLabels(transpose.getSource())[source];
  } else if (auto reshape = dyn_cast<tile::ReshapeOp>(op)) {
    // A dimension that is split, as into groups of 128, passes its label to the outermost part.
    ArrayRef<int64_t> from = reshape.getSource().getType().getShape();
    for (auto [source, size] : llvm::enumerate(getLabels(reshape.getSource()))) {
      size_t dim = 0;
      while (dim + 1 < shape.size() &&
             computeProduct(shape.take_front(dim + 1)) <= computeProduct(from.take_front(source)))
        ++dim;
      result[dim] = result[dim] == kNone ? size : result[dim];
    }
  } else if (!isa<tile::HistogramOp>(op)) {
    for (Value operand : op->getOperands())
      merge(result, getLabels(operand));
    if (auto reduce = dyn_cast<tile::ReduceOp>(op))
      result[reduce.getDim()] = kNone;
  }
  return result;
}

Shape Blocks::makeShape(ArrayRef<int64_t> written, const Labels &found) const {
  Shape shape;
  for (auto [extent, size] : llvm::zip_equal(written, found))
    shape.push_back({extent, size, size == kNone ? 1 : sizes[size].probe});
  return shape;
}

Shape Blocks::getShape(Value tile) const {
  return makeShape(tile::getShape(tile.getType()), getLabels(tile));
}

Shape Blocks::getShape(const tile::Access &access) const {
  return makeShape(access.shape, label(access));
}
