// The only file that includes the NVVM dialect, whose header is slow to compile.

#include "Instructions.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace gemmc;
using llvm::formatv;

void Gpu::loadDialect(DialectRegistry &registry) { registry.insert<NVVM::NVVMDialect>(); }

Value Gpu::real(float constant) {
  return arith::ConstantOp::create(*this, getF32FloatAttr(constant));
}

void Gpu::when(Value condition, function_ref<void()> body) {
  if (!condition || getConstantIntValue(condition).value_or(0) != 0)
    return body();
  if (isZeroInteger(condition))
    return;
  InsertionGuard guard(*this);
  setInsertionPointToStart(
      scf::IfOp::create(*this, condition, /*withElseRegion=*/false).thenBlock());
  body();
}

Registers Gpu::choose(Value condition, function_ref<Registers()> ifTrue,
                      function_ref<Registers()> ifFalse) {
  OperationState state(getLoc(), scf::IfOp::getOperationName(), condition, {});
  for (function_ref<Registers()> body : {ifTrue, ifFalse}) {
    InsertionGuard guard(*this);
    createBlock(state.addRegion());
    Registers results = body();
    scf::YieldOp::create(*this, results);
    state.types = llvm::to_vector<4>(ValueRange(results).getTypes());
  }
  return OpBuilder::create(state)->getResults();
}

Registers Gpu::loop(Value low, Value high, Value step, ValueRange initial,
                    function_ref<Registers(Value, ValueRange)> body) {
  auto emitBody = [&](OpBuilder &, Location, Value position, ValueRange carried) {
    scf::YieldOp::create(*this, body(position, carried));
  };
  auto loop = scf::ForOp::create(*this, low, high, step, initial, emitBody);
  // Unrolling is the schedule's choice, not ptxas's.
  auto never = LLVM::LoopUnrollAttr::get(context, getBoolAttr(true), {}, {}, {}, {}, {}, {});
  loop->setAttr("loop_annotation",
                LLVM::LoopAnnotationAttr::get(context, {}, {}, {}, never, {}, {}, {}, {}, {}, {},
                                              {}, {}, {}, {}, {}));
  return loop.getResults();
}

static StringRef getConstraint(Type type) {
  if (type.isF32())
    return "f";
  if (isa<LLVM::LLVMPointerType>(type) || type.isInteger(64))
    return "l";
  return type.isInteger(1) ? "b" : type.isInteger(16) ? "h" : "r";
}

static Registers inlineAssembly(Gpu &gpu, const Twine &text, TypeRange results, ValueRange operands,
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
                  ? LLVM::LLVMStructType::getLiteral(gpu.getContext(), llvm::to_vector(results))
              : results.empty() ? Type()
                                : results.front();
  auto assembly = LLVM::InlineAsmOp::create(
      gpu, type, operands, StringRef(text.str()), StringRef(llvm::join(constraints, ",")),
      hasEffects,
      /*is_align_stack=*/false, LLVM::tailcallkind::TailCallKind::None, nullptr, nullptr);
  if (results.size() <= 1)
    return assembly.getResults();
  return llvm::map_to_vector(llvm::seq<int64_t>(results.size()), [&](int64_t index) -> Value {
    return LLVM::ExtractValueOp::create(gpu, assembly.getRes(), index);
  });
}

Registers Gpu::assemble(const Twine &text, TypeRange results, ValueRange operands, size_t tied) {
  return inlineAssembly(*this, text, results, operands, tied, /*hasEffects=*/true);
}

/// "$first, ..., $(first + count - 1)".
static std::string operandList(size_t first, size_t count) {
  auto name = [](size_t index) { return "$" + std::to_string(index); };
  return llvm::join(llvm::map_range(llvm::seq(first, first + count), name), ", ");
}

Value Gpu::compute(StringRef instruction, Type result, ValueRange operands) {
  return inlineAssembly(*this, instruction + " " + operandList(0, operands.size() + 1) + ";",
                        result, operands, 0, /*hasEffects=*/false)
      .front();
}

