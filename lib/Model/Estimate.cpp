// The parts of an SM work at once, so an iteration takes about as long as the busiest of them, or
// as the waits that one warpgroup makes in turn. A wave of items takes as long as its iterations,
// or as its bytes take to come from memory. Nothing overlaps perfectly, so where two times overlap
// they are combined by a norm, which is a little above their maximum.

#include "gemmc/Model/Estimate.h"

#include "Overlap.h"
#include "Streams.h"

using namespace gemmc;
using namespace gemmc::model;

ArrayRef<Coefficients::Entry> Coefficients::getEntries() {
  static const Entry entries[] = {
#define COEFFICIENT(member, name) {name, &Coefficients::member},
#include "gemmc/Model/Coefficients.def"
#undef COEFFICIENT
  };
  return entries;
}

Coefficients Coefficients::from(const Measurements &measurements) {
  Coefficients result;
  for (auto [name, member] : getEntries())
    for (const Measurements *source : {&Measurements::getBuiltIn(), &measurements})
      if (auto found = source->model.find(name.str()); found != source->model.end())
        result.*member = found->second;
  return result;
}

namespace {
class Estimator {
public:
  Estimator(const tile::Schedule &schedule, const Demand &demand, const Launch &launch,
            const Gpu &gpu, const Coefficients &coefficients)
      : schedule(schedule), demand(demand), launch(launch), gpu(gpu), c(coefficients),
        warpgroups(double(*schedule.warpgroups)) {}

  Estimate run() const {
    if (!demand.streams.empty())
      return estimateStreams(schedule, demand, launch, getMemoryTime(), c);
    // Full waves have as many CTAs on each SM as fit. The last one has what is left.
    auto crowd = double(*schedule.ctasPerSm);
    double perWave = launch.sms * crowd, parts = double(*schedule.splitK);
    // `launch` counts each part of a split as an item. Under `split_tail`, the first waves have
    // whole items.
    double whole = schedule.splitTail == true ? std::floor(launch.items / perWave / parts) : 0;
    double items = std::max(launch.items - whole * perWave * parts, 1.0);
    double full = std::ceil(items / perWave) - 1;
    double left = items - full * perWave, memory = getMemoryTime();
    Estimate last = getWave(left, full, memory), ends{getEnds(), "the launch"};
    Estimate rest = full > 0 ? getWave(perWave, full, memory) : Estimate{0, ""};
    // The GPU waits for the longest item, which may come last.
    last.nanoseconds *= launch.imbalance;
    rest.nanoseconds *= full;
    if (whole > 0) {
      Estimate unsplit = getWave(perWave, whole, memory, parts);
      rest = {rest.nanoseconds + whole * unsplit.nanoseconds, unsplit.bound};
    }
    double waves = rest.nanoseconds + last.nanoseconds;
    Estimate queue{getLineQueue(), "L2"};
    return {overlap<2>(waves, queue.nanoseconds) * getDrag(std::max(1 - memory / waves, 0.0)) +
                ends.nanoseconds,
            longest({rest, last, ends, queue}).bound};
  }

private:
  /// One iteration, as seen by a CTA that has its SM to itself, and as it loads the SM.
  struct Times {
    double alone, load;
    StringRef bound;
  };

  /// While every SM asks. Neighbouring SMs share a path, and a request waits longer for a line that
  /// is still on its way from memory.
  double getL2Time(const Demand::Iteration &d) const {
    double all = 1, time = 0;
    for (const Launch::Traffic &view : launch.traffic)
      all += view.isWritten ? 0 : view.bytes;
    double odds = schedule.getClusterSize() > 1 ? c.farNeighbours : c.neighbours;
    for (auto [view, axes, bytes, shortRows] : d.requests)
      time += bytes / (axes >> launch.fastestAxis & 1 ? 1 : 1 + odds) *
              (c.l2Byte + c.coldByte * launch.traffic[view].bytes / all);
    return time * (1 + d.shallow * c.shortRequest);
  }

