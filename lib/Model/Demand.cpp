// What a candidate asks of one SM. This foresees what planning will make of the schedule, closely
// enough to rank candidates. Planning has the last word on what fits.

#include "Streams.h"

#include "gemmc/Analysis/Conversions.h"
#include "gemmc/Analysis/Footprint.h"
#include "gemmc/Model/Estimate.h"

using namespace gemmc;
using namespace gemmc::model;
using pipe::MmaTiling;

/// What one wgmma sums over, and the widest box of a swizzled tile.
static constexpr int64_t kMmaDepthBytes = 32, kPanelBytes = 128;
static constexpr int64_t kMostSlots = 16;
/// What a warp usually gets for staging its stores, and the least that still serves.
static constexpr int64_t kUsualStaging = 4096, kLeastStaging = 512;
/// With this many to spare, registers constrain nothing.
static constexpr double kRoomyRegisters = 48;

Gpu Gpu::of(func::FuncOp kernel) {
  Target target = getTarget(kernel);
  return {target, target.sms, tile::getTargetAttr(kernel).getMaxSharedMemory(),
          &getMeasurements(kernel)};
}

int64_t Gpu::countUsableSms(int64_t clusterSize) const {
  // A cluster stays inside one group of SMs. These groups explain how many clusters of 3, 4, 6 and
  // 8 were seen to run at once on 132 SMs. Clusters of 1 and 2 reach every SM.
  int64_t reached = 0;
  for (int64_t group : {18, 18, 16, 16, 16, 16, 16, 8})
    reached += group - group % clusterSize;
  int64_t usable = clusterSize > 2 ? std::min(sms, target.sms * reached / 132) : sms;
  return usable - usable % clusterSize;
}

namespace {
class Measurer {
public:
  Measurer(const Workload &workload, const Candidate &candidate, const Gpu &gpu,
           int64_t converterWarps)
      : workload(workload), sizes(candidate.sizes), schedule(candidate.schedule), gpu(gpu),
        warpgroups(*schedule.warpgroups), threads(warpgroups * pipe::kWarpgroupThreads),
        swap(*schedule.swap), converterWarps(converterWarps) {}

  std::variant<Demand, Misfit> run() {
    if (gpu.countUsableSms(schedule.getClusterSize()) == 0)
      return Misfit{Misfit::Kind::Cluster, schedule.getClusterSize(), gpu.sms};
    if (!workload.hasDots())
      demand.streams = measureStreams(workload, sizes, threads);
    if (std::optional<Misfit> misfit = fitRegisters())
      return *misfit;
    demand.bodies.resize(workload.bodies.size());
    for (auto [body, iteration] : llvm::zip_equal(workload.bodies, demand.bodies)) {
      for (const Access &access : body.accesses)
        access.isStore ? addStore(access, iteration) : addLoad(access, body, iteration);
      iteration.hasLead = hasLead(body);
      for (const Dot &dot : body.dots) {
        addDot(dot, iteration);
        if (int64_t elements = countGroupSums(dot)) {
          demand.bodies[body.parent].exchanges += 1;
          demand.bodies[body.parent].exchangedBytes += double(4 * elements);
        }
      }
      for (const Arithmetic &arithmetic : body.arithmetic)
        addArithmetic(arithmetic, iteration);
      double usual = iteration.exchanges > 0 ? 1 : std::clamp(8 / iteration.groups, 1.0, 4.0);
      if (iteration.groups > 0 && body.parent != kNone && !body.hasLoops)
        iteration.unroll = schedule.unroll ? double(*schedule.unroll) : std::floor(usual);
    }
    // A split loop has no tail of its own, and masks the operand in every iteration.
    for (auto [body, iteration] : llvm::drop_begin(llvm::zip(workload.bodies, demand.bodies)))
      addRaggedTail(body, isSplit(body) ? iteration : demand.bodies[body.parent]);
    if (std::optional<Misfit> misfit = fitSharedMemory())
      return *misfit;
    settleOverlaps();
    for (auto [body, iteration] : llvm::zip_equal(workload.bodies, demand.bodies))
      settleChain(body, iteration);
    return std::move(demand);
  }

private:
  std::optional<MmaTiling> tile(const Dot &dot) const {
    std::array<int64_t, 2> shape{dot.sides[0].at(sizes), dot.sides[1].at(sizes)};
    shape[swap] *= dot.countKGroups(sizes, swap, warpgroups);
    return MmaTiling::get(shape, swap, warpgroups);
  }

