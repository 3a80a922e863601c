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
    for (auto [body, iterations] : llvm::zip_equal(workload.bodies, launch.iterations)) {
      double &missing = launch.missingRows.emplace_back();
      for (const Access &access : body.accesses) {
        addTraffic(access, iterations * (body.onlyAccumulates ? double(*schedule.splitK) : 1));
        missing += access.feedsMma ? countMissingRows(access) : 0;
        launch.hasConstants |= access.feedsMma && workload.views[access.view].isConstant;
      }
    }
    findReuse();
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
        own = body.onlyAccumulates ? std::ceil(own / double(*schedule.splitK)) : own;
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
      double rowBytes = double(access.shape.count(sizes) / size * access.elementBytes);
      missing += (std::ceil(length / step) * step - length) * rowBytes / 128 /
                 std::min(waves, launch.clustersAlong[axis]);
    }
    return missing;
  }

  void addTraffic(const Access &access, double iterations) {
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
    double inside = std::min(traffic.bytes + bytes, extents.viewBytes[access.view]) - traffic.bytes;
    traffic.bytes += inside;
    if (inside > 0)
      readers *= std::max(bytes * launch.filled / inside, 1.0);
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

  const Workload &workload;
  const Sizes &sizes;
  const tile::Schedule &schedule;
  const Extents &extents;
  const Gpu &gpu;
  Launch launch;
  SmallVector<double, 3> counts;
  llvm::SmallDenseMap<size_t, unsigned, 8> axesOf;
  double waves = 1;
};
} // namespace

Launch Launch::of(const Workload &workload, const Candidate &candidate, const Extents &extents,
                  const Gpu &gpu) {
  return Counter(workload, candidate, extents, gpu).run();
}
