// Reads a workload off a kernel in the tile dialect.

#include "gemmc/Model/Workload.h"

#include "Blocks.h"
#include "Scalars.h"

#include "gemmc/Analysis/Conversions.h"
#include "gemmc/Analysis/Effects.h"
#include "gemmc/Analysis/Reductions.h"
#include "gemmc/Analysis/RunningMaximum.h"
#include "gemmc/Analysis/Scalars.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace gemmc;
using namespace gemmc::model;

static bool isDot(Operation *op) { return op->hasTrait<tile::Dot>(); }

/// Looks through what a copy or a wgmma descriptor can do. A tile that is reordered before the loop
/// of its `dot` costs that loop no more than one that is only loaded there.
static Value getSource(Value tile, Operation *dot) {
  auto loop = dot->getParentOfType<scf::ForOp>();
  auto isFree = [&](Operation *op) {
    return isa<tile::TransposeOp, tile::SliceOp>(op) ||
           (isa<tile::ReshapeOp>(op) && loop && !loop->isAncestor(op));
  };
  while (tile.getDefiningOp() && isFree(tile.getDefiningOp()))
    tile = tile.getDefiningOp()->getOperand(0);
  return tile;
}

/// Whether `matrix` is a loaded tile with only the mask of a ragged end. tile-skip-masks will drop
/// that mask, or keep it to the last iteration.
static bool isOnlyMasked(Value matrix, Operation *dot) {
  auto narrowing = matrix.getDefiningOp<arith::TruncFOp>();
  auto select = narrowing ? narrowing.getIn().getDefiningOp<arith::SelectOp>() : nullptr;
  auto widening = select ? select.getTrueValue().getDefiningOp<arith::ExtFOp>() : nullptr;
  return widening && widening.getIn().getType() == matrix.getType() &&
         getSource(widening.getIn(), dot).getDefiningOp<tile::LoadOp>() &&
         !dependsOn(select.getCondition(),
                    [](Operation *op) {
                      return isa<tile::LoadOp>(op) && isa<TensorType>(op->getResult(0).getType());
                    }) &&
         matchPattern(select.getFalseValue(), m_PosZeroFloat()) &&
         tile::Schedule::of(dot).skipMasks != false;
}

/// Whether threads store that side in each iteration, for `dot` and for one that transposes it.
static bool isStoredForTwo(Operation *dot, bool side) {
  Value matrix = getMatrices(dot)[side];
  Operation *source = matrix.getDefiningOp();
  return source && source->getBlock() == dot->getBlock() && !isa<tile::TransposeOp>(source) &&
         isReadBothWays(matrix) && !getSource(matrix, dot).getDefiningOp<tile::LoadOp>();
}

/// Issue slots for each element. The special-function unit has an eighth of the lanes.
static double countInstructions(Operation *op) {
  return TypeSwitch<Operation *, double>(op)
      .Case<math::ErfOp>([](auto) { return 20; })
      // A row's elements share their divisor's reciprocal.
      .Case([](arith::DivFOp quotient) {
        Operation *divisor = quotient.getRhs().getDefiningOp();
        return isa_and_nonnull<tile::BroadcastOp, tile::SplatOp, arith::ConstantOp>(divisor) ? 6
                                                                                             : 12;
      })
      .Case<math::SqrtOp, arith::FloorDivSIOp, arith::CeilDivSIOp, math::SinOp, math::CosOp>(
          [](auto) { return 12; })
      .Case<math::ExpOp, math::Exp2Op, math::LogOp, math::Log2Op, math::RsqrtOp, math::TanhOp,
            tile::CumsumOp, tile::HistogramOp>([](auto) { return 6; })
      .Case<arith::MaximumFOp, arith::MinimumFOp, arith::SelectOp, arith::CmpFOp, arith::CmpIOp,
            tile::ReduceOp>([](auto) { return 2; })
      .Case<math::AbsFOp, arith::NegFOp, arith::ConstantOp>([](auto) { return 0; })
      .Default([](Operation *other) { return other->hasTrait<OpTrait::Elementwise>() ? 1 : 0; });
}