  bool convertsRows(const Dot &dot) const { return dot.origins[swap] == Origin::Converted; }

  /// See pipe-plan-consumers.
  bool hasLead(const Body &body) const {
    auto suits = [&](const Dot &dot) {
      return dot.sides[0].at(sizes) == pipe::kMmaRows &&
             (dot.origins[0] == Origin::Computed || dot.sides[1].at(sizes) <= kMostLeadColumns);
    };
    return !swap && warpgroups > 1 && *schedule.splitK == 1 && schedule.splitConsumers != false &&
           schedule.pingPong != true && body.parent != kNone && body.dots.size() > 1 &&
           body.dots.back().origins[0] == Origin::Computed && llvm::all_of(body.dots, suits);
  }

  int64_t countRegisters(const Shape &shape) const {
    return int64_t(llvm::divideCeil(shape.count(sizes), threads));
  }

  /// A vector along wgmma's columns, such as a maximum of each, is held whole by every 4 lanes.
  int64_t countVariableRegisters(const Shape &shape) const {
    int64_t registers = countRegisters(shape);
    for (const Body &body : workload.bodies)
      for (const Dot &dot : body.dots) {
        const Extent &columns = dot.sides[!swap];
        auto isColumns = [&](const Extent &extent) { return extent.size == columns.size; };
        if (columns.size != kNone && shape.count(sizes) == columns.at(sizes) &&
            llvm::any_of(shape, isColumns))
          if (std::optional<MmaTiling> tiling = tile(dot))
            registers = std::max(registers, tiling->width / 4);
      }
    return registers;
  }

  /// The rows along wgmma's columns that share a scale.
  int64_t getScaleWidth(const Dot &dot) const {
    int64_t rows = dot.scaleRows[!swap];
    return std::gcd(rows, dot.sides[!swap].at(sizes));
  }

  int64_t countScaleBlocks(const Dot &dot) const {
    return dot.depth.at(sizes) / std::gcd(dot.depth.at(sizes), dot.scaleDepth);
  }

  int64_t getScaleBlock(const Dot &dot) const {
    return dot.depth.at(sizes) / countScaleBlocks(dot);
  }

  /// With groups of warpgroups along K, the elements of all their sums; otherwise 0.
  int64_t countGroupSums(const Dot &dot) const {
    int64_t groups = dot.countKGroups(sizes, swap, warpgroups);
    return groups > 1 ? groups * dot.sides[0].at(sizes) * dot.sides[1].at(sizes) : 0;
  }

  int64_t countPartialRegisters(int64_t width, int64_t inFlight) const {
    int64_t converting = 0;
    for (const Dot *dot : converted) {
      // Its pieces take turns along K, so the scales of all their columns are held at once.
      int64_t scales = hasColumnScales && dot->isScaled ? (tile(*dot)->width - width) / 4 : 0;
      int64_t own = countConversionRegisters(dot->elementBytes, std::max<int64_t>(width, 8),
                                             dot->isScaled ? getScaleBlock(*dot) : 0, inFlight);
      converting = std::max(converting, own + scales);
    }
    // Where it must, ptxas reads the scales a few at a time.
    return inFlight * width / 2 + converting +
           (hasColumnScales ? width / (schedule.piece ? 16 : 4) : 0);
  }

