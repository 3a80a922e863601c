// Lowers the operations that stay within registers and warps.

#include "KernelLowering.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

#include <numeric>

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

Int KernelLowering::getThreadPart(ArrayRef<Digit> digits, Int warpNumber, Int laneNumber) {
  Int part = gpu.integer(0);
  for (Digit digit : digits) {
    if (digit.isRegister())
      continue;
    Int number =
        digit.isWarp() ? warpNumber / (digit.stride / kWarpThreads) : laneNumber / digit.stride;
    bool isOutermost = digit.stride * digit.size == int64_t(role.getThreads());
    part = part + (isOutermost ? number : number % digit.size) * digit.step;
  }
  return part;
}

Int KernelLowering::holdsFirstCopy(const Layout &layout) {
  if (layout.getDistinctThreads() == int64_t(role.getThreads()))
    return gpu.integer(1, /*bits=*/1);
  SmallVector<Digit> digits;
  for (int64_t dim = 0; dim < layout.getRank(); ++dim)
    for (Factor factor : layout.getFactors(dim))
      digits.push_back({factor, factor.stride});
  Int first = getThreadPart(digits, gpu.integer(warp), gpu.integer(lane));
  return first.equals(gpu.integer(warp) * kWarpThreads + lane);
}

std::pair<Int, int64_t> KernelLowering::getBlockedStart(const Layout &layout, int64_t dim,
                                                        Int start, int64_t divisor, int64_t block) {
  // The granule must not cut a digit: each then lies wholly inside it, or steps by multiples of it.
  int64_t granule = std::gcd(divisor, block);
  SmallVector<Digit> digits = layout.getDigits(dim);
  for (Digit digit : llvm::reverse(digits))
    if (!digit.isRegister() && granule % (digit.step * digit.size) != 0)
      granule = std::gcd(granule, digit.step);
  llvm::erase_if(digits, [&](Digit digit) { return granule % (digit.step * digit.size) == 0; });
  return {start + getThreadPart(digits, gpu.integer(warp), gpu.integer(lane)), granule};
}

void KernelLowering::lowerElementwise(Operation *op) {
  SmallVector<Registers> operands =
      llvm::map_to_vector(op->getOperands(), [&](Value operand) { return get(operand); });
  // Broadcast tiles repeat their values, and each distinct result is computed once.
  DenseMap<SmallVector<Value, 3>, Value> computed;
  Registers results(std::max<int64_t>(getRegisterCount(op->getResult(0).getType()), 1));
  for (auto [index, result] : llvm::enumerate(results)) {
    SmallVector<Value, 3> elements;
    for (const Registers &operand : operands)
      elements.push_back(operand[operand.size() == 1 ? 0 : index]);
    Value &known = computed[elements];
    result = known = known ? known : arithmetic.apply(op, elements);
  }
  // Left free, a promotion sinks below later MMAs, and its partial sum then spills.
  auto isPartialSum = [](Value operand) { return operand.getDefiningOp<MmaAwaitOp>() != nullptr; };
  if (results[0].getType().isF32() && llvm::any_of(op->getOperands(), isPartialSum))
    results = gpu.pin(results);
  define(op->getResult(0), results);
}

void KernelLowering::lowerRearrangement(Operation *op) {
  Value source = op->getOperand(0);
  if (isa<tile::ReshapeOp>(op))
    return define(op->getResult(0), get(source));
  Layout from = getLayout(source);
  ArrayRef<int64_t> shape = tile::getShape(source.getType());
  Registers all = flatten(op->getOperands()), results;
  for (Coordinates place : getLayout(op->getResult(0)).getRegisterCoordinates()) {
    int64_t part = 0;
    if (auto slice = dyn_cast<tile::SliceOp>(op))
      place[slice.getDim()] += slice.getOffset();
    else if (auto concat = dyn_cast<tile::ConcatOp>(op))
      part = place[concat.getDim()] / shape[concat.getDim()];
    else if (auto transpose = dyn_cast<tile::TransposeOp>(op))
      applyPermutationToVector(place, invertPermutationVector(transpose.getOrder()));
    // getRegister ignores what lies beyond the source, which is how it is broadcast and joined.
    results.push_back(all[part * from.getRegisterCount() + from.getRegister(place)]);
  }
  define(op->getResult(0), results);
}

void KernelLowering::lower(tile::IotaOp op) {
  Layout layout = getLayout(op);
  Int own = getThreadPart(layout, op.getDim());
  llvm::SmallDenseMap<int64_t, Value> values;
  Registers results;
  for (const Coordinates &place : layout.getRegisterCoordinates()) {
    Value &value = values[place[op.getDim()]];
    results.push_back(value = value ? value : Value(own + place[op.getDim()]));
  }
  define(op, results);
}

void KernelLowering::lower(WarpReduceOp op) {
  Layout from = getLayout(op.getSource()), to = getLayout(op);
  SmallVector<Registers> groups(to.getRegisterCount());
  for (auto [value, place] : llvm::zip_equal(get(op.getSource()), from.getRegisterCoordinates()))
    groups[to.getRegister(place)].push_back(value);

  Registers results;
  for (Registers &group : groups) {
    // A tree, for the sake of both latency and rounding.
    for (size_t next = 0; next + 1 < group.size(); next += 2)
      group.push_back(arithmetic.combine(op.getCombiner(), group[next], group[next + 1]));
    Value total = group.back();
    for (Factor factor : from.getFactors(op.getDim()))
      for (int64_t mask = factor.stride; factor.isLane() && mask < factor.stride * factor.size;
           mask *= 2)
        total = arithmetic.combine(op.getCombiner(), total, gpu.shuffleXor(total, mask));
    results.push_back(total);
  }
  define(op, results);
}
