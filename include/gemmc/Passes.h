// The compiler's passes. Their flags are not stable.
#pragma once

#include "dialects/Pipe/Pipe.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Pass/Pass.h"

namespace gemmc {
#define GEN_PASS_DECL
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc
