// Lowers running sums within a warp.
//
// The digits of the coordinate (see Layout.h) are taken from the innermost out. Each step sums
// groups of neighbours, in registers or by shuffles, and leaves their totals to the next. On the
// way back, each group's start is added to the starts of its members. So a thread shuffles one
// value for each run of its registers, and not each register.

#include "Arithmetic.h"

using namespace gemmc;
using namespace gemmc::pipe;

namespace {
/// A null value stands for a sum of nothing.
class Scanner {
public:
  Scanner(Site &site, Type element)
      : site(site), zero(arith::ConstantOp::create(site, site.getZeroAttr(element))) {}

  /// For each of a thread's `values` along the dimension, the sum of all that come before it.
  Registers findStarts(ArrayRef<Value> values, ArrayRef<Digit> digits) {
    if (digits.empty())
      return {Value()};
    Digit digit = digits.front();
    size_t group = digit.isRegister() ? digit.size : 1;
    Registers starts, totals;
    for (size_t first = 0; first < values.size(); first += group) {
      Value total;
      for (Value value : values.slice(first, group)) {
        starts.push_back(total);
        total = add(total, value);
      }
      if (digit.isLane())
        std::tie(starts.back(), total) = scanLanes(total, digit, digits.size() > 1);
      totals.push_back(total);
    }
    Registers outer = findStarts(totals, digits.drop_front());
    for (auto [index, start] : llvm::enumerate(starts))
      start = add(outer[index / group], start);
    return starts;
  }

  Value add(Value a, Value b) {
    return !a ? b : !b ? a : Arithmetic(site).combine(tile::Combiner::Sum, a, b);
  }
  Value getZero() const { return zero; }

private:
  /// The sum over the earlier lanes along `digit` and, if it is wanted, that over all of them.
  std::pair<Value, Value> scanLanes(Value value, Digit digit, bool wantsTotal) {
    Int place = site.lane() / digit.stride % digit.size;
    auto shuffle = [&](Value from, Int steps) -> Value {
      return thread::ShuffleOp::create(site, from, (site.lane() + steps * digit.stride) & 31,
                                       /*butterfly=*/false);
    };
    for (int64_t distance = 1; distance < digit.size; distance *= 2)
      value = (place < distance).select(value, add(shuffle(value, site.integer(-distance)), value));
    Value start = (place < 1).select(zero, shuffle(value, site.integer(-1)));
    return {start, wantsTotal ? shuffle(value, site.integer(digit.size - 1) - place) : nullptr};
  }

  Site &site;
  Value zero;
};
} // namespace

static Registers lowerWarpCumsum(WarpCumsumOp op, Site &site) {
  Layout layout = getLayout(op), line = layout.with(op.getDim(), {});
  SmallVector<SmallVector<int64_t>> lines(line.getRegisterCount());
  for (auto [index, place] : llvm::enumerate(layout.getRegisterCoordinates()))
    lines[line.getRegister(place)].push_back(int64_t(index));

  Scanner scanner(site, op.getType().getElementType());
  Registers values = site.get(op.getSource());
  for (ArrayRef<int64_t> registers : lines) {
    Registers starts = scanner.findStarts(pick(values, registers), layout.getDigits(op.getDim()));
    for (auto [index, start] : llvm::zip_equal(registers, starts))
      values[index] = !op.getExclusive() ? scanner.add(start, values[index])
                      : start            ? start
                                         : scanner.getZero();
  }
  return values;
}

void gemmc::addScanPatterns(Patterns &patterns) { patterns.add(lowerWarpCumsum); }
