// The parts of an SM work at once, each for a time that the measurements give, so a trip takes
// about as long as the busiest. A ring hides a load's latency over its slots. A direct load hides
// none of it, but other CTAs of the SM may run meanwhile.

#include "TransferCosts.h"

#include "Buffers.h"
#include "Rewriting.h"

#include "gemmc/Analysis/Footprint.h"
#include "gemmc/Analysis/Transfers.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

#include <cmath>

using namespace gemmc;
using tile::Transfer;

/// For a loop whose bounds are known only at run time, before any split of K.
static constexpr int64_t kUsualTrips = 32;
/// How much slower copying threads ran beside a kernel's MMAs than beside a probe's; and the same
/// where the consumer has taken their registers.
static constexpr double kContention = 1.25, kContentionWithFewRegisters = 2;
/// What an operand that is loaded directly cost a kernel beyond what it cost a probe: it may come
/// from memory, and the tensor cores drain meanwhile.
static constexpr double kDrainNs = 250;
/// Parts overlap less than perfectly, so their times add as this norm rather than as a maximum.
static constexpr double kNorm = 4;

/// What each row of a few bytes, such as a row-major scale, took from a loop of MMAs when a
/// producer's threads copied it.
static constexpr double kShortRowNs = 0.45;

Fetch::Fetch(tile::LoadOp load) : buffer(getBufferType(load)), access(load.getAccess()) {
  access.shape.assign(buffer.getShape().begin(), buffer.getShape().end());
  // A start that is rounded down is as aligned as 0 is.
  OpBuilder detached(load.getContext());
  zero = arith::ConstantIntOp::create(detached, load.getLoc(), 0, 32);
  if (getFetchAlignment(load) > 1)
    access.indices[*access.getViewDim(buffer.getMinor())] = *zero;
}

static double getMemoryLatency(const Measurements &measured) {
  return measured.estimate({"registers", "direct"}, 0).latency;
}

static double getContention(tile::LoadOp load) {
  if (!contains<pipe::MmaStartOp>(tile::getKernel(load)))
    return 1;
  // No tile has a layout yet, so this only foresees what pipe-allocate-registers will find.
  constexpr int64_t spare = 64;
  tile::Schedule schedule = tile::Schedule::of(load);
  int64_t sums = 0;
  for (Type carried : load->getBlock()->getArgumentTypes())
    sums += computeProduct(tile::getShape(carried));
  int64_t wanted = sums / (schedule.getConsumerWarps() * pipe::kWarpThreads) +
                   schedule.inFlight.value_or(1) * schedule.piece.value_or(0) / 2 + spare;
  return RegisterPlan::get(getTarget(load), schedule, /*producerWarps=*/4, wanted).traded
             ? kContentionWithFewRegisters
             : kContention;
}

/// The rows of a tile that takes a few bytes from each, and their neighbours in the next iteration
/// of a loop of MMAs; 0 for any other tile.
static int64_t countShortRows(tile::LoadOp load) {
  tile::Access access = load.getAccess();
  std::optional<int64_t> minor = access.getContiguousTileDim();
  auto loop = dyn_cast<scf::ForOp>(load->getParentOp());
  if (!minor || !loop || access.isGather() || access.isBlocked() || feedsMma(load) ||
      loop.getOps<pipe::MmaStartOp>().empty() ||
      access.shape[*minor] * tile::getElementBytes(load.getType()) >= 16)
    return 0;
  auto isInLoop = [&](Value value) { return !loop.isDefinedOutsideOfLoop(value); };
  for (auto [index, along] : llvm::zip_equal(access.indices, access.along))
    if (along != *minor && isInLoop(index))
      return 0;
  return computeProduct(getBufferType(load).getShape()) / getBufferType(load).getShape()[*minor];
}