  /// L2 answers the requests for one line in turn. TMA passes L1 by, so with a small view of short
  /// rows, every SM waits in the same few queues.
  double getLineQueue() const {
    constexpr double requestNs = 4;
    double most = 0;
    for (auto [body, iterations] : llvm::zip_equal(demand.bodies, launch.iterations))
      for (const Demand::Request &request : body.requests)
        most = std::max(most, request.shortRows * iterations * launch.items /
                                  std::max(launch.traffic[request.view].bytes / 128, 1.0));
    return most * requestNs;
  }

  Times getIteration(const Demand::Iteration &d, double missingRows, double crowd,
                     double busy) const {
    double tensor = d.tensorNs * c.tensor;
    double scales = d.columnReads * c.columnScale + d.blockScales * c.blockScale;
    double operands = d.operandRows * c.operandRow * (1 + d.shallow * c.shallow);
    double shared = operands + d.ringBytes * c.fillByte + scales * warpgroups;
    double promoting = (d.promotions + 2 * d.columnScales) * c.promotion;
    double arithmetic = d.instructions * c.instruction;
    double stores =
        d.storedBytes * (c.storeByte + *schedule.swap * c.swappedStoreByte +
                         demand.unstaged * c.unstagedByte + demand.cramped * c.crampedByte) +
        d.narrowBytes * c.narrowStoreByte;
    double exchanges = d.exchanges * c.exchange + d.exchangedBytes * c.exchangeByte;
    double path = (d.ringBytes + d.directBytes) * c.loadByte + d.boxes * c.box +
                  missingRows * c.missingRow + d.straddlingBytes * c.straddlingByte +
                  d.splitSectorBytes * c.splitSectorByte;
    double threads = std::max(d.threadNs * c.threadCopy + d.smallCopies * c.smallCopy,
                              d.converting * c.converterStep);

    // A warpgroup waits for its own MMAs, and then works on their results.
    double mmas = overlap<3>(tensor, shared);
    double waits = promoting + scales + d.groups * c.mmaLatency;
    double hidden = demand.inFlight > 1 ? c.hidden / (1 + c.hidden) : 0;
    waits *= 1 - hidden * (1 - 1 / d.unroll);
    double handshake = d.ringBytes > 0 ? c.iteration + c.backEdge / d.unroll : 0;
    double pipeline = overlap<2>(mmas + c.alternate * waits * (warpgroups > 1),
                                 mmas / warpgroups + waits + handshake);
    // In a chain with no barrier, each warpgroup does its arithmetic under the others' MMAs and, if
    // the loop is rotated, under its own last one. A lead does the arithmetic of all.
    bool overlapsArithmetic = d.isChain && d.exchanges == 0;
    if (overlapsArithmetic)
      pipeline =
          overlap<2>(mmas, c.chainIssue * (arithmetic + promoting) * warpgroups,
                     (d.hasLead ? mmas : mmas / warpgroups + c.chainWait) / (d.isRotated ? 2 : 1) +
                         c.chainLatency * (arithmetic * (d.hasLead ? warpgroups : 1) + promoting)) *
          (1 - d.isMulticast * c.chainMulticast);
    // Converting keeps the schedulers busy. Their stalls, and its overlap with the MMAs, are left
    // to the SM's other warpgroups: one that is alone has none.
    double together = warpgroups * crowd;
    double issuing = (d.promotions + 2 * d.columnScales) * c.converting * warpgroups *
                     (1 + 1 / (together * together));
    double converting = d.converts ? std::lerp(overlap<1>(mmas, issuing), mmas + issuing,
                                               together > 1 ? c.convertingSerial : 1)
                                   : 0;
    pipeline = std::max(pipeline, converting);
    // The warpgroups do the rest in step with one another, while the tensor cores are idle.
    double serial = !overlapsArithmetic * arithmetic * (warpgroups + c.dependent) + stores +
                    exchanges + d.storedBytes / warpgroups * c.warpStoreByte;
    if (d.directBytes > 0)
      serial += c.directLatency + demand.epiloguePressure * c.pressedLoads;

    // Busy SMs slow one another, through the power limit and through L2.
    double unthrottled = overlap<2>(pipeline, path) + serial + 1e-9;
    double heat = tensor * launch.filled * (d.isWide ? c.widePower : c.power) +
                  (d.ringBytes * c.loadByte + operands) * c.trafficPower;
    double clock = 1 + busy * heat / unthrottled;
    double l2 = getL2Time(d) * busy;
    double ring = d.ringBytes > 0 ? (c.ringLatency + c.held * pipeline * crowd) / d.slots : 0;
    double consumer = (pipeline + serial) * clock, loads = overlap<2>(path * clock, l2, threads);
    double issue =
        (promoting + arithmetic) * warpgroups * c.issue + (stores + exchanges) * c.crowded;
    if (d.converts)
      issue += converting - promoting * warpgroups * c.issue;
    StringRef busiest =
        longest({{tensor, "the tensor cores"},
                 {shared, "shared memory"},
                 {converting - mmas, "converting an operand"},
                 {mmas / warpgroups + waits + handshake, "each warpgroup's waits for its MMAs"},
                 {serial, "the work between MMAs"}})
            .bound;
    return {overlap<2>(consumer, loads, ring),
            overlap<2>(mmas * clock, issue * clock, path * clock, l2),
            longest({{consumer, d.groups > 0 ? busiest : "arithmetic, stores and direct loads"},
                     {l2, "L2"},
                     {path * clock, "the loads into each SM"},
                     {threads, "the threads that copy"},
                     {ring, "the ring's round trip"}})
                .bound};
  }