  /// What a thread holds in `body`: the variables of the loops round it, and what it makes.
  int64_t countLiveRegisters(const Body &body) const {
    int64_t live = 0;
    for (const Body *outer = &body; outer->parent != kNone; outer = &workload.bodies[outer->parent])
      for (const Shape &shape : outer->carried)
        live += countVariableRegisters(shape);
    int64_t holders = hasLead(body) ? pipe::kWarpgroupThreads : threads;
    for (const Dot &dot : body.dots)
      live += dot.isFresh ? dot.sides[0].at(sizes) * dot.sides[1].at(sizes) / holders : 0;
    for (const Dot &dot : body.dots)
      if (int64_t elements = countGroupSums(dot))
        live += (elements - dot.sides[0].at(sizes) * dot.sides[1].at(sizes)) / threads;
    // Among MMAs, other tiles are loaded a chunk at a time.
    if (!workload.hasDots())
      live += int64_t(demand.streams[&body - workload.bodies.data()].registers);
    return live;
  }

  /// With no dots, only such a loop gets a ring.
  bool hasLongLoop() const {
    return llvm::any_of(llvm::drop_begin(workload.bodies), [&](const Body &body) {
      std::optional<int64_t> length = getConstantIntValue(body.length.elements);
      return length && body.length.size != kNone && *length > 4 * sizes[body.length.size];
    });
  }

  std::optional<Misfit> fitRegisters() {
    int64_t widest = 0, mostBlocks = 1, splitRegisters = 0;
    for (const Body &body : workload.bodies) {
      for (const Dot &dot : body.dots) {
        std::optional<MmaTiling> tiling = tile(dot);
        if (!tiling || dot.depth.at(sizes) * dot.elementBytes % kMmaDepthBytes != 0)
          return Misfit{Misfit::Kind::Shape};
        widest = std::max(widest, dot.isScaled ? tiling->width : 0);
        if (convertsRows(dot))
          converted.push_back(&dot);
        else
          mostBlocks = std::max(mostBlocks, countScaleBlocks(dot));
        hasColumnScales |= dot.isScaled && getScaleWidth(dot) < 8;
      }
      int64_t live = countLiveRegisters(body);
      demand.sumRegisters = std::max(demand.sumRegisters, live);
      // The variables of a split loop's inner loops are gone before the CTAs meet.
      if (const Body *split = workload.findSplitLoop(body); !split || split == &body)
        splitRegisters = std::max(splitRegisters, live);
    }
    int64_t producerWarps = workload.hasDots() ? 4 : hasLongLoop();
    if ((threads + producerWarps * pipe::kWarpThreads) * *schedule.ctasPerSm >
            gpu.target.threadsPerSm ||
        (schedule.piece && (widest == 0 || widest % *schedule.piece != 0)))
      return Misfit{Misfit::Kind::Shape};
    producerWarps += converterWarps == 4 ? converterWarps : 0;
    limit = RegisterPlan::get(gpu.target, schedule, producerWarps, /*wanted=*/255).consumer;
    auto need = [&](int64_t width) {
      return demand.sumRegisters + countPartialRegisters(width, schedule.inFlight.value_or(1)) +
             kSpareRegisters;
    };
    // Narrower pieces would fit more tiles, but each is bound by shared memory.
    constexpr int64_t narrowest = 32;
    piece = schedule.piece.value_or(widest);
    for (int64_t narrower = piece - 8;
         !schedule.piece && need(piece) > limit && narrower >= narrowest; narrower -= 8)
      piece = widest % narrower == 0 ? narrower : piece;
    demand.widerPiece = hasColumnScales && 2 * piece == widest ? widest : 0;
    // The owner of a split sum loads every CTA's part at once.
    int64_t parts =
        *schedule.splitK > 1 && workload.hasDots() ? *schedule.splitK * splitRegisters + 56 : 0;
    // The columns' scales of all an iteration's blocks of K are read at once.
    int64_t scales = hasColumnScales ? (mostBlocks - 1) * piece / 4 : 0;
    demand.registers = std::max(need(piece) + scales, parts);
    if (demand.registers > limit)
      return Misfit{Misfit::Kind::Registers, demand.registers, limit};
    demand.pressure = std::max(1 - double(limit - demand.registers) / kRoomyRegisters, 0.0);
    demand.epiloguePressure =
        std::max(1 - double(limit - demand.sumRegisters - kSpareRegisters) / kRoomyRegisters, 0.0);
    return std::nullopt;
  }

