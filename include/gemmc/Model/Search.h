// Chooses a kernel's open sizes and its schedule, by the cost model and with no timing.
#pragma once

#include "gemmc/Model/Estimate.h"

namespace gemmc::model {

struct SearchOptions {
  /// The most SMs to use.
  std::optional<int64_t> sms;
  /// What the driver reports of the memory and of L2. On an NVL card or a MIG instance, these are
  /// not the target's.
  std::optional<int64_t> peakBytesPerNs, l2Bytes;
  /// Allows only choices that all give the same bits.
  bool batchInvariant = false;
  /// What tracing has refused: a variant, and its open sizes. A size of 0 stands for any.
  SmallVector<std::pair<size_t, Sizes>> refused;
};

struct Choice {
  size_t variant;
  Candidate candidate;
  Demand demand;
  /// At the point that it was ranked for.
  Estimate estimate{};
};

/// A few choices that between them serve every value of a kernel's variables.
struct ShortList {
  struct Entry {
    Choice choice;
    Point madeFor;
  };
  std::vector<Entry> entries;
  /// For each variable, the largest value of each of its ranges but the last, which has no end.
  SmallVector<SmallVector<int64_t>> limits;
  /// The entry for each combination of ranges. The last variable's range varies fastest.
  std::vector<size_t> table;

  const Entry &lookUp(const Point &point) const;
};

class Search {
public:
  /// `variants` are alternative forms of one kernel. They must outlive the search.
  Search(ArrayRef<Workload> variants, SearchOptions options);

  /// Whether anything fits. If not, `describeMisfit` says what was tried.
  bool hasChoices() const { return !choices.empty(); }
  std::string describeMisfit() const;
  const Misfit &getNearestMisfit() const { return nearest.second; }

  /// The names of the coordinates of a Point.
  ArrayRef<std::string> getVariables() const { return variables; }
  ArrayRef<Workload> getVariants() const { return variants; }
  const Gpu &getGpu() const { return gpu; }

  /// The best `count` choices, fastest first.
  std::vector<Choice> rank(const Point &point, size_t count) const;
  /// What to try, in order, if `choice` turns out not to fit. Each needs less than the one before.
  std::vector<Choice> listFallbacks(const Choice &choice, const Point &point) const;
  ShortList makeShortList() const;

  Extents evaluate(size_t variant, const Point &point) const;
  Estimate estimate(const Choice &choice, const Extents &extents) const;

private:
  /// Every choice that suits the point, with the lesser fields of its schedule left out.
  std::vector<std::pair<double, const Choice *>> rankRoughly(ArrayRef<Extents> extents) const;
  Choice refine(Choice choice, const Extents &extents) const;
  SmallVector<Extents> evaluate(const Point &point) const;
  void enumerate(size_t variant, bool modest);
  void addSchedules(size_t variant, const Sizes &sizes, bool modest);
  bool add(size_t variant, const Candidate &candidate);

  ArrayRef<Workload> variants;
  SearchOptions options;
  Gpu gpu;
  Coefficients coefficients;
  SmallVector<std::string> variables;
  std::vector<Choice> choices;
  /// For a message, if nothing fits.
  std::pair<std::string, Misfit> nearest{"", {Misfit::Kind::Shape}};
  int64_t tried = 0;
};

/// Such as "M = 128, N = 256".
std::string describeSizes(const Workload &workload, const Sizes &sizes);

} // namespace gemmc::model
