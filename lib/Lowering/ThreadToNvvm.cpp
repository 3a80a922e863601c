// Spells each thread operation for LLVM. This file has the pass, and the operations that need
// inline PTX because LLVM has no instruction for them or would not leave it as it was meant.
//
//     thread.mbarrier.arrive %barrier, %p   =>   llvm.inline_asm has_side_effects
//                                                  "@$1 mbarrier.arrive.shared::cta.b64 _, [$0];"
//
// Needs: thread kernels.
// Leaves: an llvm.func for each, of arith, math, scf, LLVM and NVVM operations.

#include "Nvvm.h"

#include "gemmc/Passes.h"

#include "llvm/ADT/StringExtras.h"

namespace gemmc {
#define GEN_PASS_DEF_THREADTONVVM
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::thread;
using llvm::formatv;

static constexpr unsigned kSharedSpace = 3;

static StringRef getConstraint(Type type) {
  if (type.isF32())
    return "f";
  if (isa<LLVM::LLVMPointerType>(type) || type.isInteger(64))
    return "l";
  return type.isInteger(1) ? "b" : type.isInteger(16) ? "h" : "r";
}

Registers Nvvm::inlineAssembly(const Twine &text, TypeRange results, ValueRange operands,
                               size_t tied, bool hasEffects) {
  SmallVector<std::string> constraints;
  for (Type type : results)
    constraints.push_back(("=" + getConstraint(type)).str());
  for (Value operand : operands.drop_back(tied))
    constraints.push_back(getConstraint(operand.getType()).str());
  for (size_t index = 0; index < tied; ++index)
    constraints.push_back(std::to_string(index));
  if (hasEffects)
    constraints.push_back("~{memory}");
  Type type = results.size() > 1
                  ? LLVM::LLVMStructType::getLiteral(getContext(), llvm::to_vector(results))
              : results.empty() ? Type()
                                : results.front();
  auto assembly = LLVM::InlineAsmOp::create(
      *this, type, operands, StringRef(text.str()), StringRef(llvm::join(constraints, ",")),
      hasEffects, /*is_align_stack=*/false, LLVM::tailcallkind::TailCallKind::None, nullptr,
      nullptr);
  if (results.size() <= 1)
    return assembly.getResults();
  return llvm::map_to_vector(llvm::seq<int64_t>(results.size()), [&](int64_t index) -> Value {
    return LLVM::ExtractValueOp::create(*this, assembly.getRes(), index);
  });
}

Registers Nvvm::assemble(const Twine &text, TypeRange results, ValueRange operands, size_t tied) {
  return inlineAssembly(text, results, operands, tied, /*hasEffects=*/true);
}

Value Nvvm::assemblePure(const Twine &instruction, Type result, ValueRange operands,
                         const Twine &tail) {
  return inlineAssembly(instruction + " " + listOperands(0, operands.size() + 1) + tail + ";",
                        result, operands, 0, /*hasEffects=*/false)
      .front();
}

Value Nvvm::makePointer(Value address, unsigned space) {
  return LLVM::IntToPtrOp::create(*this, getType<LLVM::LLVMPointerType>(space), address);
}

std::string gemmc::listOperands(size_t first, size_t count) {
  auto name = [](size_t index) { return "$" + std::to_string(index); };
  return llvm::join(llvm::map_range(llvm::seq(first, first + count), name), ", ");
}

/// The suffix and the operand of an ld or st of these words, whose registers start at $first.
static std::pair<std::string, std::string> spellWords(TypeRange words, size_t first) {
  if (words.size() == 1)
    return {formatv(".u{0}", words[0].getIntOrFloatBitWidth()), listOperands(first, 1)};
  return {formatv(".v{0}.u32", words.size()), "{" + listOperands(first, words.size()) + "}"};
}

// A predicate, unlike a branch, lets ptxas issue many loads before it waits for the first.
static Registers lowerLoadGlobal(LoadGlobalOp op, Nvvm &nvvm) {
  // PTX has no registers of one byte.
  bool isByte = op.getType(0).isInteger(8);
  size_t count = op.getNumResults();
  SmallVector<Type> types(count, isByte ? nvvm.getI16Type() : op.getType(0));
  Registers operands{op.getAddress(), op.getPredicate()};
  operands.append(count, nvvm.integer(0, types[0].getIntOrFloatBitWidth()));
  auto [suffix, data] = spellWords(op.getResultTypes(), 0);
  Registers words =
      nvvm.assemble(formatv("@${3} ld.global{0} {1}, [${2}];", suffix, data, count, count + 1),
                    types, operands, count);
  return isByte ? Registers{arith::TruncIOp::create(nvvm, op.getType(0), words[0])} : words;
}

static void lowerStoreGlobal(StoreGlobalOp op, Nvvm &nvvm) {
  Registers operands(op->getOperands());
  if (operands.back().getType().isInteger(8))
    operands.back() = arith::ExtUIOp::create(nvvm, nvvm.getI16Type(), operands.back());
  auto [suffix, data] = spellWords(op.getWords().getTypes(), 2);
  nvvm.assemble(formatv("@$1 st.global{0} [$0], {1};", suffix, data), {}, operands);
}

static StringRef spellElement(Type type) {
  if (isa<Float8E4M3FNType, Float8E5M2Type>(type))
    return isa<Float8E5M2Type>(type) ? "e5m2" : "e4m3";
  return type.isInteger() ? "s8" : type.isF32() ? "tf32" : type.isBF16() ? "bf16" : "f16";
}

// One piece of assembly, so that nothing can come between the fence and the commit.
static Registers lowerWgmma(WgmmaOp op, Nvvm &nvvm) {
  size_t each = op.getWidth() / 2, registers = op.getNumResults();
  bool hasFragments = !op.getFragments().empty(), isInteger = op.getRowElement().isInteger();
  size_t descriptors = op.getDescriptors().size(),
         mmas = hasFragments ? descriptors : descriptors / 2;
  size_t perAccumulator = mmas * each / registers;
  int64_t elementBytes = tile::getElementBytes(op.getRowElement());
  // The signs of floats, and which 16-bit operands in shared memory are transposed.
  std::string flags = isInteger ? "" : ", 1, 1";
  if (elementBytes == 2 && !hasFragments)
    flags += op.getTransposeRows() ? ", 1" : ", 0";
  if (elementBytes == 2)
    flags += op.getTransposeColumns() ? ", 1" : ", 0";
  std::string text = "wgmma.fence.sync.aligned;\n";
  for (size_t mma = 0; mma < mmas; ++mma) {
    bool accumulates = !op.getFromZero() || mma % perAccumulator > 0;
    std::string operands = hasFragments ? "{" + listOperands(registers + descriptors + 4 * mma, 4) +
                                              "}, " + listOperands(registers + mma, 1)
                                        : listOperands(registers + 2 * mma, 2);
    text += formatv("\twgmma.mma_async.sync.aligned.m64n{0}k{1}.{2}.{3}.{4} {5}, {6}, {7:d}{8};\n",
                    op.getWidth(), 32 / elementBytes, isInteger ? "s32" : "f32",
                    spellElement(op.getRowElement()), spellElement(op.getColumnElement()),
                    "{" + listOperands(mma / perAccumulator * each, each) + "}", operands,
                    accumulates, flags);
  }
  return nvvm.assemble(text + "\twgmma.commit_group.sync.aligned;", op.getResultTypes(),
                       op->getOperands(), op.getInitial().size());
}

static Registers lowerCopy(CopyOp op, Nvvm &nvvm) {
  Registers operands(op.getValues());
  size_t count = operands.size();
  // Grids have one dimension, so this is 0.
  if (op.getSalt())
    llvm::append_range(operands, nvvm.assemble("mov.u32 $0, %ctaid.z;", nvvm.getI32Type(), {}));
  SmallVector<std::string> lines;
  for (size_t index = 0; index < count; ++index) {
    if (op.getSalt()) // 0x78 is a ^ (b & c).
      lines.push_back(formatv("lop3.b32 ${0}, ${1}, ${2}, {3}, 0x78;", index, count + index,
                              2 * count, *op.getSalt() + index));
    else
      lines.push_back(formatv("mov.b32 ${0}, ${1};", index, count + index));
  }
  return nvvm.assemble(llvm::join(lines, "\n\t"), op.getResultTypes(), operands);
}

static Value joinHalves(ValueRange halves, Nvvm &nvvm) {
  Value pair = LLVM::PoisonOp::create(nvvm, VectorType::get(2, nvvm.getI16Type()));
  for (auto [index, half] : llvm::enumerate(halves))
    pair = LLVM::InsertElementOp::create(nvvm, pair, half, nvvm.integer(int64_t(index)));
  return LLVM::BitcastOp::create(nvvm, nvvm.getI32Type(), pair);
}

static void addAssemblyPatterns(NvvmPatterns &patterns) {
  patterns.add<SpecialOp>([](SpecialOp op, Nvvm &nvvm) {
    return nvvm.assemble(
        formatv("mov.u{0} $0, %{1};", op.getType().getIntOrFloatBitWidth(), op.getSpecial()),
        op.getType(), {})[0];
  });
  // The loop stays inside the assembly, so that LLVM sees a whole iteration as one basic block.
  patterns.add<BarrierWaitOp>([](BarrierWaitOp op, Nvvm &nvvm) {
    nvvm.assemble("{\n\t.reg .pred done;\nWAIT:\n"
                  "\tmbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;\n"
                  "\t@!done bra WAIT;\n\t}",
                  {}, op->getOperands());
  });
  patterns.add<ArriveThreadsOp>([](ArriveThreadsOp op, Nvvm &nvvm) {
    nvvm.assemble(formatv("bar.arrive $0, {0};", op.getThreads()), {}, op.getBarrier());
  });
  // ptxas would turn a forward branch into a predicate, and would delete an empty loop. Grids have
  // one dimension, so this one is never taken.
  patterns.add<AnchorOp>([](AnchorOp, Nvvm &nvvm) {
    nvvm.assemble("{\n\t.reg .pred never;\n\t.reg .b32 zero;\n\tmov.u32 zero, %ctaid.z;\n"
                  "\tsetp.ne.u32 never, zero, 0;\nANCHOR:\n\t@never nanosleep.u32 0;\n"
                  "\t@never bra.uni ANCHOR;\n\t}",
                  {}, {});
  });
  // At cluster scope a remote arrival would add a MEMBAR.ALL.GPU. The default scope orders all that
  // a release needs.
  patterns.add<BarrierArriveOp>([](BarrierArriveOp op, Nvvm &nvvm) {
    nvvm.assemble(
        formatv("@$1 mbarrier.arrive.shared::{0}.b64 _, [$0];", op.getRemote() ? "cluster" : "cta"),
        {}, op->getOperands());
  });
  patterns.add<BarrierExpectOp>([](BarrierExpectOp op, Nvvm &nvvm) {
    StringRef instruction =
        op.getArrives() ? "arrive.expect_tx.shared::cta.b64 _," : "expect_tx.shared::cta.b64";
    nvvm.assemble(formatv("mbarrier.{0} [$0], {1};", instruction, op.getBytes()), {},
                  op.getBarrier());
  });
  patterns.add<LoadGlobalOp>(lowerLoadGlobal);
  patterns.add<StoreGlobalOp>(lowerStoreGlobal);
  patterns.add<ReduceOp>([](ReduceOp op, Nvvm &nvvm) {
    std::string values = listOperands(2, op.getValues().size());
    nvvm.assemble(formatv("@$1 red.{0} [$0], {1};", op.getKind(),
                          op.getValues().size() > 1 ? "{" + values + "}" : values),
                  {}, op->getOperands());
  });
  patterns.add<PrefetchOp>([](PrefetchOp op, Nvvm &nvvm) {
    nvvm.assemble("@$1 prefetch.global.L2 [$0];", {}, op->getOperands());
  });
  patterns.add<TouchOp>([](TouchOp op, Nvvm &nvvm) {
    nvvm.assemble("@$2 cp.async.ca.shared.global.L2::128B [$0], [$1], 4, 1;", {},
                  op->getOperands());
  });
  // As assembly it stays between the MMAs where planning put it.
  patterns.add<LoadMatricesOp>([](LoadMatricesOp op, Nvvm &nvvm) {
    size_t count = op.getNumResults();
    return nvvm.assemble(formatv("ldmatrix.sync.aligned.m8n8.x{0}{1}.shared.b16 {2}, [${0}];",
                                 count, op.getTransposed() ? ".trans" : "",
                                 "{" + listOperands(0, count) + "}"),
                         op.getResultTypes(), op.getAddress());
  });
  patterns.add<MapAddressOp>([](MapAddressOp op, Nvvm &nvvm) {
    return nvvm.assemblePure("mapa.shared::cluster.u32", op.getType(), op->getOperands());
  });
  patterns.add<StoreRemoteOp>([](StoreRemoteOp op, Nvvm &nvvm) {
    nvvm.assemble("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [$0], "
                  "{$2, $3, $4, $5}, [$1];",
                  {}, op->getOperands());
  });
  patterns.add<CopyRemoteOp>([](CopyRemoteOp op, Nvvm &nvvm) {
    nvvm.assemble(formatv("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes "
                          "[$0], [$1], {0}, [$2];",
                          op.getBytes()),
                  {}, op->getOperands());
  });
  patterns.add<WaitCopiesOp>(
      [](WaitCopiesOp, Nvvm &nvvm) { nvvm.assemble("cp.async.wait_all;", {}, {}); });
  patterns.add<TmaPrefetchOp>([](TmaPrefetchOp op, Nvvm &nvvm) {
    nvvm.assemble("prefetch.tensormap [$0];", {}, nvvm.getPointer(op.getMap()));
  });
  patterns.add<WgmmaOp>(lowerWgmma);
  patterns.add<WgmmaWaitOp>([](WgmmaWaitOp op, Nvvm &nvvm) {
    return nvvm.assemble(formatv("wgmma.wait_group.sync.aligned {0};", op.getPending()),
                         op.getResultTypes(), op.getValues(), op.getNumResults());
  });
  patterns.add<PinOp>([](PinOp op, Nvvm &nvvm) {
    return nvvm.assemble("", op.getResultTypes(), op.getValues(), op.getNumResults());
  });
  patterns.add<CopyOp>(lowerCopy);
  patterns.add<ComputeOp>([](ComputeOp op, Nvvm &nvvm) {
    // A move from two halves takes them as a vector.
    if (op.getInstruction() == "mov.b32" && op.getInputs().size() == 2)
      return joinHalves(op.getInputs(), nvvm);
    // The truth table of a lop3 cannot be in a register.
    if (op.getInstruction() == "lop3.b32" && op.getInputs().size() == 4)
      if (std::optional<int64_t> table = getConstantIntValue(op.getInputs().back()))
        return nvvm.assemblePure(op.getInstruction(), op.getType(), op.getInputs().drop_back(),
                                 ", " + Twine(*table));
    return nvvm.assemblePure(op.getInstruction(), op.getType(), op.getInputs());
  });
}

static void addLlvmPatterns(NvvmPatterns &patterns) {
  patterns.add<VariableOp>([](VariableOp op, Nvvm &nvvm) {
    Value variable = LLVM::AllocaOp::create(nvvm, nvvm.getType<LLVM::LLVMPointerType>(),
                                            op.getElement(), nvvm.integer(1));
    if (op.getZeroed())
      LLVM::StoreOp::create(nvvm, LLVM::ZeroOp::create(nvvm, op.getElement()), variable);
    return variable;
  });
  patterns.add<GetOp>([](GetOp op, Nvvm &nvvm) {
    return LLVM::LoadOp::create(nvvm, op.getType(), nvvm.getPointer(op.getVariable()));
  });
  patterns.add<SetOp>([](SetOp op, Nvvm &nvvm) {
    LLVM::StoreOp::create(nvvm, op.getValue(), nvvm.getPointer(op.getVariable()));
  });
  patterns.add<SharedBaseOp>([](SharedBaseOp op, Nvvm &nvvm) {
    Type pointer = nvvm.getType<LLVM::LLVMPointerType>(kSharedSpace);
    return LLVM::PtrToIntOp::create(nvvm, op.getType(),
                                    LLVM::AddressOfOp::create(nvvm, pointer, kSharedMemorySymbol));
  });
  patterns.add<FreezeOp>(
      [](FreezeOp op, Nvvm &nvvm) { return LLVM::FreezeOp::create(nvvm, op.getValue()); });
}

namespace {
struct InstructionPattern : ConversionPattern {
  InstructionPattern(const TypeConverter &types, StringRef name, MLIRContext *context,
                     NvvmPatterns::Function lower)
      : ConversionPattern(types, name, /*benefit=*/1, context), lower(std::move(lower)) {}

