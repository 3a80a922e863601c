// Chains of dots: loops in which one MMA's result, after some arithmetic, is another's operand.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

/// The operations of `block` that hold a use of `value`, at any depth.
SmallVector<Operation *> getUsersIn(Block *block, Value value);

/// The operations of `block` that `isSource`, and those that use their results, directly or not.
/// Values that go round a loop are not followed.
DenseSet<Operation *> findDependents(Block *block, function_ref<bool(Operation *)> isSource);

/// The MMAs of `block` that multiply something computed from an earlier MMA of `block`, in order.
SmallVector<pipe::MmaStartOp> findChainedMmas(Block *block);

/// Whether an MMA of `loop` multiplies something computed from one of its MMAs, in the same
/// iteration or an earlier one.
bool isChain(scf::ForOp loop);

} // namespace gemmc
