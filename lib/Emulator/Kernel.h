// An entry decoded for execution: each instruction is a closure over slots of the register file.
#ifndef GEMMC_LIB_EMULATOR_KERNEL_H
#define GEMMC_LIB_EMULATOR_KERNEL_H

#include "Support.h"
#include "gemmc/Ptx/Module.h"

#include <functional>
#include <vector>

namespace gemmc::emulator {

using ptx::kNone;
struct Step;

/// An index into a warp's register file. Constants and special registers have slots too.
using Slot = uint32_t;

enum class Outcome : uint8_t {
  Next,     ///< Go on to the next instruction.
  Blocked,  ///< Run this instruction again once something has changed.
  Polled,   ///< Go on, but only once something has changed or nothing else can run.
  Jump,     ///< The active lanes go to Step::target.
  Dispatch, ///< The same, and the other lanes run this instruction again.
  Exit,     ///< The active lanes end.
};

using Action = std::function<Outcome(Step &)>;

struct Op {
  enum class Kind : uint8_t {
    Plain,
    Branch,
    Exit,
    Trap,
    WarpBarrier,
    Mma,
    CopyRegister,
    SetConstant
  };

  Action run;
  Kind kind = Kind::Plain;
  Slot guard = kNone;
  bool guardNegated = false;
  /// For a branch: where it can go, and where lanes that part there meet again, if they do.
  std::vector<uint32_t> targets;
  uint32_t join = kNone;
  /// Once the kernel is decoded, only the registers that can hold an MMA's operand remain.
  std::vector<Slot> reads;
  std::vector<Slot> writes;
};

/// The value of a slot that no instruction writes.
struct Preset {
  enum class Kind : uint8_t {
    Constant,
    SharedAddress,
    Thread,
    Lane,
    Warp,
    Threads,
    Cta,
    Ctas,
    Cluster,
    Clusters,
    Rank,
    Ranks,
    Sm,
    Sms,
    DynamicShared,
    LanesEqual,
    LanesBelow,
    LanesUpTo,
    LanesAbove,
    LanesFrom,
  };
  Kind kind = Kind::Constant;
  uint64_t value = 0;

  auto operator<=>(const Preset &) const = default;
};

struct Kernel {
  /// The hardware keeps the first kilobyte of a CTA's shared memory for itself.
  static constexpr uint32_t kSharedStart = 1024;

  struct Parameter {
    uint32_t offset;
    uint32_t size;
  };

  const ptx::Module *module = nullptr;
  const ptx::Function *function = nullptr;
  /// One for each instruction, and a last one that exits.
  std::vector<Op> ops;
  /// The slots that follow the function's registers.
  std::vector<Preset> presets;
  std::vector<Parameter> parameters;
  uint32_t parameterBytes = 0;
  uint32_t localBytes = 0;
  uint32_t dynamicSharedStart = kSharedStart;

  /// "PTX line 12 (ld.shared.b32), from dense.py:3:8".
  std::string describe(uint32_t pc) const;
};

Kernel decodeKernel(const ptx::Module &module, const ptx::Function &function);

/// Sets Op::join of each branch to its immediate post-dominator.
void findJoins(std::vector<Op> &ops);

} // namespace gemmc::emulator

#endif // GEMMC_LIB_EMULATOR_KERNEL_H
