#include "dialects/Tile/Diagnostics.h"

#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/IR/Remarks.h"
#include "llvm/Support/JSON.h"

using namespace gemmc;
using namespace mlir;

void gemmc::remarkOnChoice(Location loc, StringRef text) {
  remark::analysis(loc, remark::RemarkOpts::name("choice").category(kChoiceRemarks)) << text;
}

// A refusal travels in its diagnostic's metadata, which MLIR does not print.
InFlightDiagnostic gemmc::refuse(InFlightDiagnostic error, const Refusal &refusal) {
  Diagnostic *diagnostic = error.getUnderlyingDiagnostic();
  if (!diagnostic)
    return error;
  Attribute field = StringAttr::get(diagnostic->getLocation().getContext(), refusal.field);
  diagnostic->getMetadata().assign(
      {DiagnosticArgument(int64_t(refusal.kind)), DiagnosticArgument(refusal.needed),
       DiagnosticArgument(refusal.available), DiagnosticArgument(field)});
  return error;
}

std::optional<Refusal> Refusal::of(Diagnostic &diagnostic) {
  ArrayRef<DiagnosticArgument> data = diagnostic.getMetadata();
  if (data.empty())
    return std::nullopt;
  return Refusal{Kind(data[0].getAsInteger()), data[1].getAsInteger(), data[2].getAsInteger(),
                 cast<StringAttr>(data[3].getAsAttribute()).str()};
}

std::string Refusal::toJson() const {
  constexpr StringLiteral names[] = {"shared_memory", "registers", "threads",
                                     "cluster",       "tiling",    "schedule"};
  llvm::json::Value json = llvm::json::Object{
      {"kind", names[kind]}, {"needed", needed}, {"available", available}, {"field", field}};
  return llvm::formatv("{0}\n", json);
}
