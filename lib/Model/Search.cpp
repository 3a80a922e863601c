// Every combination of sizes, warpgroups, swap, cluster, split and CTAs for each SM is measured
// once. At a given point these are ranked, and only the best few have their lesser fields settled,
// one field at a time.

#include "gemmc/Model/Search.h"

#include "Domains.h"

#include "llvm/ADT/StringExtras.h"

#include <cmath>

using namespace gemmc;
using namespace gemmc::model;

/// How many of the best are refined, beyond those asked for.
static constexpr size_t kRunnersUp = 10;
/// The part of the memory's peak rate that a kernel can reach.
static constexpr double kReachedRate = 0.92;

Search::Search(ArrayRef<Workload> variants, SearchOptions given)
    : variants(variants), options(std::move(given)), gpu(Gpu::of(variants.front().kernel)),
      coefficients(Coefficients::from(*gpu.measurements)) {
  gpu.sms = std::min(gpu.sms, options.sms.value_or(gpu.sms));
  // The target's rate was measured, so it stands unless this is clearly another card, or a part.
  if (double best = kReachedRate * double(options.peakBytesPerNs.value_or(0));
      best > 0 && std::abs(best / gpu.target.bytesPerNs - 1) > 0.08)
    gpu.target.bytesPerNs = best;
  gpu.target.l2Bytes = std::min(gpu.target.l2Bytes, options.l2Bytes.value_or(gpu.target.l2Bytes));
  for (auto [index, variant] : llvm::enumerate(variants)) {
    for (const Variable &variable : variant.variables)
      if (!llvm::is_contained(variables, variable.getName()))
        variables.push_back(variable.getName());
    enumerate(index, /*modest=*/false);
  }
  // A shallower step rounds differently, so it may serve every call or none.
  if (!options.batchInvariant || choices.empty())
    for (size_t index = 0; index < variants.size(); ++index)
      enumerate(index, /*modest=*/true);
  // The author must not be warned of a slow path that is the search's own doing.
  auto isSlow = [](const Choice &choice) { return choice.demand.isTooNarrowForTma; };
  if (!llvm::all_of(choices, isSlow))
    llvm::erase_if(choices, isSlow);
}

void Search::enumerate(size_t variant, bool modest) {
  SmallVector<Domain> domains = getDomains(variants[variant], options, modest);
  if (llvm::any_of(domains, [](const Domain &domain) { return domain.empty(); }))
    return;
  SmallVector<Domain> usual = getDomains(variants[variant], options, /*modest=*/false);
  SmallVector<size_t> places(domains.size());
  for (bool more = true; more;) {
    Sizes sizes;
    bool isNew = !modest;
    for (auto [domain, place, others] : llvm::zip_equal(domains, places, usual)) {
      sizes.push_back(domain[place]);
      isNew |= !llvm::is_contained(others, domain[place]);
    }
    auto matches = [&](const std::pair<size_t, Sizes> &refused) {
      return refused.first == variant &&
             llvm::all_of(llvm::zip(refused.second, sizes), [](auto pair) {
               return std::get<0>(pair) == 0 || std::get<0>(pair) == std::get<1>(pair);
             });
    };
    if (isNew && llvm::none_of(options.refused, matches))
      addSchedules(variant, sizes, modest);
    // Counts like an odometer.
    more = llvm::any_of(llvm::seq(domains.size()), [&](size_t digit) {
      places[digit] = (places[digit] + 1) % domains[digit].size();
      return places[digit] != 0;
    });
  }
}

/// `values`, unless the author asked for one.
template <typename T>
static SmallVector<T, 8> unlessRequested(std::optional<T> request, SmallVector<T, 8> values) {
  return request ? SmallVector<T, 8>{*request} : values;
}

/// A cluster pays along an axis on which the items share an operand, as it is then multicast.
static SmallVector<SmallVector<int64_t>> listClusters(const Workload &workload, bool modest) {
  if (!workload.schedule.cluster.empty())
    return {workload.schedule.cluster};
  SmallVector<SmallVector<int64_t>> clusters{SmallVector<int64_t>(workload.axes.size(), 1)};
  unsigned shared = 0;
  for (const Body &body : workload.bodies)
    for (const Access &access : body.accesses)
      shared |= access.feedsMma && access.isAligned && !access.isGather ? ~access.axes : 0;
  for (size_t axis = 0; axis < std::min<size_t>(workload.axes.size(), 32) && !modest; ++axis)
    if (shared >> axis & 1 && getConstantIntValue(workload.axes[axis].length.elements) != 1)
      clusters.emplace_back(SmallVector<int64_t>(clusters.front()))[axis] = 2;
  return clusters;
}

