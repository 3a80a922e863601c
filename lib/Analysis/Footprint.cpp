#include "gemmc/Analysis/Footprint.h"

#include "gemmc/Analysis/Transfers.h"

#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/SmallSet.h"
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

static int64_t getBufferBytes(RingOp ring) {
  int64_t bytes = 0;
  for (size_t field = 0; field < ring.getFields().size(); ++field)
    bytes += ring.getField(field).getAlignedBytes();
  return bytes;
}

SmallVector<CopyOp> gemmc::getForwardedCopies(RingOp ring) {
  SmallVector<CopyOp> copies(ring.getFields().size());
  for (Operation *user : ring->getUsers())
    if (auto field = dyn_cast<FieldOp>(user))
      for (Operation *access : field->getUsers())
        if (auto copy = dyn_cast<CopyOp>(access); copy && copy.getTransfer() == tile::Transfer::Dsm)
          copies[field.getIndex()] = copy;
  llvm::erase(copies, CopyOp());
  return copies;
}

static int64_t countSlotBarriers(RingOp ring) { return 2 + getForwardedCopies(ring).size(); }

int64_t gemmc::getSlotBytes(RingOp ring) {
  return getBufferBytes(ring) + countSlotBarriers(ring) * kBarrierBytes;
}

int64_t gemmc::getFieldOffset(RingOp ring, int64_t field) {
  // The most strictly aligned fields come first, so none needs padding.
  auto place = [&](int64_t index) {
    return std::pair(-ring.getField(index).getAlignment(), index);
  };
  int64_t offset = 0;
  for (int64_t other = 0; other < int64_t(ring.getFields().size()); ++other)
    if (place(other) < place(field))
      offset += ring.getField(other).getAlignedBytes() * ring.getDepth().value_or(1);
  return offset;
}

int64_t gemmc::getSumOwners(func::FuncOp kernel) {
  int64_t threads = tile::Schedule::of(kernel).getConsumerWarps() * kWarpThreads;
  auto meets = [&](Operation *op) {
    auto staging = dyn_cast<StagingOp>(op);
    bool crossesWarps = isa<ShareOp, BarrierOp>(op) || (staging && staging.getWarps() > 1);
    if (isa<tile::StoreOp, StagedStoreOp>(op) && getLayoutAttr(op->getOperand(0).getType()))
      crossesWarps = isReadByOtherThreads(op->getOperand(1), getLayout(op->getOperand(0)), threads);
    return crossesWarps ? WalkResult::interrupt() : WalkResult::advance();
  };
  return kernel.walk(meets).wasInterrupted() ? 1 : tile::Schedule::of(kernel).splitK.value_or(1);
}

static Allocation measure(RingOp ring) {
  int64_t depth = ring.getDepth().value_or(1), alignment = 128;
  for (size_t field = 0; field < ring.getFields().size(); ++field)
    alignment = std::max(alignment, ring.getField(field).getAlignment());
  SetVector<std::string, SmallVector<std::string>, llvm::SmallSet<std::string, 4>> names;
  tile::getKernel(ring).walk([&](CopyOp copy) {
    if (copy.getBuffer().getDefiningOp<FieldOp>().getRingOp() == ring)
      names.insert(tile::Argument(copy.getView()).getName());
  });
  return {ring, depth * getBufferBytes(ring), alignment, countSlotBarriers(ring) * depth,
          llvm::formatv("{0} slot{1} of {2} bytes for {3}", depth, depth == 1 ? "" : "s",
                        getBufferBytes(ring), llvm::join(names, ", "))};
}

static Allocation measure(StagingOp staging, const tile::Schedule &schedule) {
  int64_t buffers = schedule.getConsumerWarps() / staging.getWarps() * staging.getBuffers();
  int64_t bytes = staging.getBytes();
  return {staging, buffers * bytes, std::min<int64_t>(bytes & -bytes, 1024), 0,
          llvm::formatv("{0} buffers of {1} bytes for staging stores", buffers, bytes)};
}

