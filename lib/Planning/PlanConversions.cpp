// Chooses the operands that a converter makes, between two rings (see Conversions.h).
//
//     %k = arith.truncf (%codes * %scales)        %wide = arith.truncf (%codes * %scales)
//     %s = pipe.mma.start %q, %k             =>   %k = pipe.convert %wide
//                                                 %s = pipe.mma.start %q, %k
//
// Needs: dots expanded.
// Leaves: a pipe.convert on each such operand, with a copy of its loads and arithmetic that nothing
// else uses, and `converter_warps` in the schedule.
//
// Without a converter, the consumer stores such an operand between two barriers while its tensor
// cores are idle. A tile that is made once for many iterations is left to it.

#include "Buffers.h"
#include "Converter.h"
#include "Masks.h"
#include "Parts.h"
#include "Rewriting.h"

#include "gemmc/Analysis/Conversions.h"
#include "gemmc/Analysis/Footprint.h"
#include "gemmc/Analysis/Operands.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/MapVector.h"

namespace gemmc {
#define GEN_PASS_DEF_PLANCONVERSIONS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

using Candidates = llvm::MapVector<Value, Conversion>;

static int64_t countBytes(Value tile) {
  return computeProduct(tile::getShape(tile.getType())) * tile::getElementBytes(tile.getType());
}

static int64_t countStoredBytes(tile::LoadOp load) {
  return countBytes(load) / computeProduct(load.getAccess().block);
}

/// Whether threads must write `tile` before wgmma can read it. It transposes only 16-bit operands.
static bool needsThreads(Value tile) {
  return !tile.getDefiningOp<tile::LoadOp>() ||
         (findTransposedLoad(tile) && tile::getElementBytes(tile.getType()) != 2);
}

/// Whether the MMAs that read `tile` end in the block that makes it, where its slot is released.
static bool isDoneWithInItsBlock(Value tile) {
  auto staysHere = [&](Operation *user) {
    return user->getBlock() == tile.getParentBlock() && !isYield(user) &&
           user->getNumRegions() == 0;
  };
  for (OpOperand &use : llvm::make_filter_range(tile.getUses(), isMmaOperand))
    for (Operation *mma = use.getOwner(); !isa<MmaAwaitOp>(mma); mma = *mma->user_begin())
      if (!staysHere(mma) || !mma->hasOneUse())
        return false;
  return true;
}

static Candidates findCandidates(WorkOp work) {
  Candidates found;
  for (MmaStartOp mma : collect<MmaStartOp>(work))
    for (OpOperand &use : llvm::make_filter_range(mma->getOpOperands(), isMmaOperand)) {
      Value tile = use.get();
      if (!isTile(tile) || found.contains(tile) || !mma->getParentOfType<scf::ForOp>() ||
          !needsThreads(tile) || !isDoneWithInItsBlock(tile))
        continue;
      if (std::optional<Conversion> conversion = Conversion::find(tile))
        found[tile] = std::move(*conversion);
    }
  return found;
}

static bool isWorthAConverter(Value tile) {
  auto loop = tile.getDefiningOp()->getParentOfType<scf::ForOp>();
  return countBytes(tile) > kSmallOperandBytes && !isRaggedTail(loop) &&
         getTripCount(loop).value_or(2) > 1;
}

/// With one slot in its ring, the converter and the MMAs would only take turns.
static bool hasRoomForTwoSlots(WorkOp work, const Candidates &candidates) {
  // Loops that run one after another use the same slots.
  llvm::SmallDenseMap<Operation *, int64_t> bytesByLoop;
  work.walk([&](tile::LoadOp load) {
    if (isTile(load))
      bytesByLoop[load->getParentOfType<scf::ForOp>()] += countStoredBytes(load);
  });
  for (Value tile : candidates.keys())
    bytesByLoop[tile.getDefiningOp()->getParentOfType<scf::ForOp>()] += countBytes(tile);
  int64_t once = std::exchange(bytesByLoop[nullptr], 0);
  int64_t slots = std::max<int64_t>(tile::Schedule::of(work).stages.value_or(2), 2);
  return once + slots * *llvm::max_element(llvm::make_second_range(bytesByLoop)) <
         getSharedMemoryLimit(tile::getKernel(work));
}

/// Puts each 16 columns in the order 0 1 8 9, 2 3 10 11, and so on. Each four then lie in one
/// thread of an accumulator, which is where wgmma wants the four bytes of an operand's word.
static Value interleave(TileBuilder &builder, Value matrix) {
  SmallVector<int64_t> whole(tile::getShape(matrix.getType()));
  Value digits = builder.reshape(matrix, {whole[0], whole[1] / 16, 2, 4, 2});
  return builder.reshape(builder.transpose(digits, {0, 1, 3, 2, 4}), whole);
}

/// A sum over K takes its terms in any order. A converter that transposes an 8-bit operand can
/// reorder K for nothing, and so spare the shuffles that pack the other from an accumulator. Gives
/// those packs; none unless that holds for every MMA that reads `tile`.
static SetVector<PackOp> findPacksToSpare(Value tile) {
  if (tile::getElementBytes(tile.getType()) != 1 || findSourceOrder(tile).first != 0 ||
      tile::getShape(tile.getType())[1] % 32 != 0)
    return {};
  auto readsTile = [&](Operation *user) {
    auto mma = dyn_cast<MmaStartOp>(user);
    return mma && mma.getColumnOperand().get() == tile;
  };
  SetVector<PackOp> packs;
  for (OpOperand &use : llvm::make_filter_range(tile.getUses(), isMmaOperand)) {
    auto pack = cast<MmaStartOp>(use.getOwner()).getRowOperand().get().getDefiningOp<PackOp>();
    if (!pack || !llvm::all_of(pack->getUsers(), readsTile) ||
        !dependsOn(pack.getSource(), llvm::IsaPred<MmaAwaitOp>))
      return {};
    packs.insert(pack);
  }
  return packs;
}

/// Makes `tiles` again, just after the last of them, for one pipe.convert.
static void convert(ArrayRef<Value> tiles, Candidates &candidates, int64_t warps) {
  TileBuilder builder(tiles.back().getDefiningOp()->getNextNode());
  builder.setLoc(tiles.front().getLoc());
  IRMapping copies;
  SmallVector<Value> made;
  for (Value tile : tiles) {
    // A gather's indices stay as they are: its producer gets a copy of its own.
    for (Operation *step : candidates[tile].steps)
      if (!copies.contains(step->getResult(0)))
        copies.map(step->getResult(0),
                   (isa<tile::LoadOp>(step) ? builder.clone(*step) : builder.clone(*step, copies))
                       ->getResult(0));
    SetVector<PackOp> packs = findPacksToSpare(tile);
    made.push_back(packs.empty() ? copies.lookup(tile) : interleave(builder, copies.lookup(tile)));
    for (PackOp pack : packs) {
      TileBuilder before(pack);
      pack.getSourceMutable().assign(interleave(before, pack.getSource()));
    }
    explain(tile.getDefiningOp(),
            "converter_warps = {0}: they make this operand between two rings{1}", warps,
            packs.empty() ? ""
                          : ", with K in the order in which the other operand needs no shuffle");
  }
  auto op = ConvertOp::create(builder, ValueRange(made).getTypes(), made);
  for (auto [tile, result] : llvm::zip_equal(tiles, op.getResults()))
    Value(tile).replaceUsesWithIf(result, isMmaOperand);
}

/// Operands that are made from a common load go together, so that it is fetched once.
static SmallVector<SmallVector<Value>> findGroups(Candidates &candidates) {
  SmallVector<SmallVector<Value>> groups;
  for (auto &[tile, conversion] : candidates) {
    auto admits = [&](SmallVector<Value> &group) {
      Operation *first = group.front().getDefiningOp(), *own = tile.getDefiningOp();
      if (own->getBlock() != first->getBlock() ||
          llvm::none_of(conversion.loads, [&](tile::LoadOp load) {
            return llvm::is_contained(candidates[group.front()].loads, load);
          }))
        return false;
      // All must be made before the group's first MMA, which is the first tile's.
      Operation *mma = first->getBlock()->getTerminator();
      for (OpOperand &use : llvm::make_filter_range(group.front().getUses(), isMmaOperand))
        mma = use.getOwner()->isBeforeInBlock(mma) ? use.getOwner() : mma;
      return own->isBeforeInBlock(mma) || succeeded(hoistAbove({own}, mma));
    };
    auto *found = llvm::find_if(groups, admits);
    (found == groups.end() ? groups.emplace_back() : *found).push_back(tile);
  }
  for (SmallVector<Value> &group : groups)
    llvm::sort(group, [](Value a, Value b) {
      return a.getDefiningOp()->isBeforeInBlock(b.getDefiningOp());
    });
  return groups;
}

namespace {
struct PlanConversions : gemmc::impl::PlanConversionsBase<PlanConversions> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    WorkOp work = getWorkLoop(kernel);
    tile::Schedule schedule = tile::Schedule::of(kernel);
    if (!work || schedule.converterWarps == 0 || contains<ConvertOp, RingOp>(kernel))
      return;
    Candidates candidates = findCandidates(work);
    if (candidates.empty() && tile::Schedule::requested(kernel).converterWarps)
      warnOfNoEffect(kernel, "`converter_warps`",
                     "no loop makes an operand from loads, for wgmma to read from shared memory");
    // Where CTAs share an SM, one converts while another multiplies.
    if (candidates.empty() ||
        (!schedule.converterWarps &&
         (schedule.ctasPerSm > 1 || llvm::none_of(candidates.keys(), isWorthAConverter))))
      return;
    if (!schedule.converterWarps && !hasRoomForTwoSlots(work, candidates))
      return explain(work, "converter_warps = 0: its rings would not have two stages each");

    bool hasArithmetic = llvm::any_of(candidates, [](auto &candidate) {
      return isWorthAConverter(candidate.first) && candidate.second.hasArithmetic();
    });
    tile::Schedule chosen = tile::Schedule::chosenFor(kernel);
    chosen.converterWarps = schedule.converterWarps.value_or(
        chooseConverterWarps(hasArithmetic, schedule.warpgroups.value_or(1)));
    chosen.attachTo(kernel);
    for (ArrayRef<Value> group : findGroups(candidates))
      convert(group, candidates, *chosen.converterWarps);
    eraseDeadCode(kernel);
  }
};
} // namespace
