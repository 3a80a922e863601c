// Runs single passes as mlir-opt does or, with --emit, the whole compiler.

#include "Export.h"
#include "Model.h"
#include "gemmc/Driver/Driver.h"
#include "gemmc/Lint/CudaTools.h"
#include "gemmc/Lint/MachineReport.h"
#include "gemmc/Target/Measurements.h"
#include "gemmc/Target/Target.h"

#include "mlir/Parser/Parser.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Support/FileUtilities.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/CrashRecoveryContext.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Process.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/Support/ToolOutputFile.h"
#include "llvm/Support/WithColor.h"

using namespace gemmc;
namespace cl = llvm::cl;

namespace {
enum class Output : uint8_t { None, Pipe, Llvm, Ptx, Cubin, Plan, Bundle, Export, Choices };

cl::OptionCategory category("gemmc options");
cl::opt<Output> emit(
    "emit", cl::desc("Run the whole compiler and write:"), cl::cat(category),
    cl::init(Output::None),
    cl::values(
        clEnumValN(Output::Pipe, "pipe", "the planned kernel, in the pipe dialect"),
        clEnumValN(Output::Llvm, "llvm", "LLVM IR"), clEnumValN(Output::Ptx, "ptx", "PTX"),
        clEnumValN(Output::Cubin, "cubin", "machine code"),
        clEnumValN(Output::Plan, "plan", "the launch plan"),
        clEnumValN(Output::Bundle, "bundle", "the last three and --explain's text, in folder -o"),
        clEnumValN(Output::Export, "export", "cubin, PTX, plan and a C header, in folder -o"),
        clEnumValN(Output::Choices, "choices", "only the cost model's short list, as JSON")));
cl::opt<bool> explain("explain", cl::desc("Print each choice made, and why"), cl::cat(category));
cl::opt<bool> report("report", cl::desc("Print what ptxas made of each loop"), cl::cat(category));
cl::opt<std::string> target("target", cl::desc("h100, h100-pcie, h200, h800 or h20"),
                            cl::init("h100"), cl::cat(category));
cl::opt<std::string> targetFile("target-file", cl::value_desc("path"),
                                cl::desc("A target as python -m gemmc.calibrate measured it"),
                                cl::cat(category));
cl::opt<unsigned> maxSharedMemory("max-shared-memory", cl::value_desc("bytes"),
                                  cl::desc("The most shared memory a CTA may take"),
                                  cl::cat(category));
cl::opt<std::string> ptxas("ptxas", cl::value_desc("path"),
                           cl::desc("The ptxas to run, or `driver` for none"), cl::cat(category));
cl::opt<bool> noCubin("no-cubin", cl::desc("Do not run ptxas, nor check its report"),
                      cl::cat(category));
cl::list<std::string> driverReports(
    "driver-report", cl::Hidden,
    cl::desc("With no ptxas, what the CUDA driver said of the previous PTX; once for each so far"));
cl::opt<bool> skipVerifiers("unsafe-skip-verifiers", cl::desc("For tests only"), cl::Hidden);

/// What --ptxas or GEMMC_PTXAS says, if anything.
StringRef getChosenPtxas() { return std::getenv("GEMMC_PTXAS"); }

/// What rules out running ptxas, if anything does. `driver` leaves its work to the runtime.
StringRef getBanOnPtxas() {
  if (noCubin)
    return "--no-cubin";
  if (getChosenPtxas() == "driver")
    return ptxas.empty() ? "GEMMC_PTXAS=driver" : "--ptxas=driver";
  return "";
}

LogicalResult complain(const Twine &message) {
  llvm::WithColor::error(llvm::errs(), "gemm-opt") << message << "\n";
  return failure();
}

LogicalResult write(const Twine &path, StringRef contents) {
  llvm::Error error = llvm::writeToOutput(path.str(), [&](raw_ostream &stream) {
    stream << contents;
    return llvm::Error::success();
  });
  return error ? complain("cannot write " + toString(std::move(error))) : success();
}

LogicalResult makeFolder(StringRef kind, StringRef folder) {
  if (folder == "-")
    return complain("--emit=" + kind + " needs -o FOLDER");
  if (std::error_code error = llvm::sys::fs::create_directories(folder))
    return complain("cannot make '" + folder + "': " + error.message());
  return success();
}

LogicalResult writeExport(StringRef folder, const Compiled &compiled) {
  return success(succeeded(makeFolder("export", folder)) &&
                 llvm::all_of(getExportFiles(compiled), [&](const ExportFile &file) {
                   return succeeded(write(folder + "/" + file.name, file.contents));
                 }));
}

LogicalResult writeBundle(StringRef folder, const Compiled &compiled) {
  if (failed(makeFolder("bundle", folder)))
    return failure();
  for (StringRef stale : {"kernel.cubin", "refusal.json"})
    if (std::error_code error = llvm::sys::fs::remove(folder + "/" + stale))
      return complain("cannot replace " + stale + " in '" + folder + "': " + error.message());
  return success(
      succeeded(write(folder + "/kernel.ptx", compiled.text)) &&
      succeeded(write(folder + "/plan.json", compiled.plan)) &&
      succeeded(write(folder + "/explain.txt", compiled.explanation)) &&
      (compiled.cubin.empty() || succeeded(write(folder + "/kernel.cubin", compiled.cubin))));
}

/// PTX and plans go through ptxas too where there is one, as its verdict can change the schedule.
Stage getStage() {
  if (emit == Output::Pipe || emit == Output::Llvm)
    return emit == Output::Pipe ? Stage::Pipe : Stage::Llvm;
  if (!getBanOnPtxas().empty())
    return Stage::Ptx;
  if (report || emit == Output::Cubin || emit == Output::Export || emit == Output::Bundle)
    return Stage::Cubin;
  std::string missing;
  bool hasPtxas = !getChosenPtxas().empty() || lint::findCudaTool("ptxas", missing);
  return hasPtxas ? Stage::Cubin : Stage::Ptx;
}

/// Saves the kernel with its target, so that the file alone makes the compiler fail again.
void writeReproducer(ModuleOp module, const TargetFlags &flags) {
  PassManager passes(module.getContext());
  passes.addPass(createSetTarget(flags));
  SmallString<128> path;
  int file = -1;
  if (failed(passes.run(module)) ||
      llvm::sys::fs::createTemporaryFile("gemmc-crash", "mlir", file, path))
    return void(complain("the compiler crashed, and no reproducer could be written"));
  llvm::raw_fd_ostream stream(file, /*shouldClose=*/true);
  module->print(stream, OpPrintingFlags().enableDebugInfo());
  (void)complain("the compiler crashed, which is a bug. To reproduce it, run: gemm-opt " + path +
                 " --emit=bundle -o FOLDER");
}

FailureOr<Compiled> compileOrLeaveReproducer(ModuleOp module, const TargetFlags &flags) {
  CompileOptions options{getStage(),
                         flags,
                         std::getenv("GEMMC_VERIFY_EACH") != nullptr,
                         skipVerifiers,
                         /*isForDriver=*/!noCubin,
                         driverReports};
  llvm::CrashRecoveryContext::Enable();
  llvm::CrashRecoveryContext recovery;
  recovery.DumpStackAndCleanupOnFailure = true;
  FailureOr<Compiled> compiled;
  if (recovery.RunSafely([&] { compiled = compile(module, options); }))
    return compiled;
  // The compiler works on copies, so `module` is still the input.
  writeReproducer(module, flags);
  std::_Exit(recovery.RetCode == 1 ? 2 : recovery.RetCode);
}

LogicalResult compileFile(StringRef input, StringRef output, const DialectRegistry &registry,
                          const TargetFlags &flags) {
  if (emit == Output::Cubin && output == "-" && llvm::sys::Process::StandardOutIsDisplayed())
    return complain("a cubin is binary; name a file with -o");
  if (report && (emit == Output::Pipe || emit == Output::Llvm))
    return complain("--report needs machine code, which --emit=pipe and --emit=llvm stop short of");
  StringRef ban = getBanOnPtxas();
  if (!ban.empty() && (report || emit == Output::Cubin))
    return complain(ban + " rules out --emit=cubin and --report");
  if (!ban.empty() && emit == Output::Export)
    return complain("--emit=export needs a cubin, which " + ban + " rules out");
  if (StringRef(input).ends_with(".py"))
    return complain("the input must be MLIR; for a kernel in Python, run `python -m gemmc.tune "
                    "FILE.py:KERNEL ARGUMENTS --explain`");
  std::string error;
  std::unique_ptr<llvm::MemoryBuffer> file = openInputFile(input, &error);
  if (!file)
    return complain(error);
  StringRef text = file->getBuffer();
  text.consume_front("\xEF\xBB\xBF");
  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(llvm::MemoryBuffer::getMemBuffer(text, file->getBufferIdentifier()),
                             {});
  MLIRContext context(registry, MLIRContext::Threading::DISABLED);
  context.printOpOnDiagnostic(false);
  SourceMgrDiagnosticHandler handler(sources, &context);
  std::optional<Refusal> refusal;
  ScopedDiagnosticHandler watch(&context, [&](Diagnostic &diagnostic) {
    refusal = refusal ? refusal : Refusal::of(diagnostic);
    return failure();
  });
  if (emit == Output::Choices) {
    FailureOr<std::string> choices = emitChoices(text, file->getBufferIdentifier(), context, flags);
    if (failed(choices) && refusal)
      (void)write(output, refusal->toJson());
    return failed(choices) ? failure() : write(output, *choices);
  }
  OwningOpRef<ModuleOp> module = parseSourceFile<ModuleOp>(sources, &context);
  FailureOr<std::string> estimate;
  if (module)
    estimate = consultModel(*module, flags, explain);
  FailureOr<Compiled> compiled;
  if (succeeded(estimate))
    compiled = compileOrLeaveReproducer(*module, flags);
  if (failed(compiled)) {
    if (refusal && emit == Output::Bundle && succeeded(makeFolder("bundle", output)))
      (void)write(output + "/refusal.json", refusal->toJson());
    return failure();
  }

  compiled->explanation += *estimate;
  // With nothing else to write, the explanation and the report are the output.
  raw_ostream &notes = emit == Output::None ? llvm::outs() : llvm::errs();
  if (explain)
    notes << compiled->explanation;
  if (report) {
    std::optional<std::string> loops = lint::reportMachineCode(compiled->cubin, error);
    if (!loops)
      return complain(error);
    notes << *loops;
  }
  if (emit == Output::Export)
    return writeExport(output, *compiled);
  if (emit == Output::None || emit == Output::Bundle)
    return emit == Output::None ? success() : writeBundle(output, *compiled);
  return write(output, emit == Output::Cubin  ? compiled->cubin
                       : emit == Output::Plan ? compiled->plan
                                              : compiled->text);
}

/// Reads --target-file, which also settles --target.
LogicalResult readTargetFile(TargetFlags &flags) {
  auto refuse = [](const Twine &cause) {
    return complain("cannot use the target file '" + targetFile + "': " + cause);
  };
  constexpr uint64_t maxBytes = 1 << 20;
  llvm::sys::fs::file_status status;
  if (std::error_code error = llvm::sys::fs::status(targetFile, status))
    return refuse(error.message());
  if (!is_regular_file(status) || status.getSize() > maxBytes)
    return refuse("it is not a plain file of at most 1 MB");
  auto file = llvm::MemoryBuffer::getFile(targetFile);
  if (!file)
    return refuse(file.getError().message());
  llvm::Expected<Measurements> measurements = Measurements::parse((*file)->getBuffer());
  if (!measurements)
    return refuse(toString(measurements.takeError()));
  if (target.getNumOccurrences() > 0 && target != measurements->target)
    return refuse("it describes " + measurements->target + ", not " + target);
  flags.name = measurements->target;
  flags.measurements = (*file)->getBuffer().str();
  return success();
}

FailureOr<TargetFlags> getTargetFlags() {
  TargetFlags flags;
  if (!Target::find(target))
    return complain("unknown target '" + target + "'; the targets are " + Target::listNames());
  if (target.getNumOccurrences() > 0)
    flags.name = target;
  if (maxSharedMemory.getNumOccurrences() > 0)
    flags.maxSharedMemory = maxSharedMemory;
  if (targetFile.getNumOccurrences() > 0 && failed(readTargetFile(flags)))
    return failure();
  return flags;
}

/// Runs the passes that the command line names, as mlir-opt does.
LogicalResult runNamedPasses(StringRef input, StringRef output, DialectRegistry &registry,
                             const TargetFlags &flags) {
  const MlirOptMainConfig named = MlirOptMainConfig::createFromCLOptions();
  MlirOptMainConfig config = named;
  config.setPassPipelineSetupFn([&](PassManager &passes) {
    if (explain)
      listenToChoices(*passes.getContext(), [](StringRef line) { llvm::errs() << line; });
    if (flags.name || flags.maxSharedMemory)
      passes.addPass(createSetTarget(flags));
    return named.setupPassPipeline(passes);
  });
  std::string error;
  std::unique_ptr<llvm::MemoryBuffer> text = openInputFile(input, &error);
  std::unique_ptr<llvm::ToolOutputFile> file = text ? openOutputFile(output, &error) : nullptr;
  if (!file)
    return complain(error);
  if (failed(MlirOptMain(file->os(), std::move(text), registry, config)))
    return failure();
  file->keep();
  return success();
}

LogicalResult run(int argc, char **argv) {
  registerPasses();
  DialectRegistry registry;
  registerDialects(registry);
  auto [input, output] = registerAndParseCLIOptions(argc, argv, "gemmc's compiler", registry);
  FailureOr<TargetFlags> flags = getTargetFlags();
  if (failed(flags))
    return failure();
  if (!ptxas.empty())
    setenv("GEMMC_PTXAS", ptxas.c_str(), /*overwrite=*/1);

  MlirOptMainConfig config = MlirOptMainConfig::createFromCLOptions();
  if (config.shouldShowDialects() || config.shouldListPasses())
    return MlirOptMain(argc, argv, input, output, registry);
  llvm::InitLLVM crashHandler(argc, argv);
  MLIRContext scratch(MLIRContext::Threading::DISABLED);
  PassManager requested(&scratch);
  if (failed(config.setupPassPipeline(requested)))
    return failure();
  if (emit == Output::None && !report && (!explain || !requested.empty()))
    return hasExpectedSizes()
               ? complain(
                     "--expect needs --emit, --explain or --report, and takes no passes by name")
               : runNamedPasses(input, output, registry, *flags);
  if (!requested.empty())
    return complain("--emit and --report run every pass; they take no passes by name");
  return compileFile(input, output, registry, *flags);
}
} // namespace

int main(int argc, char **argv) { return asMainReturnCode(run(argc, argv)); }
