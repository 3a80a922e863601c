#include "gemmc/Analysis/Edges.h"

#include "gemmc/Analysis/Effects.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace gemmc;

/// `index` as a base, which is null for a constant, plus a constant.
static std::pair<Value, int64_t> splitConstant(Value index) {
  if (std::optional<int64_t> constant = getConstantIntValue(index))
    return {nullptr, *constant};
  auto sum = index.getDefiningOp<arith::AddIOp>();
  std::optional<int64_t> added = sum ? getConstantIntValue(sum.getRhs()) : std::nullopt;
  return added ? std::pair(sum.getLhs(), *added) : std::pair(index, int64_t(0));
}

/// Whether two stores of one item lie apart along some dimension other than `moved`.
static bool areApart(const tile::Access &a, const tile::Access &b, int64_t moved) {
  auto getExtent = [](const tile::Access &access, int64_t dim) {
    return access.along[dim] < 0 ? 1 : access.shape[access.along[dim]];
  };
  return llvm::any_of(llvm::seq<int64_t>(int64_t(a.indices.size())), [&](int64_t dim) {
    auto [baseA, first] = splitConstant(a.indices[dim]);
    auto [baseB, second] = splitConstant(b.indices[dim]);
    return dim != moved && baseA == baseB &&
           (first + getExtent(a, dim) <= second || second + getExtent(b, dim) <= first);
  });
}

namespace {
/// Proves, from the stores backwards, that each stored element is a function of its coordinate.
class EdgeProof {
public:
  explicit EdgeProof(MovableEdge &edge) : edge(edge) { markDependents(edge.start); }

  bool holdsFor(tile::StoreOp store) {
    tile::Access access = store.getAccess();
    auto *moved = llvm::find_if_not(access.indices, [&](Value index) { return isFixed(index); });
    if (access.isGather() || moved == access.indices.end())
      return false;
    int64_t dim = moved - access.indices.begin(), tileDim = access.along[dim];
    auto [base, offset] = splitConstant(*moved);
    if (base != edge.start || tileDim < 0 || access.shape[tileDim] != edge.size)
      return false;
    // Two items may store to one element only if each stores one value there, and so only once.
    for (Operation *parent = store->getParentOp(); !isa<tile::WorkOp>(parent);
         parent = parent->getParentOp())
      if (!isa<scf::IfOp>(parent) || !hasFixedControl(parent))
        return false;
    for (MovableEdge::Store &earlier : edge.stores)
      if (earlier.op.getView() == store.getView() && !areApart(earlier.op.getAccess(), access, dim))
        return false;
    edge.stores.push_back({store, dim, offset});
    return (!store.getWhen() || isFixed(store.getWhen())) &&
           (!store.getUntil() || isFixed(store.getUntil())) && follows(access, tileDim) &&
           require(store.getValue(), tileDim) && proveRequired();
  }

private:
  void markDependents(Value start) {
    SmallVector<Value> pending{start};
    while (!pending.empty()) {
      Value value = pending.pop_back_val();
      if (!dependents.insert(value).second)
        continue;
      for (OpOperand &use : value.getUses()) {
        Operation *user = use.getOwner();
        Operation *owner = isa<scf::YieldOp>(user) ? user->getParentOp() : user;
        auto loop = dyn_cast<scf::ForOp>(owner);
        int64_t result = int64_t(use.getOperandNumber()) - (user == loop ? 3 : 0);
        bool reachesOne = owner != user || (loop && result >= 0);
        for (int64_t index = 0; index < owner->getNumResults(); ++index) {
          if (reachesOne && index != result)
            continue;
          pending.push_back(owner->getResult(index));
          if (loop)
            pending.push_back(loop.getRegionIterArg(index));
        }
      }
    }
  }

  /// Whether `value` stays the same when the tile moves.
  bool isFixed(Value value) const { return !dependents.contains(value); }

  bool hasFixedControl(Operation *op) const {
    return llvm::all_of(op->getOperands().take_front(isa<scf::ForOp>(op) ? 3 : 1),
                        [&](Value control) { return isFixed(control); });
  }

  /// Whether `value` is the tile's start plus something fixed.
  bool movesWithStart(Value value) const {
    auto sum = value.getDefiningOp<arith::AddIOp>();
    return value == edge.start ||
           (sum && ((isFixed(sum.getRhs()) && movesWithStart(sum.getLhs())) ||
                    (isFixed(sum.getLhs()) && movesWithStart(sum.getRhs()))));
  }

  /// Adds to what must be proved: that along `dim`, `tile` is a function of the coordinate. A claim
  /// that was made before counts as true, which is induction over the iterations of a loop.
  bool require(Value tile, int64_t dim) {
    if (!isa<TensorType>(tile.getType()) || tile::getShape(tile.getType())[dim] == 1)
      return isFixed(tile);
    if (claimed.insert({tile, dim}).second)
      required.emplace_back(tile, dim);
    return true;
  }

  bool proveRequired() {
    while (!required.empty())
      if (auto [tile, dim] = required.pop_back_val(); !follows(tile, dim))
        return false;
    return true;
  }

