#include "Emitter.h"

using namespace gemmc;

Value Emitter::real(float constant) {
  return arith::ConstantOp::create(*this, getF32FloatAttr(constant));
}

void Emitter::when(Value condition, function_ref<void()> body) {
  if (!condition || getConstantIntValue(condition).value_or(0) != 0)
    return body();
  if (isZeroInteger(condition))
    return;
  InsertionGuard guard(*this);
  setInsertionPointToStart(
      scf::IfOp::create(*this, condition, /*withElseRegion=*/false).thenBlock());
  body();
}

Registers Emitter::choose(Value condition, function_ref<Registers()> ifTrue,
                          function_ref<Registers()> ifFalse) {
  auto emitSide = [&](function_ref<Registers()> body) {
    return [this, body](OpBuilder &, Location) { scf::YieldOp::create(*this, body()); };
  };
  return scf::IfOp::create(*this, condition, emitSide(ifTrue), emitSide(ifFalse)).getResults();
}

void Emitter::loop(int64_t end, int64_t step, function_ref<void(Int)> body) {
  auto loop = scf::ForOp::create(*this, integer(0), integer(end), integer(step));
  InsertionGuard guard(*this);
  setInsertionPointToStart(loop.getBody());
  body(integer(loop.getInductionVar()));
}

Value Emitter::compute(const Twine &instruction, Type result, ValueRange operands) {
  return thread::ComputeOp::create(*this, result, getStringAttr(instruction), operands);
}

SmallVector<Type> Emitter::getWordTypes(int64_t bytes) {
  return SmallVector<Type>(llvm::divideCeil(bytes, 4),
                           getIntegerType(std::min<int64_t>(bytes, 4) * 8));
}

Registers Emitter::loadGlobal(Value address, int64_t bytes, Value predicate) {
  return thread::LoadGlobalOp::create(*this, getWordTypes(bytes), address, predicate).getWords();
}

Registers Emitter::loadShared(Value address, int64_t bytes) {
  return thread::LoadSharedOp::create(*this, getWordTypes(bytes), address).getWords();
}
