#include "gemmc/Driver/Choices.h"

#include "Pipeline.h"

#include "gemmc/Passes.h"

#include "mlir/Pass/PassManager.h"
#include "llvm/ADT/StringExtras.h"

using namespace gemmc;
using namespace gemmc::model;
namespace json = llvm::json;

static int64_t countChangingScales(func::FuncOp kernel) {
  int64_t count = 0;
  kernel.walk([&](tile::ScaledDotOp dot) {
    count += !dot.getFastAccum() && !(matchPattern(dot.getLhsScale(), m_OneFloat()) &&
                                      matchPattern(dot.getRhsScale(), m_OneFloat()));
  });
  return count;
}

FailureOr<Workload> gemmc::readWorkload(ModuleOp module, const TargetFlags &target) {
  if (!llvm::hasSingleElement(module.getOps()) || module.getOps<func::FuncOp>().empty())
    return module.emitError("the input must hold one kernel, a func.func, and nothing else");
  func::FuncOp kernel = *module.getOps<func::FuncOp>().begin();
  tile::Schedule late;
  late.lateScales = true;
  late.attachTo(kernel);
  int64_t scaled = countChangingScales(kernel);
  // Compiling the chosen sizes will give the same warnings, with the right sizes in them.
  ScopedDiagnosticHandler quiet(module.getContext(), [](Diagnostic &diagnostic) {
    return success(diagnostic.getSeverity() == DiagnosticSeverity::Warning);
  });
  PassManager passes(module.getContext());
  passes.enableVerifier(false);
  passes.addPass(createSetTarget(target));
  passes.addNestedPass<func::FuncOp>(createMergeDuplicates());
  passes.addNestedPass<func::FuncOp>(createCheckKernel());
  passes.addNestedPass<func::FuncOp>(createHoistScales());
  passes.addNestedPass<func::FuncOp>(createPadTiles());
  if (failed(passes.run(module)))
    return failure();
  tile::Schedule().attachTo(kernel);
  FailureOr<Workload> workload = Workload::read(kernel);
  if (succeeded(workload))
    workload->hasLateScales = countChangingScales(kernel) < scaled;
  return workload;
}

/// The fields that the search sets, as Python's Schedule names them.
static json::Object spellChosen(const tile::Schedule &schedule, const tile::Schedule &requested) {
  json::Object fields;
  auto add = [&](StringRef name, auto field) {
    if (schedule.*field && !(requested.*field))
      fields[name] = *(schedule.*field);
  };
  add("warpgroups", &tile::Schedule::warpgroups);
  add("split_k", &tile::Schedule::splitK);
  add("split_tail", &tile::Schedule::splitTail);
  add("swap", &tile::Schedule::swap);
  add("piece", &tile::Schedule::piece);
  add("in_flight", &tile::Schedule::inFlight);
  add("unroll", &tile::Schedule::unroll);
  add("band", &tile::Schedule::band);
  add("overlap_epilogue", &tile::Schedule::overlapEpilogue);
  add("ctas_per_sm", &tile::Schedule::ctasPerSm);
  add("prefetch", &tile::Schedule::prefetch);
  add("shift_edges", &tile::Schedule::shiftEdges);
  add("late_scales", &tile::Schedule::lateScales);
  if (requested.cluster.empty())
    fields["cluster"] = json::Array(schedule.cluster);
  auto addByView = [&](StringRef name, DictionaryAttr tile::Schedule::*field) {
    if (!(schedule.*field) || requested.*field)
      return;
    json::Object views;
    for (NamedAttribute view : schedule.*field)
      views[view.getName().str()] = cast<StringAttr>(view.getValue()).str();
    fields[name] = std::move(views);
  };
  addByView("transfers", &tile::Schedule::transfers);
  addByView("eviction", &tile::Schedule::eviction);
  return fields;
}

static json::Object spell(const Choice &choice, const Workload &workload) {
  json::Array sizes;
  for (auto [size, value] : llvm::zip_equal(workload.sizes, choice.candidate.sizes))
    if (size.isOpen)
      sizes.push_back(value);
  return json::Object{{"variant", choice.variant},
                      {"sizes", std::move(sizes)},
                      {"schedule", spellChosen(choice.candidate.schedule, workload.schedule)},
                      {"microseconds", choice.estimate.nanoseconds / 1e3}};
}

/// The sizes, and the fields of the schedule that matter most.
static std::string describe(const Choice &choice, const Search &search) {
  const auto &[sizes, schedule] = choice.candidate;
  const Workload &workload = search.getVariants()[choice.variant];
  std::string text = describeSizes(workload, sizes);
  if (!workload.constants.empty())
    text += ", " + workload.constants;
  text += llvm::formatv(", warpgroups = {0}", *schedule.warpgroups);
  if (*schedule.swap)
    text += ", swap = true";
  if (schedule.getClusterSize() > *schedule.splitK)
    text += llvm::formatv(", cluster = [{0}]", llvm::iterator_range(schedule.cluster));
  if (*schedule.splitK > 1)
    text += llvm::formatv(", split_k = {0}", *schedule.splitK);
  if (schedule.splitTail == true)
    text += ", split_tail = true";
  if (*schedule.ctasPerSm > 1)
    text += llvm::formatv(", ctas_per_sm = {0}", *schedule.ctasPerSm);
  return text;
}