  void addDot(const Dot &dot, Demand::Iteration &iteration) const {
    MmaTiling tiling = *tile(dot);
    bool isHanded = iteration.hasLead && dot.origins[0] == Origin::Computed;
    if (iteration.hasLead && !isHanded)
      tiling.width *= std::exchange(tiling.columnGroups, 1);
    int64_t depth = dot.depth.at(sizes), columns = dot.sides[!swap].at(sizes);
    int64_t elements = dot.sides[swap].at(sizes) * columns;
    int64_t width = dot.isScaled ? std::min(tiling.width, piece) : tiling.width;
    double pieces = double(elements) / double(pipe::kMmaRows * width);
    iteration.tensorNs += double(elements * depth * dot.elementBytes) / gpu.target.productsPerNs;
    bool inRegisters = convertsRows(dot) || isHanded ||
                       (dot.origins[swap] == Origin::Computed && tiling.columnGroups == 1);
    // Threads still read what they convert from shared memory, though it is often narrower.
    int64_t sharedRows = !inRegisters ? pipe::kMmaRows : convertsRows(dot) ? pipe::kMmaRows / 2 : 0;
    iteration.operandRows +=
        pieces * double(depth * dot.elementBytes * (sharedRows + width)) / kMmaDepthBytes;
    iteration.shallow =
        std::max(iteration.shallow, double(kPanelBytes) / double(depth * dot.elementBytes) - 1);
    iteration.isWide |= dot.elementBytes > 1;
    for (bool side : {false, true}) {
      auto count = double(dot.sides[side].at(sizes) * depth);
      double instructions = dot.conversion[side] * count / double(threads);
      if (side == swap && inRegisters) {
        // Like a promotion, this runs under other MMAs.
        iteration.promotions += instructions * double(tiling.columnGroups);
      } else if (converterWarps > 0 && dot.suitsConverter[side]) {
        iteration.converting +=
            dot.conversion[side] * count / double(converterWarps * pipe::kWarpThreads);
        iteration.convertedBytes += count * double(dot.elementBytes);
      } else if (dot.origins[side] != Origin::Stored || dot.isStoredForTwo[side]) {
        // Unpacking is integer work, at half the rate, and its words must then be stored.
        iteration.instructions += instructions * (dot.isPacked ? 3 : 1);
        iteration.exchanges += 1;
        iteration.exchangedBytes += count * double(dot.elementBytes);
      }
    }
    if (convertsRows(dot)) {
      iteration.converts = true;
      // Each wgmma and its descriptor, and each scale of the thread's two rows.
      double mmas = double(depth * dot.elementBytes) / kMmaDepthBytes;
      double scales = dot.isScaled && dot.scaleRows[swap] == 1 ? double(countScaleBlocks(dot)) : 0;
      iteration.promotions += (3 * mmas + 8 * scales) * pieces / double(warpgroups);
    }
    double units = std::max(double(depth) / kConversionDepth, 1.0) * pieces / double(warpgroups);
    if (!dot.isScaled) {
      iteration.groups += convertsRows(dot) ? units : 1;
      return;
    }
    double groups = double(countScaleBlocks(dot)) * pieces / double(warpgroups);
    iteration.promotions += groups * double(width) / 2;
    if (convertsRows(dot)) {
      // One MMA keeps the sums of several blocks apart. The other side's scale then multiplies
      // their total.
      groups /= double(tiling.columnGroups > 1 ? 1 : countParts(width, getScaleBlock(dot)));
      if (dot.scaleRows[0] == 1 && dot.scaleRows[1] == 1)
        iteration.promotions += groups * double(width) / 2;
    }
    int64_t scaleWidth = getScaleWidth(dot);
    iteration.groups += groups;
    if (scaleWidth < 8) {
      iteration.columnScales += groups * double(width) / 4;
      // A warpgroup's pieces that lie above one another share one read of their columns' scales.
      double stacked = width == columns ? std::max(pieces / double(warpgroups), 1.0) : 1;
      iteration.columnReads += groups * double(width) / 4 / stacked;
    } else if (scaleWidth < width)
      iteration.blockScales += groups * (std::floor(double(width) / double(scaleWidth)) - 1);
  }

