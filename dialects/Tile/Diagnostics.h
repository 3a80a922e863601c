// What the compiler tells its caller besides errors' text: the choices that it made, and refusals
// that a program can act on.
#pragma once

#include "mlir/IR/Diagnostics.h"
#include "mlir/IR/Operation.h"
#include "llvm/Support/FormatVariadic.h"

namespace gemmc {

/// The category of the MLIR remarks that --explain prints.
inline constexpr llvm::StringLiteral kChoiceRemarks = "gemmc-choice";

void remarkOnChoice(mlir::Location loc, llvm::StringRef text);

/// Reports a choice and its reason, as an MLIR remark.
template <typename... Args> void explain(mlir::Operation *op, const char *format, Args &&...args) {
  remarkOnChoice(op->getLoc(), llvm::formatv(format, std::forward<Args>(args)...).str());
}

/// Why a correct kernel does not fit the GPU or its schedule. Other tiles or another schedule may.
struct Refusal {
  enum Kind : uint8_t {
    /// In bytes for each CTA.
    SharedMemory,
    /// For each thread.
    Registers,
    /// For each CTA.
    Threads,
    /// In CTAs.
    Cluster,
    /// wgmma cannot cover a dot of this shape. There are no amounts.
    Tiling,
    /// `field` cannot be met. Only a count, such as `stages`, has amounts.
    Schedule,
  };

  Kind kind;
  int64_t needed = 0;
  int64_t available = 0;
  /// As #tile.schedule spells it.
  std::string field;

  static Refusal ofField(llvm::StringRef field) { return {Schedule, 0, 0, field.str()}; }
  /// What `refuse` attached to a diagnostic, if anything.
  static std::optional<Refusal> of(mlir::Diagnostic &diagnostic);
  /// The contents of a bundle's refusal.json.
  std::string toJson() const;
};

/// Attaches `refusal` to an error that is being written.
mlir::InFlightDiagnostic refuse(mlir::InFlightDiagnostic error, const Refusal &refusal);

/// Starts an error at `op` that carries `refusal`.
inline mlir::InFlightDiagnostic refuse(mlir::Operation *op, const Refusal &refusal) {
  return refuse(op->emitError(), refusal);
}

} // namespace gemmc
