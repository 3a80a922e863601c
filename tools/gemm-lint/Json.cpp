#include "Json.h"

#include <nlohmann/json.hpp>

namespace gemmc::lint {

using Json = nlohmann::json;

constexpr int kFormatVersion = 1;

static Json toJson(const Remark &remark) {
  return {{"line", remark.line}, {"message", remark.message}, {"source", remark.source}};
}

static Json toJson(const LoopStep &step) {
  static constexpr const char *kinds[] = {"mmas", "wait", "overlapped_ffmas", "exposed_ffmas"};
  return {{"kind", kinds[static_cast<size_t>(step.kind)]},
          {"count", step.count},
          {"address", step.address}};
}

template <typename Item> static Json toJson(const std::vector<Item> &items);

static Json toJson(const Finding &finding) {
  Json json = toJson(finding.remark);
  json["severity"] = finding.severity == Severity::Error ? "error" : "warning";
  json["code"] = finding.code;
  json["function"] = finding.function;
  json["fix"] = finding.fix;
  json["notes"] = toJson(finding.notes);
  return json;
}

static Json toJson(const LoopReport &loop) {
  return {{"address", loop.address},
          {"depth", loop.depth},
          {"instructions", loop.instructions},
          {"mmas", loop.mmas},
          {"waits", loop.waits},
          {"ffmas", loop.ffmas},
          {"overlapped_ffmas", loop.overlappedFfmas},
          {"local_accesses", loop.localAccesses},
          {"staged_bytes", loop.stagedBytes},
          {"steps", toJson(loop.steps)}};
}

static Json toJson(const KernelReport &kernel) {
  return {{"name", kernel.name},
          {"registers", kernel.registers},
          {"setmaxnreg", kernel.registerLimits},
          {"stack_bytes", kernel.stackBytes},
          {"local_stores", kernel.localStores},
          {"local_loads", kernel.localLoads},
          {"loops", toJson(kernel.loops)},
          {"hints", kernel.hints}};
}

static Json toJson(const FileResult &result) {
  Json json = {{"path", result.path}, {"findings", toJson(result.findings)}};
  if (result.error)
    json["error"] = {{"line", result.error->line}, {"message", result.error->message}};
  if (result.report)
    json["report"] = {{"ptxas", result.report->ptxasVersion},
                      {"kernels", toJson(result.report->kernels)}};
  return json;
}

template <typename Item> static Json toJson(const std::vector<Item> &items) {
  Json array = Json::array();
  for (const Item &item : items)
    array.push_back(toJson(item));
  return array;
}

std::string renderJson(const std::vector<FileResult> &results) {
  Json document = {{"version", kFormatVersion}, {"files", toJson(results)}};
  // Paths need not be UTF-8.
  return document.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
}

} // namespace gemmc::lint
