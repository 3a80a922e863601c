// Runs ptxas and reads its report, which calls serialized wgmma a mere "info" and exits 0.

#include "gemmc/Lint/CudaTools.h"
#include "gemmc/Lowering/Backend.h"

#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Regex.h"

using namespace gemmc;
using namespace llvm;

Assembled gemmc::judgeReport(StringRef report) {
  Assembled result;
  SmallVector<StringRef> match;
  if (Regex("\\((C75[0-9][0-9]|C7602)\\)[^\n]*").match(report, &match)) {
    std::string cause =
        is_contained({"C7511", "C7512"}, match[1])
            ? ("for lack of registers, ptxas runs the MMAs one at a time (" + match[1] + ")").str()
            : ("ptxas objects: " + match[0]).str();
    result.fault = (cause + "; see `gemm-lint --explain " + match[1] + "`").str();
    result.injectedWait = report.contains("(C7517)");
    result.lacksRegisters = is_contained({"C7511", "C7512", "C7514", "C7517", "C7602"}, match[1]);
  } else if (Regex("([1-9][0-9]*) bytes spill stores").match(report, &match)) {
    result.fault = ("the kernel spills " + match[1] + " bytes of registers to memory").str();
    result.lacksRegisters = true;
    if (Regex("([0-9]+) bytes stack frame").match(report, &match))
      match[1].getAsInteger(10, result.spilledBytes);
  }
  return result;
}

Assembled gemmc::assemble(StringRef ptx) {
  Assembled result;
  SmallString<128> input, output;
  int file = -1;
  std::error_code error = sys::fs::createTemporaryFile("gemmc", "ptx", file, input);
  FileRemover inputRemover(input, !error);
  if (!error) {
    raw_fd_ostream stream(file, /*shouldClose=*/true);
    stream << ptx;
    stream.close();
    error = stream.error();
    stream.clear_error();
  }
  if (!error)
    error = sys::fs::createTemporaryFile("gemmc", "cubin", output);
  if (error)
    return {"", "cannot write a temporary file for ptxas: " + error.message()};
  FileRemover outputRemover(output);

  std::optional<lint::ToolResult> run = lint::runCudaTool(
      "ptxas", {"-arch=sm_90a", "-v", input.str().str(), "-o", output.str().str()}, result.fault);
  if (!run)
    return result;
  std::string report = run->standardOutput + run->standardError;
  result = judgeReport(report);
  if (result.fault.empty() && run->exitStatus != 0)
    result.fault = ("ptxas failed:\n" + StringRef(report).trim()).str();
  if (!result.fault.empty())
    return result;
  ErrorOr<std::unique_ptr<MemoryBuffer>> cubin = MemoryBuffer::getFile(output);
  if (!cubin || (*cubin)->getBufferSize() == 0)
    return {"", "ptxas wrote no cubin"};
  return {(*cubin)->getBuffer().str(), ""};
}
