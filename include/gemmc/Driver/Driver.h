// The whole pipeline, from either dialect to PTX, a cubin and a launch plan.
#pragma once

#include "dialects/Pipe/Pipe.h"

#include "mlir/IR/BuiltinOps.h"

namespace gemmc {

/// The dialects that kernels are written in and lowered to. Contexts get these options.
void registerDialects(DialectRegistry &registry, const pipe::CompileOptions &options);
void registerPasses();

/// How far to compile.
enum class Stage : uint8_t { Pipe, Llvm, Ptx, Cubin };

struct Compiled {
  /// The IR or PTX at the stage asked for; PTX for a cubin.
  std::string text;
  std::string cubin;
  std::string plan;
  /// One line for each choice made.
  std::string explanation;
};

/// Compiles a module of one kernel. If ptxas runs out of registers, the choices that the schedule
/// left open are made again more modestly.
FailureOr<Compiled> compile(ModuleOp module, Stage stage);

/// One line of --explain.
std::string formatChoice(Location loc, StringRef choice);

} // namespace gemmc
