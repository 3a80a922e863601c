#include "Overlaps.h"

#include "Rewriting.h"

using namespace gemmc;

bool gemmc::isWorkLoop(Operation *op) { return isa<tile::WorkOp, pipe::WorkOp>(op); }

Operation *gemmc::getEnclosingLoop(Operation *op) {
  do
    op = op->getParentOp();
  while (op && !isa<scf::ForOp, tile::WorkOp, pipe::WorkOp>(op));
  return op;
}

static tile::Access getAccess(Operation *op) {
  return cast<tile::ViewAccessOpInterface>(op).getAccess();
}

/// The value of a constant scalar, or of a constant tile.
static std::optional<int64_t> getConstant(Value value) {
  APInt constant;
  return matchPattern(value, m_ConstantInt(&constant)) ? std::optional(constant.getSExtValue())
                                                       : std::nullopt;
}

/// Expands an index into a sum, as far as it is made of sums and constant multiples.
class Overlaps::SumBuilder {
public:
  /// Adds `factor` times `value`, whose dimension `d` runs along dimension `dims[d]` of the access.
  /// `isWhole` says that `value` is the whole coordinate, so that a negative one drops the element.
  void add(Value value, ArrayRef<int64_t> dims, int64_t factor, bool isWhole) {
    ArrayRef<int64_t> shape = tile::getShape(value.getType());
    SmallVector<int64_t, 2> varying;
    for (auto [size, dim] : llvm::zip_equal(shape, dims))
      if (size > 1)
        varying.push_back(dim);
    Operation *op = value.getDefiningOp();
    if (std::optional<int64_t> constant = getConstant(value); constant && fits(factor * *constant))
      sum.constant += factor * *constant;
    else if (!op || --budget < 0 || !expand(op, dims, varying, factor, isWhole))
      addTerm({value, varying}, factor);
  }

  void addTerm(const Unknown &unknown, int64_t factor) {
    sum.terms[unknown] += factor;
    if (sum.terms[unknown] == 0)
      sum.terms.erase(unknown);
  }

  Sum sum;

private:
  static bool fits(int64_t number) { return llvm::isInt<32>(number); }

  bool expand(Operation *op, ArrayRef<int64_t> dims, ArrayRef<int64_t> varying, int64_t factor,
              bool isWhole) {
    if (auto iota = dyn_cast<tile::IotaOp>(op)) {
      if (tile::getShape(iota.getType())[iota.getDim()] > 1)
        addTerm({nullptr, {dims[iota.getDim()]}}, factor);
    } else if (isa<tile::SplatOp>(op)) {
      add(op->getOperand(0), {}, factor, isWhole);
    } else if (isa<tile::BroadcastOp>(op)) {
      add(op->getOperand(0), dims, factor, isWhole);
    } else if (isa<tile::ReshapeOp>(op)) {
      return expandReshape(op, varying, factor, isWhole);
    } else if (isa<arith::AddIOp, arith::SubIOp>(op)) {
      add(op->getOperand(0), dims, factor, false);
      add(op->getOperand(1), dims, isa<arith::AddIOp>(op) ? factor : -factor, false);
    } else if (isa<arith::MulIOp>(op)) {
      unsigned scaled = getConstant(op->getOperand(0)) ? 1 : 0;
      std::optional<int64_t> by = getConstant(op->getOperand(1 - scaled));
      if (!by || !fits(factor * *by))
        return false;
      add(op->getOperand(scaled), dims, factor * *by, false);
    } else if (isa<arith::SelectOp>(op) && isWhole) {
      // A mask only takes elements away.
      unsigned kept = getConstant(op->getOperand(1)).value_or(0) < 0 ? 2 : 1;
      if (getConstant(op->getOperand(3 - kept)).value_or(0) >= 0)
        return false;
      add(op->getOperand(kept), dims, factor, true);
    } else {
      return false;
    }
    return true;
  }

  /// Looks through a reshape that only adds or drops dimensions of size 1.
  bool expandReshape(Operation *op, ArrayRef<int64_t> varying, int64_t factor, bool isWhole) {
    auto longSides = [](Value tile) {
      return llvm::filter_to_vector(tile::getShape(tile.getType()),
                                    [](int64_t size) { return size > 1; });
    };
    Value source = op->getOperand(0);
    if (longSides(source) != longSides(op->getResult(0)))
      return false;
    SmallVector<int64_t> dims;
    for (int64_t size : tile::getShape(source.getType()))
      dims.push_back(size > 1 ? varying.consume_front() : -1);
    add(source, dims, factor, isWhole);
    return true;
  }

  /// Operations still to be looked into. An index that is used twice is expanded twice.
  int budget = 200;
};

const Overlaps::Place &Overlaps::getPlace(Operation *op) {
  auto [entry, isNew] = places.try_emplace(op);
  Place &place = entry->second;
  if (!isNew)
    return place;
  tile::Access access = getAccess(op);
  place.shape = access.shape;
  for (auto [index, tileDim, block] : llvm::zip_equal(access.indices, access.along, access.block)) {
    SumBuilder builder;
    bool runs = tileDim >= 0 && access.shape[tileDim] > 1;
    int64_t rank = int64_t(tile::getShape(index.getType()).size());
    builder.add(index, llvm::to_vector(llvm::seq(rank)), 1, /*isWhole=*/!runs);
    if (runs)
      builder.addTerm({nullptr, {tileDim}}, 1);
    place.coordinates.push_back(block == 1 ? std::optional(builder.sum) : std::nullopt);
  }
  return place;
}