Value Gpu::sharedPointer(Value address, bool inCluster) {
  auto space = inCluster ? NVVM::NVVMMemorySpace::SharedCluster : NVVM::NVVMMemorySpace::Shared;
  return LLVM::IntToPtrOp::create(*this, getType<LLVM::LLVMPointerType>(unsigned(space)), address);
}

void Gpu::declareKernel(LLVM::LLVMFuncOp function, int64_t threads, int64_t ctasPerSm) {
  function->setAttr(NVVM::NVVMDialect::getKernelFuncAttrName(), getUnitAttr());
  function->setAttr(NVVM::NVVMDialect::getMaxntidAttrName(),
                    getDenseI32ArrayAttr({int32_t(threads), 1, 1}));
  // Without this ptxas does not know the registers at entry, and drops setmaxnreg (C7508).
  function->setAttr(NVVM::NVVMDialect::getMinctasmAttrName(),
                    getI32IntegerAttr(int32_t(ctasPerSm)));
}

DictionaryAttr Gpu::getTensorMapAttributes(MLIRContext *context) {
  Builder builder(context);
  Type bytes = LLVM::LLVMArrayType::get(builder.getI8Type(), 128);
  return builder.getDictionaryAttr(
      {builder.getNamedAttr(LLVM::LLVMDialect::getByValAttrName(), TypeAttr::get(bytes)),
       builder.getNamedAttr(LLVM::LLVMDialect::getAlignAttrName(), builder.getI64IntegerAttr(64)),
       builder.getNamedAttr(NVVM::NVVMDialect::getGridConstantAttrName(), builder.getUnitAttr())});
}

Int Gpu::threadId() { return integer(NVVM::ThreadIdXOp::create(*this, getI32Type())); }
Int Gpu::laneId() {
  return integer(assemble("mov.u32 $0, %laneid;", getI32Type(), {}).front()) % 32;
}
Int Gpu::ctaId() { return integer(assemble("mov.u32 $0, %ctaid.x;", getI32Type(), {}).front()); }
Int Gpu::ctaCount() { return integer(NVVM::GridDimXOp::create(*this, getI32Type())); }
Value Gpu::elect() { return NVVM::ElectSyncOp::create(*this, getI1Type(), Value()); }

Int Gpu::readTime(StringRef counter) {
  return integer(assemble("mov.u64 $0, %" + counter + ";", getI64Type(), {}).front());
}

void Gpu::setRegisters(int64_t count, bool increase) {
  NVVM::SetMaxRegisterOp::create(*this, uint32_t(count),
                                 increase ? NVVM::SetMaxRegisterAction::increase
                                          : NVVM::SetMaxRegisterAction::decrease);
}

void Gpu::launchDependents() {
  NVVM::GriddepcontrolOp::create(*this, NVVM::GridDepActionKind::launch_dependents);
}

void Gpu::waitForPreviousGrid() {
  NVVM::GriddepcontrolOp::create(*this, NVVM::GridDepActionKind::wait);
}

static Value shuffle(Gpu &gpu, Value value, Value offset, NVVM::ShflKind kind) {
  return NVVM::ShflOp::create(gpu, value.getType(), gpu.integer(-1), value, offset, gpu.integer(31),
                              kind, UnitAttr());
}

Value Gpu::shuffleXor(Value value, int64_t laneMask) {
  return shuffle(*this, value, integer(laneMask), NVVM::ShflKind::bfly);
}

Value Gpu::readFromLane(Value value, Value lane) {
  return shuffle(*this, value, lane, NVVM::ShflKind::idx);
}
void Gpu::syncWarp() { NVVM::SyncWarpOp::create(*this, Value(integer(-1))); }
void Gpu::syncCta() { NVVM::Barrier0Op::create(*this); }

