// Writes each pipe kernel as the code of one thread, and its launch plan.
//
//     %slot = pipe.wait %ring                     %slot = thread.get %position
//                                            =>   thread.mbarrier.wait %full_barrier, %parity
//     %d = arith.addf %a, %b : tensor<...>        %d0 = arith.addf %a0, %b0 : f32
//                                                 %d1 = arith.addf %a1, %b1 : f32   ...
//
// Needs: a verified kernel.
// Leaves: a thread.kernel of scalar arith, math, scf and thread operations, with its `thread.plan`.
// Refuses: a kernel with more parameters than a launch can take.
//
// Every choice has been made by now. What is left to the patterns is to pick the widest instruction
// that the layouts and alignments allow.

#include "Arithmetic.h"
#include "Roles.h"

#include "gemmc/Analysis/Footprint.h"
#include "gemmc/Passes.h"

#include "mlir/Dialect/SCF/Transforms/Patterns.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"
#include "llvm/ADT/StringExtras.h"

namespace gemmc {
#define GEN_PASS_DEF_PIPETOTHREAD
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// A PTX identifier, whatever the kernel is called. The plan keeps the real name.
static std::string getEntryName(StringRef name) {
  constexpr size_t maxLength = 100;
  std::string entry = "gemmc_";
  for (char letter : name.take_front(maxLength))
    entry += llvm::isAlnum(letter) ? letter : '_';
  return entry;
}

/// PTX has no escape for a quote in the name of a source file.
static void unquoteFileNames(ModuleOp module) {
  AttrTypeReplacer replacer;
  replacer.addReplacement([](FileLineColRange loc) -> Attribute {
    std::string name = loc.getFilename().str();
    llvm::replace(name, '"', '\'');
    return FileLineColLoc::get(loc.getContext(), name, loc.getStartLine(), loc.getStartColumn());
  });
  replacer.recursivelyReplaceElementsIn(module, /*replaceAttrs=*/false, /*replaceLocs=*/true);
}

/// Makes a work loop an scf.for. Its start and step join the scalars above the roles, so that a
/// thread has them ready when the previous kernel ends.
static LogicalResult lowerWorkLoop(WorkOp work, PatternRewriter &rewriter) {
  rewriter.setInsertionPointAfter(*tile::getKernel(work).getOps<GridOp>().begin());
  Value first = ClusterIdOp::create(rewriter, work.getLoc());
  Value step = ClusterCountOp::create(rewriter, work.getLoc());
  rewriter.setInsertionPoint(work);
  auto loop =
      scf::ForOp::create(rewriter, work.getLoc(), first, work.getCount(), step, work.getInitArgs(),
                         [](OpBuilder &, Location, Value, ValueRange) {});
  rewriter.mergeBlocks(work.getBody(), loop.getBody(), loop.getBody()->getArguments());
  Operation *yield = &loop.getBody()->back();
  rewriter.setInsertionPoint(yield);
  rewriter.replaceOpWithNewOp<scf::YieldOp>(yield, yield->getOperands());
  rewriter.replaceOp(work, loop);
  return success();
}

/// Gives a `tile.while` loop its early exit.
static LogicalResult lowerWhileLoop(scf::ForOp loop, PatternRewriter &rewriter) {
  if (!loop->hasAttr(tile::kWhileAttr))
    return failure();
  SmallVector<Value> initial{loop.getLowerBound()};
  llvm::append_range(initial, loop.getInitArgs());
  auto test = [&](OpBuilder &builder, Location loc, ValueRange state) {
    Value isInRange = arith::CmpIOp::create(builder, loc, arith::CmpIPredicate::slt, state[0],
                                            loop.getUpperBound());
    scf::ConditionOp::create(builder, loc, arith::AndIOp::create(builder, loc, isInRange, state[1]),
                             state);
  };
  auto lowered = scf::WhileOp::create(rewriter, loop.getLoc(), ValueRange(initial).getTypes(),
                                      initial, test, [](OpBuilder &, Location, ValueRange) {});
  Block *body = lowered.getAfterBody();
  rewriter.mergeBlocks(loop.getBody(), body, body->getArguments());
  Operation *yield = &body->back();
  rewriter.setInsertionPoint(yield);
  yield->insertOperands(
      0, {arith::AddIOp::create(rewriter, loop.getLoc(), body->getArgument(0), loop.getStep())});
  rewriter.replaceOp(loop, lowered.getResults().drop_front());
  return success();
}

/// See Site.h.
static std::optional<LogicalResult> convertType(Type type, SmallVectorImpl<Type> &registers) {
  Type i32 = IntegerType::get(type.getContext(), 32);
  if (isa<TensorType, tile::InFlightType>(type))
    registers.append(getRegisterCount(type), getRegisterType(type));
  else if (isa<SlotType, BufferType>(type))
    registers.append(isa<SlotType>(type) ? 1 : 3, i32);
  else
    registers.push_back(type.isIntOrFloat() ? getRegisterType(type) : type);
  return success();
}

static ConversionConfig getConfig() {
  ConversionConfig config;
  // A fold could undo what planning arranged, or give NaN where the GPU saturates.
  config.foldingMode = DialectConversionFoldingMode::Never;
  config.buildMaterializations = false;
  return config;
}

static LogicalResult convertOperations(KernelState &kernel, const TypeConverter &types,
                                       const DenseSet<Operation *> &sources) {
  MLIRContext *context = kernel.source.getContext();
  RewritePatternSet set(context);
  Patterns patterns(set, types, kernel);
  for (auto add : {addAtomicPatterns, addClusterSumPatterns, addCopyPatterns, addDivisionPatterns,
                   addGatherPatterns, addGlobalMemoryPatterns, addLaunchPatterns, addMmaPatterns,
                   addRingPatterns, addScanPatterns, addSharedMemoryPatterns, addSortPatterns,
                   addTilePatterns, addTimelinePatterns})
    add(patterns);
  // Scalar arithmetic is converted too, as some of it needs other instructions. So an operation's
  // name does not say whether it is done.
  ConversionTarget target(*context);
  target.addLegalDialect<scf::SCFDialect>();
  target.markUnknownOpDynamicallyLegal([&](Operation *op) { return !sources.contains(op); });
  return applyPartialConversion(kernel.entry, target, std::move(set), getConfig());
}

/// Loops and branches come last, as the other patterns look through them for facts about indices.
static LogicalResult convertControlFlow(KernelState &kernel, const TypeConverter &types) {
  for (Value argument : kernel.source.getArguments())
    for (OpOperand &use : llvm::make_early_inc_range(argument.getUses()))
      if (kernel.entry->isAncestor(use.getOwner()))
        use.set(kernel.plan.getScalar(argument));
  MLIRContext *context = kernel.source.getContext();
  RewritePatternSet patterns(context);
  ConversionTarget target(*context);
  target.markUnknownOpDynamicallyLegal([](Operation *) { return true; });
  scf::populateSCFStructuralTypeConversionsAndLegality(types, patterns, target);
  if (failed(applyPartialConversion(kernel.entry, target, std::move(patterns), getConfig())))
    return failure();
  SmallVector<UnrealizedConversionCastOp> casts, left;
  kernel.entry.walk([&](UnrealizedConversionCastOp cast) { casts.push_back(cast); });
  reconcileUnrealizedCasts(casts, &left);
  assert(left.empty() && "every tile is made and used as registers");
  return success();
}

static FailureOr<thread::KernelOp> lower(func::FuncOp source) {
  RewritePatternSet loops(source.getContext());
  loops.add(lowerWorkLoop);
  walkAndApplyPatterns(source, std::move(loops));

  // The entry stands inside its source for now, where operations find their views and schedule.
  auto builder = ImplicitLocOpBuilder::atBlockBegin(source.getLoc(), &source.front());
  auto entry = thread::KernelOp::create(builder, getEntryName(source.getName()),
                                        countWarps(source) * kWarpThreads,
                                        tile::Schedule::of(source).ctasPerSm.value_or(1));
  entry.getRegion().emplaceBlock();
  KernelState kernel(source, entry);
  TypeConverter types;
  types.addConversion(convertType);
  if (failed(kernel.plan.describeKernel()) ||
      failed(convertOperations(kernel, types, placeRoles(kernel))) ||
      failed(convertControlFlow(kernel, types)) || failed(kernel.plan.attach()))
    return failure();
  RewritePatternSet exits(source.getContext());
  exits.add(lowerWhileLoop);
  walkAndApplyPatterns(entry, std::move(exits));
  entry->remove();
  return entry;
}

namespace {
struct PipeToThread : gemmc::impl::PipeToThreadBase<PipeToThread> {
  void getDependentDialects(DialectRegistry &registry) const override {
    PipeToThreadBase::getDependentDialects(registry);
    registry.insert<thread::ThreadDialect>();
  }

  void runOnOperation() override {
    ModuleOp module = getOperation();
    SymbolTable symbols(module);
    for (func::FuncOp source : llvm::to_vector(module.getOps<func::FuncOp>())) {
      if (source.isExternal() || source.getOps<RoleOp>().empty()) {
        source.emitError("this kernel has no roles; run --tile-to-pipe first");
        return signalPassFailure();
      }
      OpPassManager check(func::FuncOp::getOperationName());
      check.addPass(createVerifyLowerable());
      if (failed(runPipeline(check, source)))
        return signalPassFailure();
      unquoteFileNames(module);
      FailureOr<thread::KernelOp> entry = lower(source);
      if (failed(entry))
        return signalPassFailure();
      symbols.erase(source);
      symbols.insert(*entry);
    }
  }
};
} // namespace
