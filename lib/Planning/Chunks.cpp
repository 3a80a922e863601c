#include "Chunks.h"

#include "Rewriting.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace gemmc;
using namespace gemmc::pipe;

static bool isCuttable(Operation *op) {
  if (op->getNumResults() != 1 || !isa<TensorType>(op->getResult(0).getType()))
    return false;
  return op->hasTrait<OpTrait::Elementwise>() || isa<tile::BroadcastOp, tile::LoadOp>(op);
}

DenseSet<Operation *> gemmc::findPrivateWork(tile::StoreOp store) {
  DenseSet<Operation *> work{store};
  // Each chunk repeats this work where the store stands, which is too late for a load of a view
  // that is stored to in between.
  DenseSet<Value> overwritten;
  for (Operation *op = store->getPrevNode(); op; op = op->getPrevNode()) {
    op->walk([&](tile::StoreOpInterface other) { overwritten.insert(other.getView()); });
    auto load = dyn_cast<tile::LoadOp>(op);
    if (isCuttable(op) && !(load && overwritten.contains(load.getView())) &&
        llvm::all_of(op->getUsers(), [&](Operation *user) { return work.contains(user); }))
      work.insert(op);
  }
  return work;
}

namespace {
/// Computes one chunk of any tile that has the store's shape or broadcasts to it.
class Chunk {
public:
  Chunk(tile::StoreOp store, const DenseSet<Operation *> &work, ArrayRef<int64_t> offsets,
        ArrayRef<int64_t> shape)
      : builder(store.getLoc(), store), work(work), offsets(offsets), shape(shape) {}

  Operation *clone(Operation *op) {
    SmallVector<Value> operands =
        llvm::map_to_vector(op->getOperands(), [&](Value operand) { return of(operand); });
    builder.setLoc(op->getLoc());
    if (auto load = dyn_cast<tile::LoadOp>(op))
      shift(MutableArrayRef(operands).drop_front(1), load.getAccess());
    if (auto store = dyn_cast<tile::StoreOp>(op))
      shift(MutableArrayRef(operands).drop_front(2), store.getAccess());
    Operation *copy = builder.clone(*op);
    copy->setOperands(operands);
    for (Value result : copy->getResults())
      result.setType(cut(result, tile::getShape(result.getType()).size()));
    return copy;
  }

private:
  /// The type of `value` with its first `dims` dimensions cut.
  Type cut(Value value, size_t dims) {
    Layout layout = getLayout(value);
    for (size_t dim = 0; dim < dims; ++dim)
      if (layout.getShape()[dim] > 1)
        layout = *layout.resized(dim, shape[dim]);
    return withLayout(value.getType(), layout);
  }

  void shift(MutableArrayRef<Value> indices, const tile::Access &access) {
    for (auto [index, tileDim] : llvm::zip(indices, access.along)) {
      if (tileDim < 0 || access.shape[tileDim] == 1)
        continue;
      Value offset = Int(builder, offsets[tileDim]);
      if (isa<TensorType>(index.getType()))
        offset = tile::SplatOp::create(builder, index.getType(), offset);
      index = Int(builder, index) + offset;
    }
  }

  Value of(Value value) {
    if (!isa<TensorType>(value.getType()))
      return value;
    if (Value known = chunks.lookup(value))
      return known;
    Value chunk = value;
    if (work.contains(value.getDefiningOp()))
      chunk = clone(value.getDefiningOp())->getResult(0);
    else
      for (auto [dim, size] : llvm::enumerate(tile::getShape(value.getType())))
        if (size > shape[dim])
          chunk =
              builder.createOrFold<tile::SliceOp>(cut(value, dim + 1), chunk, dim, offsets[dim]);
    return chunks[value] = chunk;
  }

  ImplicitLocOpBuilder builder;
  const DenseSet<Operation *> &work;
  ArrayRef<int64_t> offsets, shape;
  DenseMap<Value, Value> chunks;
};
} // namespace

SmallVector<tile::StoreOp> gemmc::cutIntoChunks(tile::StoreOp store, ArrayRef<int64_t> shape) {
  DenseSet<Operation *> work = findPrivateWork(store);
  SmallVector<tile::StoreOp> stores;
  for (SmallVector<int64_t> offsets :
       StaticTileOffsetRange(store.getValue().getType().getShape(), shape))
    stores.push_back(cast<tile::StoreOp>(Chunk(store, work, offsets, shape).clone(store)));
  Operation *parent = store->getParentOp();
  store.erase();
  eraseDeadCode(parent);
  return stores;
}
