// Gives each tile a layout, which says the thread and register of each element (see Layout.h).
//
//     %s = tile.load ... -> tensor<64x1xf32>   =>   ... -> tensor<64x1xf32, #pipe.layout<
//                                                              [warp:4, reg:2, lane:8/4], []>>
//
// Needs: rings formed.
// Leaves: a layout in the type of every tile but a gather's indices and the converter's, and each
// reduction as pipe.warp_reduce, with an exchange between two of them if it crosses warps.
//
// Layouts spread outwards from the MMAs, or from the largest memory access where there is no MMA.
// Where two meet, a tile that is cheap to make again is made again; any other is exchanged through
// shared memory, once, and --explain says so.

#include "Converter.h"
#include "Rewriting.h"
#include "Scans.h"

#include "gemmc/Analysis/Gathers.h"
#include "gemmc/Analysis/Layouts.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

namespace gemmc {
#define GEN_PASS_DEF_ASSIGNLAYOUTS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

static ArrayRef<int64_t> shapeOf(Value value) { return tile::getShape(value.getType()); }

/// The value whose layout `use` must agree with; null if it takes any.
static Value getPartner(OpOperand &use) {
  Operation *op = use.getOwner();
  if (auto loop = dyn_cast<LoopLikeOpInterface>(op))
    return loop.getTiedLoopResult(&use);
  if (isYield(op))
    return op->getParentOp()->getResult(use.getOperandNumber());
  if (auto store = dyn_cast<tile::StoreOpInterface>(op))
    return use.get() == store.getValue() ? nullptr : store.getValue();
  if (isa<tile::HistogramOp>(op))
    return nullptr;
  if (auto mma = dyn_cast<MmaStartOp>(op); mma && mma.readsRegisters(use))
    return nullptr;
  return op->getNumResults() == 1 && isTile(op->getResult(0)) ? op->getResult(0) : nullptr;
}

/// The partner's layout, given that of the operand; nothing if that does not decide it.
static std::optional<Layout> forward(OpOperand &use, const Layout &layout) {
  Operation *op = use.getOwner();
  if (op->hasTrait<tile::Rearranges>())
    return getRearrangedLayout(op, layout);
  if (auto unpack = dyn_cast<tile::UnpackOp>(op))
    return splitElements(layout, unpack.getDim(), 2);
  // An index tile may be smaller than the tile that it addresses.
  if (isa<tile::ViewAccessOpInterface, WarpReduceOp, PackOp>(op))
    return std::nullopt;
  return layout.projected(shapeOf(getPartner(use)));
}

/// The operand's layout, given that of its partner; nothing if there is none or several.
static std::optional<Layout> backward(OpOperand &use, const Layout &layout) {
  Operation *op = use.getOwner();
  if (op->hasTrait<tile::Rearranges>())
    return getSourceLayout(op, layout, use.getOperandNumber());
  if (auto unpack = dyn_cast<tile::UnpackOp>(op))
    return joinElements(layout, unpack.getDim(), 2);
  if (auto pack = dyn_cast<PackOp>(op))
    return getPackedLayout(pack, layout);
  if (isa<tile::ReduceOp, WarpReduceOp>(op))
    return std::nullopt;
  return layout.projected(shapeOf(use.get()));
}

static void setLayout(Value value, const Layout &layout) {
  value.setType(withLayout(value.getType(), layout));
  if (auto constant = value.getDefiningOp<arith::ConstantOp>())
    constant.setValueAttr(cast<DenseElementsAttr>(constant.getValue())
                              .resizeSplat(cast<ShapedType>(value.getType())));
  if (auto loop = value.getDefiningOp<LoopLikeOpInterface>())
    loop.getTiedLoopRegionIterArg(cast<OpResult>(value)).setType(value.getType());
}

static bool hasLayout(Value value) { return getLayoutAttr(value.getType()) != nullptr; }

/// Whether `value` comes from memory and constants by steps that work in any layout.
static bool isCheapToRemake(Value value, int64_t depth = 0) {
  constexpr int64_t maxDepth = 8;
  Operation *op = value.getDefiningOp();
  if (!op || depth > maxDepth || !(isMovable(op) || isa<ReadOp>(op)) ||
      op->hasTrait<tile::NeedsPlanning>() ||
      isa<WarpReduceOp, WarpCumsumOp, tile::SliceOp, tile::ConcatOp, tile::ReshapeOp,
          tile::UnpackOp>(op))
    return false;
  return llvm::all_of(op->getOperands(), [&](Value operand) {
    return !isTile(operand) || isCheapToRemake(operand, depth + 1);
  });
}

namespace {
class Assigner {
public:
  explicit Assigner(func::FuncOp kernel)
      : kernel(kernel), threads(getConsumerWarps(kernel) * kWarpThreads) {}

