// Records when each role waits, multiplies and stores. docs/launch-plan.md gives the log's format.
// Without the schedule's `timeline`, nothing here emits an instruction.

#include "KernelLowering.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace gemmc;
using namespace gemmc::pipe;

/// The two clocks that open a lane's records, and again close them.
static constexpr int64_t kClockRecords = 2;

static StringRef getEventName(Operation *op) {
  return llvm::TypeSwitch<Operation *, StringRef>(op)
      .Case([](AcquireOp) { return "wait for an empty slot"; })
      .Case([](WaitOp) { return "wait for a full slot"; })
      .Case([](MmaStartOp) { return "start MMAs"; })
      .Case<MmaAwaitOp, MmaRetireOp>([](Operation *) { return "wait for MMAs"; })
      .Case<tile::StoreOp, StagedStoreOp>([](Operation *) { return "store"; })
      .Case([](ShareOp) { return "exchange"; })
      .Case([](ClusterSumOp) { return "cluster sum"; })
      .Default(StringRef());
}

LogicalResult KernelLowering::checkTimeline() {
  if (schedule.timeline != true)
    return success();
  auto log =
      kernel.getNumArguments() ? dyn_cast<MemRefType>(kernel.getArgumentTypes().back()) : nullptr;
  if (!log || log.getRank() != 3 || !log.getElementType().isInteger(64) ||
      !kernel.getArguments().back().use_empty())
    return kernel.emitError(
        "`timeline` needs a last argument of type memref<?x?x?xi64>, for its log alone");
  return success();
}

void KernelLowering::writeRecord(Int position, Value record, Value when) {
  tile::Access log{kernel.getArguments().back()};
  // A consumer has a lane for each warpgroup, and a producer one.
  int64_t warpsPerLane = role.isConsumer() ? 4 : role.getWarps();
  GlobalPlace place =
      locate(log, {gpu.integer(cta), gpu.integer(warp) / warpsPerLane + firstLogLane, position},
             {0, 0, 0});
  Int isScribe = (gpu.integer(warp) % warpsPerLane | lane).equals(0);
  gpu.storeGlobal(place.address, arithmetic.pack(record), place.inside & isScribe & when);
}

void KernelLowering::startTimeline() {
  if (schedule.timeline != true)
    return;
  if (role.isConsumer())
    for (int64_t group = 0; group < role.getWarps() / 4; ++group)
      firstLogLane = plan.addTimelineLane("consumer " + std::to_string(group)) - group;
  else
    firstLogLane = plan.addTimelineLane("producer " + std::to_string(*role.getProducer()));
  // The previous kernel may be the one that clears the log.
  if (schedule.dependentLaunch == true)
    gpu.waitForPreviousGrid();
  Value always = gpu.integer(1, /*bits=*/1);
  writeRecord(gpu.integer(0), gpu.readTime("globaltimer"), always);
  writeRecord(gpu.integer(1), gpu.readTime("clock64"), always);
  logPosition = makeVariable(gpu.getI32Type(), /*zeroed=*/true);
}

void KernelLowering::endTimeline() {
  if (!std::exchange(logPosition, nullptr))
    return;
  Int end = getSize(kernel.getArguments().back(), 2);
  Value always = gpu.integer(1, /*bits=*/1);
  writeRecord(end - 2, gpu.readTime("globaltimer"), always);
  writeRecord(end - 1, gpu.readTime("clock64"), always);
}

void KernelLowering::recordAround(Operation *op, function_ref<void()> lowerIt) {
  if (!logPosition || getEventName(op).empty())
    return lowerIt();
  int64_t event = plan.addTimelineEvent(getEventName(op), op->getLoc());
  auto record = [&](int64_t isEnd) {
    Int count = gpu.integer(LLVM::LoadOp::create(gpu, gpu.getI32Type(), logPosition));
    LLVM::StoreOp::create(gpu, count + 1, logPosition);
    Int room = getSize(kernel.getArguments().back(), 2) - 2 * kClockRecords;
    writeRecord(count + kClockRecords,
                gpu.readTime("clock64") * (1 << 16) | ((event + 1) * 2 + isEnd), count < room);
  };
  record(0);
  lowerIt();
  record(1);
}