static Allocation measure(ClusterSumOp sum, const tile::Schedule &schedule) {
  int64_t warps = schedule.getConsumerWarps(), senders = schedule.splitK.value_or(1) - 1;
  int64_t owned = llvm::divideCeil(warps, getSumOwners(tile::getKernel(sum)));
  int64_t warpBytes = getRegisterCount(sum.getType()) * kWarpThreads * 4;
  return {sum, senders * owned * warpBytes, 128, warps, "the other CTAs' parts of a split sum"};
}

SharedMemoryMap::SharedMemoryMap(func::FuncOp kernel) {
  tile::Schedule schedule = tile::Schedule::of(kernel);
  kernel.walk([&](Operation *op) {
    if (auto ring = dyn_cast<RingOp>(op))
      allocations.push_back(measure(ring));
    else if (auto staging = dyn_cast<StagingOp>(op))
      allocations.push_back(measure(staging, schedule));
    else if (auto sum = dyn_cast<ClusterSumOp>(op))
      allocations.push_back(measure(sum, schedule));
    else if (auto share = dyn_cast<ShareOp>(op))
      allocations.push_back({share, share.getType().getAlignedBytes(),
                             share.getType().getAlignment(), 0, "a tile that threads exchange"});
  });
  // Rings end in their smallest fields, so they go after buffers of the same alignment.
  llvm::stable_sort(allocations, [](const Allocation &a, const Allocation &b) {
    return std::pair(-a.alignment, a.bytes % a.alignment != 0) <
           std::pair(-b.alignment, b.bytes % b.alignment != 0);
  });
  for (Allocation &allocation : allocations) {
    allocation.offset = llvm::alignTo(bytes, allocation.alignment);
    bytes = allocation.offset + allocation.bytes;
  }
  for (Allocation &allocation : allocations) {
    allocation.barrierOffset = llvm::alignTo(bytes, kBarrierBytes);
    bytes = allocation.barrierOffset + allocation.barriers * kBarrierBytes;
  }
}

const Allocation &SharedMemoryMap::at(Operation *owner) const {
  return *llvm::find_if(allocations, [&](const Allocation &a) { return a.owner == owner; });
}

RegisterPlan RegisterPlan::get(const Target &target, const tile::Schedule &schedule,
                               int64_t producerWarps, int64_t wanted, int64_t producer) {
  int64_t ctas = schedule.ctasPerSm.value_or(1), consumerWarps = schedule.getConsumerWarps();
  int64_t even = target.getRegisterLimit((consumerWarps + producerWarps) * ctas);
  RegisterPlan plain{consumerWarps + producerWarps, even, even, false};
  if (even >= wanted || producerWarps == 0)
    return plain;

  int64_t padded = llvm::alignTo(producerWarps, 4), warps = consumerWarps + padded;
  int64_t pool = target.getRegisterLimit(warps * ctas) / 8 * 8 * warps;
  int64_t consumer = std::min<int64_t>((pool - producer * padded) / consumerWarps / 8 * 8, 248);
  return consumer > even ? RegisterPlan{warps, consumer, producer, true} : plain;
}

int64_t gemmc::getAccumulatorRegisters(func::FuncOp kernel) {
  int64_t peak = 0;
  kernel.walk([&](Block *block) {
    int64_t held = 0;
    for (Value carried : block->getArguments())
      held += getRegisterCount(carried.getType());
    for (Operation &op : *block) {
      if (auto start = dyn_cast<MmaStartOp>(op)) {
        held += start.getAcc() ? 0 : getRegisterCount(start.getType());
        peak = std::max({peak, held, getRegisterCount(start.getType())});
      } else if (auto await = dyn_cast<MmaAwaitOp>(op)) {
        auto start = await.getMma().getDefiningOp<MmaStartOp>();
        bool counted = start ? !start.getAcc() : isa<BlockArgument>(await.getMma());
        held -= counted ? getRegisterCount(await.getType()) : 0;
      }
    }
  });
  return peak;
}

int64_t gemmc::getRegisterCount(Type type) {
  LayoutAttr layout = getLayoutAttr(type);
  return layout ? layout.getLayout().getRegisterCount() : 0;
}
