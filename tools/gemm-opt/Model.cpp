#include "Model.h"

#include "gemmc/Driver/Choices.h"

#include "mlir/Parser/Parser.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/WithColor.h"

using namespace gemmc;
namespace cl = llvm::cl;
namespace json = llvm::json;

namespace {
cl::OptionCategory category("gemmc cost model options");
cl::list<std::string> expected("expect", cl::value_desc("name=value"), cl::CommaSeparated,
                               cl::desc("Choose the schedule for this value of a dynamic size: "
                                        "a.0=16 for a dimension, or rows=16 for a scalar"),
                               cl::cat(category));
cl::opt<unsigned> numSms("num-sms", cl::desc("Choose for at most this many SMs"),
                         cl::cat(category));
cl::opt<bool> batchInvariant("batch-invariant", cl::cat(category),
                             cl::desc("Choose so that no result's bits depend on a dynamic size"));
cl::opt<unsigned> memoryRate("memory-rate", cl::value_desc("GB/s"), cl::cat(category),
                             cl::desc("The memory's peak rate, if it is not the target's"));
cl::opt<unsigned> l2Bytes("l2-bytes", cl::desc("The size of L2, if it is less than the target's"),
                          cl::cat(category));
cl::opt<std::string> requestFile("request", cl::desc("For the Python package only"), cl::Hidden);

LogicalResult complain(const Twine &message) {
  llvm::WithColor::error(llvm::errs(), "gemm-opt") << message << "\n";
  return failure();
}

FailureOr<ChoiceOptions> readOptions(const TargetFlags &flags) {
  ChoiceOptions options{flags};
  options.search.batchInvariant = batchInvariant;
  for (auto [flag, field] : {std::pair(&numSms, &options.search.sms),
                             {&memoryRate, &options.search.peakBytesPerNs},
                             {&l2Bytes, &options.search.l2Bytes}}) {
    if (flag->getNumOccurrences() == 0)
      continue;
    if (*flag == 0)
      return complain("--" + flag->ArgStr + " must be at least 1");
    *field = *flag;
  }
  for (StringRef pair : expected) {
    auto [name, digits] = pair.rsplit('=');
    int32_t value = 0;
    if (digits.getAsInteger(10, value))
      return complain("--expect takes a name and a 32-bit integer, as in a.0=16, not '" + pair +
                      "'");
    options.expected[name] = value;
  }
  return options;
}

FailureOr<json::Object> readRequest() {
  if (requestFile.empty())
    return json::Object();
  auto file = llvm::MemoryBuffer::getFile(requestFile);
  if (!file)
    return complain("cannot read the request: " + file.getError().message());
  llvm::Expected<json::Value> request = json::parse((*file)->getBuffer());
  if (!request)
    return complain("cannot read the request: " + toString(request.takeError()));
  if (!request->getAsObject())
    return complain("the request must be an object");
  return std::move(*request->getAsObject());
}
} // namespace

FailureOr<std::string> gemmc::emitChoices(StringRef text, StringRef name, MLIRContext &context,
                                          const TargetFlags &flags) {
  FailureOr<ChoiceOptions> options = readOptions(flags);
  FailureOr<json::Object> request = readRequest();
  if (failed(options) || failed(request))
    return failure();
  std::vector<OwningOpRef<ModuleOp>> owners;
  SmallVector<ModuleOp> modules;
  for (StringRef part : llvm::split(text, "\n// -----\n")) {
    owners.push_back(parseSourceString<ModuleOp>(part.str(), &context, name));
    if (!modules.emplace_back(*owners.back()))
      return failure();
  }
  FailureOr<json::Value> answer = request->get("contests")
                                      ? estimateTrials(modules, flags, *request)
                                      : listChoices(modules, *options, *request);
  if (failed(answer))
    return failure();
  return llvm::formatv("{0}\n", *answer).str();
}

bool gemmc::hasExpectedSizes() { return !expected.empty(); }

FailureOr<std::string> gemmc::consultModel(ModuleOp module, const TargetFlags &flags,
                                           bool explains) {
  FailureOr<ChoiceOptions> options = readOptions(flags);
  if (failed(options))
    return failure();
  if (expected.empty())
    return explains ? adviseOnSizes(module, *options) : "";
  return chooseSchedule(module, *options);
}