static std::string describe(Estimate estimate, const Search &search, const Point &point) {
  SmallVector<std::string> values;
  for (auto [name, value] : llvm::zip_equal(search.getVariables(), point))
    values.push_back(llvm::formatv("{0} = {1}", name, value));
  return llvm::formatv("the estimate is {0:f1} us{1}{2}, bound by {3}", estimate.nanoseconds / 1e3,
                       values.empty() ? "" : " at ", llvm::join(values, ", "), estimate.bound);
}

static std::string explainChoice(const Choice &choice, const Search &search, const Point &point) {
  Location loc = func::FuncOp(search.getVariants().front().kernel).getLoc();
  Estimate own = search.estimate(choice, search.evaluate(choice.variant, point));
  std::string chosen = describe(choice, search);
  std::string text = formatChoice(loc, "the cost model chose " + chosen) +
                     formatChoice(loc, describe(own, search, point));
  const Gpu &gpu = search.getGpu();
  Launch launch = Launch::of(search.getVariants()[choice.variant], choice.candidate,
                             search.evaluate(choice.variant, point), gpu);
  // A short kernel gains nothing from more SMs.
  constexpr double notableNs = 20000;
  std::string advice;
  if (llvm::any_of(search.getVariants().front().sizes, [](auto &size) { return size.isOpen; }) &&
      2 * launch.items < double(gpu.sms) && own.nanoseconds > notableNs)
    advice = formatChoice(
        loc,
        llvm::formatv("most of the GPU is idle: {0:f0} of {1} SMs have work. To use more, make "
                      "a long inner loop an axis of `work`, and combine its parts in a later stage",
                      launch.items, gpu.sms)
            .str());
  for (const Choice &other : search.rank(point, 2)) {
    if (describe(other, search) == chosen)
      continue;
    bool isFaster = other.estimate.nanoseconds < own.nanoseconds;
    return text +
           formatChoice(loc, llvm::formatv("the runner-up is {0}: {1:f1} us, bound by {2}{3}",
                                           describe(other, search),
                                           other.estimate.nanoseconds / 1e3, other.estimate.bound,
                                           isFaster ? "; that gains too little for a kernel "
                                                      "of its own"
                                                    : "")
                                 .str()) +
           advice;
  }
  return text + advice;
}

static LogicalResult checkFits(const Search &search) {
  if (search.hasChoices())
    return success();
  const Misfit &misfit = search.getNearestMisfit();
  constexpr Refusal::Kind kinds[] = {Refusal::Tiling, Refusal::Registers, Refusal::SharedMemory,
                                     Refusal::Cluster};
  return refuse(search.getVariants().front().kernel,
                {kinds[size_t(misfit.kind)], misfit.needed, misfit.available})
         << search.describeMisfit();
}

static FailureOr<Point> getPoint(const Search &search, const ChoiceOptions &options) {
  Point point;
  for (const std::string &name : search.getVariables()) {
    auto found = options.expected.find(name);
    if (found == options.expected.end())
      return func::FuncOp(search.getVariants().front().kernel)
                 .emitError("--expect needs a value for ")
             << "each of " << llvm::join(search.getVariables(), ", ");
    point.push_back(found->second);
  }
  return point;
}

static json::Object spell(const ShortList &list, const Search &search) {
  json::Array variables, choices;
  for (auto [name, limits] : llvm::zip_equal(search.getVariables(), list.limits))
    variables.push_back(json::Object{{"name", name}, {"limits", json::Array(limits)}});
  for (const ShortList::Entry &entry : list.entries) {
    json::Object choice = spell(entry.choice, search.getVariants()[entry.choice.variant]);
    choice["made_for"] = json::Array(entry.madeFor);
    choices.push_back(std::move(choice));
  }
  return json::Object{{"variables", std::move(variables)},
                      {"choices", std::move(choices)},
                      {"table", json::Array(list.table)}};
}

