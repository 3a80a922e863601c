// Counts a candidate's items, iterations and bytes at the sizes of one call.

#include "gemmc/Model/Estimate.h"

#include <cmath>

using namespace gemmc;
using namespace gemmc::model;

static double countBlocks(const Length &loop, double length, const Sizes &sizes) {
  return std::ceil(loop.size == kNone ? length : length / double(sizes[loop.size]));
}

namespace {
class Counter {
public:
  Counter(const Workload &workload, const Candidate &candidate, const Extents &extents,
          const Gpu &gpu)
      : workload(workload), sizes(candidate.sizes), schedule(candidate.schedule), extents(extents),
        gpu(gpu) {}

  Launch run() {
    countItems();
    countIterations();
    launch.traffic.resize(workload.views.size());
    for (auto [index, body] : llvm::enumerate(workload.bodies)) {
      double &missing = launch.missingRows.emplace_back();
      for (const Access &access : body.accesses) {
        addTraffic(access, index);
        missing += access.feedsMma ? countMissingRows(access) : 0;
        launch.hasConstants |= access.feedsMma && workload.views[access.view].isConstant;
      }
    }
    findReuse();
    findPasses();
    return std::move(launch);
  }

private:
  void countItems() {
    launch.items = double(schedule.getClusterSize());
    for (auto [axis, length, ctas] :
         llvm::zip_equal(workload.axes, extents.axes, schedule.cluster)) {
      counts.push_back(std::max(countBlocks(axis.length, length, sizes), 1.0));
      launch.clustersAlong.push_back(std::ceil(counts.back() / double(ctas)));
      launch.items *= launch.clustersAlong.back();
      if (axis.length.size != kNone)
        launch.filled *= std::min(length / double(sizes[axis.length.size]), 1.0);
    }
    size_t last = launch.fastestAxis = counts.size() - 1;
    if (last > 0 && schedule.band.value_or(8) > 1 && launch.clustersAlong[last - 1] > 1)
      --launch.fastestAxis;
    launch.sms = double(gpu.countUsableSms(schedule.getClusterSize()));
    waves = std::ceil(launch.items / launch.sms);
  }

  void countIterations() {
    constexpr size_t samples = Extents::kQuantiles.size();
    SmallVector<std::array<double, samples>, 3> sampled(workload.bodies.size());
    std::array<double, samples> work{};
    for (auto [index, body] : llvm::enumerate(workload.bodies)) {
      double total = 0;
      for (size_t sample = 0; sample < samples; ++sample) {
        double own = countBlocks(body.length, extents.bodies[index][sample], sizes);
        own = body.canSplit ? std::ceil(own / double(*schedule.splitK)) : own;
        own *= body.parent == kNone ? 1 : sampled[body.parent][sample];
        total += sampled[index][sample] = own;
        work[sample] += own;
      }
      launch.iterations.push_back(total / samples);
    }
    launch.imbalance = *llvm::max_element(work) * samples / llvm::sum_of(work);
  }

  /// In a mean iteration of the CTA that ends last, which has at least one tile at each edge.
  double countMissingRows(const Access &access) const {
    double missing = 0;
    for (auto [dim, axis] : llvm::enumerate(access.edges)) {
      if (axis == kNone)
        continue;
      int64_t size = access.shape[dim].at(sizes);
      double length = extents.axes[axis], step = double(size);
      if (const auto &shift = workload.axes[axis].shift;
          shift && schedule.shiftEdges.value_or(false) && length > step)
        step = double(std::min(shift->getStep(size), size));
      double rowBytes = double(access.shape.count(sizes) * access.elementBytes) / double(size);
      missing += (std::ceil(length / step) * step - length) * rowBytes / 128 /
                 std::min(waves, launch.clustersAlong[axis]);
    }
    return missing;
  }