void Gpu::syncThreads(Value barrier, int64_t threads) {
  NVVM::BarrierOp::create(*this, Type(), barrier, integer(threads), nullptr, Value());
}

void Gpu::arriveCluster() { NVVM::ClusterArriveRelaxedOp::create(*this, getUnitAttr()); }
void Gpu::waitCluster() { NVVM::ClusterWaitOp::create(*this, getUnitAttr()); }

void Gpu::fenceAsyncProxy() {
  NVVM::FenceProxyOp::create(*this, NVVM::ProxyKind::async_shared,
                             NVVM::SharedSpaceAttr::get(context, NVVM::SharedSpace::shared_cta));
}

void Gpu::initBarrier(Value barrier, int64_t arrivals) {
  NVVM::MBarrierInitOp::create(*this, sharedPointer(barrier), integer(arrivals), Value());
}

void Gpu::fenceBarrierInit() { NVVM::FenceMbarrierInitOp::create(*this); }

// The loop stays inside the assembly, so that LLVM sees a whole trip as one basic block.
void Gpu::waitBarrier(Value barrier, Value parity) {
  assemble("{\n\t.reg .pred done;\nWAIT:\n"
           "\tmbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;\n\t@!done bra WAIT;\n\t}",
           {}, {barrier, parity});
}

void Gpu::arrive(Value barrier, Value predicate) {
  assemble("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", {}, {barrier, predicate});
}

// At cluster scope this would add a MEMBAR.ALL.GPU; the default scope orders all that a release
// needs.
void Gpu::arriveAtPeer(Value barrier, Value rank, Value predicate) {
  assemble("@$1 mbarrier.arrive.shared::cluster.b64 _, [$0];", {},
           {peerAddress(barrier, rank), predicate});
}

void Gpu::expectBytes(Value barrier, int64_t bytes, bool alsoArrive) {
  StringRef instruction =
      alsoArrive ? "arrive.expect_tx.shared::cta.b64 _," : "expect_tx.shared::cta.b64";
  assemble(formatv("mbarrier.{0} [$0], {1};", instruction, bytes), {}, barrier);
}

void Gpu::arriveAfterCopies(Value barrier, bool counted) {
  NVVM::CpAsyncMBarrierArriveOp::create(*this, sharedPointer(barrier), /*noinc=*/counted);
}

Value Gpu::peerAddress(Value address, Value rank) {
  return compute("mapa.shared::cluster.u32", getI32Type(), {address, rank});
}

SmallVector<Type> Gpu::getWordTypes(int64_t bytes) {
  return SmallVector<Type>(llvm::divideCeil(bytes, 4),
                           getIntegerType(std::min<int64_t>(bytes, 4) * 8));
}

/// The suffix and the operand of an ld or st of `bytes`, whose registers start at $first.
static std::pair<std::string, std::string> spellData(int64_t bytes, size_t first) {
  if (bytes <= 4)
    return {formatv(".u{0}", bytes * 8), operandList(first, 1)};
  return {formatv(".v{0}.u32", bytes / 4), "{" + operandList(first, bytes / 4) + "}"};
}

// A predicate, unlike a branch, lets ptxas issue many loads before it waits for the first.
Registers Gpu::loadGlobal(Value address, int64_t bytes, Value predicate) {
  SmallVector<Type> types = getWordTypes(std::max<int64_t>(bytes, 2));
  Registers operands{address, predicate};
  operands.append(types.size(), integer(0, types[0].getIntOrFloatBitWidth()));
  auto [suffix, data] = spellData(bytes, 0);
  Registers words = assemble(
      formatv("@${3} ld.global{0} {1}, [${2}];", suffix, data, types.size(), types.size() + 1),
      types, operands, types.size());
  return bytes == 1 ? Registers{arith::TruncIOp::create(*this, getI8Type(), words[0])} : words;
}

