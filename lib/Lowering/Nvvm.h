// What a conversion pattern from `thread` to LLVM works with.
#pragma once

#include "Emitter.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Transforms/DialectConversion.h"

namespace gemmc {

/// The name of the global that stands for all of a kernel's shared memory.
inline constexpr StringLiteral kSharedMemorySymbol = "shared_memory";

class Nvvm : public Emitter {
public:
  Nvvm(Location loc, ConversionPatternRewriter &rewriter)
      : Emitter(loc, rewriter), rewriter(rewriter) {}

  /// The pointer that a variable or a tensor map has become.
  Value getPointer(Value value) { return rewriter.getRemappedValue(value); }
  Value makePointer(Value address, unsigned space);

  /// Inline PTX with side effects. Operands are $0, $1, ..., results first. The last `tied`
  /// operands are also the results.
  Registers assemble(const Twine &text, TypeRange results, ValueRange operands, size_t tied = 0);
  /// An instruction with no side effects, and one result. `tail` follows the operands.
  Value assemblePure(const Twine &instruction, Type result, ValueRange operands,
                     const Twine &tail = "");

private:
  Registers inlineAssembly(const Twine &text, TypeRange results, ValueRange operands, size_t tied,
                           bool hasEffects);

  ConversionPatternRewriter &rewriter;
};

/// "$first, ..., $(first + count - 1)".
std::string listOperands(size_t first, size_t count);

/// Collects functions as conversion patterns. Each returns its operation's results, if there are
/// any.
class NvvmPatterns {
public:
  using Function = std::function<Registers(Operation *, Nvvm &)>;

  NvvmPatterns(RewritePatternSet &set, const TypeConverter &types) : set(set), types(types) {}

  template <typename Op, typename Lower> void add(Lower lower) {
    addFunction(Op::getOperationName(), [=](Operation *op, Nvvm &nvvm) -> Registers {
      if constexpr (Op::template hasTrait<OpTrait::ZeroResults>())
        return lower(cast<Op>(op), nvvm), Registers();
      else if constexpr (Op::template hasTrait<OpTrait::OneResult>())
        return {lower(cast<Op>(op), nvvm)};
      else
        return lower(cast<Op>(op), nvvm);
    });
  }

private:
  void addFunction(StringRef name, Function lower);

  RewritePatternSet &set;
  const TypeConverter &types;
};

// These are in NvvmInstructions.cpp, the only file that includes the NVVM dialect, whose header is
// slow to compile.
void registerNvvmDialect(DialectRegistry &registry);
void addNvvmInstructionPatterns(NvvmPatterns &patterns);
void declareNvvmKernel(LLVM::LLVMFuncOp function, thread::KernelOp kernel);

} // namespace gemmc
