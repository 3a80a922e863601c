// Builds single GPU instructions, as NVVM operations or, where NVVM has none that fits, inline PTX.
// Shared addresses are i32 and global addresses i64.
#pragma once

#include "gemmc/Analysis/Int.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace gemmc {

/// One value for each of a thread's registers. Equal elements share a value.
using Registers = SmallVector<Value>;

/// One wgmma.mma_async of a group.
struct Wgmma {
  /// Which of the group's accumulators it uses.
  int64_t accumulator;
  /// The low words of its descriptors, less those that the group shares.
  int64_t rowOffset, columnOffset;
  bool accumulates;
};

struct WgmmaOperand {
  Type element;
  bool transposed;
  Value descriptorLow;
  uint32_t descriptorHigh;
};

class Gpu : public ImplicitLocOpBuilder {
public:
  using ImplicitLocOpBuilder::ImplicitLocOpBuilder;
  static void loadDialect(DialectRegistry &registry);

  Int integer(Value value) { return {*this, value}; }
  Int integer(int64_t constant, unsigned bits = 32) { return {*this, constant, bits}; }
  Value real(float constant);

  // Control flow.
  void when(Value condition, function_ref<void()> body);
  Registers choose(Value condition, function_ref<Registers()> ifTrue,
                   function_ref<Registers()> ifFalse);
  Registers loop(Value low, Value high, Value step, ValueRange initial,
                 function_ref<Registers(Value, ValueRange)> body);

  // The kernel and the thread's place in it.
  void declareKernel(LLVM::LLVMFuncOp function, int64_t threads, int64_t ctasPerSm);
  static DictionaryAttr getTensorMapAttributes(MLIRContext *context);
  Int threadId();
  /// Read anew each time, so that nothing computed from them need live across a setmaxnreg.
  Int laneId();
  Int ctaId();
  Int ctaCount();
  Value elect();
  /// "clock64" or "globaltimer".
  Int readTime(StringRef counter);
  void setRegisters(int64_t count, bool increase);
  void launchDependents();
  void waitForPreviousGrid();

  // Meeting other threads.
  Value shuffleXor(Value value, int64_t laneMask);
  Value readFromLane(Value value, Value lane);
  void syncWarp();
  void syncCta();
  void syncThreads(Value barrier, int64_t threads);
  void arriveCluster();
  void waitCluster();
  void fenceAsyncProxy();

  // mbarriers.
  void initBarrier(Value barrier, int64_t arrivals);
  void fenceBarrierInit();
  void waitBarrier(Value barrier, Value parity);
  void arrive(Value barrier, Value predicate);
  void arriveAtPeer(Value barrier, Value rank, Value predicate);
  void expectBytes(Value barrier, int64_t bytes, bool alsoArrive);
  void arriveAfterCopies(Value barrier, bool counted);
  Value peerAddress(Value address, Value rank);

  // Memory. Data moves as `words`: one i8 or i16, or up to four i32.
  Registers loadGlobal(Value address, int64_t bytes, Value predicate);
  void storeGlobal(Value address, ValueRange words, Value predicate);
  Registers loadShared(Value address, int64_t bytes);
  void storeShared(Value address, ValueRange words);
  void storeMatrices(Value address, ValueRange words, bool transposed);
  void storeToPeer(Value address, ValueRange floats, Value barrier);
  void copyAsync(Value shared, Value global, int64_t bytes, Value validBytes);
  void waitAsyncCopies();
  void prefetchGlobal(Value address, Value predicate);

  // TMA. Coordinates are innermost first; `ctaMask` is null unless the copy is multicast.
  void prefetchTensorMap(Value map);
  void tmaLoad(Value shared, Value map, ValueRange coordinates, Value barrier, Value ctaMask,
               std::optional<tile::Eviction> eviction);
  void tmaStore(Value map, ValueRange coordinates, Value shared,
                std::optional<tile::Eviction> eviction, bool adds);
  /// To the same address in the CTA of this rank, whose barrier at `barrier` counts the bytes.
  void copyToPeer(Value shared, int64_t bytes, Value barrier, Value rank);
  void commitStores();
  void waitUntilStoresRead(int64_t pending);

  // The tensor cores.
  /// A fence, the MMAs and a commit. `initial` may be empty if the group starts from zero.
  Registers mmaGroup(ArrayRef<Wgmma> mmas, int64_t width, int64_t accumulators,
                     const WgmmaOperand &rows, const WgmmaOperand &columns, ValueRange initial);
  /// Returns `accumulators`, tied to the wait so that no use of them moves above it.
  Registers waitMmas(int64_t pending, ValueRange accumulators);
  /// Returns `values`, computed before any later MMA or barrier.
  Registers pin(ValueRange values);
  /// Returns `values` in registers of their own, which an MMA may then take over.
  Registers copy(ValueRange values);

  /// An instruction with no side effects, such as "ex2.approx.ftz.f32".
  Value compute(StringRef instruction, Type result, ValueRange operands);

private:
  /// Operands are $0, $1, ..., results first. The last `tied` operands are also the results.
  Registers assemble(const Twine &text, TypeRange results, ValueRange operands, size_t tied = 0);
  Value sharedPointer(Value address, bool inCluster = false);
  Value cachePolicy(std::optional<tile::Eviction> eviction);
  SmallVector<Type> getWordTypes(int64_t bytes);
};

} // namespace gemmc