void Gpu::storeGlobal(Value address, ValueRange words, Value predicate) {
  int64_t bytes = words.size() * tile::getElementBytes(words[0].getType());
  Registers operands{address, predicate};
  if (bytes == 1)
    operands.push_back(arith::ExtUIOp::create(*this, getI16Type(), words[0]));
  else
    llvm::append_range(operands, words);
  auto [suffix, data] = spellData(bytes, 2);
  assemble(formatv("@$1 st.global{0} [$0], {1};", suffix, data), {}, operands);
}

Registers Gpu::loadShared(Value address, int64_t bytes) {
  SmallVector<Type> types = getWordTypes(bytes);
  Type type = types.size() == 1 ? types[0] : VectorType::get(types.size(), types[0]);
  Value loaded = LLVM::LoadOp::create(*this, type, sharedPointer(address), bytes);
  if (types.size() == 1)
    return {loaded};
  return llvm::map_to_vector(llvm::seq<int64_t>(types.size()), [&](int64_t index) -> Value {
    return LLVM::ExtractElementOp::create(*this, loaded, integer(index));
  });
}

void Gpu::storeShared(Value address, ValueRange words) {
  Value data = words[0];
  if (words.size() > 1) {
    data = LLVM::PoisonOp::create(*this, VectorType::get(words.size(), words[0].getType()));
    for (auto [index, word] : llvm::enumerate(words))
      data = LLVM::InsertElementOp::create(*this, data, word, integer(index));
  }
  LLVM::StoreOp::create(*this, data, sharedPointer(address),
                        words.size() * tile::getElementBytes(words[0].getType()));
}

void Gpu::storeMatrices(Value address, ValueRange words, bool transposed) {
  NVVM::StMatrixOp::create(*this, sharedPointer(address), words,
                           transposed ? NVVM::MMALayout::col : NVVM::MMALayout::row,
                           NVVM::LdStMatrixShapeAttr::get(context, 8, 8),
                           NVVM::LdStMatrixEltType::B16);
}

void Gpu::storeToPeer(Value address, ValueRange floats, Value barrier) {
  Registers operands{address, barrier};
  llvm::append_range(operands, floats);
  assemble("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [$0], {$2, $3, $4, "
           "$5}, [$1];",
           {}, operands);
}

void Gpu::copyAsync(Value shared, Value global, int64_t bytes, Value validBytes) {
  Type pointer = getType<LLVM::LLVMPointerType>(unsigned(NVVM::NVVMMemorySpace::Global));
  NVVM::CpAsyncOp::create(
      *this, sharedPointer(shared), LLVM::IntToPtrOp::create(*this, pointer, global),
      uint32_t(bytes),
      bytes == 16 ? NVVM::LoadCacheModifierKind::CG : NVVM::LoadCacheModifierKind::CA, validBytes);
}

void Gpu::waitAsyncCopies() { assemble("cp.async.wait_all;", {}, {}); }

void Gpu::prefetchGlobal(Value address, Value predicate) {
  assemble("@$1 prefetch.global.L2 [$0];", {}, {address, predicate});
}

void Gpu::prefetchTensorMap(Value map) { assemble("prefetch.tensormap [$0];", {}, map); }

Value Gpu::cachePolicy(std::optional<tile::Eviction> eviction) {
  if (eviction.value_or(tile::Eviction::Normal) == tile::Eviction::Normal)
    return nullptr;
  return compute(
      formatv("createpolicy.fractional.L2::evict_{0}.b64", stringifyEnum(*eviction)).str(),
      getI64Type(), {});
}

void Gpu::tmaLoad(Value shared, Value map, ValueRange coordinates, Value barrier, Value ctaMask,
                  std::optional<tile::Eviction> eviction) {
  NVVM::CpAsyncBulkTensorGlobalToSharedClusterOp::create(
      *this, sharedPointer(shared, /*inCluster=*/true), map, coordinates, sharedPointer(barrier),
      ValueRange(), ctaMask, cachePolicy(eviction), NVVM::TMALoadMode::TILE, /*isCTAOnly=*/false,
      nullptr, Value());
}

