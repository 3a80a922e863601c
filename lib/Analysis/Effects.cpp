#include "gemmc/Analysis/Effects.h"

using namespace gemmc;

using Effect = MemoryEffects::EffectInstance;

/// Those of `op` itself, and not of the operations in its regions.
static SmallVector<Effect> getOwnEffects(Operation *op) {
  SmallVector<Effect> effects;
  if (auto declared = dyn_cast<MemoryEffectOpInterface>(op))
    declared.getEffects(effects);
  return effects;
}

static bool isOnView(const Effect &effect) { return isa<tile::GlobalMemory>(effect.getResource()); }

bool gemmc::isRead(Value view) {
  return llvm::any_of(view.getUsers(),
                      [&](Operation *user) { return hasEffect<MemoryEffects::Read>(user, view); });
}

bool gemmc::isWritten(Value view) {
  return llvm::any_of(view.getUsers(),
                      [&](Operation *user) { return hasEffect<MemoryEffects::Write>(user, view); });
}

bool gemmc::needsPreviousKernel(Operation *op) {
  return llvm::any_of(getOwnEffects(op), [](const Effect &effect) {
    return isOnView(effect) && !tile::Argument(effect.getValue()).isConstant();
  });
}

bool gemmc::usesTensorCores(Operation *op) {
  return llvm::any_of(getOwnEffects(op), [](const Effect &effect) {
    return isa<tile::TensorCores>(effect.getResource());
  });
}

bool gemmc::isMovable(Operation *op) {
  return isa<MemoryEffectOpInterface>(op) && op->getNumRegions() == 0 &&
         llvm::all_of(getOwnEffects(op), [](const Effect &effect) {
           return isOnView(effect) && !isWritten(effect.getValue());
         });
}