/// Swapping pays where the left side is too short for wgmma's 64 rows, or where the right side has
/// the finer scales. Each warpgroup needs 64 rows of its own, unless there are only 64.
static bool suitsDots(const Workload &workload, const Sizes &sizes, bool swap, int64_t warpgroups) {
  for (const Body &body : workload.bodies)
    for (const Dot &dot : body.dots) {
      int64_t rows = dot.sides[swap].at(sizes), columns = dot.sides[!swap].at(sizes);
      // Planning puts a converted operand on wgmma's rows wherever it can.
      auto isPreferred = [&](bool side) {
        return dot.origins[side] == Origin::Converted && dot.origins[!side] == Origin::Stored &&
               dot.sides[side].at(sizes) % 64 == 0;
      };
      if (!workload.schedule.swap && isPreferred(!swap))
        return false;
      rows *= dot.countKGroups(sizes, swap, warpgroups);
      bool isCostly = dot.isScaled && dot.scaleRows[0] == 1 && dot.scaleRows[1] != 1;
      if (swap && !workload.schedule.swap && !isPreferred(swap) &&
          columns > (isCostly ? 64 : 128) && columns % 64 == 0)
        return false;
      // A narrow dot may be shared out too, if the one that it feeds needs the registers.
      bool feedsWideDot = llvm::any_of(body.dots, [&](const Dot &other) {
        return other.origins[swap] == Origin::Computed && other.sides[!swap].at(sizes) > 256;
      });
      if (!workload.schedule.warpgroups && rows / 64 % warpgroups != 0 &&
          (warpgroups != 2 || (columns < 128 && !feedsWideDot)))
        return false;
    }
  return true;
}

/// Like a split of K, this changes the order of a sum, and suits only short tiles.
static bool sharesOutK(const Workload &workload, const Sizes &sizes, bool swap,
                       int64_t warpgroups) {
  return llvm::any_of(workload.bodies, [&](const Body &body) {
    return llvm::any_of(
        body.dots, [&](const Dot &dot) { return dot.countKGroups(sizes, swap, warpgroups) > 1; });
  });
}

void Search::addSchedules(size_t variant, const Sizes &sizes, bool modest) {
  const Workload &workload = variants[variant];
  const tile::Schedule &asked = workload.schedule;
  bool hasDots = workload.hasDots();
  bool maySplit = !options.batchInvariant && !modest && asked.splitConsumers != true &&
                  llvm::any_of(workload.bodies, [](const Body &b) { return b.offersSplit; });
  using Counts = SmallVector<int64_t, 8>;
  Counts splits = unlessRequested(asked.splitK, maySplit ? Counts{1, 2, 3, 4, 6, 8} : Counts{1});
  Counts crowds = unlessRequested(asked.ctasPerSm,
                                  hasDots ? Counts{1, 2, 3} : Counts{1, 2, 3, 4, 6, 8, 12, 16});
  Counts groups = unlessRequested(asked.warpgroups, hasDots ? Counts{1, 2, 3} : Counts{1, 2, 4});
  // Converting an operand keeps threads busy, so more of them pay.
  for (const Body &body : workload.bodies)
    for (const Dot &dot : body.dots)
      if (!asked.warpgroups && llvm::is_contained(dot.origins, Origin::Converted))
        groups = {1, 2, 3, 4};

  Candidate candidate{sizes, asked};
  tile::Schedule &schedule = candidate.schedule;
  if (!asked.lateScales && workload.hasLateScales)
    schedule.lateScales = true;
  if (!asked.shiftEdges && hasDots &&
      llvm::any_of(workload.axes, [](const Axis &axis) { return axis.shift.has_value(); }))
    schedule.shiftEdges = true;
  SmallVector<SmallVector<int64_t>> clusters = listClusters(workload, modest);
  // What does not fit alone on an SM, with no split, fits no better with either.
  auto addCrowds = [&] {
    for (int64_t ctas : crowds)
      if (schedule.ctasPerSm = ctas; !add(variant, candidate))
        return ctas != crowds.front();
    return true;
  };
  for (bool swap : unlessRequested<bool>(asked.swap, {false, true}))
    for (int64_t warpgroups : groups) {
      if (hasDots ? !suitsDots(workload, sizes, swap, warpgroups) : swap && !asked.swap)
        continue;
      if (options.batchInvariant && !asked.warpgroups &&
          sharesOutK(workload, sizes, swap, warpgroups))
        continue;
      schedule.swap = swap;
      schedule.warpgroups = warpgroups;
      for (const SmallVector<int64_t> &cluster : clusters)
        for (int64_t splitK : splits) {
          schedule.cluster = cluster;
          schedule.splitK = splitK;
          bool isLarge = splitK != splits.front() && cluster != clusters.front() && splitK > 2;
          if (isLarge || schedule.getClusterSize() > 8 || !addCrowds())
            break;
          if (hasDots && !asked.splitTail && !asked.splitK && (splitK == 2 || splitK == 4)) {
            Candidate tail = candidate;
            tail.schedule.splitTail = true;
            tail.schedule.ctasPerSm = crowds.front();
            add(variant, tail);
          }
        }
    }
}

