// Builds the code of one thread: integers that fold as they are built, branches, loops and
// variables.
#pragma once

#include "dialects/Thread/Thread.h"
#include "gemmc/Analysis/Int.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace gemmc {

/// One value for each of a thread's registers. Equal elements share a value.
using Registers = SmallVector<Value>;

inline Registers pick(ValueRange registers, ArrayRef<int64_t> indices) {
  return llvm::map_to_vector(indices, [&](int64_t index) { return registers[index]; });
}

class Emitter : public ImplicitLocOpBuilder {
public:
  using ImplicitLocOpBuilder::ImplicitLocOpBuilder;

  Int integer(Value value) { return {*this, value}; }
  Int integer(int64_t constant, unsigned bits = 32) { return {*this, constant, bits}; }
  Int always() { return integer(1, /*bits=*/1); }
  Value real(float constant);

  /// Emits `body` under `condition`. One that is null or constant costs no branch.
  void when(Value condition, function_ref<void()> body);
  Registers choose(Value condition, function_ref<Registers()> ifTrue,
                   function_ref<Registers()> ifFalse);
  /// From 0 up to `end`.
  void loop(int64_t end, int64_t step, function_ref<void(Int)> body);

  Int read(Value variable) { return integer(thread::GetOp::create(*this, getI32Type(), variable)); }
  void write(Value variable, Value value) { thread::SetOp::create(*this, variable, value); }

  /// An instruction with no side effects, such as "ex2.approx.ftz.f32".
  Value compute(const Twine &instruction, Type result, ValueRange operands);
  Int elect() { return integer(thread::ElectOp::create(*this)); }
  /// The words that hold `bytes` bytes.
  Registers loadGlobal(Value address, int64_t bytes, Value predicate);
  Registers loadShared(Value address, int64_t bytes);

private:
  SmallVector<Type> getWordTypes(int64_t bytes);
};

} // namespace gemmc