  LogicalResult run() {
    // A constant shared by unrelated tiles would tie their layouts together.
    for (Operation *op : collect<Operation *>(kernel))
      if (isa<arith::ConstantOp, tile::SplatOp, tile::IotaOp>(op) && isTile(op->getResult(0)))
        for (OpOperand &use : llvm::make_early_inc_range(llvm::drop_begin(op->getUses())))
          use.set(OpBuilder(op).clone(*op)->getResult(0));
    addressing = findAddressOps(kernel);
    addressing.insert_range(findUncutConversions(kernel));
    for (Operation *op : collect<Operation *>(kernel)) {
      if (addressing.contains(op))
        continue;
      for (OpOperand &use : op->getOpOperands())
        if (isTile(use.get()) && getPartner(use))
          uses.push_back(&use);
      llvm::copy_if(op->getResults(), std::back_inserter(tiles), isTile);
    }
    if (llvm::all_of(tiles, hasLayout) &&
        !contains<tile::ReduceOp, tile::CumsumOp, tile::HistogramOp>(kernel))
      return success();

    if (failed(anchorMmas()))
      return failure();
    do
      while (spread(/*forwards=*/true) || spread(/*forwards=*/false)) {
      }
    while (seed());
    for (Operation *op : collect<Operation *>(kernel))
      if (!addressing.contains(op) && failed(reconcile(op)))
        return failure();
    eraseDeadCode(kernel);
    return success();
  }

private:
  LogicalResult anchorMmas() {
    for (MmaStartOp mma : collect<MmaStartOp>(kernel)) {
      Value rows = mma.getRowOperand().get();
      if ((isTile(rows) && !mma.getPacked()) || isTile(mma.getColumnOperand().get()))
        return mma.emitError(
            "this MMA's operands are not in shared memory; run --pipe-form-rings first");
      std::optional<MmaTiling> tiling = mma.getTiling();
      if (!tiling)
        return mma.emitError("the schedule's warpgroups cannot cover this MMA");
      setLayout(mma, Layout::accumulator(*tiling, mma.getSwap()));
      if (mma.getPacked() && !hasLayout(rows))
        assign(rows, getFragmentLayout(mma));
    }
    return success();
  }

  static bool assign(Value value, const std::optional<Layout> &layout) {
    auto argument = dyn_cast<BlockArgument>(value);
    if (layout && argument)
      value =
          cast<LoopLikeOpInterface>(argument.getOwner()->getParentOp()).getTiedLoopResult(argument);
    if (layout)
      setLayout(value, *layout);
    return layout.has_value();
  }

  bool spread(bool forwards) {
    bool changed = false;
    for (size_t index = 0; index < uses.size(); ++index) {
      OpOperand &use = *uses[forwards ? index : uses.size() - 1 - index];
      Value operand = use.get(), partner = getPartner(use);
      if (forwards && hasLayout(operand) && !hasLayout(partner))
        changed |= assign(partner, forward(use, getLayout(operand)));
      if (!forwards && hasLayout(partner) && !hasLayout(operand))
        changed |= assign(operand, backward(use, getLayout(partner)));
    }
    return changed;
  }

  static std::optional<tile::Access> getAccess(Value value) {
    if (auto load = value.getDefiningOp<tile::LoadOp>())
      return load.getAccess();
    for (Operation *user : value.getUsers())
      if (auto store = dyn_cast<tile::StoreOpInterface>(user); store && store.getValue() == value)
        return store.getAccess();
    return std::nullopt;
  }

