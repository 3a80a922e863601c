#include "dialects/Pipe/Layout.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

#include <numeric>

using namespace mlir;
using namespace gemmc::pipe;

std::optional<MmaTiling> MmaTiling::get(ArrayRef<int64_t> shape, bool swap, int64_t warpgroups) {
  int64_t rows = shape[swap], columns = shape[!swap];
  if (rows % kMmaRows != 0)
    return std::nullopt;
  // Warpgroups prefer their own rows: each then reads less of the operands than with its own
  // columns.
  int64_t rowGroups = std::gcd(warpgroups, rows / kMmaRows), columnGroups = warpgroups / rowGroups;
  if (columns % (8 * columnGroups) != 0)
    return std::nullopt;
  int64_t share = columns / columnGroups, width = std::min(share, kMaxMmaColumns);
  while (share % width != 0)
    width -= 8;
  return MmaTiling{rowGroups, columnGroups, rows / kMmaRows / rowGroups, share / width, width};
}

/// Drops factors of size 1 and merges neighbours, keeping lanes and warps apart.
static Factors normalize(ArrayRef<Factor> factors) {
  Factors merged;
  for (Factor factor : factors) {
    if (factor.size == 1)
      continue;
    if (!merged.empty() && merged.back().stride == factor.stride * factor.size &&
        merged.back().isWarp() == factor.isWarp())
      merged.back() = {merged.back().size * factor.size, factor.stride};
    else
      merged.push_back(factor);
  }
  return merged;
}

Layout::Layout(ArrayRef<Factors> factors) {
  for (const Factors &dim : factors)
    dims.push_back(normalize(dim));
}

Layout Layout::accumulator(const MmaTiling &tiling, bool swap) {
  Factors rows{{tiling.rowRepeats}, {4 * tiling.rowGroups, kWarpThreads}, {2}, {8, 4}};
  Factors columns{{tiling.columnRepeats},
                  {tiling.columnGroups, tiling.rowGroups * kWarpgroupThreads},
                  {tiling.width / 8},
                  {4, 1},
                  {2}};
  return swap ? Layout({columns, rows}) : Layout({rows, columns});
}

Layout Layout::coalesced(ArrayRef<int64_t> shape, int64_t minor, int64_t vector, int64_t threads) {
  SmallVector<int64_t> order{minor};
  for (int64_t dim = shape.size() - 1; dim >= 0; --dim)
    if (dim != minor)
      order.push_back(dim);

  SmallVector<Factors> dims(shape.size());
  Coordinates left(shape);
  auto take = [&](int64_t dim, int64_t wanted, int64_t stride) {
    int64_t size = std::gcd(left[dim], wanted);
    left[dim] /= size;
    dims[dim].insert(dims[dim].begin(), Factor{size, stride});
    return size;
  };
  take(minor, vector, 0);
  int64_t lanes = 1, warps = 1;
  for (int64_t dim : order)
    lanes *= take(dim, kWarpThreads / lanes, lanes);
  // Warps take the other dimensions first, so that a row's reduction stays inside a warp.
  std::rotate(order.begin(), order.begin() + 1, order.end());
  for (int64_t dim : order)
    warps *= take(dim, threads / kWarpThreads / warps, kWarpThreads * warps);
  for (int64_t dim : order)
    take(dim, left[dim], 0);
  return Layout(dims);
}

SmallVector<Digit> Layout::getDigits(int64_t dim) const {
  SmallVector<Digit> digits;
  int64_t step = 1;
  for (Factor factor : llvm::reverse(dims[dim])) {
    digits.push_back({factor, step});
    step *= factor.size;
  }
  return digits;
}

template <typename Predicate> static int64_t product(ArrayRef<Factor> factors, Predicate counts) {
  int64_t result = 1;
  for (Factor factor : factors)
    result *= counts(factor) ? factor.size : 1;
  return result;
}

static int64_t extent(ArrayRef<Factor> factors) {
  return product(factors, [](Factor) { return true; });
}

Coordinates Layout::getShape() const { return llvm::map_to_vector<4>(dims, extent); }

int64_t Layout::getRegisterCount() const {
  int64_t count = 1;
  for (const Factors &factors : dims)
    count *= product(factors, [](Factor factor) { return factor.isRegister(); });
  return count;
}

int64_t Layout::getDistinctThreads() const {
  return computeProduct(getShape()) / getRegisterCount();
}

