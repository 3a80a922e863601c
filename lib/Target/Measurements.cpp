#include "gemmc/Target/Measurements.h"

#include "gemmc/Target/Target.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/JSON.h"

#include <cmath>

using namespace gemmc;
using llvm::StringRef;
namespace json = llvm::json;

static constexpr StringRef kConsumers[] = {"mma", "registers"};
static constexpr StringRef kTransfers[] = {"tma",      "multicast", "dsm",
                                           "cp_async", "staged",    "direct"};

static bool isTime(double nanoseconds) { return nanoseconds > 0 && nanoseconds < 1e9; }

static bool expect(bool holds, json::Path path, llvm::StringLiteral otherwise) {
  if (!holds)
    path.report(otherwise);
  return holds;
}

namespace gemmc {
// NOLINTNEXTLINE(misc-use-internal-linkage): LLVM finds it by the namespace of its argument.
bool fromJSON(const json::Value &value, Measurements::Curve &curve, json::Path path) {
  LoadKind &kind = curve.kind;
  auto areTimes = [&](const std::vector<double> &times, StringRef name) {
    return expect(times.size() == curve.bytes.size(), path.field(name),
                  "expected one time for each of `bytes`") &&
           expect(llvm::all_of(times, isTime), path.field(name),
                  "expected times above 0 and below a second");
  };
  json::ObjectMapper fields(value, path);
  return fields && fields.map("consumer", kind.consumer) && fields.map("transfer", kind.transfer) &&
         fields.map("vector", kind.vector) && fields.map("ctas", kind.ctas) &&
         fields.map("gathered", kind.gathered) && fields.map("bytes", curve.bytes) &&
         fields.map("latency_ns", curve.latency) && fields.map("interval_ns", curve.interval) &&
         expect(llvm::is_contained(kConsumers, kind.consumer), path.field("consumer"),
                "expected mma or registers") &&
         expect(llvm::is_contained(kTransfers, kind.transfer), path.field("transfer"),
                "expected tma, multicast, dsm, cp_async, staged or direct") &&
         expect(llvm::is_contained({1, 2, 4, 8, 16}, kind.vector), path.field("vector"),
                "expected 1, 2, 4, 8 or 16") &&
         expect(kind.ctas >= 1 && kind.ctas <= 8, path.field("ctas"), "expected 1 to 8") &&
         expect(curve.bytes.size() >= 2 && curve.bytes.front() > 0 &&
                    llvm::adjacent_find(curve.bytes, std::greater_equal()) == curve.bytes.end(),
                path.field("bytes"), "expected two or more sizes that rise from above 0") &&
         areTimes(curve.latency, "latency_ns") && areTimes(curve.interval, "interval_ns");
}
} // namespace gemmc

static llvm::Expected<json::Value> parseJson(StringRef text) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF") || text.contains('\0'))
    return llvm::createStringError("it is UTF-16 or binary; save it as UTF-8");
  text.consume_front("\xEF\xBB\xBF");
  // The parser recurses.
  constexpr int64_t maxDepth = 64;
  int64_t depth = 0;
  bool isQuoted = false;
  for (size_t place = 0; place < text.size(); place += text[place] == '\\' ? 2 : 1) {
    isQuoted ^= text[place] == '"';
    if (!isQuoted)
      depth += StringRef("[{").contains(text[place]) - StringRef("]}").contains(text[place]);
    if (depth > maxDepth)
      return llvm::createStringError("it is nested too deeply");
  }
  llvm::Expected<json::Value> value = json::parse(text);
  if (!value)
    return llvm::createStringError("it is not JSON: " + toString(value.takeError()));
  return value;
}

llvm::Expected<Measurements> Measurements::parse(StringRef text) {
  llvm::Expected<json::Value> value = parseJson(text);
  if (!value)
    return value.takeError();
  const json::Object *object = value->getAsObject();
  if (!object || object->getString("format") != "gemmc-target")
    return llvm::createStringError("its `format` is not \"gemmc-target\"");
  if (object->getInteger("version") != 1)
    return llvm::createStringError("its `version` is not 1, the only one that this gemmc reads");

  Measurements result;
  json::Path::Root root("target");
  json::ObjectMapper fields(*value, root);
  if (!fields.map("target", result.target) || !fields.map("card", result.card) ||
      !fields.map("tma_box_ns", result.tmaBox) || !fields.map("curves", result.curves) ||
      !fields.mapOptional("model", result.model))
    return root.getError();
  for (const auto &[name, coefficient] : result.model)
    if (!isTime(coefficient))
      return llvm::createStringError("its `model` needs a `" + name + "` above 0 and below 1e9");
  if (!Target::find(result.target))
    return llvm::createStringError("its `target` is none of " + Target::listNames());
  auto isControl = [](unsigned char byte) { return byte < ' '; };
  if (result.card.empty() || llvm::any_of(result.card, isControl))
    return llvm::createStringError("its `card` must be one line of plain text");
  if (!isTime(result.tmaBox))
    return llvm::createStringError("its `tma_box_ns` must be above 0 and below a second");
  for (auto [index, curve] : llvm::enumerate(result.curves)) {
    auto isSame = [&](const Curve &other) { return other.kind == curve.kind; };
    if (&*llvm::find_if(result.curves, isSame) != &curve)
      return llvm::createStringError("curves[" + llvm::Twine(index) + "] repeats an earlier kind");
  }
  for (StringRef consumer : kConsumers)
    for (StringRef transfer : kTransfers)
      if (llvm::none_of(result.curves, [&](const Curve &curve) {
            return curve.kind.consumer == consumer && curve.kind.transfer == transfer;
          }))
        return llvm::createStringError("it has no curve for " + transfer + " to " + consumer);
  return result;
}

const Measurements &Measurements::getBuiltIn() {
  static const Measurements builtIn = llvm::cantFail(parse(
#include "measurements.json.inc"
      ));
  return builtIn;
}

/// Level before the first point, straight between points, and in proportion after the last.
static double interpolate(llvm::ArrayRef<int64_t> sizes, llvm::ArrayRef<double> times,
                          double bytes) {
  for (size_t point = 1; point < sizes.size(); ++point)
    if (double low = sizes[point - 1], high = sizes[point]; bytes <= high)
      return std::lerp(times[point - 1], times[point], std::max(bytes - low, 0.0) / (high - low));
  return times.back() * bytes / double(sizes.back());
}

LoadCost Measurements::estimate(const LoadKind &kind, int64_t bytes) const {
  auto distance = [&](const Curve &curve) {
    auto apart = [](int64_t a, int64_t b) { return std::abs(std::log2(double(a) / double(b))); };
    return std::tuple(curve.kind.consumer != kind.consumer || curve.kind.transfer != kind.transfer,
                      curve.kind.gathered != kind.gathered, apart(curve.kind.vector, kind.vector),
                      apart(curve.kind.ctas, kind.ctas));
  };
  const Curve &curve = *llvm::min_element(
      curves, [&](const Curve &a, const Curve &b) { return distance(a) < distance(b); });
  // Threads pay for each vector, whatever its length.
  double scaled = double(bytes) * double(curve.kind.vector) / double(kind.vector);
  return {interpolate(curve.bytes, curve.latency, scaled),
          interpolate(curve.bytes, curve.interval, scaled)};
}
