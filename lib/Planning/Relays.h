// MMAs that are started in one iteration of a loop and awaited in the next. Their slots must go
// round the loop with them, so all the MMAs that meet in one loop variable share a ring.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

class Relay {
public:
  /// The MMAs that meet `start`; nothing if any chains onto another or passes through a branch.
  static std::optional<Relay> find(pipe::MmaStartOp start);

  ArrayRef<pipe::MmaStartOp> getStarts() const { return starts; }
  /// Carries each start's slot to its await, and releases it there.
  void carrySlots(pipe::RingOp ring, ArrayRef<Value> slots) const;

private:
  SmallVector<pipe::MmaStartOp> starts;
};

} // namespace gemmc
