#include "gemmc/Analysis/Footprint.h"

#include "gemmc/Analysis/Liveness.h"

#include "llvm/ADT/StringExtras.h"

#include <map>

using namespace gemmc;
using namespace gemmc::pipe;

Target gemmc::getTarget(Operation *op) { return *Target::find(tile::getTargetAttr(op).getName()); }

const Measurements &gemmc::getMeasurements(Operation *op) {
  StringAttr text = tile::getTargetAttr(op).getMeasurements();
  if (!text)
    return Measurements::getBuiltIn();
  // Planning asks for every load, and the attribute's verifier has accepted the text.
  thread_local std::map<std::string, Measurements, std::less<>> parsed;
  auto found = parsed.find(std::string_view(text.getValue()));
  if (found == parsed.end())
    found = parsed.emplace(text.str(), cantFail(Measurements::parse(text))).first;
  return found->second;
}

int64_t gemmc::getSharedMemoryLimit(func::FuncOp kernel) {
  int64_t ctas = tile::Schedule::of(kernel).ctasPerSm.value_or(1);
  int64_t limit = getTarget(kernel).getSharedMemoryLimit(ctas);
  return std::min(limit, tile::getTargetAttr(kernel).getMaxSharedMemory().value_or(limit));
}

SharedMemoryMap::SharedMemoryMap(func::FuncOp kernel) {
  // An owner that first makes all the consumer's threads meet can take over memory that they have
  // finished with. Any other is in use at times that the consumer's program does not show.
  auto canTakeOver = [](Operation *owner) { return owner->hasTrait<SyncsConsumer>(); };
  std::optional<Liveness> liveness;
  kernel.walk([&](SharedMemoryOpInterface owner) {
    auto isFree = [&](const Allocation &allocation) {
      if (!canTakeOver(owner) || !canTakeOver(allocation.owners.front()))
        return false;
      if (!liveness)
        liveness.emplace(kernel);
      return llvm::none_of(allocation.owners,
                           [&](Operation *other) { return liveness->overlap(owner, other); });
    };
    Allocation *found = llvm::find_if(allocations, isFree);
    (found == allocations.end() ? allocations.emplace_back() : *found).owners.push_back(owner);
  });
}

int64_t SharedMemoryMap::layOut() {
  for (Allocation &allocation : allocations) {
    Footprint &largest = allocation.footprint = allocation.owners.front().getFootprint();
    for (SharedMemoryOpInterface owner : llvm::drop_begin(allocation.owners)) {
      Footprint own = owner.getFootprint();
      assert(own.barriers == 0 && "mbarriers keep their phase, so they cannot be shared");
      largest = {std::max(largest.bytes, own.bytes), std::max(largest.alignment, own.alignment)};
    }
  }
  // Rings end in their smallest fields, so they go after buffers of the same alignment.
  auto rank = [&](size_t index) {
    const Footprint &footprint = allocations[index].footprint;
    return std::pair(-footprint.alignment, footprint.bytes % footprint.alignment != 0);
  };
  order = llvm::to_vector(llvm::seq(allocations.size()));
  llvm::stable_sort(order, [&](size_t a, size_t b) { return rank(a) < rank(b); });
  int64_t bytes = 0;
  for (size_t index : order) {
    Allocation &allocation = allocations[index];
    if (allocation.footprint.bytes == 0)
      continue;
    allocation.offset = llvm::alignTo(bytes, allocation.footprint.alignment);
    bytes = allocation.offset + allocation.footprint.bytes;
  }
  for (size_t index : order) {
    Allocation &allocation = allocations[index];
    allocation.barrierOffset = llvm::alignTo(bytes, kBarrierBytes);
    bytes = allocation.barrierOffset + allocation.footprint.barriers * kBarrierBytes;
  }
  return bytes;
}

SmallVector<SharedMemoryMap::Allocation> SharedMemoryMap::getAllocations() {
  layOut();
  return llvm::map_to_vector(order, [&](size_t index) { return allocations[index]; });
}

void SharedMemoryMap::record() {
  for (const Allocation &allocation : getAllocations())
    for (SharedMemoryOpInterface owner : allocation.owners)
      owner.setPlaceAttr(
          PlaceAttr::get(owner.getContext(), allocation.offset, allocation.barrierOffset));
}

std::optional<int64_t> gemmc::getPlacedBytes(func::FuncOp kernel) {
  int64_t bytes = 0;
  bool isPlaced = true;
  kernel.walk([&](SharedMemoryOpInterface owner) {
    PlaceAttr place = owner.getPlaceAttr();
    isPlaced &= bool(place);
    Footprint footprint = owner.getFootprint();
    if (place)
      bytes = std::max({bytes, place.getBuffers() + footprint.bytes,
                        place.getBarriers() + footprint.barriers * kBarrierBytes});
  });
  return isPlaced ? std::optional(bytes) : std::nullopt;
}

