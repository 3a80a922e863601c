// Folds what planning would otherwise have to see through.
//
//     %t = tile.load %b[%k, %n] : ... -> tensor<64x256xbf16>
//     %w = tile.transpose %t [1, 0]               =>   %w = tile.load %b[%k, %n] along [1, 0]
//
// Needs: a checked kernel.
// Leaves: constants folded, transposes folded into loads, and no repeated work. A kernel whose
// planning has begun is left as it is.
//
// This runs folders and tile's own patterns only. arith's patterns would bring in operations that
// the launch plan and the analyses of scalars do not know.

#include "Rewriting.h"

#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace gemmc {
#define GEN_PASS_DEF_MERGEDUPLICATES
#define GEN_PASS_DEF_SIMPLIFYTILES
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;

static void mergeDuplicates(func::FuncOp kernel) {
  IRRewriter rewriter(kernel);
  DominanceInfo dominance(kernel);
  eliminateCommonSubExpressions(rewriter, dominance, kernel);
}

void gemmc::simplifyTiles(func::FuncOp kernel) {
  // arith would fold these to NaN or infinity where the GPU saturates.
  auto saturates = [](Operation *op) {
    return isa<arith::TruncFOp>(op) && tile::getElementBytes(op->getResult(0).getType()) == 1;
  };
  SmallVector<Operation *> ops = collect<Operation *>(kernel);
  llvm::erase_if(ops, [&](Operation *op) { return op == kernel || saturates(op); });
  RewritePatternSet patterns(kernel.getContext());
  tile::TransposeOp::getCanonicalizationPatterns(patterns, kernel.getContext());
  GreedyRewriteConfig config;
  config.setStrictness(GreedyRewriteStrictness::ExistingAndNewOps);
  (void)applyOpPatternsGreedily(ops, std::move(patterns), config);
  mergeDuplicates(kernel);
}

namespace {
struct MergeDuplicates : gemmc::impl::MergeDuplicatesBase<MergeDuplicates> {
  void runOnOperation() override {
    // Planning repeats some operations on purpose, such as a load that it needs in two layouts.
    if (getOperation().getOps<pipe::GridOp>().empty())
      mergeDuplicates(getOperation());
  }
};

struct SimplifyTiles : gemmc::impl::SimplifyTilesBase<SimplifyTiles> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    if (contains<pipe::GridOp>(kernel))
      return;
    simplifyTiles(kernel);
  }
};
} // namespace
