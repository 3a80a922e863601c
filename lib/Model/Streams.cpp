// With no MMAs, a CTA loads a tile, works on it and stores it, in turn. Memory stays busy only if
// enough CTAs do so side by side, and how the tile lies over the threads decides what each costs.
// So this foresees that layout, by the rule that pipe-assign-layouts uses.

#include "Streams.h"

#include "Overlap.h"

#include "gemmc/Analysis/Layouts.h"

using namespace gemmc;
using namespace gemmc::model;
using pipe::kWarpThreads;

static constexpr double kLineBytes = 128, kSectorBytes = 32;

namespace {
/// How one dimension of a tile is dealt out.
struct Spread {
  int64_t registers = 1, lanes = 1, warps = 1;
  /// The neighbours that one thread holds.
  int64_t run = 1;
};

class StreamMeasurer {
public:
  /// Every tile takes its layout from that of `largest`.
  StreamMeasurer(const Access &largest, const Sizes &sizes, int64_t threads)
      : anchor(largest.shape), sizes(sizes), threads(threads),
        minor(largest.contiguous == kNone ? anchor.size() - 1 : size_t(largest.contiguous)) {
    auto shape = llvm::map_to_vector(anchor, [&](const Extent &each) { return each.at(sizes); });
    bool hasRuns = largest.isAligned || largest.contiguous == kNone || shape[minor] < kLongRow;
    int64_t widest = hasRuns ? 16 / largest.elementBytes : 1;
    pipe::Layout layout = getCoalescedLayout(shape, int64_t(minor), widest, threads);
    registers = layout.getRegisterCount();
    for (int64_t dim = 0; dim < layout.getRank(); ++dim) {
      Spread &spread = spreads.emplace_back();
      spread.run = layout.getRun(dim);
      for (pipe::Factor factor : layout.getFactors(dim))
        (factor.isRegister() ? spread.registers
         : factor.isLane()   ? spread.lanes
                             : spread.warps) *= factor.size;
    }
  }

  Demand::Stream measure(const Body &body) const {
    Demand::Stream stream;
    for (const Access &access : body.accesses)
      add(access, stream);
    for (const Arithmetic &arithmetic : body.arithmetic)
      add(arithmetic, stream);
    return stream;
  }

private:
  Spread getSpread(const Shape &shape, size_t dim) const {
    const Extent &own = shape[dim];
    int64_t length = own.at(sizes);
    const Extent *same = llvm::find_if(anchor, [&](const Extent &other) {
      return other.size == own.size && (own.size != kNone || other.written == own.written);
    });
    // A dimension that the anchor lacks is a group of its rows or, if it comes last, of its
    // columns.
    bool isGroup = same == anchor.end();
    size_t place = !isGroup ? same - anchor.begin() : dim + 1 == shape.size() ? minor : minor == 0;
    Spread whole = spreads[std::min(place, spreads.size() - 1)], part;
    if (length == 1 || (!isGroup && same->at(sizes) == length))
      return length == 1 ? part : whole;
    // Each thread has a copy for each of its runs.
    if (!isGroup)
      return {std::clamp<int64_t>(whole.registers / whole.run, 1, length),
              std::min(whole.lanes, length)};
    part.run = std::min(whole.run, length);
    part.lanes = std::clamp<int64_t>(length / part.run, 1, whole.lanes);
    part.warps = std::clamp<int64_t>(length / part.run / part.lanes, 1, whole.warps);
    part.registers = length / part.lanes / part.warps;
    return part;
  }

  double countRegisters(const Shape &shape) const {
    if (shape.count(sizes) == anchor.count(sizes))
      return double(registers);
    int64_t count = 1;
    for (size_t dim = 0; dim < shape.size(); ++dim)
      count *= getSpread(shape, dim).registers;
    return double(count);
  }

  void add(const Access &access, Demand::Stream &stream) const {
    Spread along;
    if (access.contiguous != kNone)
      along = getSpread(access.shape, size_t(access.contiguous));
    auto elements = double(access.shape.count(sizes)), bytes = double(access.elementBytes);
    double own = countRegisters(access.shape), warps = double(threads) / kWarpThreads;
    double vector = access.isAligned ? std::min(double(along.run), 16 / bytes) : 1;
    // What a warp moves in one piece.
    double span = vector * bytes * (vector == double(along.run) ? double(along.lanes) : 1);
    // A large tile whose warps would write short pieces goes through shared memory.
    if (access.isStore && access.contiguous != kNone && !access.isGather && own > 8 &&
        elements >= double(threads) && (vector * bytes < 8 || span < 64)) {
      stream.stagedVectors += own / vector;
      // In a transposition, lanes write rows that lie a whole swizzle pattern apart.
      bool isAcross = spreads[minor].run > along.run;
      stream.bankTurns += own / vector * warps * double(isAcross ? spreads[minor].lanes : 1);
      vector = own;
      span = std::min(double(access.shape[access.contiguous].at(sizes)) * bytes, kLineBytes);
    }
    // Each warp loads its own copy of a small tile, but only one stores it.
    double moved =
        bytes *
        (access.isStore ? elements : warps * std::min(own * double(kWarpThreads), elements));
    stream.vectors += own / vector;
    double row = access.contiguous == kNone
                     ? bytes
                     : double(access.shape[access.contiguous].at(sizes)) * bytes;
    stream.bytes += elements * bytes * std::max(kSectorBytes / row, 1.0);
    stream.narrowRows += !access.isStore && row < 16 ? elements * bytes / row : 0;
    // ptxas keeps narrow elements packed until they are needed.
    stream.registers += access.isStore ? 0 : own * (&access.shape == &anchor ? 1 : bytes / 4);
    stream.lines += moved / std::min(span, kLineBytes);
    stream.partialSectors += access.isStore && span < kSectorBytes ? moved / span : 0;
    stream.loadedBytes += access.isStore ? 0 : elements * bytes;
  }

