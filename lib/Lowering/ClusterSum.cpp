// Lowers the sum over a split K.
//
// Each warp has one barrier in every CTA. In the CTA that owns the warp it counts the bytes of the
// others' parts; in the others it says that the owner has read the previous parts.

#include "Arithmetic.h"
#include "SharedMemory.h"

using namespace gemmc;
using namespace gemmc::pipe;

static constexpr int64_t kVector = 4, kVectorBytes = 16;

static Registers lowerOwnsSum(OwnsSumOp op, Site &site) {
  Int owner = site.warp() % int64_t(op.getOwners());
  return {owner.equals(site.getClusterRank(site.kernel.schedule.cluster.size()))};
}

/// Where a lane's register `index` lies in its warp's part.
static int64_t getOffset(size_t index) {
  return int64_t(index) / kVector * kWarpThreads * kVectorBytes;
}

static Registers loadVector(ClusterSumOp op, Site &site, Int address) {
  return Arithmetic(site).unpack(loadAndNote(site, op, address, kVectorBytes),
                                 op.getType().getElementType());
}

/// `address` and `barrier` are this CTA's, and stand for their namesakes in the CTA of rank `to`.
static void sendPart(Site &site, const Registers &part, Int address, Int barrier, Int to) {
  Int remote = site.integer(thread::MapAddressOp::create(site, address, to));
  Value remoteBarrier = thread::MapAddressOp::create(site, barrier, to);
  auto word = [&](size_t index) {
    return part[index].getType().isF32()
               ? part[index]
               : Value(arith::BitcastOp::create(site, site.getF32Type(), part[index]));
  };
  for (size_t index = 0; index < part.size(); index += kVector)
    thread::StoreRemoteOp::create(site, remote + getOffset(index), remoteBarrier, word(index),
                                  word(index + 1), word(index + 2), word(index + 3));
}

/// `part` is a whole number of vectors.
static Registers exchange(ClusterSumOp op, Site &site, const Registers &part) {
  const tile::Schedule &schedule = site.kernel.schedule;
  int64_t owners = op.getOwners();
  int64_t ctas = *schedule.splitK, senders = ctas - 1, warpBytes = part.size() * 4 * kWarpThreads;
  Int rank = site.getClusterRank(schedule.cluster.size()), owner = site.warp() % owners;
  Int firstRank = site.getFirstInLine(schedule.cluster.size());
  Int barrier = site.getBarrier(op, site.warp()), parity = site.advance(op, 1).second;
  Int parts = site.getAddress(op) + site.warp() / owners * (senders * warpBytes) +
              site.lane() * kVectorBytes;

  auto receive = [&] {
    site.when(site.lane().equals(0), [&] {
      thread::BarrierExpectOp::create(site, barrier, senders * warpBytes, /*arrives=*/true);
    });
    thread::BarrierWaitOp::create(site, barrier, parity);
    Registers sum;
    for (size_t index = 0; index < part.size(); index += kVector) {
      // In order of rank, so that an element's bits do not depend on which CTA owns its warp. Two
      // parts give the same sum in either order.
      Registers total;
      for (int64_t from = 0; from < ctas; ++from) {
        Registers next(ArrayRef(part).slice(index, kVector));
        if (ctas > 2 || from > 0) {
          // For its own rank, the owner loads a part that it does not use.
          Int sender = from == 0 || from == senders
                           ? site.integer(std::max<int64_t>(from - 1, 0))
                           : (owner < from).select(site.integer(from - 1), site.integer(from));
          Registers loaded = loadVector(op, site, parts + sender * warpBytes + getOffset(index));
          for (auto [own, other] : llvm::zip_equal(next, loaded))
            own = ctas > 2 ? Value(owner.equals(from).select(own, other)) : other;
        }
        for (auto [earlier, value] : llvm::zip(total, next))
          value = Arithmetic(site).combine(op.getCombiner(), earlier, value);
        total = next;
      }
      llvm::append_range(sum, total);
    }
    Int speaker = getLaneAfterLoads(site, op);
    // After the last sum the senders may have exited.
    thread::SyncWarpOp::create(site);
    Int sender = firstRank + (owner + site.lane() + 1) % ctas;
    Int speaks = site.getInt(op.getAgain()) & (speaker < senders);
    thread::BarrierArriveOp::create(site, thread::MapAddressOp::create(site, barrier, sender),
                                    speaks, /*remote=*/true);
    return sum;
  };
  auto send = [&] {
    thread::BarrierWaitOp::create(site, barrier, parity ^ 1);
    Int sender = (owner < rank).select(rank - 1, rank);
    sendPart(site, part, parts + sender * warpBytes, barrier, firstRank + owner);
    return part;
  };
  return site.choose(owner.equals(rank), receive, send);
}

/// Every warp sends its part to its namesake in each other CTA. Two buffers take turns, and need no
/// word that they are free: a CTA cannot be two rounds ahead of one whose parts it waits for.
static Registers exchangeWithAll(ClusterSumOp op, Site &site, const Registers &part) {
  const tile::Schedule &schedule = site.kernel.schedule;
  int64_t ctas = *schedule.splitK, senders = ctas - 1, warpBytes = part.size() * 4 * kWarpThreads;
  Int rank = site.getClusterRank(schedule.cluster.size());
  Int firstRank = site.getFirstInLine(schedule.cluster.size());
  auto [turn, parity] = site.advance(op, 2);
  Int buffer = site.warp() * 2 + turn, barrier = site.getBarrier(op, buffer);
  Int parts = site.getAddress(op) + buffer * (senders * warpBytes) + site.lane() * kVectorBytes;
  for (int64_t sender = 0; sender < senders; ++sender) {
    Int other = firstRank + (rank + sender + 1) % ctas;
    sendPart(site, part, parts + sender * warpBytes, barrier, other);
  }
  site.when(site.lane().equals(0), [&] {
    thread::BarrierExpectOp::create(site, barrier, senders * warpBytes, /*arrives=*/true);
  });
  thread::BarrierWaitOp::create(site, barrier, parity);
  Registers total = part;
  for (int64_t sender = 0; sender < senders; ++sender)
    for (size_t index = 0; index < part.size(); index += kVector) {
      Registers other = loadVector(op, site, parts + (sender * warpBytes + getOffset(index)));
      for (auto [lag, value] : llvm::enumerate(other))
        total[index + lag] = Arithmetic(site).combine(op.getCombiner(), total[index + lag], value);
    }
  return total;
}

static Registers lowerClusterSum(ClusterSumOp op, Site &site) {
  Registers part = site.get(op.getPart());
  auto keep = [&] { return part; };
  auto sum = [&] {
    Registers padded = part;
    padded.resize(llvm::alignTo(part.size(), kVector), part.back());
    Registers total = (op.getEverywhere() ? exchangeWithAll : exchange)(op, site, padded);
    total.truncate(part.size());
    return total;
  };
  return op.getUnless() ? site.choose(site.getInt(op.getUnless()), keep, sum) : sum();
}

void gemmc::addClusterSumPatterns(Patterns &patterns) {
  patterns.add(lowerOwnsSum);
  patterns.add(lowerClusterSum);
}
