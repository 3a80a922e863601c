// Stands in for ptxas's verdict on registers, where no ptxas will run.
//
//     %d = pipe.mma.start ...   error: tiles take 192 of each consumer thread's 232 registers
//                               note: 64 registers: the result of this MMA, of 128 x 128
//
// ptxas needs a contiguous range of registers for each accumulator, and reorders the arithmetic
// between MMAs, which keeps tiles live for longer. When it then finds no room, it serializes every
// wgmma (C7512). That cannot be predicted exactly, so this pass asks for a margin.
//
// Needs: a kernel that pipe-verify-budget has passed.
// Leaves: the same IR.
// Refuses: a kernel whose tiles leave less than the margin.

#include "Roles.h"

#include "gemmc/Analysis/Footprint.h"
#include "gemmc/Analysis/Liveness.h"
#include "gemmc/Passes.h"

namespace gemmc {
#define GEN_PASS_DEF_VERIFYHEADROOM
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// Registers beside the tiles. Random kernels serialize with 40, and a few spill with up to 63.
static constexpr int64_t kMargin = 64;

namespace {
struct VerifyHeadroom : gemmc::impl::VerifyHeadroomBase<VerifyHeadroom> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    markAllAnalysesPreserved();
    FailureOr<RoleOp> consumer = verifyRoles(kernel);
    if (failed(consumer))
      return signalPassFailure();
    RegisterPeak peak = Liveness(kernel).getPeak();
    int64_t needed = peak.registers + kMargin, limit = getRegisterLimit(*consumer);
    if (!peak.op || needed <= limit)
      return;
    InFlightDiagnostic report =
        onlyWarn ? peak.op->emitWarning() : refuse(peak.op, {Refusal::Registers, needed, limit});
    report << "tiles take " << peak.registers << " of each consumer thread's " << limit
           << " registers here, so ptxas may spill or run the MMAs one at a time (C7512)";
    noteLiveTiles(report, peak);
    report.attachNote() << "with fewer than " << kMargin
                        << " to spare, only ptxas can tell; compile with it, or "
                        << adviseOnRegisters(*consumer);
    if (!onlyWarn)
      signalPassFailure();
  }
};
} // namespace