  /// `full` other waves come before or after this one. Each CTA does `parts` parts of a split.
  Estimate getWave(double items, double full, double memory, double parts = 1) const {
    double crowd = std::ceil(items / launch.sms), busy = items / crowd / double(gpu.target.sms);
    double alone = c.item + (parts == 1 ? getSplitSum() : 0), load = 0, ramp = 0;
    Estimate slowest{0, "the launch"};
    for (auto [index, body] : llvm::enumerate(demand.bodies)) {
      Times times = getIteration(body, launch.missingRows[index], crowd, busy);
      double count = launch.iterations[index] * (index > 0 ? parts : 1);
      if (index == 0 && demand.overlapsEpilogue)
        count *= (c.overlapped * full + 1) / (full + 1);
      alone += count * times.alone;
      // No MMA starts until the first slot is full, and no load runs under the last one's MMAs.
      ramp = std::max(ramp, body.ringBytes > 0 && index > 0 ? c.ramp * times.load * crowd : 0);
      load += count * times.load;
      slowest = longest({slowest, {count * times.alone, times.bound}});
    }
    double compute = crowd > 1 ? overlap<2>(alone, load * crowd) : alone;
    memory *= items * parts / launch.items * (1 + c.idleSms * (1 - busy));
    // Threads wait for their own stores. Only another CTA of the SM keeps memory busy meanwhile.
    double stall = demand.bodies[0].raggedBytes * c.raggedStoreByte / crowd;
    return {overlap<2>(compute, memory) + ramp / (full + 1) + stall,
            memory > compute ? "memory" : slowest.bound};
  }

  double getSplitSum() const {
    if (*schedule.splitK == 1)
      return 0;
    return c.sum + demand.splitElements * c.sumElement + (*schedule.splitK > 2) * c.wideSum +
           double(demand.sumRegisters * *schedule.splitK) * c.sumRegister;
  }