/// The elements of `part` for each of `whole`.
static double getShare(Value part, Value whole) {
  return double(computeProduct(tile::getShape(part.getType()))) /
         double(computeProduct(tile::getShape(whole.getType())));
}

/// The instructions for each element of a converted operand.
static double countConversion(Value matrix, ArrayRef<Operation *> steps) {
  double instructions = 0.5;
  for (Operation *step : steps)
    instructions += countInstructions(step) * getShare(step->getResult(0), matrix);
  const auto *unpack = llvm::find_if(steps, llvm::IsaPred<tile::UnpackOp>);
  // Up to three steps after an unpack are done a word at a time; see PackedArithmetic.h.
  if (unpack == steps.end() || instructions > 6)
    return instructions + (unpack == steps.end() ? 0 : 3);
  bool isWide = tile::getElementBytes(matrix.getType()) > 1;
  bool isFloat = cast<tile::UnpackOp>(*unpack).getPacking() == tile::Packing::E2M1;
  bool isScaled = llvm::any_of(steps, llvm::IsaPred<arith::MulFOp>);
  // Unless K is reordered, a thread gathers each word from several.
  bool isInterleaved = llvm::any_of(steps, [](Operation *step) {
    return isa<tile::TransposeOp>(step) && tile::getShape(step->getResult(0).getType()).size() > 2;
  });
  int64_t forEight = !isWide ? 10 + 4 * isScaled : (isFloat ? 18 : 12) + 3 * isScaled;
  return double(forEight + (isInterleaved ? 0 : isWide ? 7 : 3)) / 8;
}

/// Whether each variable of `loop` only passes through the accumulators of dots.
static bool onlyAccumulates(scf::ForOp loop) {
  auto accumulates = [&](BlockArgument carried) {
    for (Value sum = carried; sum.hasOneUse(); sum = sum.user_begin()->getResult(0)) {
      OpOperand &use = *sum.use_begin();
      if (&use == loop.getTiedLoopYieldedValue(carried))
        return sum != carried && getElementTypeOrSelf(sum).isF32();
      if (!isa<tile::DotOp, tile::ScaledDotOp>(use.getOwner()) ||
          &use != &use.getOwner()->getOpOperands().back())
        return false;
    }
    return false;
  };
  return loop.getNumResults() > 0 && llvm::all_of(loop.getRegionIterArgs(), accumulates);
}

/// Whether every variable of `loop` belongs to a running softmax.
static bool isRunningSoftmax(scf::ForOp loop) {
  SmallVector<RunningMaximum, 1> maxima = findRunningMaxima(loop);
  return !maxima.empty() && llvm::all_of(loop.getRegionIterArgs(), [&](BlockArgument carried) {
    return llvm::any_of(maxima, [&](const RunningMaximum &each) { return each.holds(carried); });
  });
}

/// Whether `loop` holds all the dots and other loops of its kernel, stores nothing, and only
/// gathers sums, maxima, minima or a running softmax.
static bool isLoneReduction(scf::ForOp loop) {
  auto rulesItOut = [&](Operation *op) {
    auto load = dyn_cast<tile::LoadOp>(op);
    bool rules = loop->isAncestor(op)
                     ? isa<tile::StoreOpInterface, scf::WhileOp>(op)
                     : isDot(op) || (isa<LoopLikeOpInterface>(op) && !op->isAncestor(loop));
    return rules || (load && isWritten(load.getView())) ? WalkResult::interrupt()
                                                        : WalkResult::advance();
  };
  if (loop.getNumResults() == 0 || !isa<tile::WorkOp>(loop->getParentOp()) ||
      loop->getParentOp()->walk(rulesItOut).wasInterrupted())
    return false;
  SmallVector<RunningMaximum, 1> maxima = findRunningMaxima(loop);
  return llvm::all_of(loop.getRegionIterArgs(), [&](BlockArgument carried) {
    return findReduction(loop, carried) ||
           llvm::any_of(maxima, [&](const RunningMaximum &each) { return each.holds(carried); });
  });
}

