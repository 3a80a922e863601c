// Lowers the operations that stay within registers and warps.

#include "Tiles.h"

#include "Arithmetic.h"
#include "PackedArithmetic.h"

#include "gemmc/Analysis/Layouts.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace gemmc;
using namespace gemmc::pipe;

void gemmc::forEachRun(const Layout &layout, int64_t dim, int64_t width,
                       function_ref<void(ArrayRef<int64_t>, const Coordinates &)> visit) {
  for (const Coordinates &first : layout.getRegisterCoordinates()) {
    if (first[dim] % width != 0)
      continue;
    SmallVector<int64_t> registers;
    for (Coordinates next = first; next[dim] < first[dim] + width; ++next[dim])
      registers.push_back(layout.getRegister(next));
    visit(registers, first);
  }
}

Int gemmc::getThreadPart(Site &site, ArrayRef<Digit> digits, Int warp, Int lane) {
  Int part = site.integer(0);
  for (Digit digit : digits) {
    if (digit.isRegister())
      continue;
    Int number = digit.isWarp() ? warp / (digit.stride / kWarpThreads) : lane / digit.stride;
    bool isOutermost = digit.stride * digit.size == getTileThreads(site.getRole());
    part = part + (isOutermost ? number : number % digit.size) * digit.step;
  }
  return part;
}

Int gemmc::holdsFirstCopy(Site &site, const Layout &layout) {
  if (layout.getDistinctThreads() == getTileThreads(site.getRole()))
    return site.always();
  SmallVector<Digit> digits;
  for (int64_t dim = 0; dim < layout.getRank(); ++dim)
    for (Factor factor : layout.getFactors(dim))
      digits.push_back({factor, factor.stride});
  Int first = getThreadPart(site, digits, site.warp(), site.lane());
  return first.equals(site.thread());
}

Int gemmc::getThreadPart(Site &site, const Layout &layout, int64_t dim, int64_t granule) {
  SmallVector<Digit> digits = layout.getDigits(dim);
  llvm::erase_if(digits, [&](Digit digit) { return granule % (digit.step * digit.size) == 0; });
  return getThreadPart(site, digits, site.warp(), site.lane());
}

/// A scalar counts as a tile of one register.
static size_t countRegisters(Value value) {
  return std::max<int64_t>(getRegisterCount(value.getType()), 1);
}

static Registers lowerConstant(arith::ConstantOp op, Site &site) {
  return Registers(countRegisters(op), Arithmetic(site).constant(op.getValue()));
}

static Registers lowerSplat(tile::SplatOp op, Site &site) {
  return Registers(countRegisters(op), site.get(op.getSource()).front());
}

/// A tile of one element has no factors, so every thread holds it.
static Registers lowerExtract(tile::ExtractOp op, Site &site) { return site.get(op.getSource()); }

static Registers lowerElementwise(Operation *op, Site &site) {
  SmallVector<Registers> operands =
      llvm::map_to_vector(op->getOperands(), [&](Value operand) { return site.get(operand); });
  // Broadcast tiles repeat their values, and each distinct result is computed once.
  DenseMap<SmallVector<Value, 3>, Value> computed;
  Registers results(countRegisters(op->getResult(0)));
  for (auto [index, result] : llvm::enumerate(results)) {
    SmallVector<Value, 3> elements;
    for (const Registers &operand : operands)
      elements.push_back(operand[operand.size() == 1 ? 0 : index]);
    Value &known = computed[elements];
    result = known = known ? known : Arithmetic(site).apply(op, elements);
  }
  return results;
}

static Registers lowerRearrangement(Operation *op, Site &site) {
  return pick(site.getAllOperands(), getSourceRegisters(op));
}

static Registers lowerUnpack(tile::UnpackOp op, Site &site) {
  Registers bytes = site.get(op.getSource()), results;
  Layout from = getLayout(op.getSource());
  for (Coordinates place : getLayout(op).getRegisterCoordinates()) {
    bool isHigh = place[op.getDim()] % 2 != 0;
    place[op.getDim()] /= 2;
    results.push_back(
        PackedArithmetic(site).unpack(bytes[from.getRegister(place)], isHigh, op.getPacking()));
  }
  return results;
}

static Registers lowerPin(PinOp op, Site &site) {
  Registers values = site.get(op.getValue());
  return thread::PinOp::create(site, ValueRange(values).getTypes(), values).getResults();
}

static Registers lowerIota(tile::IotaOp op, Site &site) {
  Layout layout = getLayout(op);
  Int own = getThreadPart(site, layout, op.getDim());
  llvm::SmallDenseMap<int64_t, Value> values;
  Registers results;
  for (const Coordinates &place : layout.getRegisterCoordinates()) {
    Value &value = values[place[op.getDim()]];
    results.push_back(value = value ? value : Value(own + place[op.getDim()]));
  }
  return results;
}

/// The product behind `value`, if it may skip its own rounding.
static arith::MulFOp getContractible(Value value) {
  auto product = value.getDefiningOp<arith::MulFOp>();
  bool may = product && bitEnumContainsAny(product.getFastmath(), arith::FastMathFlags::contract);
  return may ? product : nullptr;
}

/// Adds up `products` in that many chains of FMAs, and returns the sum of each.
static Registers addInChains(Site &site, ArrayRef<Value> products, size_t chains) {
  Registers sums(products.take_front(chains));
  for (size_t next = sums.size(); next < products.size(); ++next) {
    arith::MulFOp product = getContractible(products[next]);
    Value &sum = sums[next % chains];
    sum = math::FmaOp::create(site, product.getLhs(), product.getRhs(), sum);
  }
  return sums;
}

static Registers lowerWarpReduce(WarpReduceOp op, Site &site) {
  Layout from = getLayout(op.getSource()), to = getLayout(op);
  SmallVector<Registers> groups(to.getRegisterCount());
  for (auto [value, place] :
       llvm::zip_equal(site.get(op.getSource()), from.getRegisterCoordinates()))
    groups[to.getRegister(place)].push_back(value);

  Registers results;
  for (Registers &group : groups) {
    // An FMA's result is ready four instructions later, so four chains keep the thread busy.
    if (op.getCombiner() == tile::Combiner::Sum && llvm::all_of(group, getContractible))
      group = addInChains(site, group, llvm::divideCeil(4, groups.size()));
    // A tree, for the sake of both latency and rounding.
    for (size_t next = 0; next + 1 < group.size(); next += 2)
      group.push_back(Arithmetic(site).combine(op.getCombiner(), group[next], group[next + 1]));
    Value total = group.back();
    for (Factor factor : from.getFactors(op.getDim()))
      for (int64_t mask = factor.stride; factor.isLane() && mask < factor.stride * factor.size;
           mask *= 2)
        total = Arithmetic(site).combine(
            op.getCombiner(), total,
            thread::ShuffleOp::create(site, total, site.integer(mask), /*butterfly=*/true));
    results.push_back(total);
  }
  return results;
}

void gemmc::addTilePatterns(Patterns &patterns) {
  patterns.add(lowerConstant);
  patterns.add(lowerSplat);
  patterns.add(lowerExtract);
  patterns.add(lowerIota);
  patterns.add(lowerUnpack);
  patterns.add(lowerPin);
  patterns.add(lowerWarpReduce);
  patterns.addWhere([](Operation *op) { return op->hasTrait<OpTrait::Elementwise>(); },
                    lowerElementwise);
  patterns.addWhere([](Operation *op) { return op->hasTrait<tile::Rearranges>(); },
                    lowerRearrangement);
}
