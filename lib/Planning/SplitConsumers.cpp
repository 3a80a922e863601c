// Makes two consumers of one. The first warpgroup runs the replicated MMAs and the arithmetic on
// them, and hands the results to the others (see Handovers.h).
//
//     pipe.role threads 256 {            pipe.role consumer 0 fills 5 threads 128 {
//       %p = f(await start %q, %k)         %p = f(await start %q, %k);  pipe.write %p to (a slot)
//       %acc = await start %p, %v   =>     %acc = await start %p, %v
//     }                                  }
//                                        pipe.role consumer 1 threads 128 {
//                                          %p = pipe.read (that slot);  %acc = await start %p, %v
//                                        }
//
// Needs: roles split, with all their barriers.
// Leaves: two consumer roles, and rings of one slot between them. Each ring names those that read
// it. Where the warpgroups meet at a barrier it leaves one role, in which each repeats that work.
// Refuses: a requested split in that case.
//
// Layouts count the warps of both consumers, so each still computes its own part of `acc`.

#include "Handovers.h"
#include "Rewriting.h"

#include "llvm/ADT/MapVector.h"

namespace gemmc {
#define GEN_PASS_DEF_SPLITCONSUMERS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// The lead's number among the producers of rings.
static constexpr int64_t kLeadFills = 5;

static StringRef findObstacle(RoleOp consumer, const Handovers &handovers) {
  StringRef obstacle;
  consumer.walk([&](Operation *op) {
    auto store = dyn_cast<StagedStoreOp>(op);
    if (op->hasTrait<SyncsConsumer>() || isa<BatonTakeOp>(op) ||
        (store && store.getStaging().getDefiningOp<StagingOp>().getWarps() > 4))
      obstacle = "the warpgroups meet at a barrier";
    // Such a wait would count other groups once the lead's are gone.
    else if (isa<MmaRetireOp>(op) && !handovers.isLeads(op) && obstacle.empty())
      obstacle = "the MMAs are overlapped along K";
  });
  if (obstacle.empty() && llvm::any_of(handovers.getTiles(),
                                       [](Value tile) { return !isa<TensorType>(tile.getType()); }))
    return "a replicated MMA is continued by one that is shared out";
  return obstacle;
}

namespace {
/// Tiles that go through one slot, just before `place`.
struct Handover {
  Operation *place;
  SmallVector<Value> tiles;
};
} // namespace

/// Each block hands over as soon as it has all its tiles. It makes them early where it can, so that
/// one slot serves.
static SmallVector<Handover> group(const Handovers &handovers) {
  SmallVector<Handover> groups;
  for (Value tile : handovers.getTiles()) {
    Block *block = tile.getParentBlock();
    Operation *op = tile.getDefiningOp(), *after = op ? op->getNextNode() : &block->front();
    if (groups.empty() || groups.back().place->getBlock() != block) {
      groups.push_back({after, {tile}});
      continue;
    }
    // The first operation at which the others need one of the group's tiles.
    Operation *deadline = block->getTerminator();
    for (Value earlier : groups.back().tiles)
      for (Operation *user : earlier.getUsers())
        if (Operation *holder = block->findAncestorOpInBlock(*user);
            !handovers.isLeads(user) && holder->isBeforeInBlock(deadline))
          deadline = holder;
    if (op && !op->isBeforeInBlock(deadline) &&
        (op == deadline || !isMovable(op) || failed(hoistAbove({op}, deadline)))) {
      groups.push_back({after, {tile}});
      continue;
    }
    groups.back().tiles.push_back(tile);
    groups.back().place = &block->front();
    for (Value each : groups.back().tiles)
      if (Operation *maker = each.getDefiningOp();
          maker && !maker->isBeforeInBlock(groups.back().place))
        groups.back().place = maker->getNextNode();
  }
  return groups;
}

namespace {
class Splitter {
public:
  Splitter(RoleOp whole, const Handovers &handovers) : whole(whole), handovers(handovers) {}

  void run() {
    SmallVector<Handover> groups = group(handovers);
    IRMapping copies;
    OpBuilder builder(whole->getNextNode());
    auto others = cast<RoleOp>(builder.clone(*whole, copies));
    DenseSet<Operation *> dropped;
    whole.walk([&](Operation *op) {
      if (op != whole && handovers.isLeads(op))
        dropped.insert(copies.lookup(op));
    });
    for (const Handover &handover : groups)
      handOver(handover, copies);
    others = keepWhatIsNeeded(others, dropped);
    dropUnreadRings(others);
    others.setConsumer(1);
    others.setThreads(whole.getThreads() - kWarpgroupThreads);
    whole.setThreads(kWarpgroupThreads);
    whole.setFills(kLeadFills);
  }

private:
  RingOp getRing(const Handover &handover) {
    ImplicitLocOpBuilder builder(handover.tiles.front().getLoc(),
                                 &tile::getKernel(whole).front().front());
    ArrayAttr fields = builder.getTypeArrayAttr(llvm::map_to_vector(
        handover.tiles, [](Value tile) -> Type { return Handovers::getBufferType(tile); }));
    RingOp &ring = rings[fields];
    if (!ring) {
      ring = RingOp::create(builder, fields);
      ring.setDepth(1);
      ring.setProducers(ArrayRef(kLeadFills));
      ring.setConsumers(ArrayRef<int64_t>{1});
    }
    return ring;
  }

