// Cuts each tile of the converter into parts that take few registers, and gives them layouts.
//
//     %codes = pipe.read %in[0, 0]              %a = pipe.read %in[0, 0]
//     pipe.write f(%codes) to %out[0, 0]   =>   %b = pipe.read %in[0, 128]
//                                               pipe.write f(%a) to %out[0, 0]
//                                               pipe.write f(%b) to %out[0, 128]
//
// Needs: roles split.
// Leaves: a layout on each tile of the converter. No element moves between its threads, since each
// part is read in the layout in which it is written.
// Refuses: a hand-written conversion that cannot be made so.
//
// ptxas cannot tell one ring's memory from another's, so it keeps reads and writes in their order.
// Each part is therefore read before the previous one is written.

#include "Converter.h"
#include "Rewriting.h"

#include "gemmc/Analysis/Layouts.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

#include <map>
#include <numeric>

namespace gemmc {
#define GEN_PASS_DEF_CUTCONVERSIONS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// What a thread reads for one part, and so holds twice while the next is on its way.
static constexpr int64_t kBytesPerPart = 32;

/// The layout of one part of `write`'s tile. With `pairsRows`, a thread holds two neighbouring
/// rows.
static Layout choosePart(WriteOp write, int64_t warps, bool pairsRows) {
  BufferType buffer = write.getBuffer().getType();
  auto [contiguous, sourceBytes] = findSourceOrder(write.getValue());
  int64_t minor = buffer.getMinor(), major = 1 - minor;
  int64_t bytes = tile::getElementBytes(buffer.getElementType());
  SmallVector<Factors> dims(2);
  Coordinates left(write.getValue().getType().getShape());
  // Adds a factor outside those that `dim` has, and returns how much of `wanted` divides it.
  auto take = [&](int64_t dim, int64_t wanted, int64_t stride = 0) {
    int64_t size = std::gcd(left[dim], wanted);
    left[dim] /= size;
    dims[dim].insert(dims[dim].begin(), Factor{size, stride});
    return size;
  };
  int64_t elements = 1;
  if (contiguous == minor) {
    // Eight lanes take one column of 16-byte chunks, which a swizzle spreads over all the banks.
    elements *= take(minor, 16 / std::min(bytes, sourceBytes));
    elements *= pairsRows ? take(major, 2) : 1;
    take(minor, 4, take(major, 8, 1));
  } else {
    // The pattern that a transposing ldmatrix gives, and stmatrix takes.
    elements *= take(minor, std::max<int64_t>(4 / bytes, 2));
    take(minor, 4, 1);
    elements *= take(major, sourceBytes == 1 ? 2 : 1);
    take(major, 8, 4);
  }
  int64_t down = take(major, warps, kWarpThreads);
  take(minor, warps / down, down * kWarpThreads);
  for (int64_t dim : {minor, major})
    elements *= take(dim, std::max<int64_t>(kBytesPerPart / sourceBytes / elements, 1));
  return Layout(dims);
}

namespace {
/// Makes one part of a conversion's tiles. Its reads go to one place, and the rest to another.
class PartMaker {
public:
  PartMaker(Operation *readBefore, Operation *computeBefore)
      : reading(readBefore->getLoc(), readBefore),
        computing(computeBefore->getLoc(), computeBefore) {}

  /// The box of `tile` that starts at `origin` and has the shape of `layout`; null if that would
  /// move elements between threads.
  Value make(Value tile, const Coordinates &origin, const Layout &layout) {
    Type type = withLayout(tile.getType(), layout);
    Key key{tile.getAsOpaquePointer(), type.getAsOpaquePointer(), origin};
    if (!made.contains(key)) {
      Operation *op = tile.getDefiningOp();
      Value part = op ? remake(op, origin, layout, type) : nullptr;
      made[key] = part;
    }
    return made[key];
  }

private:
  Value remake(Operation *op, Coordinates origin, const Layout &layout, Type type) {
    if (auto read = dyn_cast<ReadOp>(op)) {
      reading.setLoc(op->getLoc());
      SmallVector<Value> offsets;
      for (auto [offset, start] : llvm::zip_equal(read.getOffsets(), origin))
        offsets.push_back(Int(reading, offset) + start);
      return ReadOp::create(reading, type, read.getBuffer(), offsets, read.getBlock());
    }
    if (auto constant = dyn_cast<arith::ConstantOp>(op))
      return makeConstant(type,
                          cast<SplatElementsAttr>(constant.getValue()).getSplatValue<Attribute>());
    if (auto slice = dyn_cast<tile::SliceOp>(op)) {
      origin[slice.getDim()] += int64_t(slice.getOffset());
      return make(slice.getSource(), origin, layout);
    }
    SmallVector<Value> operands;
    for (Value operand : op->getOperands())
      if (!operands.emplace_back(isTile(operand) ? makeSource(op, operand, origin, layout)
                                                 : operand))
        return nullptr;
    Operation *copy = computing.clone(*op);
    copy->setOperands(operands);
    Value part = copy->getResult(0);
    part.setType(type);
    if (auto iota = dyn_cast<tile::IotaOp>(op)) {
      Value start = makeConstant(type, computing.getI32IntegerAttr(int32_t(origin[iota.getDim()])));
      return arith::AddIOp::create(computing, part, start);
    }
    return part;
  }