  /// Lays out the largest tile that nothing has reached, for coalesced access.
  bool seed() {
    auto rank = [](Value value) {
      return std::tuple(!hasLayout(value), computeProduct(shapeOf(value)),
                        getAccess(value).has_value());
    };
    Value best = *llvm::max_element(tiles, [&](Value a, Value b) { return rank(a) < rank(b); });
    if (hasLayout(best))
      return false;
    ArrayRef<int64_t> shape = shapeOf(best);
    std::optional<tile::Access> access = getAccess(best);
    std::optional<int64_t> minor = access ? access->getContiguousTileDim() : std::nullopt;
    int64_t elementBytes =
        isa<TensorType>(best.getType()) ? tile::getElementBytes(best.getType()) : 4;
    int64_t bytes = access ? getRunBytes(kernel, *access) : 16;
    Layout layout = getCoalescedLayout(shape, minor.value_or(shape.size() - 1),
                                       std::max<int64_t>(bytes / elementBytes, 1), threads);
    setLayout(best, layout);
    if (layout.getRegisterCount() > 32 && layout.getDistinctThreads() * 8 <= threads)
      emitWarning(best.getLoc(), "only ")
          << layout.getDistinctThreads() << " of " << threads
          << " threads can share this tile, which is slow; make its sizes multiples of 32";
    return true;
  }

  /// Writes `value` to a buffer, and reads it back from `offset` along `dim`.
  static Value passThrough(ImplicitLocOpBuilder &builder, Value value, BufferType buffer,
                           const Layout &layout, int64_t dim, int64_t offset) {
    auto share = ShareOp::create(builder, buffer, value);
    explain(share, "a [{0}] tile changes hands through {1} bytes of shared memory",
            llvm::iterator_range(shapeOf(value)), buffer.getBytes());
    SmallVector<Value> offsets(buffer.getRank(), Int(builder, 0));
    offsets[dim] = Int(builder, offset);
    return ReadOp::create(builder, withLayout(value.getType(), layout), share, offsets,
                          SmallVector<int64_t>(buffer.getRank(), 1));
  }

  static Value exchange(ImplicitLocOpBuilder &builder, Value value, const Layout &layout,
                        int64_t dim = 0, int64_t offset = 0) {
    ArrayRef<int64_t> shape = shapeOf(value);
    auto buffer = BufferType::swizzled(shape, getElementTypeOrSelf(value), shape.size() - 1);
    return passThrough(builder, value, buffer, layout, dim, offset);
  }

  Value convert(Value value, const Layout &layout) {
    Type type = withLayout(value.getType(), layout);
    if (value.getType() == type)
      return value;
    if (Value known = converted.lookup({value, type}))
      return known;
    ImplicitLocOpBuilder builder(value.getLoc(), value.getContext());
    builder.setInsertionPointAfterValue(value);
    if (!isCheapToRemake(value))
      return converted[{value, type}] = exchange(builder, value, layout);
    Operation *remade = builder.clone(*value.getDefiningOp());
    setLayout(remade->getResult(0), layout);
    for (OpOperand &use : remade->getOpOperands())
      if (isTile(use.get()))
        use.set(convert(use.get(), *backward(use, layout)));
    return converted[{value, type}] = remade->getResult(0);
  }

  /// Replaces `op`'s result with `value`, brought to the layout that its users were promised.
  void replace(Operation *op, Value value) {
    op->getResult(0).replaceAllUsesWith(convert(value, getLayout(op->getResult(0))));
  }

  void expand(tile::ReduceOp reduce) {
    ImplicitLocOpBuilder builder(reduce.getLoc(), reduce);
    int64_t dim = reduce.getDim();
    auto inWarps = [&](Value value) -> Value {
      Type type = withLayout(value.getType(), getLayout(value).warpReduced(dim));
      return WarpReduceOp::create(builder, type, value, reduce.getCombiner(), dim);
    };
    Value partial = inWarps(reduce.getSource());
    if (shapeOf(partial)[dim] > 1)
      partial = inWarps(exchange(builder, partial, getLayout(partial).gathered(dim)));
    replace(reduce, partial);
  }

