// How much shared memory each operation needs, and how a ring lays its fields out in it.

#include "dialects/Pipe/Pipe.h"

#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"

using namespace gemmc;
using namespace gemmc::pipe;

RingOp RingOp::getOwner() { return getReuses() ? getReuses().getDefiningOp<RingOp>() : *this; }

SmallVector<CopyOp> RingOp::getFills() {
  SmallVector<CopyOp> fills(getFields().size());
  for (Operation *user : getRing().getUsers())
    if (auto field = dyn_cast<FieldOp>(user))
      for (Operation *access : field->getUsers())
        if (auto copy = dyn_cast<CopyOp>(access))
          fills[field.getIndex()] = copy;
  return fills;
}

SmallVector<Value> RingOp::getViews() {
  SetVector<Value> views, fields, tiles;
  tile::getKernel(*this).walk([&](FieldOp field) {
    if (field.getRingOp() == *this)
      fields.insert(field);
  });
  // Back from each write, through the tiles that it is made from, to the copies of their fields.
  for (size_t next = 0, nextTile = 0; next < fields.size(); ++next) {
    for (Operation *user : fields[next].getUsers())
      if (auto copy = dyn_cast<CopyOp>(user))
        views.insert(copy.getView());
      else if (auto write = dyn_cast<WriteOp>(user))
        tiles.insert(write.getValue());
    for (; nextTile < tiles.size(); ++nextTile) {
      Operation *op = tiles[nextTile].getDefiningOp();
      for (Value operand : op ? ValueRange(op->getOperands()) : ValueRange()) {
        auto field = isa<ReadOp>(op) ? operand.getDefiningOp<FieldOp>() : nullptr;
        if (CopyOp copy = field ? field.getRingOp().getFills()[field.getIndex()] : nullptr)
          fields.insert(copy.getBuffer());
        else if (isa<TensorType>(operand.getType()))
          tiles.insert(operand);
      }
    }
  }
  return views.takeVector();
}

SmallVector<CopyOp> RingOp::getForwardedFills() {
  return llvm::filter_to_vector(
      getFills(), [](CopyOp copy) { return copy && copy.getTransfer() == tile::Transfer::Dsm; });
}

/// The ring that owns a set of slots, and then those that reuse them.
static SmallVector<RingOp> getTenants(RingOp owner) {
  SmallVector<RingOp> rings{owner};
  for (Operation *user : owner->getUsers())
    if (auto ring = dyn_cast<RingOp>(user))
      rings.push_back(ring);
  return rings;
}

static int64_t getAlignment(ArrayRef<RingOp> rings) {
  int64_t alignment = 128;
  for (RingOp ring : rings)
    for (size_t field = 0; field < ring.getFields().size(); ++field)
      alignment = std::max(alignment, ring.getField(field).getAlignment());
  return alignment;
}

/// The bytes that some of a ring's fields take in one slot, up to field `end` if there is one. The
/// most strictly aligned fields come first, so none needs padding.
static int64_t countBytes(RingOp ring, function_ref<bool(int64_t)> includes,
                          std::optional<int64_t> end = std::nullopt) {
  auto rank = [&](int64_t field) { return std::pair(-ring.getField(field).getAlignment(), field); };
  int64_t bytes = 0;
  for (int64_t field = 0; field < int64_t(ring.getFields().size()); ++field)
    if (includes(field) && (!end || rank(field) < rank(*end)))
      bytes += ring.getField(field).getAlignedBytes();
  return bytes;
}

static bool always(int64_t) { return true; }

static bool isFilledByThreads(CopyOp fill) { return fill && !fill.usesTma(); }

/// A slot that several rings use has a part for TMA and then a part for threads, so that neither
/// ever writes where the other has: that would need a proxy fence. Gives one part's size.
static int64_t getPartBytes(ArrayRef<RingOp> tenants, bool byThreads) {
  int64_t bytes = 0;
  for (RingOp ring : tenants) {
    SmallVector<CopyOp> fills = ring.getFills();
    auto isInPart = [&](int64_t field) { return isFilledByThreads(fills[field]) == byThreads; };
    bytes = std::max(bytes, countBytes(ring, isInPart));
  }
  return llvm::alignTo(bytes, getAlignment(tenants));
}