bool gemmc::syncsConsumerWarps(func::FuncOp kernel) {
  auto stopAtSync = [](Operation *op) {
    auto staging = dyn_cast<StagingOp>(op);
    bool syncs = op->hasTrait<SyncsConsumer>() || (staging && staging.getWarps() > 1);
    return syncs ? WalkResult::interrupt() : WalkResult::advance();
  };
  return kernel.walk(stopAtSync).wasInterrupted();
}

RegisterPlan RegisterPlan::get(const Target &target, const tile::Schedule &schedule,
                               int64_t producerWarps, int64_t wanted, int64_t producer) {
  int64_t ctas = schedule.ctasPerSm.value_or(1), consumerWarps = schedule.getConsumerWarps();
  // Beside such a converter, the first warpgroup of producers has no room for any other.
  if (schedule.converterWarps == 4)
    producerWarps = std::max<int64_t>(producerWarps, 5);
  int64_t even = target.getRegisterLimit((consumerWarps + producerWarps) * ctas);
  RegisterPlan plain{consumerWarps + producerWarps, even, even, false};
  if (even >= wanted || producerWarps == 0)
    return plain;

  int64_t padded = llvm::alignTo(producerWarps, 4), warps = consumerWarps + padded;
  int64_t pool = target.getRegisterLimit(warps * ctas) / 8 * 8 * warps;
  int64_t consumer = std::min<int64_t>((pool - producer * padded) / consumerWarps / 8 * 8, 248);
  return consumer > even ? RegisterPlan{warps, consumer, producer, true} : plain;
}

int64_t gemmc::countWarps(func::FuncOp kernel) {
  int64_t packed = 0, warps = 1;
  for (RoleOp role : kernel.getOps<RoleOp>()) {
    packed += role.getWarps();
    int64_t end = std::max<int64_t>(packed, role.getFirstWarp().value_or(0) + role.getWarps());
    // setmaxnreg acts on whole warpgroups.
    warps = std::max<int64_t>(warps, llvm::alignTo(end, role.getRegisters() ? 4 : 1));
  }
  return warps;
}

int64_t gemmc::getInstructionWidth(MmaStartOp mma) {
  func::FuncOp kernel = tile::getKernel(mma);
  int64_t width = mma.getTiling()->width;
  if (width != kMaxMmaColumns ||
      llvm::none_of(kernel.getOps<RoleOp>(), [](RoleOp role) { return role.isConverter(); }))
    return width;
  int64_t warps = countWarps(kernel) * tile::Schedule::of(kernel).ctasPerSm.value_or(1);
  return width / 2 + kSpareRegisters > getTarget(kernel).getRegisterLimit(warps) ? width / 2
                                                                                 : width;
}

int64_t gemmc::getRegisterLimit(RoleOp role) {
  Target target = getTarget(role);
  int64_t warps =
      countWarps(tile::getKernel(role)) * tile::Schedule::of(role).ctasPerSm.value_or(1);
  return std::min<int64_t>(role.getRegisters().value_or(target.getRegisterLimit(warps)),
                           target.getRegisterLimit(1));
}

tile::Schedule gemmc::getWholeSchedule(func::FuncOp kernel, bool onlyRequests) {
  Operation *innermost = kernel;
  kernel.walk([&](WorkOp work) { innermost = work; });
  return onlyRequests ? tile::Schedule::requested(innermost) : tile::Schedule::of(innermost);
}

std::string gemmc::adviseOnRegisters(RoleOp consumer) {
  func::FuncOp kernel = tile::getKernel(consumer);
  tile::Schedule schedule = getWholeSchedule(kernel);
  // The compiler has already given up its own choices, so only requests are worth naming.
  tile::Schedule requested = getWholeSchedule(kernel, /*onlyRequests=*/true);
  SmallVector<StringRef> ways{"use smaller tiles, or keep fewer of them live at once"};
  if (requested.overlapEpilogue == true)
    ways.push_back("leave out `overlap_epilogue`");
  if (requested.inFlight == 2)
    ways.push_back("leave out `in_flight`");
  if (requested.unroll.value_or(1) > 1)
    ways.push_back("leave out `unroll`");
  if (requested.ctasPerSm.value_or(1) > 1)
    ways.push_back("lower `ctas_per_sm`");
  if (schedule.piece.value_or(0) > 32)
    ways.push_back("lower `piece`");
  // Two warpgroups already have nearly all of an SM's registers between them.
  if (getConsumerWarps(consumer) == 4)
    ways.push_back("set `warpgroups` to 2, which halves each thread's part");
  return llvm::join(ways, "; or ");
}