  /// Threads mask the operands of a loop's ragged last block, unless its stop moves in whole
  /// blocks.
  bool copiesTail(const Body &body, const Dot &dot) const {
    return dot.isRagged[!swap] && llvm::none_of(llvm::enumerate(workload.axes), [&](auto axis) {
             int size = axis.value().length.size;
             return axis.index() < 32 && body.length.axes >> axis.index() & 1 && size != kNone &&
                    sizes[size] % dot.depth.at(sizes) == 0;
           });
  }

  void addRaggedTail(const Body &body, Demand::Iteration &outer) const {
    for (const Dot &dot : body.dots) {
      if (!copiesTail(body, dot))
        continue;
      // The MMAs drain before that iteration, and its warpgroups meet before and after the copy.
      outer.exchanges += 4;
      outer.exchangedBytes +=
          double(dot.sides[!swap].at(sizes) * dot.depth.at(sizes) * dot.elementBytes);
    }
  }

  void addArithmetic(const Arithmetic &arithmetic, Demand::Iteration &iteration) const {
    const Shape &shape = arithmetic.shape;
    iteration.instructions += arithmetic.instructions * double(countRegisters(shape));
    for (int dim : arithmetic.reduced) {
      int64_t length = shape[dim].at(sizes);
      // A warp holds a few rows of an accumulator.
      bool crossesWarps = (2 * size_t(dim) >= shape.size()) == swap;
      iteration.exchanges += length > 1 && crossesWarps;
    }
  }

  int64_t getRowBytes(const Access &access) const {
    return access.elementBytes *
           (access.contiguous == kNone ? 1 : access.shape[access.contiguous].at(sizes));
  }

  /// wgmma transposes a 16-bit operand only in panels of 16 rows. Others are transposed by threads.
  bool isTransposedByThreads(const Access &access, const Body &body) const {
    return access.feedsMma && access.contiguous != kNone && access.elementBytes == 2 &&
           llvm::any_of(body.dots, [&](const Dot &dot) {
             return dot.sides[!swap].size == access.shape[size_t(access.contiguous)].size &&
                    tile(dot)->width % 16 != 0;
           });
  }

