// Lowers direct loads and stores. Every access is checked against its view's bounds.

#include "GlobalMemory.h"

#include "Arithmetic.h"
#include "Gathers.h"
#include "Tiles.h"

#include "gemmc/Analysis/Layouts.h"
#include "gemmc/Analysis/Scalars.h"
#include "gemmc/Analysis/Transfers.h"

#include <numeric>

using namespace gemmc;
using namespace gemmc::pipe;

Int gemmc::getSize(Site &site, Value view, int64_t dim) {
  int64_t size = tile::Argument(view).getType().getDimSize(dim);
  return ShapedType::isStatic(size) ? site.integer(size)
                                    : site.integer(site.kernel.plan.getSize(view, dim));
}

GlobalPlace gemmc::locate(Site &site, const tile::Access &access, ArrayRef<Int> starts,
                          ArrayRef<int64_t> offsets) {
  Value view = access.view;
  tile::Argument argument(view);
  GlobalPlace place{site.integer(site.kernel.plan.getAddress(view)), site.always()};
  int64_t fixedBytes = 0;
  for (auto [dim, stride] : llvm::enumerate(argument.getStrides())) {
    int64_t offset = offsets.empty() ? 0 : offsets[dim];
    Int end = getSize(site, view, dim);
    if (access.untilDim == dim)
      end = end.min(site.getInt(access.until).max(0));
    place.inside = place.inside & (starts[dim] + offset).within(end);
    Int start = starts[dim].widened();
    // Constant offsets are added last, where ptxas can fold them into the instruction.
    if (ShapedType::isStatic(stride)) {
      place.address = place.address + start * (stride * argument.getElementBytes());
      fixedBytes += offset * stride * argument.getElementBytes();
    } else {
      Int strideBytes =
          site.integer(site.kernel.plan.getStride(view, dim)) * argument.getElementBytes();
      place.address = place.address + (start + offset) * strideBytes;
    }
  }
  place.address = place.address + fixedBytes;
  return place;
}

void gemmc::forEachGlobalRun(Site &site, const tile::Access &access, const Layout &layout,
                             function_ref<void(ArrayRef<int64_t>, const GlobalPlace &)> visit,
                             bool isInside) {
  struct Axis {
    Registers starts;
    int64_t granule = 1;
  };
  SmallVector<Axis> axes;
  for (auto [index, tileDim, block] : llvm::zip_equal(access.indices, access.along, access.block)) {
    Axis &axis = axes.emplace_back(Axis{site.get(index)});
    if (tileDim < 0)
      continue;
    axis.granule = getGranule(layout, tileDim, getDivisor(index), block);
    Int own = getThreadPart(site, layout, tileDim, axis.granule);
    for (Value &start : axis.starts)
      start = own + start;
  }

  int64_t minor = access.getContiguousTileDim().value_or(0);
  int64_t width = std::gcd(getVectorWidth(access, minor, isInside), layout.getRun(minor));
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
        starts.push_back(site.integer(axis.starts[chosen]));
        if (block != 1)
          starts.back() = (starts.back() + std::exchange(offset, 0)).floorDiv(block);
      }
      place = locate(site, access, starts, offsets);
    }
    visit(registers, *place);
  });
}

namespace {
/// See getInnerTileWidth.
struct InnerTile {
  Int isInside;
  int64_t minor, width;

  static std::optional<InnerTile> find(Site &site, tile::ViewAccessOpInterface op,
                                       const Layout &layout) {
    tile::Access access = op.getAccess();
    int64_t minor = access.getContiguousTileDim().value_or(0);
    std::optional<int64_t> width = getInnerTileWidth(op, layout.getRun(minor));
    if (!width)
      return std::nullopt;
    int64_t dim = *access.getViewDim(minor);
    Int limit = getSize(site, access.view, dim) - (access.shape[minor] - 1);
    return InnerTile{site.getInt(access.indices[dim]) < limit, minor, *width};
  }
};
} // namespace

static Registers loadTile(tile::LoadOp op, Site &site, bool isInside) {
  int64_t elementBytes = tile::getElementBytes(op.getType());
  Registers results(getRegisterCount(op.getType()));
  DenseMap<std::pair<Value, Value>, Registers> loaded;
  auto loadRun = [&](ArrayRef<int64_t> registers, const GlobalPlace &place) {
    Registers &run = loaded[{place.address, place.inside}];
    if (run.empty())
      run = Arithmetic(site).unpack(
          site.loadGlobal(place.address, registers.size() * elementBytes, place.inside),
          op.getType());
    for (auto [index, value] : llvm::zip_equal(registers, run))
      results[index] = value;
  };
  forEachGlobalRun(site, op.getAccess(), getLayout(op), loadRun, isInside);
  return results;
}

static Registers lowerLoad(tile::LoadOp op, Site &site) {
  tile::Access access = op.getAccess();
  if (access.shape.empty())
    return {loadElement(site, access, {})};
  std::optional<InnerTile> inner = InnerTile::find(site, op, getLayout(op));
  if (!inner)
    return loadTile(op, site, /*isInside=*/false);

  // The branch gives whole words. Unpacking them inside it would wait for the loads.
  SmallVector<int64_t> order;
  forEachRun(getLayout(op), inner->minor, inner->width,
             [&](ArrayRef<int64_t> run, const Coordinates &) { llvm::append_range(order, run); });
  auto loadWords = [&](bool isInside) {
    return Arithmetic(site).pack(pick(loadTile(op, site, isInside), order));
  };
  Registers words = site.choose(
      inner->isInside, [&] { return loadWords(true); }, [&] { return loadWords(false); });
  Registers results(order.size());
  for (auto [index, value] : llvm::zip_equal(order, Arithmetic(site).unpack(words, op.getType())))
    results[index] = value;
  return results;
}

void gemmc::whenStoring(Site &site, tile::StoreOpInterface store, function_ref<void()> body) {
  Int stores = holdsFirstCopy(site, getLayout(store.getValue()));
  for (OpOperand &when : store.getWhenMutable())
    stores = stores & site.getInt(when.get());
  site.when(stores, body);
}

static void lowerStore(tile::StoreOp op, Site &site) {
  Registers values = site.get(op.getValue());
  auto storeRun = [&](ArrayRef<int64_t> registers, const GlobalPlace &place) {
    thread::StoreGlobalOp::create(site, place.address, place.inside,
                                  Arithmetic(site).pack(pick(values, registers)));
  };
  tile::Access access = op.getAccess();
  Layout layout = getLayout(op.getValue());
  auto store = [&](bool isInside) {
    forEachGlobalRun(site, access, layout, storeRun, isInside);
    return Registers();
  };
  whenStoring(site, op, [&] {
    if (std::optional<InnerTile> inner = InnerTile::find(site, op, layout))
      site.choose(inner->isInside, [&] { return store(true); }, [&] { return store(false); });
    else
      store(false);
  });
}

void gemmc::addGlobalMemoryPatterns(Patterns &patterns) {
  patterns.add(lowerLoad);
  patterns.add(lowerStore);
}