  /// A layout whose pattern of threads starts afresh with each part.
  Layout chooseJoinedLayout(tile::ConcatOp concat) const {
    int64_t dim = concat.getDim();
    Coordinates piece(shapeOf(concat));
    for (Value part : concat.getParts())
      piece[dim] = std::gcd(piece[dim], shapeOf(part)[dim]);
    return *Layout::coalesced(piece, piece.size() - 1, 1, threads)
                .resized(dim, shapeOf(concat)[dim]);
  }

  /// For a slice, concat, reshape or unpack that would move elements between threads.
  void rearrangeInSharedMemory(Operation *op) {
    ImplicitLocOpBuilder builder(op->getLoc(), op);
    Value source = op->getOperand(0), result = op->getResult(0);
    Layout layout = getLayout(result);
    if (auto slice = dyn_cast<tile::SliceOp>(op))
      return replace(op, exchange(builder, source, layout, slice.getDim(), slice.getOffset()));
    Operation *copy = builder.clone(*op);
    std::optional<Layout> joined = forward(op->getOpOperand(0), getLayout(source));
    if (auto concat = dyn_cast<tile::ConcatOp>(op); concat && !joined)
      joined = chooseJoinedLayout(concat);
    if (joined) {
      for (OpOperand &use : copy->getOpOperands())
        use.set(convert(use.get(), *backward(use, *joined)));
      setLayout(copy->getResult(0), *joined);
      return replace(op, copy->getResult(0));
    }
    copy->erase();
    auto rowMajor = BufferType::get(op->getContext(), shapeOf(result), getElementTypeOrSelf(result),
                                    layout.getRank() - 1, /*swizzle=*/0);
    replace(op, passThrough(builder, source, rowMajor, layout, 0, 0));
  }

  LogicalResult reconcile(Operation *op) {
    if (auto reduce = dyn_cast<tile::ReduceOp>(op)) {
      expand(reduce);
      return success();
    }
    if (auto pack = dyn_cast<PackOp>(op); pack && packsByShuffles(pack))
      return success();
    if (auto mma = dyn_cast<MmaStartOp>(op); mma && mma.getPacked())
      mma.getRowOperand().set(convert(mma.getRowOperand().get(), getFragmentLayout(mma)));
    for (OpOperand &use : op->getOpOperands()) {
      Value partner = isTile(use.get()) ? getPartner(use) : nullptr;
      if (!partner || isa<WarpReduceOp>(op))
        continue;
      std::optional<Layout> needed = backward(use, getLayout(partner));
      if (!needed) {
        rearrangeInSharedMemory(op);
        break;
      }
      if (isa<tile::InFlightType>(use.get().getType()) && *needed != getLayout(use.get()))
        return op->emitError("an MMA in flight cannot change its layout");
      use.set(convert(use.get(), *needed));
    }
    if (auto cumsum = dyn_cast<tile::CumsumOp>(op))
      replace(op,
              expandCumsum(cumsum, [](ImplicitLocOpBuilder &builder, Value value,
                                      const Layout &to) { return exchange(builder, value, to); }));
    if (auto histogram = dyn_cast<tile::HistogramOp>(op))
      replace(op, expandHistogram(histogram));
    return success();
  }

  func::FuncOp kernel;
  int64_t threads;
  DenseSet<Operation *> addressing;
  SmallVector<Value> tiles;
  SmallVector<OpOperand *> uses;
  DenseMap<std::pair<Value, Type>, Value> converted;
};

struct AssignLayouts : gemmc::impl::AssignLayoutsBase<AssignLayouts> {
  void runOnOperation() override {
    if (failed(expectDone<tile::DotOp, tile::ScaledDotOp, tile::DotStartOp>(getOperation(),
                                                                            "tile-expand-dots")))
      return signalPassFailure();
    if (failed(Assigner(getOperation()).run()))
      signalPassFailure();
    exchanges += collect<ShareOp>(getOperation()).size();
  }
};
} // namespace
