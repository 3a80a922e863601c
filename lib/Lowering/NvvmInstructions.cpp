// The thread operations for which the NVVM dialect has an operation that fits.

#include "Nvvm.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace gemmc;
using namespace gemmc::thread;
using NVVM::NVVMMemorySpace;

void gemmc::registerNvvmDialect(DialectRegistry &registry) { registry.insert<NVVM::NVVMDialect>(); }

void gemmc::declareNvvmKernel(LLVM::LLVMFuncOp function, KernelOp kernel) {
  Builder builder(function);
  function->setAttr(NVVM::NVVMDialect::getKernelFuncAttrName(), builder.getUnitAttr());
  function->setAttr(NVVM::NVVMDialect::getMaxntidAttrName(),
                    builder.getDenseI32ArrayAttr({int32_t(kernel.getThreads()), 1, 1}));
  // Without this ptxas does not know the registers at entry, and drops setmaxnreg (C7508).
  function->setAttr(NVVM::NVVMDialect::getMinctasmAttrName(), kernel.getCtasPerSmAttr());
  for (auto [index, type] : llvm::enumerate(function.getArgumentTypes())) {
    if (!isa<LLVM::LLVMPointerType>(type))
      continue;
    // A tensor map is passed by value, and TMA reads it where it lies among the parameters.
    function.setArgAttr(index, LLVM::LLVMDialect::getByValAttrName(),
                        TypeAttr::get(LLVM::LLVMArrayType::get(builder.getI8Type(), 128)));
    function.setArgAttr(index, LLVM::LLVMDialect::getAlignAttrName(),
                        builder.getI64IntegerAttr(64));
    function.setArgAttr(index, NVVM::NVVMDialect::getGridConstantAttrName(), builder.getUnitAttr());
  }
}

static Value inShared(Nvvm &nvvm, Value address) {
  return nvvm.makePointer(address, unsigned(NVVMMemorySpace::Shared));
}

static void lowerFence(FenceOp op, Nvvm &nvvm) {
  switch (op.getKind()) {
  case Fence::AsyncShared:
    NVVM::FenceProxyOp::create(
        nvvm, NVVM::ProxyKind::async_shared,
        NVVM::SharedSpaceAttr::get(op.getContext(), NVVM::SharedSpace::shared_cta));
    return;
  case Fence::AsyncGlobal:
    NVVM::FenceProxyOp::create(nvvm, NVVM::ProxyKind::async_global, nullptr);
    return;
  case Fence::BarrierInit:
    NVVM::FenceMbarrierInitOp::create(nvvm);
    return;
  case Fence::Gpu:
    // NVVM has only membar, which is the slower fence.sc.
    nvvm.assemble("fence.acq_rel.gpu;", {}, {});
    return;
  }
}

static void addControlPatterns(NvvmPatterns &patterns) {
  patterns.add<ThreadIdOp>(
      [](ThreadIdOp op, Nvvm &nvvm) { return NVVM::ThreadIdXOp::create(nvvm, op.getType()); });
  patterns.add<CtaCountOp>(
      [](CtaCountOp op, Nvvm &nvvm) { return NVVM::GridDimXOp::create(nvvm, op.getType()); });
  patterns.add<ElectOp>([](ElectOp op, Nvvm &nvvm) {
    return NVVM::ElectSyncOp::create(nvvm, op.getType(), Value());
  });
  patterns.add<SetRegistersOp>([](SetRegistersOp op, Nvvm &nvvm) {
    using Action = NVVM::SetMaxRegisterAction;
    NVVM::SetMaxRegisterOp::create(nvvm, op.getCount(),
                                   op.getIncrease() ? Action::increase : Action::decrease);
  });
  patterns.add<LaunchDependentsOp>([](LaunchDependentsOp, Nvvm &nvvm) {
    NVVM::GriddepcontrolOp::create(nvvm, NVVM::GridDepActionKind::launch_dependents);
  });
  patterns.add<GridWaitOp>([](GridWaitOp, Nvvm &nvvm) {
    NVVM::GriddepcontrolOp::create(nvvm, NVVM::GridDepActionKind::wait);
  });
  patterns.add<ShuffleOp>([](ShuffleOp op, Nvvm &nvvm) {
    return NVVM::ShflOp::create(
        nvvm, op.getType(), nvvm.integer(-1), op.getValue(), op.getLane(), nvvm.integer(31),
        op.getButterfly() ? NVVM::ShflKind::bfly : NVVM::ShflKind::idx, UnitAttr());
  });
  patterns.add<SyncWarpOp>(
      [](SyncWarpOp, Nvvm &nvvm) { NVVM::SyncWarpOp::create(nvvm, Value(nvvm.integer(-1))); });
  patterns.add<SyncCtaOp>([](SyncCtaOp, Nvvm &nvvm) { NVVM::Barrier0Op::create(nvvm); });
  patterns.add<SyncThreadsOp>([](SyncThreadsOp op, Nvvm &nvvm) {
    // nvvm.barrier would do, but a dump of it with locations cannot be parsed.
    LLVM::CallIntrinsicOp::create(nvvm,
                                  nvvm.getStringAttr("llvm.nvvm.barrier.cta.sync.aligned.count"),
                                  ValueRange{op.getBarrier(), nvvm.integer(op.getThreads())});
  });
  patterns.add<ClusterArriveOp>([](ClusterArriveOp, Nvvm &nvvm) {
    NVVM::ClusterArriveRelaxedOp::create(nvvm, nvvm.getUnitAttr());
  });
  patterns.add<ClusterWaitOp>(
      [](ClusterWaitOp, Nvvm &nvvm) { NVVM::ClusterWaitOp::create(nvvm, nvvm.getUnitAttr()); });
  patterns.add<FenceOp>(lowerFence);
  patterns.add<BarrierInitOp>([](BarrierInitOp op, Nvvm &nvvm) {
    NVVM::MBarrierInitOp::create(nvvm, inShared(nvvm, op.getBarrier()),
                                 nvvm.integer(op.getArrivals()), Value());
  });
  patterns.add<BarrierTrackOp>([](BarrierTrackOp op, Nvvm &nvvm) {
    NVVM::CpAsyncMBarrierArriveOp::create(nvvm, inShared(nvvm, op.getBarrier()),
                                          /*noinc=*/op.getCounted());
  });
}