  double getMemoryTime() const {
    double bytes = 0, room = c.cached * double(gpu.target.l2Bytes);
    for (const Launch::Traffic &view : launch.traffic) {
      double missed = view.reuseDistance * view.reuseDistance;
      missed = view.isEvictedFirst ? 1 : missed / (missed + room * room);
      double factor = 1 + (view.turns - 1) * missed * c.missed;
      if (view.isWritten)
        factor = c.writtenByte + !view.isEvictedFirst * c.dirty * view.bytes / (view.bytes + room);
      else if (view.isEvictedFirst)
        factor += std::min(view.readers - 1, 1.0) * (c.reread + c.evicted);
      else if (view.readers > 1.5)
        factor += c.reread;
      else
        factor += c.kept;
      bytes += view.bytes * (factor + c.shortRow * 128 / std::max(view.rowBytes, 32.0));
    }
    return bytes / gpu.target.bytesPerNs * c.memory;
  }

  /// A factor for what slows a whole kernel a little, whatever bounds it. Memory is idle for the
  /// part `slack` of its time.
  double getDrag(double slack) const {
    double written = 0, all = 1;
    bool evictsLoads = false;
    bool isMulticast = llvm::any_of(demand.bodies, [](auto &body) { return body.isMulticast; });
    for (const Launch::Traffic &view : launch.traffic) {
      all += view.bytes;
      written += view.isWritten ? view.bytes : 0;
      evictsLoads |= view.isEvictedFirst && !view.isWritten;
    }
    double drag = evictsLoads * (written / all * c.evictedByStores + slack * c.evictedEarly);
    drag += isMulticast * c.lockstep;
    drag += (*schedule.ctasPerSm > 1) * c.crowdDrag + demand.pressure * c.pressureDrag +
            (demand.slots <= 2) * c.shortRing;
    return 1 + drag;
  }

  /// Memory is idle from the end of the previous kernel's loads until this one's begin. What is
  /// prefetched beyond that gap only holds up the first slots.
  double getPrefetchGain() const {
    if (schedule.prefetch.value_or(0) == 0)
      return 0;
    double bytes = 0, asked = 0, all = 1;
    for (const Launch::Traffic &view : launch.traffic) {
      bytes += view.isWeight ? view.bytes : 0;
      asked += view.isWeight ? view.bytes * view.readers : 0;
      all += view.bytes;
    }
    double part =
        std::min(double(*schedule.prefetch) / *llvm::max_element(launch.iterations), 1.0) /
        std::max(launch.items / launch.sms / double(*schedule.ctasPerSm), 1.0);
    double busy = asked * part / gpu.target.bytesPerNs;
    double gap = c.gap * (1 + c.idleGap * std::max(1 - launch.items / launch.sms, 0.0));
    double filled = busy * gap / overlap<2>(busy, gap);
    return (c.firstSlot + c.filledGap * filled) * bytes / all - c.overfilledGap * (busy - filled) -
           c.prefetchRole;
  }

  /// What comes before the first iteration and after the last.
  double getEnds() const {
    double time = c.launch;
    // Under dependent launch, a kernel starts on the SMs that the one before it leaves idle.
    time -= (2 * launch.items <= launch.sms) * c.early;
    time -= launch.hasConstants ? c.constant : getPrefetchGain();
    time += (schedule.getClusterSize() > 1) * c.cluster + demand.overlapsEpilogue * c.unusedOverlap;
    time += double(schedule.getClusterSize() - 1) * c.clusterCta + (warpgroups - 1) * c.warpgroup;
    time += (demand.inFlight == 1) * c.lone;
    for (const Demand::Iteration &body : demand.bodies)
      time += body.storedBytes * c.lastStoreByte +
              (body.promotions + body.instructions) * body.unroll * c.code;
    return std::max(time, 0.0);
  }

  const tile::Schedule &schedule;
  const Demand &demand;
  const Launch &launch;
  const Gpu &gpu;
  const Coefficients &c;
  double warpgroups;
};
} // namespace

Estimate model::estimate(const tile::Schedule &schedule, const Demand &demand, const Launch &launch,
                         const Gpu &gpu, const Coefficients &coefficients) {
  return Estimator(schedule, demand, launch, gpu, coefficients).run();
}