  void addTraffic(const Access &access, size_t body) {
    double iterations = launch.iterations[body];
    iterations *= workload.findSplitLoop(workload.bodies[body]) ? double(*schedule.splitK) : 1;
    const View &view = workload.views[access.view];
    Launch::Traffic &traffic = launch.traffic[access.view];
    double bytes = double(access.shape.count(sizes) * access.elementBytes) * iterations,
           readers = 1;
    for (auto [axis, count] : llvm::enumerate(counts))
      if (access.axes >> std::min<size_t>(axis, 31) & 1)
        bytes *= count;
      else
        readers *= launch.clustersAlong[axis];
    // Whatever is asked for beyond the view's size is padding, or is asked for by several items.
    // Only the accesses of one body are added up: another body makes another pass over the view.
    double asked = askedBy[{access.view, body}] += bytes;
    traffic.bytes = std::max(traffic.bytes, std::min(asked, extents.viewBytes[access.view]));
    if (traffic.bytes > 0)
      readers *= std::max(asked * launch.filled / traffic.bytes, 1.0);
    traffic.readers = std::max(traffic.readers, readers);
    traffic.isWritten |= access.isStore;
    traffic.isWeight |= access.feedsMma && view.isStatic;
    traffic.isEvictedFirst =
        schedule.eviction && schedule.getEviction(view.value) == tile::Eviction::First;
    if (access.contiguous != kNone)
      traffic.rowBytes = double(access.shape[access.contiguous].at(sizes) * access.elementBytes);
    axesOf[access.view] |= access.axes;
  }

  /// The work loop walks down a band of rows for each column, and then starts on the next band. So
  /// what the columns need is read again for each band, and what a band needs for each wave in it.
  void findReuse() {
    if (counts.size() < 2)
      return;
    size_t last = counts.size() - 1;
    double rows = launch.clustersAlong[last - 1], columns = launch.clustersAlong[last];
    double planes = launch.items / double(schedule.getClusterSize()) / rows / columns;
    double wavesInPlane = std::max(waves / planes, 1.0);
    double bands =
        std::min(std::max(std::round(rows / double(schedule.band.value_or(8))), 1.0), wavesInPlane);
    double inBand = 0, inWave = 0;
    auto spans = [&](size_t view, size_t axis) { return bool(axesOf.lookup(view) >> axis & 1); };
    for (auto [view, traffic] : llvm::enumerate(launch.traffic)) {
      double bytes = traffic.bytes / planes / (spans(view, last - 1) ? bands : 1);
      bytes *= !traffic.isEvictedFirst;
      inBand += bytes;
      inWave += bytes / (spans(view, last) ? wavesInPlane / bands : 1);
    }
    for (auto [view, traffic] : llvm::enumerate(launch.traffic)) {
      if (spans(view, last) == spans(view, last - 1))
        continue;
      traffic.turns = spans(view, last) ? bands : wavesInPlane / bands;
      traffic.reuseDistance = spans(view, last) ? inBand : inWave;
    }
  }

  /// A view that an item reads in one loop, and again in another, must stay in L2 in between.
  void findPasses() {
    double resident = std::min(launch.sms * double(*schedule.ctasPerSm) / launch.items, 1.0);
    for (auto [view, traffic] : llvm::enumerate(launch.traffic)) {
      double asked = 0, most = 0;
      for (size_t body = 0; body < workload.bodies.size(); ++body) {
        asked += askedBy.lookup({int(view), body});
        most = std::max(most, askedBy.lookup({int(view), body}));
      }
      if (asked <= most || traffic.isWritten)
        continue;
      // Bodies that each take a part of the view make one pass between them.
      double whole = std::min(asked, extents.viewBytes[view]);
      traffic.turns *= std::max(asked * std::min(traffic.bytes / most, 1.0) / whole, 1.0);
      traffic.bytes = whole;
      traffic.reuseDistance = std::max(traffic.reuseDistance, whole * resident);
    }
  }

  const Workload &workload;
  const Sizes &sizes;
  const tile::Schedule &schedule;
  const Extents &extents;
  const Gpu &gpu;
  Launch launch;
  SmallVector<double, 3> counts;
  llvm::SmallDenseMap<size_t, unsigned, 8> axesOf;
  llvm::SmallDenseMap<std::pair<int, size_t>, double, 8> askedBy;
  double waves = 1;
};
} // namespace

Launch Launch::of(const Workload &workload, const Candidate &candidate, const Extents &extents,
                  const Gpu &gpu) {
  return Counter(workload, candidate, extents, gpu).run();
}
