// How pipe-plan-transfers and the driver agree on a second attempt.
#pragma once

#include "llvm/ADT/StringRef.h"

namespace gemmc {

/// The pass leaves this on a kernel if an estimate displaced a load's preferred transfer.
inline constexpr llvm::StringLiteral kWeighedTransfersAttr = "weighed_transfers";
/// On a kernel: no estimate may do so.
inline constexpr llvm::StringLiteral kPreferredTransfersAttr = "preferred_transfers";

} // namespace gemmc
