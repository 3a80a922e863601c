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
                                   Switch, Switch, Switch, Switch, Switch, Switch, Switch, Switch,
                                   Switch, Count converterWarps, Switch, Switch) {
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

  if (!llvm::is_contained({0, 1, 2, 4}, converterWarps.value_or(0)))
    return emitError() << "`converter_warps` must be 0, 1, 2 or 4, not " << *converterWarps;

  int64_t size = splitK.value_or(1);
  bool isPositive = true;
  for (int64_t ctas : cluster ? cluster.asArrayRef() : ArrayRef<int64_t>()) {
    isPositive &= ctas >= 1;
    size = std::min<int64_t>(size * std::clamp<int64_t>(ctas, 1, 1 << 20), 1 << 20);
  }
  if (!isPositive || size > kMaxClusterSize)
    return (isPositive ? refuse(emitError(), {Refusal::Cluster, size, kMaxClusterSize})
                       : emitError())
           << "`cluster` and `split_k` together must make 1 to " << kMaxClusterSize << " CTAs";
  if (failed(verifyChoices<Transfer>(emitError, transfers, "transfer",
                                     "tma, multicast, dsm, cp_async, staged or direct")))
    return failure();
  return verifyChoices<Eviction>(emitError, eviction, "eviction", "normal, first or last");
}

/// Calls `visit` with each field's name and member.
template <typename Visit> static void forEachField(Visit visit) {
  visit("warpgroups", &Schedule::warpgroups);
  visit("cluster", &Schedule::cluster);
  visit("split_k", &Schedule::splitK);
  visit("swap", &Schedule::swap);
  visit("stages", &Schedule::stages);
  visit("piece", &Schedule::piece);
  visit("in_flight", &Schedule::inFlight);
  visit("unroll", &Schedule::unroll);
  visit("band", &Schedule::band);
  visit("overlap_epilogue", &Schedule::overlapEpilogue);
  visit("staging", &Schedule::staging);
  visit("ctas_per_sm", &Schedule::ctasPerSm);
  visit("dependent_launch", &Schedule::dependentLaunch);
  visit("launch_after_wait", &Schedule::launchAfterWait);
  visit("prefetch", &Schedule::prefetch);
  visit("timeline", &Schedule::timeline);
  visit("transfers", &Schedule::transfers);
  visit("eviction", &Schedule::eviction);
  visit("shift_edges", &Schedule::shiftEdges);
  visit("late_scales", &Schedule::lateScales);
  visit("reassociate", &Schedule::reassociate);
  visit("skip_masks", &Schedule::skipMasks);
  visit("balance", &Schedule::balance);
  visit("split_rings", &Schedule::splitRings);
  visit("rotate", &Schedule::rotate);
  visit("ping_pong", &Schedule::pingPong);
  visit("transpose_in_place", &Schedule::transposeInPlace);
  visit("converter_warps", &Schedule::converterWarps);
  visit("split_consumers", &Schedule::splitConsumers);
  visit("split_tail", &Schedule::splitTail);
}

template <typename Field> static bool isSet(const Field &field) { return field != Field(); }

/// Gives `field` the value of `other` if it has none. A dictionary does so entry by entry.
template <typename Field> static void fillIn(Field &field, const Field &other) {
  if (!isSet(field))
    field = other;
}
static void fillIn(DictionaryAttr &field, DictionaryAttr other) {
  if (!other)
    return;
  NamedAttrList entries(other);
  for (NamedAttribute entry : field ? field.getValue() : ArrayRef<NamedAttribute>())
    entries.set(entry.getName(), entry.getValue());
  field = entries.getDictionary(other.getContext());
}

/// Unsets what `other` sets.
template <typename Field> static void leaveOut(Field &field, const Field &other) {
  if (isSet(other))
    field = Field();
}
static void leaveOut(DictionaryAttr &field, DictionaryAttr other) {
  if (!field || !other)
    return;
  NamedAttrList entries(field);
  for (NamedAttribute entry : other)
    entries.erase(entry.getName());
  field = entries.empty() ? nullptr : entries.getDictionary(other.getContext());
}

static Schedule read(Operation *owner, StringRef name) {
  auto attr = owner->getAttrOfType<ScheduleAttr>(name);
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
          attr.getLateScales(),
          attr.getReassociate(),
          attr.getSkipMasks(),
          attr.getBalance(),
          attr.getSplitRings(),
          attr.getRotate(),
          attr.getPingPong(),
          attr.getTransposeInPlace(),
          attr.getConverterWarps(),
          attr.getSplitConsumers(),
          attr.getSplitTail()};
}

static void write(Operation *owner, StringRef name, const Schedule &s) {
  bool isEmpty = true;
  forEachField([&](StringRef, auto member) { isEmpty &= !isSet(s.*member); });
  if (isEmpty)
    return void(owner->removeAttr(name));
  MLIRContext *context = owner->getContext();
  auto cluster = s.cluster.empty() ? nullptr : DenseI64ArrayAttr::get(context, s.cluster);
  owner->setAttr(name, ScheduleAttr::get(
                           context, s.warpgroups, cluster, s.splitK, s.swap, s.stages, s.piece,
                           s.inFlight, s.unroll, s.band, s.overlapEpilogue, s.staging, s.ctasPerSm,
                           s.dependentLaunch, s.launchAfterWait, s.prefetch, s.timeline,
                           s.transfers, s.eviction, s.shiftEdges, s.lateScales, s.reassociate,
                           s.skipMasks, s.balance, s.splitRings, s.rotate, s.pingPong,
                           s.transposeInPlace, s.converterWarps, s.splitConsumers, s.splitTail));
}

/// Fills in `schedule` from the attribute `name` of each owner around `op`, the innermost first.
static Schedule gather(Operation *op, StringRef name, Schedule schedule) {
  for (; op; op = op->getParentOp()) {
    if (!isa<func::FuncOp>(op) && !op->hasTrait<HasSchedule>())
      continue;
    Schedule own = read(op, name);
    forEachField([&](StringRef, auto member) { fillIn(schedule.*member, own.*member); });
  }
  return schedule;
}

Schedule Schedule::requested(Operation *op) { return gather(op, kScheduleAttr, {}); }

Schedule Schedule::of(Operation *op) { return gather(op, kChosenAttr, requested(op)); }

Schedule Schedule::chosenFor(Operation *owner) { return read(owner, kChosenAttr); }

void Schedule::attachTo(Operation *owner) const {
  Schedule choices = *this, requests = requested(owner);
  forEachField([&](StringRef, auto member) { leaveOut(choices.*member, requests.*member); });
  write(owner, kChosenAttr, choices);
}

void Schedule::moveLoopFields(func::FuncOp kernel, Operation *loop) {
  for (StringRef name : {kScheduleAttr, kChosenAttr}) {
    Schedule whole = read(kernel, name), own;
    std::swap(whole.inFlight, own.inFlight);
    std::swap(whole.unroll, own.unroll);
    std::swap(whole.band, own.band);
    std::swap(whole.overlapEpilogue, own.overlapEpilogue);
    std::swap(whole.prefetch, own.prefetch);
    std::swap(whole.balance, own.balance);
    std::swap(whole.rotate, own.rotate);
    std::swap(whole.pingPong, own.pingPong);
    write(kernel, name, whole);
    write(loop, name, own);
  }
}

bool Schedule::clear(StringRef field) {
  bool wasSet = false;
  forEachField([&](StringRef name, auto member) {
    if (name == field)
      wasSet = isSet(std::exchange(this->*member, {}));
  });
  return wasSet;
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