  void add(const Arithmetic &arithmetic, Demand::Stream &stream) const {
    double own = countRegisters(arithmetic.shape);
    stream.instructions += arithmetic.instructions * own;
    for (int dim : arithmetic.reduced) {
      Spread spread = getSpread(arithmetic.shape, size_t(dim));
      double results = std::max(own / double(spread.registers), 1.0);
      double steps = std::log2(double(spread.lanes));
      stream.shuffleSteps += steps;
      stream.shuffles += results * (steps + (spread.warps > 1 ? double(spread.warps) : 0));
      stream.meetings += spread.warps > 1;
    }
  }

  const Shape &anchor;
  const Sizes &sizes;
  int64_t threads, registers = 1;
  size_t minor;
  SmallVector<Spread, 4> spreads;
};
} // namespace

SmallVector<Demand::Stream, 3> model::measureStreams(const Workload &workload, const Sizes &sizes,
                                                     int64_t threads) {
  auto getRank = [&](const Access &access) {
    return std::pair(access.shape.count(sizes), !access.isStore);
  };
  const Access *largest = nullptr;
  for (const Body &body : workload.bodies)
    for (const Access &access : body.accesses)
      if (!access.shape.empty() && (!largest || getRank(*largest) < getRank(access)))
        largest = &access;
  Access scalar{0, {{{1}}}, 4};
  StreamMeasurer measurer(largest ? *largest : scalar, sizes, threads);
  return llvm::map_to_vector<3>(workload.bodies,
                                [&](auto &body) { return measurer.measure(body); });
}

Estimate model::estimateStreams(const tile::Schedule &schedule, const Demand &demand,
                                const Launch &launch, double memory, const Coefficients &c) {
  auto warpgroups = double(*schedule.warpgroups);
  double perSm = std::ceil(launch.items / launch.sms);
  double crowd = std::min(double(*schedule.ctasPerSm), perSm), turns = std::ceil(perSm / crowd);
  // For one item: as its own CTA sees it, and as it loads the SM's schedulers and its path to L2.
  double alone = 0, issue = 0, path = 0;
  for (auto [index, s] : llvm::enumerate(demand.streams)) {
    double count = launch.iterations[index];
    double instructions = s.instructions + s.shuffles * c.streamShuffle +
                          s.vectors * c.streamVector + s.stagedVectors * c.streamStaged +
                          (index == 0 ? c.streamItem : c.streamIteration);
    double waits = s.shuffleSteps * c.streamShuffleStep + s.meetings * c.streamMeeting;
    // A ring fetches a loop's tiles ahead, so only its first iteration waits in full.
    if (s.loadedBytes > 0)
      alone += c.streamLatency + (index > 0) * count * c.streamLoopLatency;
    double own = s.lines * c.streamLine + s.bankTurns * c.streamConflict +
                 s.narrowRows * c.streamNarrowRow + s.bytes * c.streamByte +
                 s.partialSectors * c.streamSector;
    double slots = instructions * warpgroups * c.streamIssue;
    alone +=
        count * (waits + overlap<1>(instructions * c.streamStep, slots) + own * c.streamSerial);
    issue += count * slots;
    path += count * own;
  }
  if (auto parts = double(*schedule.splitK); parts > 1)
    alone += c.streamSum + parts * c.streamSumPart;
  // Requests from all SMs queue in L2.
  path *= 1 + c.streamQueue * launch.items / perSm / launch.sms;
  // SMs that have one item fewer than the busiest leave memory idle at the end.
  memory *= c.streamMemory * (1 + c.streamIdle * (1 - launch.items / perSm / launch.sms));
  alone *= turns + launch.imbalance - 1;
  double busiest = overlap<2>(issue * perSm, path * perSm, memory);
  double ends = c.streamLaunch + crowd * (c.streamCta + warpgroups * c.streamWarpgroup) +
                (demand.streams.size() > 1) * c.streamRing;
  double time = overlap<1>(alone, busiest) * (1 + demand.pressure * c.streamPressure);
  return {time + ends, longest({{memory, "memory"},
                                {issue * perSm, "arithmetic"},
                                {path * perSm, "the loads and stores of each SM"},
                                {alone, "each CTA's waits for its loads and results"},
                                {ends, "the launch"}})
                           .bound};
}
