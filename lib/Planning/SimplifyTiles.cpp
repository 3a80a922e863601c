// Folds what the planner would otherwise have to see through.
// Needs: a checked kernel. Leaves: constants folded, transposes folded into loads, no repeated
// work. A kernel that is already planned is left as its author wrote it.
//
// This runs folders and tile's own patterns only. arith's patterns would bring in operations that
// the launch plan and the analyses of scalars do not know.

#include "Rewriting.h"

#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace gemmc {
#define GEN_PASS_DEF_SIMPLIFYTILES
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;

namespace {
struct SimplifyTiles : gemmc::impl::SimplifyTilesBase<SimplifyTiles> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    if (contains<pipe::GridOp>(kernel))
      return;
    // arith would fold these to NaN or infinity where the GPU saturates.
    auto saturates = [](Operation *op) {
      return isa<arith::TruncFOp>(op) && tile::getElementBytes(op->getResult(0).getType()) == 1;
    };
    SmallVector<Operation *> ops = collect<Operation *>(kernel);
    llvm::erase_if(ops, [&](Operation *op) { return op == kernel || saturates(op); });
    RewritePatternSet patterns(&getContext());
    tile::TransposeOp::getCanonicalizationPatterns(patterns, &getContext());
    GreedyRewriteConfig config;
    config.setStrictness(GreedyRewriteStrictness::ExistingAndNewOps);
    (void)applyOpPatternsGreedily(ops, std::move(patterns), config);

    IRRewriter rewriter(kernel);
    DominanceInfo dominance(kernel);
    eliminateCommonSubExpressions(rewriter, dominance, kernel);
  }
};
} // namespace