  void addLoad(const Access &access, const Body &body, Demand::Iteration &iteration) {
    int64_t bytes = access.shape.count(sizes) * access.elementBytes, rowBytes = getRowBytes(access);
    auto isLong = [&](const Extent &extent) { return extent.at(sizes) > 1; };
    bool isEpiloguesVector = body.parent == kNone && body.hasLoops && workload.hasDots() &&
                             !access.isGather && llvm::count_if(access.shape, isLong) <= 1;
    bool isInRing =
        access.feedsMma || isEpiloguesVector || (!body.dots.empty() && body.parent != kNone);
    bool isTurned = isTransposedByThreads(access, body), isAligned = access.isAligned && !isTurned;
    demand.isTooNarrowForTma |= isTurned && access.isAligned;
    bool byTma = isInRing && isAligned && !access.isGather && rowBytes % 16 == 0;
    // A box that starts a little early is longer than its tile, and none may be longer than 256.
    byTma &= access.startsAligned || rowBytes / access.elementBytes < 256;
    int64_t rows = bytes / rowBytes, shortRows = 0;
    if (isInRing && !isEpiloguesVector && isAligned && !access.isGather && !access.feedsMma &&
        !access.isBlocked && access.contiguous != kNone && access.elementBytes == 4 &&
        rowBytes < 16 && rows > kMostShortRows) {
      // Threads copy a few rows as fast as TMA does.
      if (rows >= pipe::kMmaRows)
        demand.shortRowViews.push_back(access.view);
      byTma = schedule.getTransfer(workload.views[access.view].value) == tile::Transfer::Tma;
      shortRows = byTma ? rows : 0;
    }
    int64_t sharers = 1;
    for (auto [axis, ctas] : llvm::enumerate(schedule.cluster))
      if (byTma && access.feedsMma && sharers == 1 && !(access.axes >> axis & 1))
        sharers = ctas;
    // Memory moves whole sectors of 32 bytes.
    double asked = double(bytes) / double(sharers) * std::max(32.0 / double(rowBytes), 1.0);
    iteration.requests.push_back({access.view, access.axes, asked, double(shortRows)});
    iteration.isMulticast |= sharers > 1;
    if (access.feedsMma) {
      iteration.straddlingBytes += asked * (1 - double(access.pitchAlignment) / kPanelBytes);
      iteration.splitSectorBytes += access.pitchAlignment < 32 ? asked : 0;
    }
    if (!isInRing) {
      iteration.directBytes += double(bytes);
      return;
    }
    if (isEpiloguesVector && !access.feedsMma) {
      // It has a ring of its own, which is full long before it is needed.
      vectorBytes += 2 * int64_t(llvm::alignTo(bytes, 128));
      return;
    }
    iteration.ringBytes += double(llvm::alignTo(std::max(bytes, 16 * shortRows), 128));
    if (byTma) {
      int64_t panel = access.feedsMma ? std::gcd(rowBytes, kPanelBytes) : rowBytes;
      if (access.feedsMma)
        iteration.shallow = std::max(iteration.shallow, double(kPanelBytes) / double(panel) - 1);
      iteration.boxes +=
          double(rowBytes) / double(panel) * double(llvm::divideCeil(bytes / rowBytes, 256));
    } else if (!access.feedsMma) {
      iteration.smallCopies += double(llvm::divideCeil(bytes, 128));
    } else {
      bool isVector = isAligned && access.contiguous != kNone;
      LoadKind kind{"mma", isVector ? "cp_async" : "staged", isVector ? 16 : access.elementBytes, 1,
                    access.isGather};
      iteration.threadNs += gpu.measurements->estimate(kind, bytes).interval;
    }
  }

  void addStore(const Access &access, Demand::Iteration &iteration) const {
    auto bytes = double(access.shape.count(sizes) * access.elementBytes);
    int64_t rowBytes = getRowBytes(access);
    iteration.storedBytes += bytes;
    iteration.raggedBytes += access.isRagged ? bytes : 0;
    iteration.narrowBytes +=
        rowBytes % 64 == 0 ? 0 : bytes * std::max(32.0 / double(rowBytes), 1.0);
  }

  int64_t getDepth(const Body &body) const {
    return body.parent == kNone ? 0 : 1 + getDepth(workload.bodies[body.parent]);
  }

  bool isSplit(const Body &body) const { return *schedule.splitK > 1 && body.canSplit; }

  /// Where the other CTAs' parts of the variables of `body` arrive.
  int64_t countSplitBytes(const Body &body) const {
    int64_t warps = schedule.getConsumerWarps(), splitK = *schedule.splitK;
    // A softmax's rows that lie across warps meet in the epilogue, so one CTA owns them all.
    bool liesAcross = swap;
    for (const Body &inner : workload.bodies)
      for (const Dot &dot : inner.dots)
        liesAcross |= workload.findSplitLoop(inner) == &body && tile(dot)->columnGroups > 1;
    int64_t owned = body.isSoftmax && liesAcross ? warps : llvm::divideCeil(warps, splitK);
    // Registers travel in fours. A maximum goes to every warp of every CTA, which has two places.
    int64_t words = body.isSoftmax ? 4 * (2 * warps - owned) : 0;
    for (const Shape &sum : body.carried)
      words += owned * int64_t(llvm::alignTo(countVariableRegisters(sum), 4));
    return words * 4 * pipe::kWarpThreads * (splitK - 1);
  }

