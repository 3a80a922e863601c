// Holds the cost model against measured times, for `python -m gemmc.calibrate` and the tests.
//
// A request has `contests`, each the trials of one kernel at one point, and may set `fit`:
//   {"fit": true, "contests": [{"kernel": 0, "point": {"a.0": 16}, "trials": [
//       {"sizes": [16, 64, 128], "schedule": "#tile.schedule<...>", "microseconds": 10.9}]}]}
// A contest may name the `target` that it was timed on.
// Where a kernel has variants, they follow it in the input, and a trial says which it is.
// The answer has the `coefficients`, and for each trial its `estimates` in microseconds, which is
// null if the model finds that the trial cannot fit.

#include "gemmc/Driver/Choices.h"
#include "gemmc/Model/Fit.h"

#include "mlir/AsmParser/AsmParser.h"

using namespace gemmc;
using namespace gemmc::model;
namespace json = llvm::json;

namespace {
struct TrialText {
  std::vector<int64_t> sizes;
  std::string schedule;
  double microseconds;
  uint64_t variant = 0;
};

struct ContestText {
  uint64_t kernel;
  std::map<std::string, int64_t> point;
  std::vector<TrialText> trials;
  std::optional<std::string> target;
};

bool fromJSON(const json::Value &value, TrialText &trial, json::Path path) {
  json::ObjectMapper fields(value, path);
  return fields && fields.map("sizes", trial.sizes) && fields.map("schedule", trial.schedule) &&
         fields.map("microseconds", trial.microseconds) && trial.microseconds > 0 &&
         fields.mapOptional("variant", trial.variant);
}

bool fromJSON(const json::Value &value, ContestText &contest, json::Path path) {
  json::ObjectMapper fields(value, path);
  return fields && fields.map("kernel", contest.kernel) && fields.map("point", contest.point) &&
         fields.map("trials", contest.trials) && fields.map("target", contest.target);
}
} // namespace

static std::optional<Candidate> readCandidate(const TrialText &trial, const Workload &workload) {
  func::FuncOp kernel = workload.kernel;
  auto attribute =
      dyn_cast_or_null<tile::ScheduleAttr>(parseAttribute(trial.schedule, kernel.getContext()));
  if (!attribute || trial.sizes.size() > workload.sizes.size() ||
      llvm::any_of(trial.sizes, [](int64_t size) { return size <= 0; }))
    return std::nullopt;
  kernel->setAttr(tile::kChosenAttr, attribute);
  Candidate candidate{workload.getProbes(), tile::Schedule::of(kernel)};
  // The open sizes come first.
  llvm::copy(trial.sizes, candidate.sizes.begin());
  const tile::Schedule &schedule = candidate.schedule;
  bool isWhole = schedule.warpgroups && schedule.splitK && schedule.swap && schedule.ctasPerSm &&
                 schedule.cluster.size() == workload.axes.size();
  return isWhole ? std::optional(candidate) : std::nullopt;
}

FailureOr<json::Value> gemmc::estimateTrials(ArrayRef<ModuleOp> kernels, const TargetFlags &target,
                                             const json::Object &request) {
  std::vector<Workload> workloads;
  for (ModuleOp module : kernels) {
    FailureOr<Workload> workload = readWorkload(module, target);
    if (failed(workload))
      return failure();
    workloads.push_back(std::move(*workload));
  }
  auto complain = [&](const Twine &cause) {
    return workloads.front().kernel.emitError("cannot use these trials: ") << cause;
  };
  std::vector<ContestText> texts;
  json::Path::Root root("contests");
  if (!fromJSON(*request.get("contests"), texts, root))
    return complain(toString(root.getError()));

  const Gpu own = Gpu::of(workloads.front().kernel);
  // Beside each trial's text, whether the model has a place for it.
  std::vector<Contest> contests;
  std::vector<std::vector<bool>> fitting;
  for (ContestText &text : texts) {
    Contest &contest = contests.emplace_back();
    std::vector<bool> &fits = fitting.emplace_back();
    Gpu gpu = own;
    if (text.target && *text.target != own.target.name) {
      std::optional<Target> card = Target::find(*text.target);
      if (!card)
        return complain("`" + *text.target + "` is none of " + Target::listNames());
      gpu.target = *card;
      gpu.sms = card->sms;
    }
    DenseMap<uint64_t, Extents> extents;
    for (const TrialText &trial : text.trials) {
      uint64_t index = text.kernel + trial.variant;
      std::optional<Candidate> candidate =
          index < workloads.size() ? readCandidate(trial, workloads[index]) : std::nullopt;
      if (!candidate)
        return complain(trial.schedule + " and its sizes do not suit their kernel");
      const Workload &workload = workloads[index];
      if (!extents.contains(index))
        extents[index] = workload.evaluate(llvm::map_to_vector(
            workload.variables, [&](Variable size) { return text.point[size.getName()]; }));
      std::variant<Demand, Misfit> demand = Demand::of(workload, *candidate, gpu);
      fits.push_back(std::holds_alternative<Demand>(demand));
      if (fits.back())
        contest.push_back({candidate->schedule, std::get<Demand>(demand),
                           Launch::of(workload, *candidate, extents[index], gpu), gpu,
                           trial.microseconds * 1e3});
    }
  }

  Coefficients coefficients = Coefficients::from(*own.measurements);
  if (request.getBoolean("fit").value_or(false))
    coefficients = fit(contests, coefficients);
  json::Object named;
  for (auto [name, member] : Coefficients::getEntries())
    named[name] = coefficients.*member;
  json::Array estimates;
  for (auto [contest, fits] : llvm::zip_equal(contests, fitting)) {
    json::Array times;
    const Trial *trial = contest.data();
    for (bool hasPlace : fits) {
      times.push_back(nullptr);
      if (hasPlace)
        times.back() =
            estimate(trial->schedule, trial->demand, trial->launch, trial->gpu, coefficients)
                .nanoseconds /
            1e3;
      trial += hasPlace;
    }
    estimates.push_back(std::move(times));
  }
  return json::Value(
      json::Object{{"coefficients", std::move(named)}, {"estimates", std::move(estimates)}});
}