  void handOver(const Handover &handover, IRMapping &copies) {
    RingOp ring = getRing(handover);
    Location loc = handover.tiles.front().getLoc();
    ImplicitLocOpBuilder giving(loc, handover.place), taking(loc, copies.lookup(handover.place));
    Value empty = AcquireOp::create(giving, ring, kLeadFills, nullptr);
    Value full = WaitOp::create(taking, ring);
    for (auto [field, tile] : llvm::enumerate(handover.tiles)) {
      BufferType buffer = ring.getField(field);
      WriteOp::create(giving, tile, FieldOp::create(giving, buffer, ring, empty, field),
                      SmallVector<int64_t>(buffer.getRank(), 0));
      Value source = FieldOp::create(taking, buffer, ring, full, field);
      SmallVector<Value> offsets(buffer.getRank(), Int(taking, 0));
      Operation *read = ReadOp::create(taking, tile.getType(), source, offsets,
                                       SmallVector<int64_t>(buffer.getRank(), 1));
      // Earlier uses are the lead's, and are dropped.
      copies.lookup(tile).replaceUsesWithIf(read->getResult(0), [&](OpOperand &use) {
        return read->isBeforeInBlock(read->getBlock()->findAncestorOpInBlock(*use.getOwner()));
      });
    }
    PublishOp::create(giving, ring, empty);
    ReleaseOp::create(taking, ring, full);
  }

  static RoleOp keepWhatIsNeeded(RoleOp role, const DenseSet<Operation *> &dropped) {
    SmallVector<Operation *> effects =
        llvm::filter_to_vector(collect<Operation *>(role), [&](Operation *op) {
          return op->getNumRegions() == 0 && !isYield(op) && !wouldOpBeTriviallyDead(op) &&
                 !dropped.contains(op);
        });
    ProgramSlice slice(effects);
    ImplicitLocOpBuilder builder(role.getLoc(), role);
    auto kept = RoleOp::create(builder, role.getThreads());
    builder.setInsertionPointToStart(kept.getBody());
    IRMapping mapping;
    for (Operation &op : *role.getBody())
      slice.clone(builder, &op, mapping);
    role.erase();
    return kept;
  }

  /// Names `others` among the consumers of the rings that they read, and of those only.
  void dropUnreadRings(RoleOp others) {
    DenseSet<Operation *> read;
    for (WaitOp wait : collect<WaitOp>(others))
      if (!llvm::all_of(wait->getUsers(), llvm::IsaPred<ReleaseOp>))
        read.insert(wait.getRingOp().getOwner());
    SmallVector<RingStepOpInterface> steps = collect<RingStepOpInterface>(others);
    for (RingStepOpInterface step : llvm::reverse(steps))
      if (!read.contains(step.getRingOp().getOwner()))
        step->erase();
    for (RingOp ring : tile::getKernel(whole).getOps<RingOp>())
      if (read.contains(ring.getOwner()) && ring.getConsumers() == ArrayRef<int64_t>{0})
        ring.setConsumers(ArrayRef<int64_t>{0, 1});
    eraseDeadCode(others);
  }

  RoleOp whole;
  const Handovers &handovers;
  /// By their fields.
  DenseMap<Attribute, RingOp> rings;
};

struct SplitConsumers : gemmc::impl::SplitConsumersBase<SplitConsumers> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    SmallVector<RoleOp> consumers =
        llvm::filter_to_vector(kernel.getOps<RoleOp>(), std::mem_fn(&RoleOp::isConsumer));
    if (tile::Schedule::of(kernel).splitConsumers != true || consumers.size() != 1 ||
        consumers.front().getFirstWarp() || consumers.front().getThreads() <= kWarpgroupThreads)
      return;
    Handovers handovers(consumers.front());
    if (handovers.getTiles().empty())
      return;
    Location loc = handovers.getTiles().front().getLoc();
    StringRef obstacle = findObstacle(consumers.front(), handovers);
    if (obstacle.empty()) {
      explain(kernel, "split_consumers = true: the first warpgroup runs a chain's first dot alone, "
                      "and hands the result to the others");
      return Splitter(consumers.front(), handovers).run();
    }
    if (!tile::Schedule::requested(kernel).splitConsumers)
      return explain(kernel, "each warpgroup runs all of a chain's first dot, as {0}", obstacle);
    refuse(emitError(loc), Refusal::ofField("split_consumers"))
        << "`split_consumers` cannot be met: " << obstacle;
    signalPassFailure();
  }
};
} // namespace