static int64_t getBufferBytes(RingOp owner) {
  SmallVector<RingOp> tenants = getTenants(owner);
  return tenants.size() == 1 ? countBytes(owner, always)
                             : getPartBytes(tenants, false) + getPartBytes(tenants, true);
}

std::pair<int64_t, int64_t> RingOp::getFieldOffsetAndStride(int64_t field) {
  SmallVector<RingOp> tenants = getTenants(getOwner());
  // A ring alone keeps all the buffers of a field together, so that a small field costs no padding.
  if (tenants.size() == 1)
    return {countBytes(*this, always, field) * getDepth().value_or(1),
            getField(field).getAlignedBytes()};
  SmallVector<CopyOp> fills = getFills();
  bool byThreads = isFilledByThreads(fills[field]);
  auto isInPart = [&](int64_t other) { return isFilledByThreads(fills[other]) == byThreads; };
  return {(byThreads ? getPartBytes(tenants, false) : 0) + countBytes(*this, isInPart, field),
          getBufferBytes(getOwner())};
}

static int64_t countSlotBarriers(RingOp ring) { return 2 + ring.getForwardedFills().size(); }

int64_t RingOp::getSlotBytes() {
  return getReuses() ? 0 : getBufferBytes(*this) + countSlotBarriers(*this) * kBarrierBytes;
}

Footprint RingOp::getFootprint() {
  if (getReuses())
    return {};
  int64_t depth = getDepth().value_or(1);
  return {depth * getBufferBytes(*this), getAlignment(getTenants(*this)),
          depth * countSlotBarriers(*this)};
}

std::string RingOp::describeMemory() {
  SmallVector<std::string> names;
  for (RingOp ring : tile::getKernel(*this).getOps<RingOp>())
    for (Value view : ring.getOwner() == *this ? ring.getViews() : SmallVector<Value>())
      if (std::string name = tile::Argument(view).getName(); !llvm::is_contained(names, name))
        names.push_back(name);
  if (names.empty())
    names.emplace_back("tiles that one role hands to another");
  int64_t depth = getDepth().value_or(1);
  return llvm::formatv("{0} slot{1} of {2} bytes for {3}", depth, depth == 1 ? "" : "s",
                       getBufferBytes(*this), llvm::join(names, ", "));
}

Footprint StagingOp::getFootprint() {
  int64_t buffers = getConsumerWarps(*this) / getWarps() * getBuffers(), bytes = getBytes();
  return {buffers * bytes, std::min<int64_t>(bytes & -bytes, 1024)};
}

std::string StagingOp::describeMemory() {
  return llvm::formatv("{0} buffers of {1} bytes for staging stores",
                       getFootprint().bytes / getBytes(), getBytes());
}

Footprint PrefetchOp::getFootprint() { return {4 * kWarpThreads, 4}; }

std::string PrefetchOp::describeMemory() { return "what a prefetch discards"; }

Footprint ClusterSumOp::getFootprint() {
  int64_t warps = getConsumerWarps(*this);
  int64_t senders = tile::Schedule::of(*this).splitK.value_or(1) - 1;
  // Registers travel in fours.
  int64_t warpBytes = int64_t(llvm::alignTo(getRegisterCount(getType()), 4)) * kWarpThreads * 4;
  if (getEverywhere())
    return {2 * senders * warps * warpBytes, 128, 2 * warps};
  return {senders * int64_t(llvm::divideCeil(warps, getOwners())) * warpBytes, 128, warps};
}

std::string ClusterSumOp::describeMemory() { return "the other CTAs' parts of a split sum"; }

Footprint ShareOp::getFootprint() {
  return {getType().getAlignedBytes(), getType().getAlignment()};
}

std::string ShareOp::describeMemory() {
  return getCounts() ? "the bins of a histogram" : "a tile that threads exchange";
}

Footprint SortOp::getFootprint() { return {kMostIndices * int64_t(sizeof(int16_t))}; }

std::string SortOp::describeMemory() { return "the order of the items, for `balance`"; }