static Registers lowerLoadShared(LoadSharedOp op, Nvvm &nvvm) {
  int64_t words = op.getNumResults();
  Type word = op.getType(0), type = words == 1 ? word : VectorType::get(words, word);
  Value loaded = LLVM::LoadOp::create(nvvm, type, inShared(nvvm, op.getAddress()),
                                      words * tile::getElementBytes(word));
  if (words == 1)
    return {loaded};
  return llvm::map_to_vector(llvm::seq(words), [&](int64_t index) -> Value {
    return LLVM::ExtractElementOp::create(nvvm, loaded, nvvm.integer(index));
  });
}

static void lowerStoreShared(StoreSharedOp op, Nvvm &nvvm) {
  ValueRange words = op.getWords();
  Value data = words[0];
  if (words.size() > 1) {
    data = LLVM::PoisonOp::create(nvvm, VectorType::get(words.size(), words[0].getType()));
    for (auto [index, word] : llvm::enumerate(words))
      data = LLVM::InsertElementOp::create(nvvm, data, word, nvvm.integer(index));
  }
  LLVM::StoreOp::create(nvvm, data, inShared(nvvm, op.getAddress()),
                        words.size() * tile::getElementBytes(words[0].getType()));
}

static void lowerCopyAsync(CopyAsyncOp op, Nvvm &nvvm) {
  using Cache = NVVM::LoadCacheModifierKind;
  Value shared = inShared(nvvm, op.getShared());
  NVVM::CpAsyncOp::create(
      nvvm, shared, nvvm.makePointer(op.getGlobal(), unsigned(NVVMMemorySpace::Global)),
      op.getBytes(), op.getBytes() == 16 ? Cache::CG : Cache::CA, op.getValidBytes());
}

static void lowerTmaLoad(TmaLoadOp op, Nvvm &nvvm) {
  Value shared = nvvm.makePointer(op.getShared(), unsigned(NVVMMemorySpace::SharedCluster));
  NVVM::CpAsyncBulkTensorGlobalToSharedClusterOp::create(
      nvvm, shared, nvvm.getPointer(op.getMap()), op.getCoordinates(),
      inShared(nvvm, op.getBarrier()), ValueRange(), op.getMulticast(), op.getPolicy(),
      NVVM::TMALoadMode::TILE, /*isCTAOnly=*/false, nullptr, Value());
}

static void lowerTmaStore(TmaStoreOp op, Nvvm &nvvm) {
  Value map = nvvm.getPointer(op.getMap()), shared = inShared(nvvm, op.getShared());
  if (op.getAdds())
    NVVM::CpAsyncBulkTensorReduceOp::create(nvvm, map, shared, NVVM::TMAReduxKind::ADD,
                                            NVVM::TMAStoreMode::TILE, op.getCoordinates(),
                                            op.getPolicy());
  else
    NVVM::CpAsyncBulkTensorSharedCTAToGlobalOp::create(
        nvvm, map, shared, op.getCoordinates(), op.getPolicy(), NVVM::TMAStoreMode::TILE, Value());
}

void gemmc::addNvvmInstructionPatterns(NvvmPatterns &patterns) {
  addControlPatterns(patterns);
  patterns.add<LoadSharedOp>(lowerLoadShared);
  patterns.add<StoreSharedOp>(lowerStoreShared);
  patterns.add<StoreMatricesOp>([](StoreMatricesOp op, Nvvm &nvvm) {
    NVVM::StMatrixOp::create(nvvm, inShared(nvvm, op.getAddress()), op.getWords(),
                             op.getTransposed() ? NVVM::MMALayout::col : NVVM::MMALayout::row,
                             NVVM::LdStMatrixShapeAttr::get(op.getContext(), 8, 8),
                             NVVM::LdStMatrixEltType::B16);
  });
  patterns.add<CopyAsyncOp>(lowerCopyAsync);
  patterns.add<TmaLoadOp>(lowerTmaLoad);
  patterns.add<TmaStoreOp>(lowerTmaStore);
  patterns.add<TmaCommitOp>(
      [](TmaCommitOp, Nvvm &nvvm) { NVVM::CpAsyncBulkCommitGroupOp::create(nvvm); });
  patterns.add<TmaWaitOp>([](TmaWaitOp op, Nvvm &nvvm) {
    NVVM::CpAsyncBulkWaitGroupOp::create(nvvm, op.getPending(), op.getOnlyReadsAttr());
  });
}