  std::optional<Misfit> fitSharedMemory() {
    int64_t deepest = 0, slot = 0, fixed = vectorBytes, stored = 0;
    for (auto [body, iteration] : llvm::zip_equal(workload.bodies, demand.bodies))
      deepest = std::max(deepest, iteration.ringBytes > 0 ? getDepth(body) : 0);
    for (auto [body, iteration] : llvm::zip_equal(workload.bodies, demand.bodies)) {
      // Loops that run in turn share their slots.
      if (getDepth(body) == deepest)
        slot = std::max(slot, int64_t(iteration.ringBytes + iteration.convertedBytes));
      else
        fixed += int64_t(iteration.ringBytes + iteration.convertedBytes);
      if (const Dot *last = iteration.hasLead ? &body.dots.back() : nullptr)
        fixed += pipe::kMmaRows * last->depth.at(sizes) * last->elementBytes;
      fixed += int64_t(iteration.exchangedBytes);
      stored += workload.hasDots() ? int64_t(iteration.storedBytes) : 0;
      if (!isSplit(body))
        continue;
      fixed += countSplitBytes(body);
      for (const Shape &sum : body.carried)
        demand.splitElements += double(sum.count(sizes));
    }
    int64_t warps = schedule.getConsumerWarps();
    slot += 2 * kBarrierBytes;

    int64_t most = gpu.target.getSharedMemoryLimit(*schedule.ctasPerSm);
    most = std::min(most, gpu.maxSharedMemory.value_or(most));
    auto countSlots = [&](int64_t staging) {
      return (most - fixed - std::min(stored, warps * schedule.staging.value_or(staging))) / slot;
    };
    // In a short ring, staging gives way to one more slot.
    int64_t slots = countSlots(kUsualStaging);
    slots = slots >= 5 ? slots : std::max(countSlots(kUsualStaging / 2), int64_t(0));
    slots = slots >= 3 ? slots : std::min<int64_t>(countSlots(kLeastStaging), 3);
    demand.sharedMemory = fixed + slot;
    int64_t needed = fixed + slot * schedule.stages.value_or(schedule.inFlight.value_or(1));
    if (needed > most)
      return Misfit{Misfit::Kind::SharedMemory, needed, most};
    demand.slots = schedule.stages.value_or(std::clamp<int64_t>(slots, 1, kMostSlots));
    // Staging gets what is left beside the slots that matter.
    int64_t staging = most - fixed - slot * std::min<int64_t>(demand.slots, 6);
    if (stored > staging)
      demand.cramped = std::max(double(warps * kUsualStaging) / 2 / double(staging + 1) - 1, 0.0);
    demand.cramped = std::min(demand.cramped, 3.0);
    demand.unstaged = stored > staging ? 1 - double(staging) / double(stored) : 0;
    for (auto [body, iteration] : llvm::zip_equal(workload.bodies, demand.bodies))
      iteration.slots = getDepth(body) == deepest ? double(demand.slots) : 1;
    return std::nullopt;
  }

  /// A loop that chains dots is never unrolled. It is rotated if the operand between the dots stays
  /// in registers, and there are enough of those to hold it beside both results.
  void settleChain(const Body &body, Demand::Iteration &iteration) const {
    int64_t words = 0;
    for (const Dot &dot : llvm::drop_begin(body.dots, !body.dots.empty()))
      if (dot.origins[swap] == Origin::Computed)
        words += dot.sides[swap].at(sizes) * dot.depth.at(sizes) * dot.elementBytes / 4 / threads;
    if (words == 0 || body.parent == kNone)
      return;
    iteration.isChain = true;
    // An iteration that masks an operand as well is the first to spill.
    bool skipsMasks = schedule.skipMasks.value_or(
        demand.registers + words <= limit ||
        llvm::none_of(body.dots, [&](const Dot &dot) { return copiesTail(body, dot); }));
    for (const Arithmetic &each : skipsMasks ? ArrayRef(body.arithmetic) : ArrayRef<Arithmetic>())
      iteration.instructions -= each.masking * double(countRegisters(each.shape));
    // With a ring for each dot, a slot is held for only half of an iteration.
    auto isOperand = [](const Access &access) { return access.feedsMma; };
    if (schedule.splitRings != false && llvm::count_if(body.accesses, isOperand) > 1)
      iteration.slots = 2 * iteration.slots - 1;
    iteration.unroll = double(workload.schedule.unroll.value_or(1));
    bool onlyFeedsTma = iteration.threadNs + iteration.smallCopies + iteration.converting == 0;
    int64_t most = !onlyFeedsTma ? limit
                                 : RegisterPlan::get(gpu.target, schedule, 4, /*wanted=*/255,
                                                     RegisterPlan::kLeanProducer)
                                       .consumer;
    iteration.isRotated = schedule.rotate != false && !body.hasLoops && iteration.exchanges == 0 &&
                          iteration.storedBytes == 0 && demand.slots > 1 &&
                          demand.registers + words + kRegistersBetweenDots <= most;
  }

