// The planner's producers. TMA copies and thread copies get a warp each, so that the thread that
// feeds TMA does nothing else. Constant views get warps that never wait for the previous kernel.
#pragma once

#include "gemmc/Analysis/Scalars.h"

namespace gemmc {

inline int64_t getProducer(bool usesTma, bool early) { return (usesTma ? 0 : 1) + (early ? 2 : 0); }

/// Whether the indices of `op`, and the loops around it, are known before the previous kernel ends.
inline bool isAddressedEarly(Operation *op, ValueRange indices) {
  return !controlDependsOn(op, needsPreviousKernel) &&
         llvm::none_of(indices, [](Value index) { return dependsOn(index, needsPreviousKernel); });
}

inline int64_t chooseProducer(tile::LoadOp load) {
  // All producers share one warpgroup, so there are at most four producer warps. A DSM copy needs
  // an extra warp to forward its tile. That leaves none for loading constant operands before the
  // grid dependency resolves, so such a kernel does not load them early.
  bool forwards = false;
  tile::getKernel(load).walk([&](Operation *op) {
    if (auto other = dyn_cast<tile::LoadOp>(op))
      forwards |= other.getTransfer() == tile::Transfer::Dsm;
    if (auto copy = dyn_cast<pipe::CopyOp>(op))
      forwards |= copy.getTransfer() == tile::Transfer::Dsm;
  });
  bool early = !forwards && tile::Schedule::of(load).dependentLaunch.value_or(false) &&
               !needsPreviousKernel(load) && isAddressedEarly(load, load.getIndices());
  return getProducer(usesTma(*load.getTransfer()), early);
}

} // namespace gemmc
