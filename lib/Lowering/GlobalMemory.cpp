// Lowers direct loads and stores. Every access is checked against its view's bounds.

#include "KernelLowering.h"

#include "gemmc/Analysis/Scalars.h"
#include "gemmc/Analysis/Transfers.h"

#include <numeric>

using namespace gemmc;
using namespace gemmc::pipe;

Int KernelLowering::getSize(Value view, int64_t dim) {
  int64_t size = tile::Argument(view).getType().getDimSize(dim);
  return ShapedType::isStatic(size) ? gpu.integer(size) : gpu.integer(plan.getSize(view, dim));
}

GlobalPlace KernelLowering::locate(const tile::Access &access, ArrayRef<Int> starts,
                                   ArrayRef<int64_t> offsets) {
  Value view = access.view;
  tile::Argument argument(view);
  GlobalPlace place{gpu.integer(plan.getAddress(view)), gpu.integer(1, /*bits=*/1)};
  int64_t fixedBytes = 0;
  for (auto [dim, stride] : llvm::enumerate(argument.getStrides())) {
    Int end = getSize(view, dim);
    if (access.untilDim == dim)
      end = end.min(getInt(access.until).max(0));
    place.inside = place.inside & (starts[dim] + offsets[dim]).within(end);
    Int start = starts[dim].widened();
    // Constant offsets are added last, where ptxas can fold them into the instruction.
    if (ShapedType::isStatic(stride)) {
      place.address = place.address + start * (stride * argument.getElementBytes());
      fixedBytes += offsets[dim] * stride * argument.getElementBytes();
    } else {
      Int strideBytes = gpu.integer(plan.getStride(view, dim)) * argument.getElementBytes();
      place.address = place.address + (start + offsets[dim]) * strideBytes;
    }
  }
  place.address = place.address + fixedBytes;
  return place;
}

/// Visits each run of registers that one instruction can move. Runs at one address get one place.
void KernelLowering::forEachGlobalRun(
    const tile::Access &access, const Layout &layout,
    function_ref<void(ArrayRef<int64_t>, const GlobalPlace &)> visit) {
  struct Axis {
    Registers starts;
    int64_t granule = 1;
  };
  SmallVector<Axis> axes;
  for (auto [index, tileDim, block] : llvm::zip_equal(access.indices, access.along, access.block)) {
    Axis &axis = axes.emplace_back(Axis{get(index)});
    if (tileDim < 0)
      continue;
    auto [own, granule] =
        getBlockedStart(layout, tileDim, gpu.integer(0), getDivisor(index), block);
    axis.granule = granule;
    for (Value &start : axis.starts)
      start = own + start;
  }

  int64_t minor = access.getContiguousTileDim().value_or(0);
  int64_t width = std::gcd(getVectorWidth(access, minor), layout.getRun(minor));
  DenseMap<SmallVector<int64_t>, std::optional<GlobalPlace>> places;
  forEachRun(layout, minor, width, [&](ArrayRef<int64_t> registers, const Coordinates &first) {
    SmallVector<int64_t> picks, offsets;
    for (auto [index, tileDim, axis] : llvm::zip_equal(access.indices, access.along, axes)) {
      picks.push_back(isa<TensorType>(index.getType()) ? getLayout(index).getRegister(first) : 0);
      offsets.push_back(tileDim < 0 ? 0 : first[tileDim] / axis.granule * axis.granule);
    }
    std::optional<GlobalPlace> &place =
        places[llvm::to_vector(llvm::concat<int64_t>(picks, offsets))];
    if (!place) {
      SmallVector<Int> starts;
      for (auto [axis, chosen, offset, block] :
           llvm::zip_equal(axes, picks, offsets, access.block)) {
        starts.push_back(gpu.integer(axis.starts[chosen]));
        if (block != 1)
          starts.back() = (starts.back() + std::exchange(offset, 0)).floorDiv(block);
      }
      place = locate(access, starts, offsets);
    }
    visit(registers, *place);
  });
}

void KernelLowering::lower(tile::LoadOp op) {
  tile::Access access = op.getAccess();
  int64_t elementBytes = tile::getElementBytes(op.getType());
  if (access.shape.empty())
    return define(op, {loadElement(access, {})});

  Registers results(getRegisterCount(op.getType()));
  DenseMap<std::pair<Value, Value>, Registers> loaded;
  forEachGlobalRun(
      access, getLayout(op), [&](ArrayRef<int64_t> registers, const GlobalPlace &place) {
        Registers &run = loaded[{place.address, place.inside}];
        if (run.empty())
          run = arithmetic.unpack(
              gpu.loadGlobal(place.address, registers.size() * elementBytes, place.inside),
              op.getType());
        for (auto [index, value] : llvm::zip_equal(registers, run))
          results[index] = value;
      });
  define(op, results);
}

void KernelLowering::waitForReaders(Value view, Value stored) {
  if (isReadByOtherThreads(view, getLayout(stored), role.getThreads()))
    syncTeam(role.getWarps());
}

void KernelLowering::lower(tile::StoreOp op) {
  waitForReaders(op.getView(), op.getValue());
  Layout layout = getLayout(op.getValue());
  Registers values = get(op.getValue());
  Int stores = holdsFirstCopy(layout);
  if (op.getWhen())
    stores = stores & getInt(op.getWhen());
  gpu.when(stores, [&] {
    forEachGlobalRun(
        op.getAccess(), layout, [&](ArrayRef<int64_t> registers, const GlobalPlace &place) {
          gpu.storeGlobal(place.address, arithmetic.pack(pick(values, registers)), place.inside);
        });
  });
}