  bool follows(const tile::Access &access, int64_t tileDim) {
    tile::Argument view(access.view);
    for (auto [dim, index] : llvm::enumerate(access.indices)) {
      if (access.along[dim] != tileDim) {
        if (!require(index, tileDim))
          return false;
        continue;
      }
      if (!movesWithStart(index))
        return false;
      StartAlignment &alignment = edge.alignment;
      alignment.scaleBlock = std::lcm(alignment.scaleBlock, access.block[dim]);
      if (view.getStrides()[dim] == 1)
        alignment.unit = std::lcm(alignment.unit, 16 / view.getElementBytes());
    }
    return true;
  }

  bool followsThroughRegions(Value tile, int64_t dim) {
    auto argument = dyn_cast<BlockArgument>(tile);
    Operation *op = argument ? argument.getOwner()->getParentOp() : tile.getDefiningOp();
    unsigned index =
        argument ? argument.getArgNumber() - 1 : cast<OpResult>(tile).getResultNumber();
    if (auto loop = dyn_cast<scf::ForOp>(op); loop && !require(loop.getInitArgs()[index], dim))
      return false;
    return hasFixedControl(op) && llvm::all_of(op->getRegions(), [&](Region &region) {
             return require(region.front().getTerminator()->getOperand(index), dim);
           });
  }

  bool follows(Value tile, int64_t dim) {
    Operation *op = tile.getDefiningOp();
    if (!op || op->getNumRegions() > 0)
      return followsThroughRegions(tile, dim);
    auto requireAll = [&] {
      return llvm::all_of(op->getOperands(), [&](Value operand) { return require(operand, dim); });
    };
    if (auto sum = dyn_cast<arith::AddIOp>(op)) {
      auto iota = sum.getLhs().getDefiningOp<tile::IotaOp>();
      auto splat = sum.getRhs().getDefiningOp<tile::SplatOp>();
      if (iota && splat && int64_t(iota.getDim()) == dim)
        return movesWithStart(splat.getSource());
    }
    return TypeSwitch<Operation *, bool>(op)
        .Case(
            [](arith::ConstantOp constant) { return isa<SplatElementsAttr>(constant.getValue()); })
        .Case([&](tile::IotaOp iota) { return int64_t(iota.getDim()) != dim; })
        .Case([&](tile::LoadOp load) { return follows(load.getAccess(), dim); })
        .Case<tile::SplatOp, tile::BroadcastOp>([&](auto) { return requireAll(); })
        .Case([&](tile::TransposeOp t) { return require(t.getSource(), t.getOrder()[dim]); })
        .Case<tile::SliceOp, tile::ReduceOp, tile::CumsumOp, tile::ConcatOp>(
            [&](auto along) { return int64_t(along.getDim()) != dim && requireAll(); })
        .Case([&](tile::ReshapeOp reshape) {
          ArrayRef<int64_t> from = reshape.getSource().getType().getShape();
          ArrayRef<int64_t> to = reshape.getType().getShape();
          for (size_t source = 0; source < from.size(); ++source)
            if (from[source] == to[dim] &&
                computeProduct(from.take_front(source)) == computeProduct(to.take_front(dim)))
              return require(reshape.getSource(), int64_t(source));
          return false;
        })
        .Case<tile::DotOp, tile::ScaledDotOp>([&](auto dot) {
          // The operands are the left side, the right side and the accumulator.
          ValueRange sides = dot->getOperands().drop_back();
          for (auto [place, operand] : llvm::enumerate(sides))
            if (int64_t(2 * place / sides.size()) == dim ? !require(operand, 0) : !isFixed(operand))
              return false;
          return require(dot.getAcc(), dim);
        })
        .Default([&](Operation *) { return op->hasTrait<OpTrait::Elementwise>() && requireAll(); });
  }

  MovableEdge &edge;
  DenseSet<Value> dependents;
  DenseSet<std::pair<Value, int64_t>> claimed;
  SmallVector<std::pair<Value, int64_t>> required;
};
} // namespace

std::optional<MovableEdge> gemmc::findMovableEdge(tile::WorkOp work, unsigned axis) {
  Value index = work.getBody()->getArgument(axis);
  auto start = index.hasOneUse() ? dyn_cast<arith::MulIOp>(*index.user_begin()) : nullptr;
  std::optional<int64_t> size = start ? getConstantIntValue(start.getRhs()) : std::nullopt;
  if (!size)
    return std::nullopt;
  MovableEdge edge{start, *size, {}, {}};
  EdgeProof proof(edge);
  WalkResult result = tile::getKernel(work).walk([&](Operation *op) {
    auto load = dyn_cast<tile::LoadOp>(op);
    auto store = dyn_cast<tile::StoreOp>(op);
    // What is updated in place would be updated twice, as would anything else that has an effect.
    bool isSafe = load    ? !isWritten(load.getView())
                  : store ? proof.holdsFor(store)
                          : !work->isProperAncestor(op) || !hasEffect<MemoryEffects::Write>(op);
    return isSafe ? WalkResult::advance() : WalkResult::interrupt();
  });
  return result.wasInterrupted() || edge.stores.empty() ? std::nullopt : std::optional(edge);
}
