// Carries the loads of each block through one ring of pipeline stages in shared memory. The kernel
// stays one sequential program, in which each slot is filled just before it is used.
//
//     %x = tile.load %a[%m, %k] by tma          %empty = pipe.acquire %ring producer 0
//     %f = pipe.mma.start %x[0, 0], ...    =>   pipe.copy tma %a[%m, %k] to (field 0 of %empty)
//     %d = pipe.mma.await %f                    pipe.publish %ring[%empty]
//                                               %full = pipe.wait %ring
//                                               %f = pipe.mma.start (field 0 of %full)[0, 0], ...
//                                               %d = pipe.mma.await %f
//                                               pipe.release %ring[%full]
//
// Needs: transfers planned.
// Leaves: rings and copies, and MMAs whose operands are all buffers or packed words.
// Refuses: an MMA that outlives the block that loads its operands, unless it is part of a relay
// (see Relays.h).

#include "Buffers.h"
#include "Chains.h"
#include "Converter.h"
#include "Producers.h"
#include "Relays.h"
#include "Rewriting.h"

#include "llvm/ADT/SetVector.h"

#include <map>
#include <set>

namespace gemmc {
#define GEN_PASS_DEF_FORMRINGS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

static bool goesThroughRing(tile::LoadOp load) {
  return load.getTransfer().value_or(tile::Transfer::Direct) != tile::Transfer::Direct;
}

/// The operation of `block` after which `mma` has certainly finished; null if it leaves the block.
static Operation *findEnd(Value mma, Block *block) {
  while (mma.hasOneUse()) {
    OpOperand &use = *mma.use_begin();
    Operation *user = use.getOwner();
    if (isa<MmaAwaitOp>(user))
      return block->findAncestorOpInBlock(*user);
    if (auto loop = dyn_cast<LoopLikeOpInterface>(user))
      mma = loop.getTiedLoopResult(&use);
    else if (!isYield(user))
      mma = user->getResult(0);
    else if (user->getBlock() != block)
      mma = user->getParentOp()->getResult(use.getOperandNumber());
    else
      break;
  }
  return nullptr;
}

static Operation *findFirstUser(ArrayRef<Value> values, Block *block) {
  Operation *first = block->getTerminator();
  for (Value value : values)
    for (Operation *user : value.getUsers())
      if (Operation *op = block->findAncestorOpInBlock(*user); op->isBeforeInBlock(first))
        first = op;
  return first;
}

static void fill(ImplicitLocOpBuilder &builder, RingOp ring, Value slot, int64_t field,
                 tile::LoadOp load) {
  builder.setLoc(load.getLoc());
  tile::Access access = load.getAccess();
  for (auto [index, block] : llvm::zip_equal(access.indices, access.block))
    if (block != 1)
      index = Int(builder, index).floorDiv(block);
  if (int64_t alignment = getFetchAlignment(load); alignment > 1) {
    Value &start = access.indices[*access.getViewDim(ring.getField(field).getMinor())];
    start = Int(builder, start).floorDiv(alignment) * alignment;
  }
  Value buffer = FieldOp::create(builder, ring.getField(field), ring, slot, field);
  auto copy = CopyOp::create(builder, *load.getTransfer(), access.view, access.indices,
                             access.along, nullptr, buffer, nullptr, nullptr);
  if (sharesAmongPeers(*load.getTransfer()))
    copy.setAxis(findSharedAxis(load));
  copy.setEviction(tile::Schedule::of(load).getEviction(access.view));
}

/// Replaces `tile`, the part of a load at `offsets`, with reads, and returns the last. A tile that
/// is only ever sliced is read a slice at a time, where each is needed.
static Operation *readPart(Value tile, Value buffer, SmallVector<Value> offsets,
                           ArrayRef<int64_t> blocks) {
  Block *block = buffer.getParentBlock();
  auto isSliceHere = [&](Operation *user) {
    return isa<tile::SliceOp>(user) && user->getBlock() == block;
  };
  bool isShort = llvm::is_contained(tile::getShape(tile.getType()), 1);
  bool repeats = llvm::any_of(blocks, [](int64_t size) { return size > 1; });
  if (!repeats && !tile.use_empty() && llvm::all_of(tile.getUsers(), isSliceHere)) {
    Operation *last = buffer.getDefiningOp();
    for (Operation *user : llvm::to_vector(tile.getUsers())) {
      auto slice = cast<tile::SliceOp>(user);
      ImplicitLocOpBuilder builder(slice.getLoc(), slice);
      SmallVector<Value> moved = offsets;
      moved[slice.getDim()] = Int(builder, offsets[slice.getDim()]) + int64_t(slice.getOffset());
      Operation *read = readPart(slice, buffer, moved, blocks);
      last = last->isBeforeInBlock(read) ? read : last;
      slice.erase();
    }
    return last;
  }
  // A whole row of scales is read before the MMAs start, while shared memory is still quiet.
  Operation *place = findFirstUser({tile}, block);
  if (isShort && tile.getDefiningOp<tile::LoadOp>())
    place = buffer.getDefiningOp()->getNextNode();
  ImplicitLocOpBuilder builder(tile.getLoc(), place);
  auto read = ReadOp::create(builder, tile.getType(), buffer, offsets, blocks);
  tile.replaceAllUsesWith(read);
  return read;
}

static Operation *readIntoRegisters(tile::LoadOp load, Value buffer, int64_t alignment) {
  ImplicitLocOpBuilder builder(load.getLoc(), buffer.getDefiningOp());
  tile::Access access = load.getAccess();
  SmallVector<Value> offsets(access.shape.size(), Int(builder, 0));
  SmallVector<int64_t> blocks;
  for (auto [dim, size] : llvm::enumerate(access.shape))
    blocks.push_back(access.repeatsAlong(int64_t(dim)) ? size : 1);
  for (auto [index, tileDim, block] : llvm::zip_equal(access.indices, access.along, access.block)) {
    if (tileDim < 0)
      continue;
    blocks[tileDim] = block;
    int64_t unit = block * (access.getContiguousTileDim() == tileDim ? alignment : 1);
    if (getDivisor(index) % unit != 0)
      offsets[tileDim] = Int(builder, index) - Int(builder, index).floorDiv(unit) * unit;
  }
  return readPart(load, buffer, offsets, blocks);
}

static LogicalResult consume(RingOp ring, ArrayRef<tile::LoadOp> loads) {
  Block *block = loads.front()->getBlock();
  SmallVector<Value> tiles =
      llvm::map_to_vector(loads, [](tile::LoadOp load) -> Value { return load; });
  ImplicitLocOpBuilder builder(ring.getLoc(), findFirstUser(tiles, block));
  auto wait = WaitOp::create(builder, ring);
  Operation *last = wait;
  auto holdUntil = [&](Operation *op) { last = last->isBeforeInBlock(op) ? op : last; };

  for (size_t field = 0; field < loads.size(); ++field) {
    tile::LoadOp load = loads[field];
    builder.setInsertionPointAfter(wait);
    Value buffer = FieldOp::create(builder, ring.getField(field), ring, wait, field);
    int64_t alignment = getFetchAlignment(load);
    load.getResult().replaceUsesWithIf(buffer, isMmaOperand);
    for (Operation *mma : buffer.getUsers()) {
      Operation *end = findEnd(mma->getResult(0), block);
      if (!end) {
        InFlightDiagnostic error =
            mma->emitError("this MMA is still running when its loop iteration or "
                           "branch ends, where its operands are given up");
        error.attachNote(load.getLoc())
            << "await it in the block that makes this load; or give each MMA that "
               "meets it round the loop two loads of its own, of the same shapes";
        return error;
      }
      holdUntil(end);
    }
    if (!load.use_empty())
      holdUntil(readIntoRegisters(load, buffer, alignment));
    load.erase();
  }
  builder.setInsertionPointAfter(last);
  ReleaseOp::create(builder, ring, wait);
  return success();
}

static RingOp declareRing(ArrayRef<tile::LoadOp> loads) {
  tile::LoadOp first = loads.front();
  ImplicitLocOpBuilder builder(first.getLoc(),
                               tile::getKernel(first).front().findAncestorOpInBlock(*first));
  SmallVector<Type> fields =
      llvm::map_to_vector(loads, [](tile::LoadOp load) -> Type { return getBufferType(load); });
  auto ring = RingOp::create(builder, builder.getTypeArrayAttr(fields));
  ring.setMulticast(
      llvm::any_of(loads, [](tile::LoadOp load) { return sharesAmongPeers(*load.getTransfer()); }));
  std::set<int64_t> producers;
  for (tile::LoadOp load : loads)
    producers.insert(chooseProducer(load));
  ring.setProducers(llvm::to_vector(producers));
  ring.setConsumers(ArrayRef<int64_t>{0});
  return ring;
}

/// Fills one slot just before `place`, where the loads' indices must all be known.
static void produce(RingOp ring, ArrayRef<tile::LoadOp> loads, Operation *place) {
  std::map<int64_t, SmallVector<int64_t>> fieldsByProducer;
  for (auto [field, load] : llvm::enumerate(loads))
    fieldsByProducer[chooseProducer(load)].push_back(field);
  ImplicitLocOpBuilder builder(ring.getLoc(), place);
  for (auto &[producer, own] : fieldsByProducer) {
    Value slot = AcquireOp::create(builder, ring, producer, nullptr);
    // Weights come from memory, and the previous kernel's results from L2, so the weights go first.
    std::stable_partition(own.begin(), own.end(), [&](int64_t field) {
      return tile::LoadOp(loads[field]).getView().getType().hasStaticShape();
    });
    for (int64_t field : own)
      fill(builder, ring, slot, field, loads[field]);
    PublishOp::create(builder, ring, slot);
  }
}

/// An MMA's two operands, if each is loaded through a ring, beside it and for it alone.
static SmallVector<tile::LoadOp> getOwnLoads(MmaStartOp mma) {
  SmallVector<tile::LoadOp> loads;
  for (Value operand : {mma.getLhs(), mma.getRhs()}) {
    auto load = operand.getDefiningOp<tile::LoadOp>();
    if (!load || !goesThroughRing(load) || !load->hasOneUse() ||
        load->getBlock() != mma->getBlock())
      return {};
    loads.push_back(load);
  }
  return loads;
}

/// Gives a ring to the MMAs that meet `mma` round a loop, if their slots can be made alike.
static void formRelayRing(MmaStartOp mma) {
  SmallVector<tile::LoadOp> model = getOwnLoads(mma);
  std::optional<Relay> relay = model.empty() ? std::nullopt : Relay::find(mma);
  auto isAlike = [](tile::LoadOp a, tile::LoadOp b) {
    return getBufferType(a) == getBufferType(b) && a.getTransfer() == b.getTransfer() &&
           chooseProducer(a) == chooseProducer(b);
  };
  if (!relay || !llvm::all_of(relay->getStarts(), [&](MmaStartOp start) {
        return llvm::all_of_zip(getOwnLoads(start), model, isAlike);
      }))
    return;

  RingOp ring = declareRing(model);
  ring->moveBefore(&tile::getKernel(mma).front().front());
  SmallVector<Value> slots;
  for (MmaStartOp start : relay->getStarts()) {
    SmallVector<tile::LoadOp> loads = getOwnLoads(start);
    produce(ring, loads, start);
    ImplicitLocOpBuilder builder(start.getLoc(), start);
    slots.push_back(WaitOp::create(builder, ring));
    for (size_t field = 0; field < loads.size(); ++field) {
      start->setOperand(field,
                        FieldOp::create(builder, ring.getField(field), ring, slots.back(), field));
      loads[field].erase();
    }
  }
  relay->carrySlots(ring, slots);
}

/// Adds `loads` to as few groups as their indices allow.
static void addGroups(ArrayRef<tile::LoadOp> loads,
                      SmallVector<SmallVector<tile::LoadOp>> &groups) {
  for (tile::LoadOp load : loads) {
    if (load == loads.front() || failed(hoistAbove({load}, groups.back().front())))
      groups.emplace_back();
    else
      load->moveAfter(groups.back().back());
    groups.back().push_back(load);
  }
}

/// Groups a block's loads into rings. In a loop that chains dots, the first dot's operands are done
/// with long before the second's, so each get a ring that can be refilled as soon as it is free.
static SmallVector<SmallVector<tile::LoadOp>> groupLoads(Block *block) {
  SmallVector<tile::LoadOp> loads =
      llvm::filter_to_vector(block->getOps<tile::LoadOp>(), goesThroughRing);
  SmallVector<MmaStartOp> chained;
  if (!loads.empty() && isa<scf::ForOp>(block->getParentOp()) &&
      tile::Schedule::of(block->getParentOp()).splitRings != false)
    chained = findChainedMmas(block);
  DenseSet<Operation *> computed = findDependents(block, llvm::IsaPred<MmaAwaitOp>);
  // A load is early if an MMA before the first chained one, or the arithmetic after it, needs it.
  auto isEarly = [&](tile::LoadOp load) {
    if (chained.empty())
      return true;
    auto isLoad = [&](Operation *op) { return op == load; };
    return llvm::any_of(findDependents(block, isLoad), [&](Operation *op) {
      return (isa<MmaStartOp>(op) || computed.contains(op)) && op->isBeforeInBlock(chained.front());
    });
  };
  auto *late = std::stable_partition(loads.begin(), loads.end(), isEarly);
  if (late != loads.begin() && late != loads.end())
    explain(*late, "split_rings = true: the second dot's operands have a ring of their own");
  SmallVector<SmallVector<tile::LoadOp>> groups;
  addGroups({loads.begin(), late}, groups);
  addGroups({late, loads.end()}, groups);
  return groups;
}

/// The loads behind a pipe.convert, in program order.
static SmallVector<tile::LoadOp> findLoads(ConvertOp convert) {
  SetVector<Operation *> steps;
  steps.insert(convert);
  SmallVector<tile::LoadOp> loads;
  for (size_t next = 0; next < steps.size(); ++next) {
    if (auto load = dyn_cast<tile::LoadOp>(steps[next])) {
      loads.push_back(load);
      continue;
    }
    for (Value operand : llvm::make_filter_range(steps[next]->getOperands(), isTile))
      if (Operation *step = operand.getDefiningOp())
        steps.insert(step);
  }
  llvm::stable_sort(loads, [](tile::LoadOp a, tile::LoadOp b) {
    return a->getBlock() == b->getBlock() && a->isBeforeInBlock(b);
  });
  return loads;
}

/// Gives a conversion one ring from the producers to the converter, and one from there to the
/// consumer.
static LogicalResult formConverterRings(ConvertOp convert) {
  Block *block = convert->getBlock();
  SmallVector<tile::LoadOp> loads = findLoads(convert);
  auto suits = [&](tile::LoadOp load) {
    return goesThroughRing(load) && load->getBlock() == block;
  };
  auto endsHere = [&](OpOperand &use) {
    return isMmaOperand(use) && findEnd(use.getOwner()->getResult(0), block);
  };
  if (loads.empty() || !llvm::all_of(loads, suits) || !llvm::all_of(convert->getUses(), endsHere) ||
      failed(hoistAbove(llvm::to_vector_of<Operation *>(llvm::drop_begin(loads)), loads.front())))
    return convert.emitOpError("needs loads that go through rings, and only MMAs as its users, all "
                               "in its own block");
  SmallVector<Type> fields;
  for (auto [tile, result] : llvm::zip_equal(convert.getTiles(), convert.getResults()))
    fields.push_back(getOperandBufferType(result, findSourceOrder(tile).first));
  RingOp in = declareRing(loads);
  in.setConsumers(ArrayRef(kConverterReads));
  ImplicitLocOpBuilder builder(convert.getLoc(), in);
  auto out = RingOp::create(builder, builder.getTypeArrayAttr(fields));
  out.setProducers(ArrayRef(kConverterFills));
  out.setConsumers(ArrayRef<int64_t>{0});
  produce(in, loads, loads.front());

  builder.setInsertionPoint(convert);
  Value empty = AcquireOp::create(builder, out, kConverterFills, nullptr);
  for (auto [field, tile] : llvm::enumerate(convert.getTiles()))
    WriteOp::create(builder, tile, FieldOp::create(builder, fields[field], out, empty, field),
                    ArrayRef<int64_t>{0, 0});
  auto publish = PublishOp::create(builder, out, empty);
  builder.setInsertionPoint(findFirstUser(llvm::to_vector_of<Value>(convert.getResults()), block));
  auto full = WaitOp::create(builder, out);
  Operation *last = full;
  for (auto [field, result] : llvm::enumerate(convert.getResults())) {
    for (Operation *mma : result.getUsers())
      if (Operation *end = findEnd(mma->getResult(0), block); last->isBeforeInBlock(end))
        last = end;
    result.replaceAllUsesWith(FieldOp::create(builder, fields[field], out, full, field));
  }
  builder.setInsertionPointAfter(last);
  ReleaseOp::create(builder, out, full);
  convert.erase();

  if (failed(consume(in, loads)))
    return failure();
  // The reads will be cut into parts, and go on until the last write.
  for (Operation *user : in->getUsers())
    if (isa<ReleaseOp>(user))
      user->moveBefore(publish);
  return success();
}

/// An operand that was computed, or loaded directly, reaches wgmma through a buffer of its own.
static void shareComputedOperands(MmaStartOp mma) {
  for (Value operand : {mma.getLhs(), mma.getRhs()}) {
    if (!isa<RankedTensorType>(operand.getType()) || !feedsMma(operand))
      continue;
    ImplicitLocOpBuilder builder(operand.getLoc(), mma.getContext());
    builder.setInsertionPointAfterValue(operand);
    auto share = ShareOp::create(builder, getOperandBufferType(operand), operand);
    operand.replaceUsesWithIf(share, isMmaOperand);
    explain(mma, "an operand is computed in registers, and reaches wgmma through shared memory");
  }
}

namespace {
struct FormRings : gemmc::impl::FormRingsBase<FormRings> {
  void runOnOperation() override {
    if (failed(expectDone<tile::WorkOp>(getOperation(), "tile-distribute-work")))
      return signalPassFailure();
    for (MmaStartOp mma : collect<MmaStartOp>(getOperation()))
      if (!findEnd(mma, mma->getBlock()))
        formRelayRing(mma);
    for (ConvertOp convert : collect<ConvertOp>(getOperation())) {
      formed += 2;
      if (failed(formConverterRings(convert)))
        return signalPassFailure();
    }
    SmallVector<Block *> blocks;
    getOperation().walk([&](Block *block) { blocks.push_back(block); });
    for (Block *block : blocks)
      for (ArrayRef<tile::LoadOp> loads : groupLoads(block)) {
        RingOp ring = declareRing(loads);
        ++formed;
        produce(ring, loads, loads.front());
        if (failed(consume(ring, loads)))
          return signalPassFailure();
      }
    for (MmaStartOp mma : collect<MmaStartOp>(getOperation()))
      shareComputedOperands(mma);
    eraseDeadCode(getOperation());
  }
};
} // namespace