bool Search::add(size_t variant, const Candidate &candidate) {
  ++tried;
  std::variant<Demand, Misfit> result = Demand::of(variants[variant], candidate, gpu);
  if (auto *demand = std::get_if<Demand>(&result)) {
    // Whether TMA or threads should take short rows depends on the call, so both are candidates.
    MLIRContext *context = variants[variant].kernel->getContext();
    NamedAttrList byTma;
    for (int view : demand->shortRowViews)
      byTma.set(variants[variant].views[view].name, StringAttr::get(context, "tma"));
    choices.push_back({variant, candidate, std::move(*demand)});
    if (!byTma.empty() && !candidate.schedule.transfers) {
      Candidate other = candidate;
      other.schedule.transfers = byTma.getDictionary(context);
      add(variant, other);
    }
    return true;
  }
  // Shared memory is checked last, so a candidate that lacks only that came nearest.
  auto getExcess = [](const Misfit &misfit) {
    return std::pair(misfit.kind != Misfit::Kind::SharedMemory,
                     misfit.available > 0 ? double(misfit.needed) / double(misfit.available)
                                          : INFINITY);
  };
  if (const Misfit &misfit = std::get<Misfit>(result);
      choices.empty() && getExcess(misfit) < getExcess(nearest.second))
    nearest = {describeSizes(variants[variant], candidate.sizes), misfit};
  return false;
}

std::string model::describeSizes(const Workload &workload, const Sizes &sizes) {
  SmallVector<std::string> parts;
  for (auto [size, value] : llvm::zip_equal(workload.sizes, sizes))
    parts.push_back(
        llvm::formatv("{0} for {1}{2}", value, size.label, size.isOpen ? "" : " (as written)"));
  return parts.empty() ? "no blocks" : "blocks of " + llvm::join(parts, ", ");
}

std::string Search::describeMisfit() const {
  SmallVector<std::string> ranges;
  const Workload &workload = variants.front();
  SmallVector<Domain> usual = getDomains(workload, options, /*modest=*/false);
  for (auto [size, values, more] :
       llvm::zip_equal(workload.sizes, usual, getDomains(workload, options, /*modest=*/true))) {
    llvm::append_range(values, more);
    llvm::sort(values);
    values.erase(llvm::unique(values), values.end());
    ranges.push_back(llvm::formatv("{0} from [{1}]", size.label, llvm::iterator_range(values)));
  }
  auto [sizes, misfit] = nearest;
  std::string text = "no sizes fit. The compiler tried " +
                     (ranges.empty() ? "the stated ones" : llvm::join(ranges, "; "));
  if (misfit.kind == Misfit::Kind::Shape)
    return text + ". wgmma can cover the dots with none of them: each needs a multiple of 64 on "
                  "one side and of 8 on the other, and a depth that is a multiple of 32 bytes";
  StringRef what = misfit.kind == Misfit::Kind::Registers ? "registers in each thread"
                   : misfit.kind == Misfit::Kind::Cluster ? "SMs for a cluster"
                                                          : "bytes of shared memory";
  text += llvm::formatv(". The nearest, {0}, needs {1} {2}, and there are {3}", sizes,
                        misfit.needed, what, misfit.available);
  if (misfit.kind != Misfit::Kind::Cluster)
    text += ". If a tile spans the whole of a long dimension, walk that with `steps`";
  return text;
}

