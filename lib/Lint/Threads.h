// What is known of values and branches from the thread's index alone.
#ifndef GEMMC_LIB_LINT_THREADS_H
#define GEMMC_LIB_LINT_THREADS_H

#include "Code.h"

#include <bitset>

namespace gemmc::lint {

inline constexpr unsigned kMostThreads = 1024;
inline constexpr unsigned kWarpgroupSize = 128;
using ThreadSet = std::bitset<kMostThreads>;

/// The value of an integer operand that is computed from constants, and from `%tid.x` if `thread`
/// is given, through registers that are written once.
std::optional<int64_t> evaluate(const Code &code, const ptx::Operand &operand,
                                std::optional<unsigned> thread = std::nullopt);

/// Whether the MMA's scale-d is known to be 0, so that it ignores what its accumulator held.
bool startsFromZero(const Code &code, uint32_t mma);

/// Whether an MMA takes as input the value that `reg` has after the instruction.
bool feedsMma(const Code &code, uint32_t index, uint32_t reg);

/// The threads for which the instruction's guard holds, if the thread's index decides that.
std::optional<ThreadSet> getGuardedThreads(const Code &code, uint32_t index);

/// For each block, the threads that are not known to pass it by.
std::vector<ThreadSet> findReachingThreads(const Code &code);

/// For each block, whether ptxas takes it to run under a branch that differs between threads.
std::vector<bool> findDivergentBlocks(const Code &code);

} // namespace gemmc::lint

#endif // GEMMC_LIB_LINT_THREADS_H
