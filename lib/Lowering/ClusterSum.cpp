// Lowers the sum over a split K.
//
// Each warp has one barrier in every CTA. In the CTA that owns the warp it counts the bytes of the
// others' parts; in the others it says that the owner has read the previous parts.

#include "KernelLowering.h"

using namespace gemmc;
using namespace gemmc::pipe;

Int KernelLowering::getSumOwner() { return gpu.integer(warp) % getSumOwners(kernel); }

void KernelLowering::lower(OwnsSumOp op) {
  define(op, {getSumOwner().equals(getClusterRank(schedule.cluster.size()))});
}

void KernelLowering::lower(ClusterSumOp op) {
  constexpr int64_t vector = 4, vectorBytes = 16;
  Registers part = get(op.getPart());
  int64_t ctas = *schedule.splitK, senders = ctas - 1, warpBytes = part.size() * 4 * kWarpThreads;
  Int rank = getClusterRank(schedule.cluster.size()), owner = getSumOwner();
  Int firstPeer = getFirstPeer(schedule.cluster.size());
  Int barrier = getBarrier(op, gpu.integer(warp)), parity = advance(op, 1).second;
  Int parts = getAddress(op) + gpu.integer(warp) / getSumOwners(kernel) * (senders * warpBytes) +
              gpu.integer(lane) * vectorBytes;
  auto offsetOf = [](size_t index) { return int64_t(index) / vector * kWarpThreads * vectorBytes; };

  auto receive = [&] {
    gpu.when(gpu.integer(lane).equals(0),
             [&] { gpu.expectBytes(barrier, senders * warpBytes, true); });
    gpu.waitBarrier(barrier, parity);
    Registers sum;
    for (size_t index = 0; index < part.size(); index += vector) {
      SmallVector<Registers> others;
      for (int64_t sender = 0; sender < senders; ++sender)
        others.push_back(arithmetic.unpack(
            loadShared(op, parts + (sender * warpBytes + offsetOf(index)), vectorBytes),
            gpu.getF32Type()));
      for (size_t lag = 0; lag < vector; ++lag) {
        // In order of rank, so that an element's bits do not depend on which CTA owns its warp.
        auto partOf = [&](int64_t from) -> Value {
          if (ctas == 2)
            return from == 0 ? part[index + lag] : others[0][lag];
          Value other = (owner < from)
                            .select(others[std::max<int64_t>(from - 1, 0)][lag],
                                    others[std::min(from, senders - 1)][lag]);
          return owner.equals(from).select(part[index + lag], other);
        };
        sum.push_back(partOf(0));
        for (int64_t from = 1; from < ctas; ++from)
          sum.back() = arithmetic.combine(tile::Combiner::Sum, sum.back(), partOf(from));
      }
    }
    Int speaker = getLaneAfterLoads(op);
    // After the last sum the senders may have exited.
    gpu.syncWarp();
    gpu.arriveAtPeer(barrier, firstPeer + (owner + lane + 1) % ctas,
                     getInt(op.getAgain()) & (speaker < senders));
    return sum;
  };
  auto send = [&] {
    gpu.waitBarrier(barrier, parity ^ 1);
    Int sender = (owner < rank).select(rank - 1, rank);
    Int address = gpu.integer(gpu.peerAddress(parts + sender * warpBytes, firstPeer + owner));
    Value ownersBarrier = gpu.peerAddress(barrier, firstPeer + owner);
    for (size_t index = 0; index < part.size(); index += vector)
      gpu.storeToPeer(address + offsetOf(index), ValueRange(part).slice(index, vector),
                      ownersBarrier);
    return part;
  };
  define(op, gpu.choose(owner.equals(rank), receive, send));
}
