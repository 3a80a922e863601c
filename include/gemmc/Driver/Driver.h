// The whole pipeline, from any of the dialects to PTX, a cubin and a launch plan.
#pragma once

#include "dialects/Pipe/Pipe.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace gemmc {

/// The dialects that kernels are written in and lowered to.
void registerDialects(DialectRegistry &registry);
void registerPasses();

/// What the command line says of the target. Each field that is set replaces the kernel's own.
struct TargetFlags {
  std::optional<std::string> name;
  std::optional<int64_t> maxSharedMemory;
  /// The text of a target file.
  std::optional<std::string> measurements;
};

/// A pass on a module that writes `flags` into the `tile.target` of each kernel.
std::unique_ptr<Pass> createSetTarget(const TargetFlags &flags);

/// Sends each choice that a pass explains to `sink`, as one line of --explain.
void listenToChoices(MLIRContext &context, std::function<void(StringRef)> sink);

/// How far to compile.
enum class Stage : uint8_t { Pipe, Llvm, Ptx, Cubin };

struct CompileOptions {
  Stage stage;
  TargetFlags target;
  /// Verifies the IR after every pass, which takes longer than the passes do.
  bool verifyEach = false;
  /// Lets programs past the verifiers, to test that ptxas or the emulator objects too.
  bool skipVerifiers = false;
  /// At Stage::Ptx: the PTX is for the CUDA driver to compile, as there is no ptxas. A kernel that
  /// only ptxas could judge then gets a warning, and not an error.
  bool isForDriver = false;
  /// With no ptxas: what the CUDA driver's compiler reported of the PTX of each attempt so far.
  std::vector<std::string> driverReports;
};

struct Compiled {
  /// The IR or PTX at the stage asked for; PTX for a cubin.
  std::string text;
  std::string cubin;
  std::string plan;
  /// One line for each choice made.
  std::string explanation;
};

/// Compiles a module of one kernel. If the kernel does not fit, the compiler gives up choices of
/// its own and tries again. An error that other tiles or another schedule might cure carries a
/// Refusal.
FailureOr<Compiled> compile(ModuleOp module, const CompileOptions &options);

} // namespace gemmc
