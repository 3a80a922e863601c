// wgmma. An MMA stays in flight until the wait that retires it, as late as the hardware may end it.
// Until then any use of its accumulator and any write to its operands is reported. So nothing can
// tell when its arithmetic was done, and each warp does its 16 rows when it issues the instruction.
#include "Machine.h"
#include "MmaTile.h"

#include <cmath>

namespace gemmc::emulator {
namespace {

struct Mma {
  unsigned n = 0;
  MmaOperand a;
  MmaOperand b;
  std::vector<Slot> accumulators;
  /// Empty if A is in shared memory.
  std::vector<Slot> fragments;
  std::array<Slot, 2> descriptors{};
  Condition accumulates;
  bool negates = false;
};

Warpgroup &getWarpgroup(Step &step) {
  size_t index = step.warp.index / kWarpsPerGroup;
  if (index >= step.cta.warpgroups.size())
    fail({"divergence: wgmma needs a whole warpgroup of four warps"});
  return step.cta.warpgroups[index];
}

const std::string &getName(const Step &step, Slot slot) {
  return step.cluster.device.kernel.function->registers[slot].name;
}

[[noreturn]] void failInFlight(const Step &step, Slot slot, const char *verb) {
  const WarpMmas &mmas = step.warp.mmas;
  const MmaUse &use = mmas.uses[slot];
  bool isAccumulator = use.lastWriter > mmas.retired;
  fail({"register in flight: ", getName(step, slot), " is ", verb, " while an MMA may still ",
        isAccumulator ? "write it as its accumulator" : "read it as its A operand"},
       "\n  the MMA: " + step.cluster.device.kernel.describe(use.mmaPc));
}

void checkFence(const Step &step, Slot slot) {
  const WarpMmas &mmas = step.warp.mmas;
  if (mmas.uses[slot].touchedAt > mmas.fences)
    fail({"missing wgmma.fence: an MMA uses ", getName(step, slot),
          ", which another instruction has touched since the last fence"},
         "\n  that instruction: " + step.cluster.device.kernel.describe(mmas.uses[slot].touchPc));
}

void claimRegisters(Step &step, const Mma &mma, bool accumulates) {
  WarpMmas &mmas = step.warp.mmas;
  // A fresh sum may be given the very registers whose results were read since the wait.
  if (!mmas.fences || (!accumulates && !mmas.isFencedSinceWait))
    fail({"missing wgmma.fence: an MMA starts with no fence since ",
          mmas.fences ? "the last wgmma.wait_group" : "the kernel began"});
  ++mmas.issued;
  for (Slot slot : mma.fragments) {
    MmaUse &use = mmas.uses[slot];
    if (use.lastWriter > mmas.retired)
      failInFlight(step, slot, "read");
    checkFence(step, slot);
    use.lastReader = mmas.issued;
    use.mmaPc = step.path.pc;
  }
  for (Slot slot : mma.accumulators) {
    MmaUse &use = mmas.uses[slot];
    if (use.lastReader > mmas.retired)
      failInFlight(step, slot, "written");
    checkFence(step, slot);
    use.lastWriter = mmas.issued;
    use.mmaPc = step.path.pc;
  }
}

/// The four warps issue each MMA together, though the emulator runs them apart.
void joinWarpgroup(Step &step, Warpgroup &group, std::array<uint64_t, 2> descriptors) {
  size_t index = step.warp.mmas.issued - group.issuedByAll - 1;
  if (index == group.partlyIssued.size())
    group.partlyIssued.push_back({step.path.pc, descriptors, 0});
  Warpgroup::Mma &mma = group.partlyIssued[index];
  if (mma.pc != step.path.pc || mma.descriptors != descriptors)
    fail({"divergence: the warps of a warpgroup issue different ",
          mma.pc == step.path.pc ? "descriptors" : "MMAs"},
         "\n  the other warps' MMA: " + step.cluster.device.kernel.describe(mma.pc));
  if (++mma.warps == kWarpsPerGroup) {
    group.partlyIssued.pop_front();
    ++group.issuedByAll;
    step.cluster.noteProgress();
  }
}

/// Lane t holds rows t / 4 and t / 4 + 8, and four bytes of each half of K from byte 4 (t % 4).
void readFragments(Step &step, const Mma &mma, MmaTile &tile) {
  for (unsigned index = 0; index < mma.fragments.size(); ++index)
    for (unsigned lane = 0; lane < kWarpSize; ++lane)
      tile.setWordOfA(mma.a.format, lane / 4 + index % 2 * 8, index / 2 * 4 + lane % 4,
                      step[mma.fragments[index]][lane]);
}

/// Registers 4j to 4j + 3 of lane t hold columns 8j + 2 (t % 4) and the next, of the same two rows.
void accumulate(Step &step, const Mma &mma, const MmaTile &tile, bool accumulates) {
  for (unsigned index = 0; index < mma.accumulators.size(); ++index) {
    Lanes &sums = step[mma.accumulators[index]];
    for (unsigned lane = 0; lane < kWarpSize; ++lane) {
      float product =
          tile.getProduct(lane / 4 + index / 2 % 2 * 8, index / 4 * 8 + lane % 4 * 2 + index % 2);
      if (mma.a.isInteger()) {
        // One instruction's products sum exactly in f32.
        sums[lane] = static_cast<uint32_t>((accumulates ? sums[lane] : 0) + std::lround(product));
        continue;
      }
      if (mma.negates)
        product = -product;
      sums[lane] = fromFloat(accumulates ? toFloat(sums[lane]) + product : product);
    }
  }
}

Outcome issue(Step &step, const Mma &mma) {
  if (!step.gatherWholeWarp())
    return Outcome::Blocked;
  Warpgroup &group = getWarpgroup(step);
  bool accumulates = step.getUniform(mma.accumulates.slot, 1, "scale-d") != mma.accumulates.negated;
  std::array<uint64_t, 2> descriptors{step.getUniform(mma.descriptors[0], 64, "A's descriptor"),
                                      step.getUniform(mma.descriptors[1], 64, "B's descriptor")};
  claimRegisters(step, mma, accumulates);
  joinWarpgroup(step, group, descriptors);

  MmaTile tile(step.cta.shared, step.warp.clock,
               step.addDeferredAccess(Access::Reads | Access::AsyncProxy,
                                      {group.agent, step.warp.mmas.issued}));
  if (mma.fragments.empty())
    tile.readA(mma.a, descriptors[0], step.warp.index % kWarpsPerGroup * MmaTile::kRows);
  else
    readFragments(step, mma, tile);
  tile.readB(mma.b, descriptors[1], mma.n);
  tile.multiply(mma.a.format, mma.n);
  accumulate(step, mma, tile, accumulates);
  step.cluster.work += 2 * uint64_t{mma.n};
  return Outcome::Next;
}

Action decodeMultiply(Decoder &decoder) {
  Mma mma;
  std::string_view shape = decoder.takePrefixed("m64n");
  bool isInteger = decoder.requireOneOf({"f32", "s32"}) == 1;
  auto takeOperand = [&] {
    return decoder.take("tf32") ? Type{32, false, Format::F32} : decoder.takeType();
  };
  Type a = takeOperand();
  Type b = takeOperand();
  bool isWide = a.bits == 16;
  auto isModelled = [&](Type type) {
    return isInteger ? !type.isFloat() && type.isSigned && type.bits == 8
                     : type.isFloat() && type.count == 1 && type.bits <= 32;
  };
  if (!isModelled(a) || !isModelled(b) || (a.bits == 8 ? b.bits != 8 : a.format != b.format))
    decoder.refuse("the emulator models e4m3, e5m2, f16, bf16, tf32 and s8 operands");
  for (unsigned n = 8; n <= MmaTile::kMaxColumns; n += isInteger && n >= 32 ? 16 : 8)
    if (shape == concat({n, "k", 256 / a.bits}))
      mma.n = n;
  if (!mma.n)
    decoder.refuse("there is no such shape");
  mma.a.format = a.format;
  mma.b.format = b.format;

  Op &op = decoder.getOp();
  op.kind = Op::Kind::Mma;
  mma.accumulators = decoder.destinations(mma.n / 2);
  if (decoder.peek().is(ptx::OperandKind::Vector))
    mma.fragments = decoder.sources(4);
  mma.descriptors[0] = mma.fragments.empty() ? decoder.source() : decoder.constant(0);
  mma.descriptors[1] = decoder.source();
  mma.accumulates = decoder.condition();
  for (int operand = 0; operand < 2 && !isInteger; ++operand) {
    int64_t scale = decoder.immediate();
    if (scale != 1 && scale != -1)
      decoder.refuse("an operand's scale is 1 or -1");
    mma.negates ^= scale < 0;
  }
  mma.a.isTransposed = isWide && mma.fragments.empty() && decoder.immediate();
  mma.b.isTransposed = isWide && decoder.immediate();
  return [mma](Step &step) { return issue(step, mma); };
}

Outcome fence(Step &step) {
  if (!step.gatherWholeWarp())
    return Outcome::Blocked;
  ++step.warp.mmas.fences;
  step.warp.mmas.isFencedSinceWait = true;
  return Outcome::Next;
}

Outcome commit(Step &step) {
  if (!step.gatherWholeWarp())
    return Outcome::Blocked;
  step.warp.mmas.groups.push_back(step.warp.mmas.issued);
  return Outcome::Next;
}

/// A warp that has waited knows that the whole warpgroup's MMA is over.
Outcome wait(Step &step, size_t groupsLeft) {
  if (!step.gatherWholeWarp())
    return Outcome::Blocked;
  WarpMmas &mmas = step.warp.mmas;
  Warpgroup &group = getWarpgroup(step);
  for (; mmas.groups.size() > groupsLeft; mmas.groups.pop_front()) {
    if (mmas.groups.front() > group.issuedByAll)
      return step.block(Wait::Kind::Warpgroup);
    mmas.retired = mmas.groups.front();
    mmas.isFencedSinceWait = false;
    step.warp.clock.see({group.agent, mmas.retired});
  }
  return Outcome::Next;
}

} // namespace

void checkMmaRegisters(Step &step, const Op &op) {
  WarpMmas &mmas = step.warp.mmas;
  auto isBeingWritten = [&](Slot slot) { return mmas.uses[slot].lastWriter > mmas.retired; };
  // Compilers copy accumulators in flight and rely on ptxas to give both names one register.
  bool isCopy = op.kind == Op::Kind::CopyRegister;
  for (Slot slot : op.writes)
    if (mmas.uses[slot].lastReader > mmas.retired ||
        (isBeingWritten(slot) && !(isCopy && isBeingWritten(op.reads[0]))))
      failInFlight(step, slot, "written");
  if (isCopy) {
    mmas.uses[op.writes[0]] = mmas.uses[op.reads[0]];
    mmas.uses[op.writes[0]].lastReader = 0;
    return;
  }
  auto touch = [&](Slot slot) {
    mmas.uses[slot].touchedAt = op.kind == Op::Kind::SetConstant ? 0 : mmas.fences + 1;
    mmas.uses[slot].touchPc = step.path.pc;
  };
  for (Slot slot : op.reads) {
    if (isBeingWritten(slot))
      failInFlight(step, slot, "read");
    if (mmas.uses[slot].lastWriter)
      touch(slot);
  }
  for (Slot slot : op.writes)
    touch(slot);
}

Action decodeMma(Decoder &decoder) {
  if (decoder.getOpcode() != "wgmma")
    return {};
  decoder.require("sync");
  decoder.require("aligned");
  if (decoder.take("fence"))
    return fence;
  if (decoder.take("commit_group"))
    return commit;
  if (decoder.take("wait_group"))
    return [left = decoder.immediate()](Step &step) { return wait(step, left); };
  decoder.require("mma_async");
  return decodeMultiply(decoder);
}

} // namespace gemmc::emulator