Extents Search::evaluate(size_t variant, const Point &point) const {
  Point own;
  for (const Variable &variable : variants[variant].variables)
    own.push_back(point[llvm::find(variables, variable.getName()) - variables.begin()]);
  return variants[variant].evaluate(own);
}

SmallVector<Extents> Search::evaluate(const Point &point) const {
  return llvm::map_to_vector(llvm::seq(variants.size()),
                             [&](size_t variant) { return evaluate(variant, point); });
}

Estimate Search::estimate(const Choice &choice, const Extents &extents) const {
  Launch launch = Launch::of(variants[choice.variant], choice.candidate, extents, gpu);
  return model::estimate(choice.candidate.schedule, choice.demand, launch, gpu, coefficients);
}

/// Rules out what is surely slow at this point, without the cost of an estimate.
static bool suits(const Workload &workload, const Choice &choice, const Extents &extents,
                  const Gpu &gpu) {
  const auto &[sizes, schedule] = choice.candidate;
  const tile::Schedule &asked = workload.schedule;
  auto ctas = double(*schedule.splitK);
  for (auto [axis, length, along] :
       llvm::zip_equal(workload.axes, extents.axes, schedule.cluster)) {
    double size = axis.length.size == kNone ? 1 : double(sizes[axis.length.size]);
    // One taller tile is better than a cluster of very short ones.
    bool isShort =
        axis.length.size != kNone && workload.sizes[axis.length.size].isOpen && size < 32;
    if (asked.cluster.empty() && along > 1 && (length <= size || isShort))
      return false;
    ctas *= std::ceil(length / size / double(along)) * double(along);
  }
  auto sms = double(gpu.sms), crowd = double(*schedule.ctasPerSm);
  // With room to spare, some SMs would take two CTAs while others took none.
  if (!asked.ctasPerSm && workload.hasDots() && crowd > 1 && ctas <= (crowd - 1) * sms)
    return false;
  if (!asked.splitTail && schedule.splitTail)
    return ctas / double(*schedule.splitK) > crowd * sms;
  // A split pays only where SMs would be idle.
  return asked.splitK || asked.splitTail == true || *schedule.splitK == 1 || ctas <= crowd * sms;
}

std::vector<std::pair<double, const Choice *>>
Search::rankRoughly(ArrayRef<Extents> extents) const {
  std::vector<std::pair<double, const Choice *>> ranked;
  for (const Choice &choice : choices)
    if (suits(variants[choice.variant], choice, extents[choice.variant], gpu))
      ranked.emplace_back(estimate(choice, extents[choice.variant]).nanoseconds, &choice);
  llvm::sort(ranked);
  return ranked;
}

std::vector<Choice> Search::rank(const Point &point, size_t count) const {
  SmallVector<Extents> extents = evaluate(point);
  std::vector<Choice> best;
  for (auto [time, choice] : rankRoughly(extents))
    if (best.size() < count + kRunnersUp)
      best.push_back(refine(*choice, extents[choice->variant]));
  llvm::stable_sort(best, [](const Choice &a, const Choice &b) {
    return a.estimate.nanoseconds < b.estimate.nanoseconds;
  });
  best.resize(std::min(count, best.size()));
  return best;
}

std::vector<Choice> Search::listFallbacks(const Choice &choice, const Point &point) const {
  SmallVector<Extents> extents = evaluate(point);
  std::vector<Choice> fallbacks;
  auto getNeed = [](const Demand &demand) {
    return double(demand.sumRegisters + 8) * double(demand.sharedMemory + 4096);
  };
  // The first steps are small, as the model seldom misses by much.
  double need = getNeed(choice.demand), step = 0.95;
  for (auto [time, other] : rankRoughly(extents)) {
    if (getNeed(other->demand) > need * step ||
        other->demand.sumRegisters > choice.demand.sumRegisters)
      continue;
    fallbacks.push_back(refine(*other, extents[other->variant]));
    need = getNeed(other->demand);
    step = std::max(step - 0.15, 0.5);
  }
  return fallbacks;
}