  LogicalResult matchAndRewrite(Operation *op, ArrayRef<Value>,
                                ConversionPatternRewriter &rewriter) const override {
    Nvvm nvvm(op->getLoc(), rewriter);
    rewriter.replaceOp(op, lower(op, nvvm));
    return success();
  }

  NvvmPatterns::Function lower;
};

struct KernelPattern : OpConversionPattern<KernelOp> {
  using OpConversionPattern::OpConversionPattern;

  LogicalResult matchAndRewrite(KernelOp op, OpAdaptor,
                                ConversionPatternRewriter &rewriter) const override {
    FailureOr<Block *> body = rewriter.convertRegionTypes(&op.getRegion(), *getTypeConverter());
    if (failed(body))
      return failure();
    auto type = LLVM::LLVMFunctionType::get(rewriter.getType<LLVM::LLVMVoidType>(),
                                            llvm::to_vector((*body)->getArgumentTypes()));
    auto function = LLVM::LLVMFuncOp::create(rewriter, op.getLoc(), op.getSymName(), type);
    function->setDiscardableAttrs(op->getDiscardableAttrDictionary());
    declareNvvmKernel(function, op);
    rewriter.inlineRegionBefore(op.getRegion(), function.getBody(), function.end());
    rewriter.setInsertionPointToEnd(*body);
    LLVM::ReturnOp::create(rewriter, op.getLoc(), ValueRange());
    rewriter.eraseOp(op);
    return success();
  }
};

struct ThreadToNvvm : gemmc::impl::ThreadToNvvmBase<ThreadToNvvm> {
  void getDependentDialects(DialectRegistry &registry) const override {
    ThreadToNvvmBase::getDependentDialects(registry);
    registry.insert<arith::ArithDialect>();
    registerNvvmDialect(registry);
  }

