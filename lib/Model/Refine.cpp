// Settles the lesser fields of a schedule, one at a time. A field stays unset, and so is left to
// the pass that owns it, unless a value for it lowers the estimate.

#include "gemmc/Model/Search.h"

using namespace gemmc;
using namespace gemmc::model;
using tile::Schedule;

/// ptxas takes seconds over a loop with more than this, and tens of seconds over twice as much.
static constexpr double kMostUnrolledGroups = 16, kMostUnrolledPromotions = 1024;
/// A loop must be this long for more unrolling to leave few iterations over.
static constexpr double kLongLoop = 12;
/// In registers of each thread.
static constexpr int64_t kLargeSums = 96;

/// How far the innermost loops can be unrolled.
static int64_t getMostUnroll(const Demand &demand) {
  double most = 8;
  for (const Demand::Iteration &body : llvm::drop_begin(demand.bodies)) {
    // Each copy of an exchange would take a buffer of its own.
    most =
        std::min({body.exchanges > 0 || body.isChain ? 1 : most, kMostUnrolledGroups / body.groups,
                  kMostUnrolledPromotions / (body.promotions + 3 * body.columnScales)});
  }
  return int64_t(llvm::bit_floor(uint64_t(most)));
}

Choice Search::refine(Choice choice, const Extents &extents) const {
  const Workload &workload = variants[choice.variant];
  const Schedule &asked = workload.schedule;
  // A band of 1 needs no division when the kernel starts, so it wins a tie.
  choice.candidate.schedule.band = asked.band.value_or(1);
  choice.estimate = estimate(choice, extents);
  auto tryWith = [&](function_ref<void(Schedule &)> change) {
    Choice other{choice.variant, choice.candidate};
    change(other.candidate.schedule);
    std::variant<Demand, Misfit> demand = Demand::of(workload, other.candidate, gpu);
    if (!std::holds_alternative<Demand>(demand))
      return;
    other.demand = std::get<Demand>(std::move(demand));
    other.estimate = estimate(other, extents);
    if (other.estimate.nanoseconds < choice.estimate.nanoseconds * 0.9999)
      choice = std::move(other);
  };
  auto consider = [&](auto field, auto value) {
    if (!(asked.*field))
      tryWith([&](Schedule &schedule) { schedule.*field = value; });
  };
  // A band keeps operands in L2 from one wave to the next.
  if (Launch first = Launch::of(workload, choice.candidate, extents, gpu); first.items > first.sms)
    for (int64_t band : {4, 8, 16})
      consider(&Schedule::band, band);
  if (!workload.hasDots())
    return choice;

  // Weights that are read once, and results too large to stay in L2, would only push others out.
  Launch launch = Launch::of(workload, choice.candidate, extents, gpu);
  MLIRContext *context = workload.kernel->getContext();
  NamedAttrList weights, results;
  for (auto [view, traffic] : llvm::zip_equal(workload.views, launch.traffic)) {
    if (traffic.isWeight && traffic.readers < 1.5)
      weights.set(view.name, StringAttr::get(context, "first"));
    if (traffic.isWritten && traffic.bytes > double(gpu.target.l2Bytes))
      results.set(view.name, StringAttr::get(context, "first"));
  }
  for (const NamedAttrList &views : {weights, results})
    if (!views.empty())
      consider(&Schedule::eviction, views.getDictionary(context));
  consider(&Schedule::overlapEpilogue, false);

  // Beside a warp that prefetches, the producers cannot give up the registers that it takes to
  // overlap the epilogue of a large tile.
  bool isTight = choice.demand.overlapsEpilogue && choice.demand.sumRegisters > kLargeSums;
  auto isWeight = [](const Launch::Traffic &traffic) { return traffic.isWeight; };
  if (!isTight && llvm::any_of(launch.traffic, isWeight) && asked.dependentLaunch.value_or(true))
    for (int64_t slots : {1, 2, 3, 4, 6, 8})
      consider(&Schedule::prefetch, slots);

  if (int64_t most = getMostUnroll(choice.demand);
      most > 1 && *llvm::max_element(launch.iterations) >= kLongLoop)
    consider(&Schedule::unroll, most);
  // A scale for each column is read again for each piece. A wider piece may just fit, in a loop
  // that holds nothing else.
  if (!asked.piece && !asked.unroll && !asked.overlapEpilogue && choice.demand.widerPiece > 0)
    tryWith([&](Schedule &schedule) {
      schedule.piece = choice.demand.widerPiece;
      schedule.unroll = 1;
      schedule.overlapEpilogue = false;
    });
  return choice;
}