// A request has these fields, none of which is stable:
//   refused    rows of a variant and then its sizes, as SearchOptions has them
//   constants  for each variant, how to spell its constants
//   ask        "list" by default; or, for the expected sizes,
//              "explanation", "advice", "fallbacks", or "ranking" with a `count`
FailureOr<json::Value> gemmc::listChoices(ArrayRef<ModuleOp> modules, ChoiceOptions options,
                                          const json::Object &request) {
  StringRef ask = request.getString("ask").value_or("list");
  if (ask == "advice")
    return json::Value(adviseOnSizes(modules.front(), options));
  std::vector<std::vector<int64_t>> refused;
  json::Path::Root root;
  if (const json::Value *rows = request.get("refused"); rows && fromJSON(*rows, refused, root))
    for (ArrayRef<int64_t> row : refused)
      if (!row.empty())
        options.search.refused.emplace_back(row.front(), Sizes(row.drop_front()));
  std::vector<Workload> variants;
  for (ModuleOp module : modules) {
    FailureOr<Workload> workload = readWorkload(module, options.target);
    if (failed(workload))
      return failure();
    variants.push_back(std::move(*workload));
  }
  std::vector<std::string> constants;
  if (const json::Value *names = request.get("constants");
      names && fromJSON(*names, constants, root))
    for (auto [variant, spelling] : llvm::zip(variants, constants))
      variant.constants = spelling;
  Search search(variants, options.search);
  if (failed(checkFits(search)))
    return failure();
  if (ask == "list")
    return json::Value(spell(search.makeShortList(), search));

  FailureOr<Point> point = getPoint(search, options);
  if (failed(point))
    return failure();
  std::vector<Choice> choices;
  if (ask == "ranking") {
    choices =
        search.rank(*point, std::clamp<int64_t>(request.getInteger("count").value_or(1), 1, 4096));
  } else {
    ShortList::Entry entry = search.makeShortList().lookUp(*point);
    if (ask == "explanation")
      return json::Value(explainChoice(entry.choice, search, *point));
    choices = search.listFallbacks(entry.choice, entry.madeFor);
  }
  json::Array spelled;
  for (const Choice &choice : choices)
    spelled.push_back(spell(choice, variants[choice.variant]));
  return json::Value(std::move(spelled));
}

/// Names better sizes, if those of `own` leave most of the GPU idle.
static std::string adviseOnIdleness(const Choice &own, Workload workload,
                                    const ChoiceOptions &options, const Point &point) {
  Gpu gpu = Gpu::of(workload.kernel);
  gpu.sms = std::min(gpu.sms, options.search.sms.value_or(gpu.sms));
  Launch launch = Launch::of(workload, own.candidate, workload.evaluate(point), gpu);
  double busy = std::min(launch.items, double(gpu.sms));
  if (busy * launch.filled >= 0.5 * double(gpu.sms))
    return "";
  // A schedule that was written for the stated sizes would rule out most others.
  workload.schedule = {};
  for (BlockSize &size : workload.sizes)
    size.isOpen = true;
  Search search(workload, options.search);
  std::vector<Choice> best = search.rank(point, 1);
  if (best.empty() || best[0].estimate.nanoseconds * 1.1 > own.estimate.nanoseconds)
    return "";
  return formatChoice(
      workload.kernel.getLoc(),
      llvm::formatv("these sizes leave most of the GPU idle: {0:f0} of {1} SMs have work, and "
                    "{2:f0}% of each tile is padding. With {3}, the estimate is {4:f1} us; leave "
                    "the sizes open to get that",
                    busy, gpu.sms, 100 * (1 - launch.filled), describe(best[0], search),
                    best[0].estimate.nanoseconds / 1e3)
          .str());
}

FailureOr<std::string> gemmc::chooseSchedule(ModuleOp module, const ChoiceOptions &options) {
  OwningOpRef<ModuleOp> copy = module.clone();
  FailureOr<Workload> workload = readWorkload(*copy, options.target);
  if (failed(workload))
    return failure();
  // Only tracing can give the tiles other sizes.
  for (BlockSize &size : workload->sizes)
    size.isOpen = false;
  Search search(*workload, options.search);
  FailureOr<Point> point = getPoint(search, options);
  if (failed(point) || failed(checkFits(search)))
    return failure();
  Choice best = search.rank(*point, 1).front();
  best.candidate.schedule.attachTo(&module.getBody()->front());
  return explainChoice(best, search, *point) + adviseOnIdleness(best, *workload, options, *point);
}

std::string gemmc::adviseOnSizes(ModuleOp module, const ChoiceOptions &options) {
  // Advice is an extra, and compiling reports whatever is wrong.
  ScopedDiagnosticHandler quiet(module.getContext(), [](Diagnostic &) { return success(); });
  OwningOpRef<ModuleOp> copy = module.clone(), resolved = module.clone();
  FailureOr<Workload> workload = readWorkload(*copy, options.target);
  PassManager passes(module.getContext());
  passes.addPass(createSetTarget(options.target));
  passes.addNestedPass<func::FuncOp>(createResolveSchedule());
  if (failed(workload) || failed(passes.run(*resolved)))
    return "";
  Search search(*workload, options.search);
  FailureOr<Point> point = getPoint(search, options);
  Choice own{0, {workload->getProbes(), tile::Schedule::of(&resolved->getBody()->front())}};
  own.candidate.schedule.swap = own.candidate.schedule.swap.value_or(false);
  std::variant<Demand, Misfit> demand = Demand::of(*workload, own.candidate, search.getGpu());
  if (failed(point) || !std::holds_alternative<Demand>(demand))
    return "";
  own.demand = std::get<Demand>(demand);
  own.estimate = search.estimate(own, search.evaluate(0, *point));
  return formatChoice(workload->kernel.getLoc(), describe(own.estimate, search, *point)) +
         adviseOnIdleness(own, *workload, options, *point);
}