namespace {
class Reader {
public:
  Reader(Workload &workload, tile::WorkOp work) : workload(workload), work(work), blocks(work) {
    work.walk([&](Operation *op) {
      hasExtract |= isa<tile::ExtractOp>(op);
      if (isDot(op))
        for (bool side : {false, true})
          noteOperand(op, side);
    });
    workload.sizes = blocks.sizes;
    for (BlockArgument index : work.getBody()->getArguments()) {
      std::optional<MovableEdge> edge = findMovableEdge(work, index.getArgNumber());
      workload.axes.push_back(
          {blocks.getLength(index), edge ? std::optional(edge->alignment) : std::nullopt});
    }
    workload.bodies.emplace_back();
    read(*work.getBody(), 0, 0);
  }

private:
  void noteOperand(Operation *dot, bool side) {
    Value matrix = getMatrices(dot)[side];
    matrices.insert(getSource(matrix, dot));
    if (getOrigin(dot, side) != Origin::Converted &&
        !(isStoredForTwo(dot, side) && Conversion::find(matrix)))
      return;
    for (Operation *op : findConversion(matrix)) {
      conversions.insert(op);
      auto load = dyn_cast<tile::LoadOp>(op);
      if (load && !load.getAccess().isBlocked() && 2 * getShare(load, matrix) >= 1)
        matrices.insert(load);
    }
  }

  /// `axes` are those of the work loop on which it depends whether, and how often, `block` runs.
  void read(Block &block, int body, unsigned axes) {
    for (Operation &op : block) {
      if (auto loop = dyn_cast<scf::ForOp>(op)) {
        read(loop, body, axes);
      } else if (auto branch = dyn_cast<scf::IfOp>(op)) {
        read(*branch.thenBlock(), body, axes | blocks.getAxes(branch.getCondition()));
      } else if (auto load = dyn_cast<tile::LoadOp>(op)) {
        if (isa<TensorType>(load.getType()))
          add(load.getAccess(), load, body, axes);
      } else if (auto store = dyn_cast<tile::StoreOpInterface>(op)) {
        Access &access = add(store.getAccess(), store.getValue(), body, ~0U);
        access.isStore = true;
        access.isRagged = isa<tile::StoreOp>(op) && cast<tile::StoreOp>(op).getUntil();
      } else if (isDot(&op)) {
        workload.bodies[body].dots.push_back(readDot(&op));
      } else if (op.getNumResults() == 1 && isa<TensorType>(op.getResult(0).getType())) {
        addArithmetic(&op, workload.bodies[body]);
      }
    }
  }

  void read(scf::ForOp loop, int parent, unsigned axes) {
    int index = int(workload.bodies.size());
    workload.bodies[parent].hasLoops = true;
    Body &body = workload.bodies.emplace_back();
    body.parent = parent;
    body.length = blocks.getLength(loop.getInductionVar());
    bool accumulates = onlyAccumulates(loop);
    for (Value carried : loop.getRegionIterArgs()) {
      if (!isa<TensorType>(carried.getType()))
        continue;
      // An outer loop's variable keeps its registers inside this one.
      if (!isa<BlockArgument>(loop.getTiedLoopInit(cast<BlockArgument>(carried))->get()))
        body.carried.push_back(blocks.getShape(carried));
      workload.sumsAcrossTiles |= !accumulates && getElementTypeOrSelf(carried).isF32();
    }
    read(*loop.getBody(), index, axes | body.length.axes);
    Body &done = workload.bodies[index];
    bool hasDots =
        loop.walk([](Operation *op) { return WalkResult(failure(isDot(op))); }).wasInterrupted();
    done.isSoftmax = hasDots && !findRunningMaxima(loop).empty();
    bool onlyMultiplies = (accumulates || (hasDots && isRunningSoftmax(loop))) && !done.hasLoops &&
                          llvm::none_of(done.accesses, [](Access &a) { return a.isStore; });
    done.canSplit = (onlyMultiplies || (isLoneReduction(loop) && (hasDots || !done.hasLoops))) &&
                    !hasExtract && loop->getParentOp() == work;
    auto isVector = [](const Shape &shape) {
      return llvm::count_if(shape, [](const Extent &extent) { return extent.written > 1; }) <= 1;
    };
    // The model misjudges the shared memory that it takes to combine the matrices of other loops
    // with dots. And an epilogue that follows such a loop's exchange cannot overlap the next item.
    done.offersSplit =
        done.canSplit &&
        (onlyMultiplies || !hasDots ||
         (llvm::all_of(done.carried, isVector) && workload.schedule.overlapEpilogue != true));
  }

