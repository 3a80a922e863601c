// A server should compile a few kernels once, and never again. So the best choices at a sample of
// points are pooled, and taken from the pool in the order of the time that they save. Every other
// point gets the best of those taken.

#include "gemmc/Model/Search.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

#include <cmath>

using namespace gemmc;
using namespace gemmc::model;

using Values = SmallVector<int64_t>;

static constexpr size_t kMostEntries = 12;
/// Variables beyond these are taken to have one usual value.
static constexpr size_t kMostVariables = 3;
static constexpr int64_t kUsualValue = 1024;
/// The list is long enough once no sample loses more than this.
static constexpr double kTolerance = 1.003;

static Values getSamples(size_t variables, bool hasDots) {
  Values samples = variables == 2 ? Values{1, 16, 64, 256, 1024, 4096, 16384} //
                                  : Values{1, 32, 512, 8192};
  if (variables == 1)
    // Sizes just past a whole tile lose most, so they are sampled too.
    samples = {1,    8,    16,   24,   32,   48,   64,    72,    96,    128,  136,
               192,  256,  264,  384,  512,  520,  768,   1024,  1032,  1536, 2048,
               2056, 3072, 4096, 4104, 6144, 8192, 16384, 32760, 131000};
  // With no dots, one dimension may hold all the work, and it takes millions to fill the GPU.
  if (!hasDots)
    samples.append(variables == 1 ? Values{1 << 19, 1 << 21, 1 << 25} : Values{1 << 21});
  return samples;
}

static Values getLimits(size_t variables, bool hasDots) {
  Values limits;
  // Ranges are a fixed part of their values wide, but no narrower than the smallest tile.
  int64_t parts = variables == 1 ? 32 : variables == 2 ? 2 : 1;
  for (int64_t value = 1; value <= (variables == 1 ? 1 << 17 : 1 << 14);) {
    limits.push_back(value);
    parts = value < 1 << 14 ? parts : 2;
    value +=
        std::max<int64_t>(llvm::bit_floor(uint64_t(value)) / parts, std::min<int64_t>(value, 8));
  }
  while (!hasDots && limits.back() < (variables == 1 ? 1 << 24 : 1 << 20))
    limits.push_back(limits.back() * (variables == 1 ? 2 : 8));
  return limits;
}

/// Every combination of one value for each variable. The last variable varies fastest.
static std::vector<Point> makeGrid(ArrayRef<Values> axes) {
  std::vector<Point> grid(1);
  for (const Values &axis : axes) {
    std::vector<Point> longer;
    for (const Point &point : grid)
      for (int64_t value : axis)
        longer.emplace_back(point).push_back(value);
    grid = std::move(longer);
  }
  return grid;
}

const ShortList::Entry &ShortList::lookUp(const Point &point) const {
  size_t cell = 0;
  for (auto [own, value] : llvm::zip_equal(limits, point))
    cell = cell * (own.size() + 1) + (llvm::lower_bound(own, value) - own.begin());
  return entries[table[cell]];
}

/// Joins neighbouring ranges of the only variable that have the same entry.
static void joinRanges(ShortList &list) {
  Values limits;
  std::vector<size_t> table{list.table.front()};
  for (auto [limit, next] : llvm::zip_equal(list.limits.front(), llvm::drop_begin(list.table)))
    if (next != table.back()) {
      limits.push_back(limit);
      table.push_back(next);
    }
  list.limits = {limits};
  list.table = table;
}

ShortList Search::makeShortList() const {
  size_t sampled = std::min(variables.size(), kMostVariables);
  bool hasDots = variants.front().hasDots();
  SmallVector<Values> axes(sampled, getSamples(sampled, hasDots));
  axes.resize(variables.size(), {kUsualValue});
  std::vector<Point> samples = makeGrid(axes);

  std::vector<ShortList::Entry> pool;
  for (const Point &point : samples)
    for (Choice &choice : rank(point, 3))
      pool.push_back({std::move(choice), point});
  // For each sample, how many times as long as the best each of the pool takes.
  std::vector<std::vector<double>> losses;
  for (const Point &point : samples) {
    SmallVector<Extents> extents = evaluate(point);
    std::vector<double> &times = losses.emplace_back();
    for (const ShortList::Entry &entry : pool)
      times.push_back(estimate(entry.choice, extents[entry.choice.variant]).nanoseconds);
    double least = *llvm::min_element(times);
    for (double &time : times)
      time /= least;
  }

  bool bitsMayDiffer = variants.size() > 1 || variants.front().sumsAcrossTiles;
  size_t most = options.batchInvariant && bitsMayDiffer ? 1 : kMostEntries;
  SmallVector<size_t> taken;
  // Batches are most often powers of two, so those count for more.
  auto getLoss = [&](size_t extra, size_t skipped) {
    double total = 0;
    for (auto [point, loss] : llvm::zip_equal(samples, losses)) {
      double least = loss[extra];
      for (auto [place, entry] : llvm::enumerate(taken))
        least = place == skipped ? least : std::min(least, loss[entry]);
      total += (llvm::all_of(point, llvm::isPowerOf2_64) ? 4 : 1) * (least - 1) * least;
    }
    return total;
  };
  auto findBest = [&](size_t skipped) {
    std::vector<double> totals;
    for (size_t extra = 0; extra < pool.size(); ++extra)
      totals.push_back(getLoss(extra, skipped));
    return size_t(llvm::min_element(totals) - totals.begin());
  };
  auto isServed = [&](const std::vector<double> &loss) {
    return llvm::any_of(taken, [&](size_t entry) { return loss[entry] <= kTolerance; });
  };
  while (taken.size() < most && !llvm::all_of(losses, isServed))
    taken.push_back(findBest(most));
  // The first ones taken were compromises, which the later ones may have made needless.
  for (size_t place = 0; place < taken.size(); ++place)
    taken[place] = findBest(place);

  ShortList list;
  list.limits.assign(sampled, getLimits(sampled, hasDots));
  list.limits.resize(variables.size());
  axes = list.limits;
  for (Values &axis : axes)
    axis.push_back(axis.empty() ? kUsualValue : 2 * axis.back());
  llvm::SmallDenseMap<size_t, size_t, 16> places;
  for (const Point &point : makeGrid(axes)) {
    SmallVector<Extents> extents = evaluate(point);
    std::pair<double, size_t> best{INFINITY, 0};
    for (size_t entry : taken) {
      const Choice &choice = pool[entry].choice;
      best = std::min(best, {estimate(choice, extents[choice.variant]).nanoseconds, entry});
    }
    auto [place, isNew] = places.try_emplace(best.second, list.entries.size());
    if (isNew)
      list.entries.push_back(pool[best.second]);
    list.table.push_back(place->second);
  }
  if (variables.size() == 1)
    joinRanges(list);
  return list;
}
