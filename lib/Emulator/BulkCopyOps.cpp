// TMA and the other bulk copies. A copy claims its shared memory when it is issued, and moves its
// data when the scheduler ends it.
#include "Machine.h"
#include "TensorMap.h"

#include <cstring>

namespace gemmc::emulator {
namespace {

constexpr uint32_t kChunkBytes = 16;

/// The global side of a copy, as rows that lie end to end in shared memory before swizzling.
struct Box {
  struct Row {
    /// The part inside the tensor, which starts `skip` bytes into the row.
    std::byte *data;
    uint32_t skip;
    uint32_t bytes;
  };

  uint32_t getBytes() const { return rows.size() * rowBytes; }

  std::vector<Row> rows;
  uint32_t rowBytes = 0;
  uint32_t swizzle = 0;
  Type element;
};

/// Checks and records a copy's use of the shared memory from `offset`.
void claim(Cta &cta, uint32_t offset, const Box &box, AccessId id, const Clock &clock) {
  uint32_t bytes = box.getBytes();
  // Whole lines of 128 bytes are only permuted within themselves.
  uint32_t inOrder = box.swizzle ? bytes / 128 * 128 : bytes;
  cta.shared.access(offset, inOrder, id, clock);
  for (uint32_t at = inOrder; at < bytes; at += kChunkBytes)
    cta.shared.access(swizzleAddress(offset + at, box.swizzle), kChunkBytes, id, clock);
}

void loadBox(Cta &cta, uint32_t offset, const Box &box) {
  std::vector<std::byte> line(box.rowBytes);
  for (const Box::Row &row : box.rows) {
    std::fill(line.begin(), line.end(), std::byte{});
    std::copy_n(row.data, row.bytes, line.data() + row.skip);
    for (uint32_t at = 0; at < box.rowBytes; at += kChunkBytes, offset += kChunkBytes)
      std::memcpy(cta.shared.getBytes(swizzleAddress(offset, box.swizzle)), &line[at], kChunkBytes);
  }
}

} // namespace

struct BulkStore {
  void read() {
    data.resize(box.getBytes());
    for (uint32_t at = 0; at < data.size(); at += kChunkBytes)
      std::memcpy(&data[at], cta->shared.getBytes(swizzleAddress(offset + at, box.swizzle)),
                  kChunkBytes);
  }

  /// Checks the store against earlier ones, once it has been read.
  void record(const Step &step, unsigned lane) {
    using Kind = GlobalRaces::Use::Kind;
    GlobalRaces &races = step.cluster.device.races;
    use = races.begin(step, lane, reduction ? Kind::BulkReduction : Kind::BulkStore);
    const std::byte *line = data.data();
    for (const Box::Row &row : box.rows) {
      races.store(step, use, reinterpret_cast<uint64_t>(row.data), {line + row.skip, row.bytes});
      line += box.rowBytes;
    }
  }

  void write() {
    const std::byte *line = data.data();
    for (const Box::Row &row : std::exchange(box.rows, {})) {
      if (reduction)
        combine(*reduction, row.data, line + row.skip, row.bytes);
      else
        std::copy_n(line + row.skip, row.bytes, row.data);
      line += box.rowBytes;
    }
    data = std::vector<std::byte>();
  }

  void combine(Reduction how, std::byte *to, const std::byte *from, uint32_t bytes) const {
    unsigned size = box.element.getBytes();
    for (uint32_t at = 0; at < bytes; at += size) {
      uint64_t old = 0;
      uint64_t operand = 0;
      std::memcpy(&old, to + at, size);
      std::memcpy(&operand, from + at, size);
      uint64_t result = reduce(how, box.element, old, operand);
      std::memcpy(to + at, &result, size);
    }
  }

  Box box;
  Cta *cta;
  uint32_t offset;
  AccessId access;
  std::optional<Reduction> reduction;
  GlobalRaces::UseId use = 0;
  std::vector<std::byte> data;
};

namespace {

/// The global side of a copy: a tensor map with coordinates, or an address with a size.
struct GlobalOperand {
  AddressOperand address;
  std::vector<Slot> coordinates;
  Slot size = kNone;
  Type element;