  void declareSharedMemory() {
    ModuleOp module = getOperation();
    auto builder = ImplicitLocOpBuilder::atBlockBegin(module.getLoc(), module.getBody());
    LLVM::GlobalOp::create(builder, LLVM::LLVMArrayType::get(builder.getI8Type(), 0),
                           /*isConstant=*/false, LLVM::Linkage::External, kSharedMemorySymbol,
                           Attribute(), /*alignment=*/1024, kSharedSpace);
  }

  /// Unrolling is the schedule's choice, not ptxas's.
  void forbidUnrolling() {
    MLIRContext *context = &getContext();
    auto never =
        LLVM::LoopUnrollAttr::get(context, BoolAttr::get(context, true), {}, {}, {}, {}, {}, {});
    auto annotation = LLVM::LoopAnnotationAttr::get(context, {}, {}, {}, never, {}, {}, {}, {}, {},
                                                    {}, {}, {}, {}, {}, {});
    getOperation().walk([&](Operation *op) {
      if (isa<scf::ForOp, scf::WhileOp>(op))
        op->setAttr("loop_annotation", annotation);
    });
  }

  void runOnOperation() override {
    if (getOperation().getOps<KernelOp>().empty())
      return;
    declareSharedMemory();
    forbidUnrolling();
    MLIRContext *context = &getContext();
    TypeConverter types;
    types.addConversion([&](Type type) -> Type {
      return isa<TensorMapType, VariableType>(type) ? LLVM::LLVMPointerType::get(context) : type;
    });
    RewritePatternSet set(context);
    set.add<KernelPattern>(types, context);
    NvvmPatterns patterns(set, types);
    addAssemblyPatterns(patterns);
    addLlvmPatterns(patterns);
    addNvvmInstructionPatterns(patterns);

    ConversionTarget target(*context);
    target.addIllegalDialect<ThreadDialect>();
    target.markUnknownOpDynamicallyLegal([](Operation *) { return true; });
    ConversionConfig config;
    // Each replacement is then made at once, so a pattern can use its operation's own operands.
    config.allowPatternRollback = false;
    if (failed(applyPartialConversion(getOperation(), target, std::move(set), config)))
      signalPassFailure();
  }
};
} // namespace

void NvvmPatterns::addFunction(StringRef name, Function lower) {
  set.add<InstructionPattern>(types, name, set.getContext(), std::move(lower));
}
