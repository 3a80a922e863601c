// Checks #tile.schedule, and converts it to and from its editable form.

#include "dialects/Tile/Tile.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace gemmc;
using namespace gemmc::tile;

namespace {
using Count = std::optional<int64_t>;
using Switch = std::optional<bool>;

/// The largest cluster that every Hopper GPU can place.
constexpr int64_t kMaxClusterSize = 8;

template <typename Enum> std::optional<Enum> parseChoice(Attribute value) {
  auto text = dyn_cast_or_null<StringAttr>(value);
  return text ? symbolizeEnum<Enum>(text.getValue()) : std::nullopt;
}

template <typename Enum>
LogicalResult verifyChoices(function_ref<InFlightDiagnostic()> emitError, DictionaryAttr choices,
                            StringRef what, StringRef allowed) {
  for (NamedAttribute entry : choices ? choices.getValue() : ArrayRef<NamedAttribute>())
    if (!parseChoice<Enum>(entry.getValue()))
      return emitError() << "the " << what << " of `" << entry.getName().getValue() << "` must be "
                         << allowed << ", not " << entry.getValue();
  return success();
}
} // namespace

LogicalResult ScheduleAttr::verify(function_ref<InFlightDiagnostic()> emitError, Count warpgroups,
                                   DenseI64ArrayAttr cluster, Count splitK, Switch, Count stages,
                                   Count piece, Count inFlight, Count unroll, Count band, Switch,
                                   Count staging, Count ctasPerSm, Switch, Switch, Count prefetch,
                                   Switch, DictionaryAttr transfers, DictionaryAttr eviction,
                                   Switch, Switch) {
  struct Range {
    StringRef name;
    Count value;
    int64_t low, high;
  };
  for (Range range : {Range{"warpgroups", warpgroups, 1, 4},
                      {"split_k", splitK, 1, kMaxClusterSize},
                      {"stages", stages, 1, 32},
                      {"piece", piece, 8, 256},
                      {"in_flight", inFlight, 1, 2},
                      {"unroll", unroll, 1, 16},
                      {"band", band, 1, 1024},
                      {"staging", staging, 0, 65536},
                      {"ctas_per_sm", ctasPerSm, 1, 16},
                      {"prefetch", prefetch, 0, 1024}})
    if (range.value && (*range.value < range.low || *range.value > range.high))
      return emitError() << "`" << range.name << "` must be from " << range.low << " to "
                         << range.high << ", not " << *range.value;

  int64_t size = splitK.value_or(1);
  for (int64_t ctas : cluster ? cluster.asArrayRef() : ArrayRef<int64_t>()) {
    if (ctas < 1 || ctas > kMaxClusterSize || size * ctas > kMaxClusterSize)
      return emitError() << "`cluster` and `split_k` together must make 1 to " << kMaxClusterSize
                         << " CTAs";
    size *= ctas;
  }
  if (failed(verifyChoices<Transfer>(emitError, transfers, "transfer",
                                     "tma, multicast, dsm, cp_async, staged or direct")))
    return failure();
  return verifyChoices<Eviction>(emitError, eviction, "eviction", "normal, first or last");
}

Schedule Schedule::of(Operation *op) {
  func::FuncOp kernel = getKernel(op);
  auto attr = kernel ? kernel->getAttrOfType<ScheduleAttr>(kScheduleAttr) : nullptr;
  if (!attr)
    return {};
  return {attr.getWarpgroups(),
          attr.getCluster() ? llvm::to_vector(attr.getCluster().asArrayRef())
                            : SmallVector<int64_t>(),
          attr.getSplitK(),
          attr.getSwap(),
          attr.getStages(),
          attr.getPiece(),
          attr.getInFlight(),
          attr.getUnroll(),
          attr.getBand(),
          attr.getOverlapEpilogue(),
          attr.getStaging(),
          attr.getCtasPerSm(),
          attr.getDependentLaunch(),
          attr.getLaunchAfterWait(),
          attr.getPrefetch(),
          attr.getTimeline(),
          attr.getTransfers(),
          attr.getEviction(),
          attr.getShiftEdges(),
          attr.getLateScales()};
}

void Schedule::attachTo(func::FuncOp kernel) const {
  MLIRContext *context = kernel.getContext();
  auto clusterAttr = cluster.empty() ? nullptr : DenseI64ArrayAttr::get(context, cluster);
  kernel->setAttr(kScheduleAttr,
                  ScheduleAttr::get(context, warpgroups, clusterAttr, splitK, swap, stages, piece,
                                    inFlight, unroll, band, overlapEpilogue, staging, ctasPerSm,
                                    dependentLaunch, launchAfterWait, prefetch, timeline, transfers,
                                    eviction, shiftEdges, lateScales));
}

SmallVector<int64_t> Schedule::getClusterShape() const {
  SmallVector<int64_t> shape = cluster;
  shape.push_back(splitK.value_or(1));
  return shape;
}

int64_t Schedule::getClusterSize() const { return computeProduct(getClusterShape()); }

std::optional<Transfer> Schedule::getTransfer(Value view) const {
  return parseChoice<Transfer>(transfers ? transfers.get(Argument(view).getName()) : nullptr);
}

std::optional<Eviction> Schedule::getEviction(Value view) const {
  return parseChoice<Eviction>(eviction ? eviction.get(Argument(view).getName()) : nullptr);
}