  int getView(Value value) {
    auto *found = llvm::find_if(workload.views, [&](View &view) { return view.value == value; });
    if (found != workload.views.end())
      return int(found - workload.views.begin());
    tile::Argument view(value);
    workload.views.push_back(
        {value, view.getName(), view.isConstant(), view.getType().hasStaticShape()});
    return int(workload.views.size()) - 1;
  }

  Access &add(const tile::Access &access, Value tile, int body, unsigned axes) {
    tile::Argument view(access.view);
    Access result{getView(access.view), blocks.getShape(access), view.getElementBytes()};
    result.edges.assign(access.shape.size(), kNone);
    for (auto [own, value] : llvm::zip_equal(result.shape, blocks.getShape(tile)))
      own = own.size == kNone ? value : own;
    for (auto [dim, start] : llvm::enumerate(access.indices)) {
      axes |= blocks.getAxes(start);
      if (access.along[dim] < 0)
        continue;
      Extent &extent = result.shape[access.along[dim]];
      extent.written = llvm::divideCeil(extent.written, access.block[dim]);
      auto index = dyn_cast_or_null<BlockArgument>(blocks.getIndex(access, int64_t(dim)));
      if (index && index.getOwner() == work.getBody())
        result.edges[access.along[dim]] = int(index.getArgNumber());
    }
    result.isGather = access.isGather();
    result.isBlocked = access.isBlocked();
    for (auto [dim, extent] : llvm::enumerate(result.shape))
      if (access.repeatsAlong(int64_t(dim)))
        extent = {1};
    result.axes = axes;
    result.feedsMma = matrices.contains(tile);
    if (std::optional<int64_t> dim = access.getContiguousTileDim()) {
      result.contiguous = int(*dim);
      int64_t viewDim = *access.getViewDim(*dim);
      result.isAligned = view.getRowAlignment(viewDim) % 16 == 0;
      for (auto [other, stride] : llvm::enumerate(view.getStrides()))
        if (int64_t(other) != viewDim && access.along[other] >= 0 && ShapedType::isStatic(stride))
          result.pitchAlignment = std::gcd(result.pitchAlignment, stride * result.elementBytes);
      int64_t step = getDivisor(access.indices[viewDim]);
      result.startsAligned = access.block[viewDim] > 1 || step * result.elementBytes % 16 == 0;
    }
    return workload.bodies[body].accesses.emplace_back(std::move(result));
  }