/// The least and greatest value of a sum. Either end may be infinite.
struct Overlaps::Interval {
  double low = 0, high = 0;

  void add(Interval term, int64_t factor) {
    low += double(factor) * (factor > 0 ? term.low : term.high);
    high += double(factor) * (factor > 0 ? term.high : term.low);
  }

  static Interval of(const Unknown &unknown, ArrayRef<int64_t> shape) {
    constexpr double infinity = std::numeric_limits<double>::infinity();
    if (!unknown.value)
      return {0, double(shape[unknown.dims[0]] - 1)};
    auto below = [&](Value bound) {
      std::optional<int64_t> constant = getConstant(bound);
      return constant ? double(std::max<int64_t>(*constant - 1, 0)) : infinity;
    };
    auto argument = dyn_cast<BlockArgument>(unknown.value);
    if (auto work = argument ? dyn_cast<tile::WorkOp>(argument.getOwner()->getParentOp()) : nullptr)
      return {0, below(work.getCounts()[argument.getArgNumber()])};
    scf::ForOp loop = scf::getForInductionVarOwner(unknown.value);
    if (loop && getConstant(loop.getLowerBound()).value_or(-1) >= 0)
      return {0, below(loop.getUpperBound())};
    return {-infinity, infinity};
  }
};

bool Overlaps::changesIn(Value value, Operation *loop) {
  if (!loop || !loop->isAncestor(value.getParentBlock()->getParentOp()))
    return false;
  auto [entry, isNew] = changes.try_emplace({value, loop});
  if (isNew)
    entry->second = dependsOn(value, [&](Operation *op) {
      auto load = dyn_cast<tile::LoadOp>(op);
      return loop->isAncestor(op) && (isa<scf::ForOp, tile::WorkOp, pipe::WorkOp>(op) ||
                                      (load && isWritten(load.getView())));
    });
  return entry->second;
}

bool Overlaps::mayMeet(Operation *a, Operation *b, Operation *loop, bool apart) {
  const Place &first = getPlace(a), &second = getPlace(b);
  for (auto [x, y] : llvm::zip_equal(first.coordinates, second.coordinates)) {
    if (!x || !y)
      continue;
    auto factorIn = [](const Sum &sum, const Unknown &unknown) {
      auto term = sum.terms.find(unknown);
      return term == sum.terms.end() ? 0 : term->second;
    };
    // The difference of the two sums, less its terms in the loop's own index.
    Interval rest{double(x->constant - y->constant), double(x->constant - y->constant)};
    int64_t stride = 0;
    auto cancels = [&](const Unknown &unknown) {
      int64_t factor = factorIn(*x, unknown);
      if (!unknown.dims.empty() || factor != factorIn(*y, unknown))
        return false;
      if (!apart || unknown.value != cast<scf::ForOp>(loop).getInductionVar())
        return !changesIn(unknown.value, loop);
      stride = std::abs(factor) * getConstant(cast<scf::ForOp>(loop).getStep()).value_or(1);
      return true;
    };
    for (auto &[unknown, factor] : x->terms)
      if (!cancels(unknown))
        rest.add(Interval::of(unknown, first.shape), factor);
    for (auto &[unknown, factor] : y->terms)
      if (!cancels(unknown))
        rest.add(Interval::of(unknown, second.shape), -factor);

    if (stride == 0 ? rest.low > 0 || rest.high < 0
                    : -double(stride) < rest.low && rest.high < double(stride))
      return false;
    // Stores that interleave, such as `2 * k` and `2 * k + 1`, lie between two multiples.
    if (stride != 0 && std::ceil(rest.low / double(stride)) > rest.high / double(stride))
      return false;
  }
  return true;
}

bool Overlaps::mayOverlap(Operation *a, Operation *b) { return mayMeet(a, b, nullptr, false); }

bool Overlaps::mayOverlapAcross(Operation *a, Operation *b, scf::ForOp loop) {
  return mayMeet(a, b, loop, true);
}

bool Overlaps::mayEverOverlap(Operation *a, Operation *b, Operation *work) {
  return mayMeet(a, b, work, false);
}

bool Overlaps::haveSameElements(Operation *a, Operation *b) {
  const Place &first = getPlace(a), &second = getPlace(b);
  auto isOneElement = [](const Place &place) {
    return llvm::all_of(place.shape, [](int64_t size) { return size == 1; });
  };
  return (first.shape == second.shape || (isOneElement(first) && isOneElement(second))) &&
         first.coordinates == second.coordinates &&
         !llvm::is_contained(first.coordinates, std::nullopt);
}

bool Overlaps::overlapsItsNeighbour(Operation *op, Value position, const DenseSet<Value> &moving) {
  tile::Access access = getAccess(op);
  for (auto [sum, tileDim, index] :
       llvm::zip_equal(getPlace(op).coordinates, access.along, access.indices)) {
    // A sum leaves out masks, which may keep the tiles apart.
    if (!sum || isa<TensorType>(index.getType()) || index.getDefiningOp<arith::SelectOp>()) {
      if (moving.contains(index))
        return false;
      continue;
    }
    for (auto &[unknown, factor] : sum->terms) {
      bool leaves = unknown.value == position
                        ? std::abs(factor) >= (tileDim < 0 ? 1 : access.shape[tileDim])
                        : unknown.value && moving.contains(unknown.value);
      if (leaves)
        return false;
    }
  }
  return true;
}
