// Lowers atomics on global memory, and the histograms that are counted in shared memory.

#include "Arithmetic.h"
#include "GlobalMemory.h"
#include "SharedMemory.h"
#include "Tiles.h"

using namespace gemmc;
using namespace gemmc::pipe;
using tile::Combiner;

/// PTX has no atomic minimum or maximum of f32. Floats whose sign bit is clear are ordered as
/// signed integers are, and the others in reverse as unsigned ones. Each NaN is given the bits that
/// beat every number.
static void combineFloat(Site &site, bool isMax, Int address, Int inside, Value value) {
  Int isNan = site.integer(arith::CmpFOp::create(site, arith::CmpFPredicate::UNO, value, value));
  Int bits = isNan.select(site.integer(isMax ? std::numeric_limits<int32_t>::max() : -1),
                          arith::BitcastOp::create(site, site.getI32Type(), value));
  Int isNegative = bits < 0;
  thread::ReduceOp::create(site, address, inside & (isNegative ^ 1), ValueRange{bits},
                           isMax ? "global.max.s32" : "global.min.s32");
  thread::ReduceOp::create(site, address, inside & isNegative, ValueRange{bits},
                           isMax ? "global.min.u32" : "global.max.u32");
}

/// `values` are neighbours in memory.
static void combineRun(Site &site, Combiner combiner, const GlobalPlace &place, Registers values) {
  Type element = values.front().getType();
  auto reduce = [&](Int address, ValueRange operands, const Twine &kind) {
    thread::ReduceOp::create(site, address, place.inside, operands, ("global." + kind).str());
  };
  if (element.isF32() && combiner == Combiner::Sum)
    return reduce(place.address, values,
                  values.size() == 1 ? "add.f32"
                                     : "add.v" + std::to_string(values.size()) + ".f32");
  bool isHalf = element.getIntOrFloatBitWidth() == 16;
  for (auto [index, value] : llvm::enumerate(isHalf ? Arithmetic(site).pack(values) : values)) {
    unsigned bits = value.getType().getIntOrFloatBitWidth();
    Int address = place.address + int64_t(index * bits / 8);
    if (isHalf)
      reduce(address, value,
             Twine("add.noftz.") + (element.isBF16() ? "bf16" : "f16") + (bits == 32 ? "x2" : ""));
    else if (element.isF32())
      combineFloat(site, combiner == Combiner::Max, address, place.inside, value);
    else if (combiner == Combiner::Sum)
      reduce(address, value, "add.u" + Twine(bits));
    else
      reduce(address, value, stringifyEnum(combiner) + ".s" + Twine(bits));
  }
}

static void lowerAtomic(tile::AtomicOp op, Site &site) {
  Registers values = site.get(op.getValue());
  auto combine = [&](ArrayRef<int64_t> registers, const GlobalPlace &place) {
    combineRun(site, op.getCombiner(), place, pick(values, registers));
  };
  whenStoring(site, op,
              [&] { forEachGlobalRun(site, op.getAccess(), getLayout(op.getValue()), combine); });
}

void gemmc::countValues(Site &site, Value tile, int64_t bins, Int address) {
  constexpr int64_t binBytes = 4;
  int64_t width = std::gcd<int64_t>(bins, 4), threads = site.getRole().getThreads();
  for (int64_t first = 0; first < bins; first += threads * width) {
    Int bin = site.thread() * width + first;
    site.when(first + threads * width <= bins ? site.always() : bin < bins, [&] {
      thread::StoreSharedOp::create(site, address + bin * binBytes,
                                    Registers(width, site.integer(0)));
    });
  }
  syncTeam(site, site.getRole().getWarps());
  Int counts = holdsFirstCopy(site, getLayout(tile));
  for (Value value : site.get(tile))
    thread::ReduceOp::create(site, site.integer(value) * binBytes + address,
                             counts & site.integer(value).within(bins), ValueRange{site.integer(1)},
                             "shared.add.u32");
}

void gemmc::addAtomicPatterns(Patterns &patterns) { patterns.add(lowerAtomic); }