void TransferCosts::assume(tile::LoadOp load, Transfer transfer) {
  const Measurements &measured = getMeasurements(load);
  tile::Schedule schedule = tile::Schedule::of(load);
  Fetch fetch(load);
  pipe::BufferType buffer = fetch.buffer;
  int64_t elements = computeProduct(buffer.getShape());
  int64_t elementBytes = tile::getElementBytes(load.getType());
  Load &entry = loads[load] = {transfer, loadsMatrix(load), elements * elementBytes, {}, 0, 0, 0};

  std::optional<int64_t> axis = findSharedAxis(load);
  int64_t peers = axis ? schedule.cluster[*axis] : 1;
  LoadKind kind{entry.feedsMma ? "mma" : "registers",
                stringifyEnum(usesTma(transfer) ? transfer : Transfer::Tma).str(), 16, peers};
  // Threads load over the same path as TMA, whose largest tile shows how wide that is.
  constexpr int64_t large = 1 << 20;
  entry.path = measured.estimate(kind, large).interval / large * double(entry.bytes);

  if (usesTma(transfer)) {
    int64_t ctas = sharesAmongPeers(transfer) ? peers : 1;
    TensorMapPlan map = cantFail(planTensorMap(fetch.access, buffer, ctas, /*isStore=*/false));
    int64_t boxes = elements / computeProduct(map.box) / ctas;
    entry.boxes = double(boxes) * measured.tmaBox;
    entry.cost = measured.estimate(kind, entry.bytes);
    return;
  }
  int64_t width = getCopyVectorWidth(fetch.access, buffer, transfer);
  // With no MMAs to dictate its layout, a tile gets runs of 16 bytes.
  if (transfer == Transfer::Direct && !contains<pipe::MmaStartOp>(tile::getKernel(load)))
    width = getInnerTileWidth(load, 16 / elementBytes).value_or(width);
  kind = {kind.consumer, stringifyEnum(transfer).str(), width * elementBytes, 1,
          fetch.access.isGather()};
  entry.cost = measured.estimate(kind, entry.bytes);
  entry.shortRows = countShortRows(load);
  if (transfer != Transfer::Direct) {
    double fixed = measured.estimate(kind, 0).interval;
    entry.threads = fixed + getContention(load) * (entry.cost.interval - fixed);
  } else if (entry.feedsMma) {
    // The probe has two warpgroups to share the work.
    int64_t bytes = entry.bytes * 2 / schedule.warpgroups.value_or(1);
    entry.cost.latency = measured.estimate(kind, bytes).latency + kDrainNs;
  } else if (!contains<pipe::MmaStartOp>(tile::getKernel(load))) {
    // Such a kernel keeps memory busy, so the load queues with those of the SM's other CTAs.
    int64_t bytes = entry.bytes * schedule.ctasPerSm.value_or(1);
    entry.cost.latency = measured.estimate(kind, bytes).interval;
  } else if (kind.gathered && !load->getBlock()->getOps<pipe::MmaStartOp>().empty()) {
    // Each trip of a probe gathers the same rows, from L1. Beside a ring, little of L1 is left.
    entry.cost.latency += getMemoryLatency(measured);
  }
}

void TransferCosts::prune(func::FuncOp kernel) {
  DenseMap<Operation *, Load> kept;
  for (tile::LoadOp load : collect<tile::LoadOp>(kernel))
    if (auto found = loads.find(load); found != loads.end())
      kept.insert(*found);
  loads = std::move(kept);
}

int64_t TransferCosts::countSlots(func::FuncOp kernel) const {
  int64_t deepest = 0;
  for (const auto &[op, load] : loads)
    if (load.transfer != Transfer::Direct)
      deepest = std::max(deepest, countLoopsAround(op));
  int64_t free = getSharedMemoryLimit(kernel), slotBytes = 0;
  // Loops that run one after another use the same slots.
  DenseMap<Operation *, int64_t> bytesByLoop;
  for (const auto &[op, load] : loads) {
    bool inRing = load.transfer != Transfer::Direct;
    if (inRing && countLoopsAround(op) == deepest)
      slotBytes = std::max(slotBytes,
                           bytesByLoop[op->getParentOfType<LoopLikeOpInterface>()] += load.bytes);
    else if (inRing || load.feedsMma)
      free -= load.bytes;
  }
  slotBytes += 2 * kBarrierBytes;
  int64_t fitting = std::clamp<int64_t>(free / slotBytes, 0, 16);
  int64_t wanted = tile::Schedule::of(kernel).stages.value_or(fitting);
  return wanted <= fitting || wanted * slotBytes <= free ? wanted : 0;
}

/// The nanoseconds for which each part is busy with one CTA's work.
struct TransferCosts::Busy {
  double tensorCores = 0, path = 0, boxes = 0, consumer = 0, threads = 0, ring = 0;
  /// Waits between loops, during which the other parts soon run out of work.
  double idle = 0;

  void add(const Busy &other, double times) {
    for (auto part : {&Busy::tensorCores, &Busy::path, &Busy::boxes, &Busy::consumer,
                      &Busy::threads, &Busy::ring, &Busy::idle})
      this->*part += other.*part * times;
  }
};

static double getMmaTime(pipe::MmaStartOp mma) {
  int64_t depth = int64_t(mma.getDepth() / mma.getParts()) *
                  tile::getElementBytes(mma.getColumnOperand().get().getType());
  return double(computeProduct(tile::getShape(mma.getType())) * depth) /
         getTarget(mma).productsPerNs;
}