int64_t Layout::getThreadSpan() const {
  int64_t span = 1;
  for (const Factors &factors : dims)
    for (Factor factor : factors)
      span = std::max(span, factor.size * factor.stride);
  return span;
}

SmallVector<Coordinates> Layout::getRegisterCoordinates() const {
  SmallVector<Coordinates> all(getRegisterCount(), Coordinates(getRank(), 0));
  int64_t weight = 1;
  for (int64_t dim = getRank() - 1; dim >= 0; --dim)
    for (Digit digit : getDigits(dim)) {
      if (!digit.isRegister())
        continue;
      for (auto [index, coordinates] : llvm::enumerate(all))
        coordinates[dim] += int64_t(index) / weight % digit.size * digit.step;
      weight *= digit.size;
    }
  return all;
}

int64_t Layout::getRegister(ArrayRef<int64_t> coordinates) const {
  int64_t index = 0, weight = 1;
  for (int64_t dim = getRank() - 1; dim >= 0; --dim)
    for (Digit digit : getDigits(dim))
      if (digit.isRegister()) {
        index += coordinates[dim] / digit.step % digit.size * weight;
        weight *= digit.size;
      }
  return index;
}

int64_t Layout::getRun(int64_t dim) const {
  return !dims[dim].empty() && dims[dim].back().isRegister() ? dims[dim].back().size : 1;
}

static ArrayRef<Factor> withoutOuterRegisters(ArrayRef<Factor> factors) {
  return factors.drop_while([](Factor factor) { return factor.isRegister(); });
}

int64_t Layout::getPeriod(int64_t dim) const { return extent(withoutOuterRegisters(dims[dim])); }

std::optional<Coordinates> Layout::getTeamBox(int64_t warps) const {
  int64_t threads = warps * kWarpThreads;
  Coordinates box;
  for (int64_t dim = 0; dim < getRank(); ++dim) {
    int64_t side = 1;
    for (Digit digit : getDigits(dim)) {
      // The part of this digit that varies within a team.
      int64_t within = digit.isRegister()
                           ? digit.size
                           : std::clamp<int64_t>(threads / digit.stride, 1, digit.size);
      int64_t span = digit.stride * within;
      bool straddles = span && (digit.size % within != 0 ||
                                std::max(span, threads) % std::min(span, threads) != 0);
      if (straddles || (within > 1 && digit.step != side))
        return std::nullopt;
      side *= within;
    }
    box.push_back(side);
  }
  return box;
}

Layout Layout::with(int64_t dim, ArrayRef<Factor> factors) const {
  Layout result = *this;
  result.dims[dim] = normalize(factors);
  return result;
}

Layout Layout::projected(ArrayRef<int64_t> shape) const {
  Layout result = *this;
  for (auto [factors, size] : llvm::zip_equal(result.dims, shape))
    if (size == 1)
      factors.clear();
  return result;
}

std::optional<Layout> Layout::resized(int64_t dim, int64_t size) const {
  if (size % getPeriod(dim) != 0)
    return std::nullopt;
  Factors factors{{size / getPeriod(dim)}};
  llvm::append_range(factors, withoutOuterRegisters(dims[dim]));
  return with(dim, factors);
}

Layout Layout::permuted(ArrayRef<int64_t> order) const {
  return Layout(applyPermutation(ArrayRef(dims), order));
}

std::optional<Layout> Layout::reshaped(ArrayRef<int64_t> shape) const {
  Factors flat;
  for (const Factors &factors : dims)
    llvm::append_range(flat, factors);
  flat = normalize(flat);

  SmallVector<Factors> result(shape.size());
  for (int64_t dim = shape.size() - 1; dim >= 0; --dim)
    for (int64_t left = shape[dim]; left > 1;) {
      Factor inner = flat.pop_back_val();
      int64_t size = std::min(left, inner.size);
      if (std::max(left, inner.size) % size != 0)
        return std::nullopt;
      if (size < inner.size)
        flat.push_back({inner.size / size, inner.stride * size});
      result[dim].insert(result[dim].begin(), Factor{size, inner.stride});
      left /= size;
    }
  return Layout(result);
}

Layout Layout::warpReduced(int64_t dim) const {
  return with(dim, llvm::filter_to_vector(dims[dim], [](Factor f) { return f.isWarp(); }));
}

Layout Layout::gathered(int64_t dim) const { return with(dim, Factor{extent(dims[dim])}); }