  bool isTensor() const { return !coordinates.empty(); }
  uint32_t getSharedAlignment() const { return isTensor() ? 128 : kChunkBytes; }
};

GlobalOperand takeGlobalOperand(Decoder &decoder, unsigned rank) {
  const ptx::Operand &written = decoder.peek();
  GlobalOperand operand{decoder.address(rank ? Space::Generic : Space::Global)};
  if (!rank)
    return operand;
  if (written.elements.size() != 2 || written.elements[1].elements.size() != rank)
    decoder.refuse(concat({"it needs a tensor map and ", rank, " coordinates"}));
  for (const ptx::Operand &coordinate : written.elements[1].elements)
    operand.coordinates.push_back(decoder.source(coordinate));
  return operand;
}

uint32_t getSize(Step &step, Slot size, unsigned lane) {
  uint32_t bytes = step[size][lane];
  if (bytes % kChunkBytes)
    fail({"invalid copy: its size, ", bytes, ", is not a multiple of 16"});
  return bytes;
}

Box getTensorBox(Step &step, const GlobalOperand &operand, unsigned lane, bool stores) {
  Location location = step.locate(operand.address, lane, 64);
  if (location.space != Space::Param && location.space != Space::Global)
    fail({"invalid copy: its tensor map is neither a parameter nor in global memory"});
  TensorMap map =
      TensorMap::read(step.access(location, lane, sizeof(TensorMapBytes), Access::Reads));
  if (map.rank != operand.coordinates.size())
    fail({"invalid copy: it has ", operand.coordinates.size(),
          " coordinates, but its tensor map has rank ", map.rank});
  if (map.getBoxBytes() >
      step.cluster.device.launch.dynamicSharedBytes + step.cluster.device.kernel.dynamicSharedStart)
    fail({"out of bounds: a box of ", map.getBoxBytes(), " bytes is larger than shared memory"});
  if (map.swizzle && map.getRowBytes() != map.swizzle)
    fail({"invalid copy: the emulator does not model rows of ", map.getRowBytes(),
          " bytes under a swizzle of ", map.swizzle});
  std::array<int32_t, TensorMap::kMaxRank> start{};
  for (unsigned axis = 0; axis < map.rank; ++axis) {
    start[axis] = static_cast<int32_t>(step[operand.coordinates[axis]][lane]);
    if (stores && start[axis] < 0)
      fail({"invalid copy: a store's box cannot start at the negative coordinate ", start[axis]});
  }
  if (int64_t firstByte = int64_t{start[0]} * map.elementBytes; firstByte % kChunkBytes)
    fail({"misaligned access: the box starts at byte ", firstByte,
          " of the innermost dimension, which is not a multiple of 16"});

  // A store is clipped only to whole chunks, so it runs past a row that ends inside one.
  if (stores)
    map.sizes[0] = alignUp(map.sizes[0], kChunkBytes / map.elementBytes);

  Box box{{}, map.getRowBytes(), map.swizzle, map.getElementType()};
  for (BoxRow row : map.getRows(start))
    box.rows.push_back({row.bytes ? step.accessGlobal(row.global, row.bytes, stores) : nullptr,
                        row.skip, row.bytes});
  return box;
}

Box getBox(Step &step, const GlobalOperand &operand, unsigned lane, bool stores) {
  if (operand.isTensor())
    return getTensorBox(step, operand, lane, stores);
  uint32_t bytes = getSize(step, operand.size, lane);
  uint64_t address = step.locate(operand.address, lane, kChunkBytes).offset;
  return {{{step.accessGlobal(address, bytes, stores), 0, bytes}}, bytes, 0, operand.element};
}

void takePolicy(Decoder &decoder) {
  if (decoder.take("L2::cache_hint"))
    decoder.source();
}

/// Starts the part of a load that fills one CTA and signals one of its mbarriers.
void startLoad(Step &step, Location target, Location signalled, std::shared_ptr<const Box> box) {
  AccessId write = step.addDeferredAccess(Access::Writes | Access::AsyncProxy);
  step.keepAlive(*target.cta, write);
  std::shared_ptr<Mbarrier> mbarrier = step.getMbarrier(signalled);
  claim(*target.cta, target.offset, *box, write, step.warp.clock);
  mbarrier->checkUpdate(step.warp.clock);
  step.cluster.work += box->rows.size();
  step.defer([=, box = std::move(box), &cluster = step.cluster, clock = step.warp.clock] {
    loadBox(*target.cta, target.offset, *box);
    cluster.accesses[write].end = mbarrier->getPhaseEnd();
    mbarrier->complete(clock, box->getBytes());
  });
}

Action decodeLoad(Decoder &decoder, Space space, unsigned rank) {
  decoder.require("mbarrier::complete_tx::bytes");
  AddressOperand to = decoder.address(space);
  GlobalOperand from = takeGlobalOperand(decoder, rank);
  if (!rank)
    from.size = decoder.source();
  AddressOperand signal = decoder.address(space);
  Slot multicast = decoder.take("multicast::cluster") ? decoder.source() : kNone;
  takePolicy(decoder);
  return [=](Step &step) {
    forEachLane(step.active, [&](unsigned lane) {
      auto box = std::make_shared<const Box>(getBox(step, from, lane, false));
      Location target = step.locateShared(to, lane, from.getSharedAlignment());
      Location signalled = step.locateShared(signal, lane, 8);
      if (multicast == kNone && signalled.cta != target.cta)
        fail({"invalid copy: its mbarrier and its destination are in different CTAs"});
      uint32_t ranks =
          multicast == kNone ? 1U << target.cta->rank : lowBits(step[multicast][lane], 16);
      if (ranks >> step.cluster.ctas.size())
        fail({"invalid copy: the multicast mask ", hex(ranks), " names a CTA outside the cluster"});
      for (Cta &cta : step.cluster.ctas) {
        target.cta = signalled.cta = &cta;
        if (ranks >> cta.rank & 1)
          startLoad(step, target, signalled, box);
      }
    });
    step.warp.tick();
    return Outcome::Next;
  };
}

Action decodePeerCopy(Decoder &decoder) {
  decoder.require("mbarrier::complete_tx::bytes");
  AddressOperand to = decoder.address(Space::SharedCluster);
  AddressOperand from = decoder.address(Space::Shared);
  Slot size = decoder.source();
  AddressOperand signal = decoder.address(Space::SharedCluster);
  return [=](Step &step) {
    forEachLane(step.active, [&](unsigned lane) {
      const Clock &clock = step.warp.clock;
      uint32_t bytes = getSize(step, size, lane);
      Location source = step.locateShared(from, lane, kChunkBytes);
      Location target = step.locateShared(to, lane, kChunkBytes);
      Location signalled = step.locateShared(signal, lane, 8);
      if (signalled.cta != target.cta)
        fail({"invalid copy: its mbarrier and its destination are in different CTAs"});
      if (target.cta == source.cta)
        fail({"invalid copy: a bulk copy within shared memory must go to another CTA"});
      AccessId read = step.addDeferredAccess(Access::Reads | Access::AsyncProxy);
      AccessId write = step.addDeferredAccess(Access::Writes | Access::AsyncProxy);
      step.keepAlive(*source.cta, read);
      step.keepAlive(*target.cta, write);
      std::shared_ptr<Mbarrier> mbarrier = step.getMbarrier(signalled);
      const std::byte *data = source.cta->shared.access(source.offset, bytes, read, clock);
      std::byte *copy = target.cta->shared.access(target.offset, bytes, write, clock);
      mbarrier->checkUpdate(clock);
      step.defer([=, &cluster = step.cluster] {
        std::memcpy(copy, data, bytes);
        cluster.accesses[read].end = cluster.accesses[write].end = mbarrier->getPhaseEnd();
        mbarrier->complete(clock, bytes);
      });
    });
    step.warp.tick();
    return Outcome::Next;
  };
}

Action decodeStore(Decoder &decoder, unsigned rank) {
  decoder.require("bulk_group");
  std::optional<Reduction> reduction = decoder.takeReduction();
  if (decoder.take("reduce") != reduction.has_value())
    decoder.refuse("it names no operation");
  GlobalOperand to = takeGlobalOperand(decoder, rank);
  AddressOperand from = decoder.address(Space::Shared);
  if (!rank)
    to.size = decoder.source();
  if (!rank && reduction) {
    decoder.take("noftz");
    to.element = decoder.takeType();
  }
  takePolicy(decoder);
  return [=](Step &step) {
    forEachLane(step.active, [&](unsigned lane) {
      Location source = step.locateShared(from, lane, to.getSharedAlignment());
      AccessId read = step.addDeferredAccess(Access::Reads | Access::AsyncProxy);
      auto store = std::make_shared<BulkStore>(BulkStore{getBox(step, to, lane, true), source.cta,
                                                         static_cast<uint32_t>(source.offset), read,
                                                         reduction});
      if (Type element = store->box.element; reduction && !element.isFloat() && element.bits < 32)
        fail({"invalid copy: there is no reduction of ", element.bits, "-bit integers"});
      step.keepAlive(*source.cta, read);
      claim(*source.cta, source.offset, store->box, read, step.warp.clock);
      step.warp.getCopies(lane).openBulkGroup.push_back(store);
      // A write to the source before the wait is reported, so a kernel cannot tell when it is read.
      store->read();
      store->record(step, lane);
      step.defer([store] { store->write(); });
    });
    return Outcome::Next;
  };
}

Outcome commitGroup(Step &step) {
  forEachLane(step.active, [&](unsigned lane) {
    ThreadCopies &copies = step.warp.getCopies(lane);
    copies.bulkGroups.push_back(std::exchange(copies.openBulkGroup, {}));
  });
  return Outcome::Next;
}

Action decodeWaitGroup(Decoder &decoder) {
  bool onlyReads = decoder.take("read");
  return [=, groupsLeft = static_cast<size_t>(decoder.immediate())](Step &step) {
    forEachLane(step.active, [&](unsigned lane) {
      ThreadCopies &copies = step.warp.getCopies(lane);
      size_t &read = copies.readBulkGroups;
      for (; copies.bulkGroups.size() - read > groupsLeft; ++read) {
        for (const std::shared_ptr<BulkStore> &store : copies.bulkGroups[read])
          step.cluster.accesses[store->access].end = step.warp.now();
      }
      for (; !onlyReads && copies.bulkGroups.size() > groupsLeft; --read) {
        for (const std::shared_ptr<BulkStore> &store : copies.bulkGroups.front()) {
          store->write();
          step.cluster.device.races.finish(store->use, step.warp.now());
        }
        copies.bulkGroups.pop_front();
      }
    });
    return Outcome::Next;
  };
}

Action decodePrefetch(Decoder &decoder, unsigned rank) {
  decoder.require("L2");
  decoder.require("global");
  takeGlobalOperand(decoder, rank);
  if (!rank)
    decoder.source();
  takePolicy(decoder);
  return doNothing();
}

} // namespace

Action decodeBulkCopy(Decoder &decoder) {
  if (decoder.take("commit_group"))
    return commitGroup;
  if (decoder.take("wait_group"))
    return decodeWaitGroup(decoder);
  unsigned rank = 0;
  if (decoder.take("tensor")) {
    rank = 1 + decoder.requireOneOf({"1d", "2d", "3d", "4d", "5d"});
    decoder.take("tile");
  }
  if (decoder.take("prefetch"))
    return decodePrefetch(decoder, rank);
  Space to = decoder.takeSpace();
  Space from = decoder.takeSpace();
  if (to == Space::Global && from == Space::Shared)
    return decodeStore(decoder, rank);
  if ((to == Space::Shared || to == Space::SharedCluster) && from == Space::Global)
    return decodeLoad(decoder, to, rank);
  if (to == Space::SharedCluster && from == Space::Shared && !rank)
    return decodePeerCopy(decoder);
  decoder.refuse("there is no bulk copy between these state spaces");
}

} // namespace gemmc::emulator