  Dot readDot(Operation *op) {
    std::array<Value, 2> operands = getMatrices(op);
    Shape result = blocks.getShape(op->getResult(0)), left = blocks.getShape(operands[0]);
    Dot dot{{result[0], result[1]},
            left[1].size == kNone ? blocks.getShape(operands[1])[1] : left[1],
            tile::getElementBytes(operands[0].getType())};
    if (auto scaled = dyn_cast<tile::ScaledDotOp>(op)) {
      int64_t count = std::max(scaled.getLhsScale().getType().getDimSize(1),
                               scaled.getRhsScale().getType().getDimSize(1));
      dot.isScaled = true;
      dot.scaleDepth = count > 1 ? dot.depth.written / count : 0;
      dot.scaleRows = {countRowsSharing(scaled.getLhsScale()),
                       countRowsSharing(scaled.getRhsScale())};
    }
    dot.isFresh = isa<tile::DotStartOp>(op) ? op->getNumOperands() == 2
                                            : matchPattern(op->getOperands().back(), m_Constant());
    dot.isAccumulated = isOnlyAccumulated(op);
    for (bool side : {false, true}) {
      dot.isRagged[side] = isOnlyMasked(operands[side], op);
      dot.origins[side] = dot.isRagged[side] ? Origin::Stored : getOrigin(op, side);
      dot.isStoredForTwo[side] = isStoredForTwo(op, side);
      bool isConverted = dot.origins[side] == Origin::Converted;
      dot.suitsConverter[side] = (isConverted || dot.isStoredForTwo[side]) &&
                                 op->getParentOfType<scf::ForOp>() &&
                                 Conversion::find(operands[side]);
      if (!isConverted && !dot.suitsConverter[side])
        continue;
      // How such a dot groups its partial sums depends on its tiles.
      workload.sumsAcrossTiles = true;
      SmallVector<Operation *> steps = findConversion(operands[side]);
      dot.isPacked |= llvm::any_of(steps, llvm::IsaPred<tile::UnpackOp>);
      dot.conversion[side] = countConversion(operands[side], steps);
    }
    return dot;
  }

  void addArithmetic(Operation *op, Body &body) {
    double instructions = countInstructions(op);
    if (instructions == 0 || conversions.contains(op))
      return;
    auto reduce = dyn_cast<tile::ReduceOp>(op);
    workload.sumsAcrossTiles |=
        isa<tile::CumsumOp>(op) && getElementTypeOrSelf(op->getResult(0)).isF32();
    Shape shape = blocks.getShape(reduce || isa<tile::HistogramOp>(op) ? op->getOperand(0)
                                                                       : op->getResult(0));
    auto *same = llvm::find_if(body.arithmetic, [&](const Arithmetic &other) {
      return llvm::equal(other.shape, shape, [](const Extent &a, const Extent &b) {
        return a.written == b.written && a.size == b.size;
      });
    });
    Arithmetic &total = same != body.arithmetic.end() ? *same : body.arithmetic.emplace_back();
    total.shape = shape;
    total.instructions += instructions;
    total.masking += isa<arith::SelectOp, arith::CmpIOp>(op) ? instructions : 0;
    if (reduce) {
      total.reduced.push_back(int(reduce.getDim()));
      workload.sumsAcrossTiles |= reduce.getCombiner() == tile::Combiner::Sum &&
                                  getElementTypeOrSelf(reduce.getType()).isF32();
    }
  }

  Workload &workload;
  tile::WorkOp work;
  Blocks blocks;
  DenseSet<Value> matrices;
  bool hasExtract = false;
  /// Operations that their dots account for.
  DenseSet<Operation *> conversions;
};
} // namespace

FailureOr<Workload> Workload::read(func::FuncOp kernel) {
  auto loops = kernel.getOps<tile::WorkOp>();
  if (!llvm::hasSingleElement(loops))
    return kernel.emitError("the cost model needs a kernel with one `tile.work` loop");
  Workload workload{kernel, tile::Schedule::of(kernel)};
  Reader reader(workload, *loops.begin());
  workload.variables = findVariables(workload);
  return workload;
}

std::string Variable::getName() const {
  std::string name = tile::Argument(argument).getName();
  return dim == kNone ? name : name + "." + std::to_string(dim);
}

Sizes Workload::getProbes() const {
  return llvm::map_to_vector<4>(sizes, [](const BlockSize &size) { return size.probe; });
}

const Body *Workload::findSplitLoop(const Body &body) const {
  if (body.parent == kNone)
    return nullptr;
  return body.canSplit ? &body : findSplitLoop(bodies[body.parent]);
}

bool Workload::hasDots() const {
  return llvm::any_of(bodies, [](const Body &body) { return !body.dots.empty(); });
}