TransferCosts::Busy TransferCosts::measure(Block &block, int64_t slots) const {
  const Measurements &measured = getMeasurements(block.getParentOp());
  tile::Schedule schedule = tile::Schedule::of(block.getParentOp());
  auto ctas = double(schedule.ctasPerSm.value_or(1));
  int64_t usualTrips = kUsualTrips / schedule.splitK.value_or(1);
  Busy busy, inner;
  for (pipe::MmaStartOp mma : block.getOps<pipe::MmaStartOp>())
    busy.tensorCores += getMmaTime(mma);
  // However small its MMAs are, a trip lasts as long as the probe's shortest.
  double shortest = measured.estimate({"mma", "tma"}, 0).interval;
  double work = busy.consumer = busy.tensorCores > 0 ? std::max(busy.tensorCores, shortest) : 0;

  bool hasLoops = false, hasMmas = false;
  // A ring must pay for itself even if a loop of unknown length is short.
  double trips = 1;
  auto loop = dyn_cast<scf::ForOp>(block.getParentOp());
  if (loop && countLoopsAround(loop) > 0)
    trips = double(std::max<int64_t>(getTripCount(loop).value_or(1), 1));
  block.walk([&](Operation *op) {
    hasLoops |= isa<LoopLikeOpInterface>(op);
    hasMmas |= isa<pipe::MmaStartOp>(op);
  });

  double wait = 0;
  for (Operation &op : block) {
    auto nested = dyn_cast<scf::ForOp>(op);
    int64_t times = isa<LoopLikeOpInterface>(op) ? usualTrips : 1;
    for (Region &region : op.getRegions())
      for (Block &body : region)
        inner.add(measure(body, slots),
                  double(nested ? getTripCount(nested).value_or(times) : times));
    auto found = loads.find(&op);
    if (found == loads.end())
      continue;
    const Load &load = found->second;
    busy.add({.path = load.path, .boxes = load.boxes, .threads = load.threads}, 1);
    if (load.transfer != Transfer::Direct) {
      busy.idle += double(load.shortRows) * kShortRowNs;
      busy.ring = std::max({busy.ring, usesTma(load.transfer) ? load.cost.interval : 0,
                            (load.cost.latency + work) / double(hasLoops ? 1 : slots)});
      // With no MMAs to cover them, the ring's set-up and first slot are waited for.
      if (!hasMmas)
        wait = std::max(wait, (2 * load.cost.latency + load.path * ctas) / trips);
    } else if (load.feedsMma) {
      busy.consumer += load.cost.latency;
    } else if (hasMmas && hasLoops) {
      // No earlier trip has brought it into L1, as one may have in a probe.
      busy.idle += std::max(load.cost.latency, getMemoryLatency(measured));
    } else if (load.shortRows > 0) {
      // They come from L1, while the iteration's MMAs run.
      wait = std::max(wait, load.cost.latency - busy.tensorCores / 4);
    } else {
      // The consumer issues such loads together.
      wait = std::max(wait, load.cost.latency);
    }
  }
  busy.consumer += wait;
  busy.add(inner, 1);
  return busy;
}

Estimate TransferCosts::estimate(tile::LoadOp load) const {
  int64_t slots = countSlots(tile::getKernel(load));
  if (slots == 0)
    return {INFINITY, "shared memory"};
  auto loop = load->getParentOfType<LoopLikeOpInterface>();
  Busy busy = measure(loop ? loop->getRegion(0).front() : *load->getBlock(), slots);
  auto ctas = double(tile::Schedule::of(load).ctasPerSm.value_or(1));
  Estimate parts[] = {{std::max(busy.tensorCores * ctas, busy.consumer),
                       busy.consumer > busy.tensorCores * ctas ? "the consumer" : "the MMAs"},
                      {std::max(busy.path, busy.boxes) * ctas,
                       busy.path > busy.boxes ? "the bytes" : "TMA's many boxes"},
                      {busy.threads, "the copying threads"},
                      {busy.ring, "the ring's round trip"}};
  double sum = 0;
  for (const Estimate &part : parts)
    sum += std::pow(part.nanoseconds, kNorm);
  auto isShorter = [](const Estimate &a, const Estimate &b) {
    return a.nanoseconds < b.nanoseconds;
  };
  // Other CTAs fill a part of the idle time.
  return {std::pow(sum, 1 / kNorm) + busy.idle / std::sqrt(ctas),
          busy.idle > 0 && loads.at(load).transfer == Transfer::Direct
              ? "memory"
              : llvm::max_element(parts, isShorter)->bound};
}