  void settleOverlaps() {
    bool affordsTwo =
        (demand.slots >= 4 || !converted.empty()) &&
        demand.sumRegisters + countPartialRegisters(piece, 2) + kSpareRegisters <= limit;
    demand.inFlight = schedule.inFlight.value_or(affordsTwo ? 2 : 1);
    // Only stores and what feeds them can move under the next item's MMAs. MMAs that add to their
    // own sums need a second set of registers for that.
    const Body &last = workload.bodies.back();
    int64_t sums = demand.sumRegisters * (piece > 0 ? 1 : 2);
    demand.overlapsEpilogue = schedule.overlapEpilogue.value_or(true) && last.parent == 0 &&
                              !last.dots.empty() && *schedule.splitK == 1 &&
                              workload.bodies[0].dots.empty() && demand.bodies[0].exchanges == 0 &&
                              demand.bodies[0].storedBytes > 0 &&
                              sums + piece / 2 + kSpareRegisters <= limit;
    // The columns' scales take more registers than are counted, so planning gives these up.
    if (hasColumnScales && limit - demand.registers < 16) {
      demand.overlapsEpilogue &= schedule.overlapEpilogue.has_value();
      for (Demand::Iteration &iteration : demand.bodies)
        iteration.unroll = schedule.unroll ? iteration.unroll : 1;
    }
  }

  const Workload &workload;
  const Sizes &sizes;
  const tile::Schedule &schedule;
  const Gpu &gpu;
  int64_t warpgroups, threads;
  bool swap, hasColumnScales = false;
  int64_t converterWarps, limit = 0, piece = 0, vectorBytes = 0;
  /// The dots whose 64-row operand is converted in registers.
  SmallVector<const Dot *, 2> converted;
  Demand demand;
};
} // namespace

/// What pipe-plan-conversions will choose, if the converter's rings have room.
static int64_t foreseeConverterWarps(const Workload &workload, const Candidate &candidate) {
  const tile::Schedule &schedule = candidate.schedule;
  int64_t warps = 0;
  for (const Body &body : workload.bodies)
    for (const Dot &dot : body.dots)
      for (bool side : {false, true}) {
        int64_t bytes =
            dot.sides[side].at(candidate.sizes) * dot.depth.at(candidate.sizes) * dot.elementBytes;
        if (dot.suitsConverter[side] && (side != *schedule.swap || dot.isStoredForTwo[side]) &&
            bytes > kSmallOperandBytes && *schedule.ctasPerSm == 1)
          warps = std::max(warps,
                           chooseConverterWarps(dot.conversion[side] >= 1, *schedule.warpgroups));
      }
  return schedule.converterWarps.value_or(warps);
}

std::variant<Demand, Misfit> Demand::of(const Workload &workload, const Candidate &candidate,
                                        const Gpu &gpu) {
  int64_t warps = foreseeConverterWarps(workload, candidate);
  std::variant<Demand, Misfit> result = Measurer(workload, candidate, gpu, warps).run();
  auto *demand = std::get_if<Demand>(&result);
  if (warps == 0 || candidate.schedule.converterWarps || (demand && demand->slots > 1))
    return result;
  return Measurer(workload, candidate, gpu, /*converterWarps=*/0).run();
}