  Value makeSource(Operation *op, Value source, Coordinates origin, const Layout &layout) {
    ArrayRef<int64_t> shape = tile::getShape(source.getType());
    std::optional<Layout> needed;
    if (op->hasTrait<OpTrait::Elementwise>() || isa<tile::BroadcastOp>(op)) {
      needed = layout.projected(shape);
      for (auto [start, size] : llvm::zip_equal(origin, shape))
        start = size == 1 ? 0 : start;
    } else if (auto transpose = dyn_cast<tile::TransposeOp>(op)) {
      needed = getSourceLayout(op, layout, 0);
      applyPermutationToVector(origin, invertPermutationVector(transpose.getOrder()));
    } else if (auto unpack = dyn_cast<tile::UnpackOp>(op);
               unpack && origin[unpack.getDim()] % 2 == 0) {
      needed = joinElements(layout, unpack.getDim(), 2);
      origin[unpack.getDim()] /= 2;
    } else if (isa<tile::ReshapeOp>(op)) {
      // The box that lies between its two corners, if that has the same elements.
      SmallVector<int64_t> strides = computeStrides(tile::getShape(op->getResult(0).getType()));
      Coordinates sides = layout.getShape();
      int64_t first = linearize(origin, strides), count = computeProduct(sides);
      int64_t last = first + linearize(sides, strides) - llvm::sum_of(strides);
      origin = delinearize(first, computeStrides(shape));
      sides = delinearize(last, computeStrides(shape));
      for (auto [side, start] : llvm::zip_equal(sides, origin))
        side = std::max<int64_t>(side + 1 - start, 1);
      if (computeProduct(sides) == count)
        needed = layout.reshaped(sides);
    }
    return needed ? make(source, origin, *needed) : nullptr;
  }

  Value makeConstant(Type type, Attribute element) {
    return arith::ConstantOp::create(computing,
                                     DenseElementsAttr::get(cast<ShapedType>(type), element));
  }

  using Key = std::tuple<const void *, const void *, Coordinates>;
  ImplicitLocOpBuilder reading, computing;
  std::map<Key, Value> made;
};
} // namespace

static LogicalResult cut(WriteOp whole) {
  int64_t warps = getRole(whole).getWarps();
  Layout layout = choosePart(whole, warps, /*pairsRows=*/false);
  // A byte that packs two rows is unpacked by one thread. What this trial makes is dead code.
  if (!PartMaker(whole, whole).make(whole.getValue(), {0, 0}, layout))
    layout = choosePart(whole, warps, /*pairsRows=*/true);
  ArrayRef<int64_t> shape = whole.getValue().getType().getShape();
  Coordinates sides = layout.getShape();
  Operation *previous = whole;
  for (int64_t row = 0; row < shape[0]; row += sides[0])
    for (int64_t column = 0; column < shape[1]; column += sides[1]) {
      Value part = PartMaker(previous, whole).make(whole.getValue(), {row, column}, layout);
      if (!part)
        return whole.emitOpError("needs a tile with a layout, or one whose parts can each be made "
                                 "from reads");
      OpBuilder builder(whole);
      ArrayRef<int64_t> origin = whole.getOffsets();
      previous = WriteOp::create(builder, whole.getLoc(), part, whole.getBuffer(),
                                 ArrayRef<int64_t>{origin[0] + row, origin[1] + column});
    }
  whole.erase();
  return success();
}

namespace {
struct CutConversions : gemmc::impl::CutConversionsBase<CutConversions> {
  void runOnOperation() override {
    for (RoleOp role : getOperation().getOps<RoleOp>()) {
      SmallVector<WriteOp> uncut =
          llvm::filter_to_vector(collect<WriteOp>(role), [](WriteOp write) {
            RankedTensorType type = write.getValue().getType();
            return !getLayoutAttr(type) && type.getRank() == 2;
          });
      if (!role.isConverter() || uncut.empty())
        continue;
      for (WriteOp write : uncut)
        if (failed(cut(write)))
          return signalPassFailure();
      eraseDeadCode(role);
    }
  }
};
} // namespace