void Gpu::tmaStore(Value map, ValueRange coordinates, Value shared,
                   std::optional<tile::Eviction> eviction, bool adds) {
  if (adds)
    NVVM::CpAsyncBulkTensorReduceOp::create(*this, map, sharedPointer(shared),
                                            NVVM::TMAReduxKind::ADD, NVVM::TMAStoreMode::TILE,
                                            coordinates, cachePolicy(eviction));
  else
    NVVM::CpAsyncBulkTensorSharedCTAToGlobalOp::create(*this, map, sharedPointer(shared),
                                                       coordinates, cachePolicy(eviction),
                                                       NVVM::TMAStoreMode::TILE, Value());
}

void Gpu::copyToPeer(Value shared, int64_t bytes, Value barrier, Value rank) {
  assemble(formatv("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [$0], "
                   "[$1], {0}, [$2];",
                   bytes),
           {}, {peerAddress(shared, rank), shared, peerAddress(barrier, rank)});
}

void Gpu::commitStores() { NVVM::CpAsyncBulkCommitGroupOp::create(*this); }

void Gpu::waitUntilStoresRead(int64_t pending) {
  NVVM::CpAsyncBulkWaitGroupOp::create(*this, uint32_t(pending), getUnitAttr());
}

static StringRef spellElement(Type type) {
  if (isa<Float8E4M3FNType, Float8E5M2Type>(type))
    return isa<Float8E5M2Type>(type) ? "e5m2" : "e4m3";
  return type.isBF16() ? "bf16" : "f16";
}

// One piece of assembly, so that nothing can come between the fence and the commit.
Registers Gpu::mmaGroup(ArrayRef<Wgmma> mmas, int64_t width, int64_t accumulators,
                        const WgmmaOperand &rows, const WgmmaOperand &columns, ValueRange initial) {
  size_t each = width / 2, count = each * accumulators;
  int64_t elementBytes = tile::getElementBytes(rows.element);
  std::string transposes =
      elementBytes == 1 ? "" : formatv(", {0:d}, {1:d}", rows.transposed, columns.transposed).str();
  auto descriptor = [&](const WgmmaOperand &operand, int64_t offset) -> Value {
    Value low =
        arith::ExtUIOp::create(*this, getI64Type(), integer(operand.descriptorLow) + offset);
    return integer(low) | int64_t(uint64_t(operand.descriptorHigh) << 32);
  };
  std::string text = "wgmma.fence.sync.aligned;\n";
  Registers operands;
  for (const Wgmma &mma : mmas) {
    text += formatv(
        "\twgmma.mma_async.sync.aligned.m64n{0}k{1}.f32.{2}.{3} {4}, {5}, {6:d}, 1, 1{7};\n", width,
        32 / elementBytes, spellElement(rows.element), spellElement(columns.element),
        "{" + operandList(mma.accumulator * each, each) + "}",
        operandList(count + operands.size(), 2), mma.accumulates, transposes);
    operands.append({descriptor(rows, mma.rowOffset), descriptor(columns, mma.columnOffset)});
  }
  llvm::append_range(operands, initial);
  return assemble(text + "\twgmma.commit_group.sync.aligned;",
                  SmallVector<Type>(count, getF32Type()), operands, initial.size());
}

Registers Gpu::waitMmas(int64_t pending, ValueRange accumulators) {
  return assemble(formatv("wgmma.wait_group.sync.aligned {0};", pending), accumulators.getTypes(),
                  accumulators, accumulators.size());
}

Registers Gpu::pin(ValueRange values) {
  return assemble("", values.getTypes(), values, values.size());
}

Registers Gpu::copy(ValueRange values) {
  std::string text;
  for (size_t index = 0; index < values.size(); ++index)
    text += formatv("{0}mov.b32 ${1}, ${2};", index ? "\n\t" : "", index, values.size() + index);
  return assemble(text, values.getTypes(), values);
}
