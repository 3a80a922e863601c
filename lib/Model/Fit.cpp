// Levenberg-Marquardt on the logarithms of the coefficients and of the times. What matters is which
// trial of a contest the model puts first. So an error that all of a contest share counts for
// little, and so does a trial that both the clock and the model find slow.

#include "gemmc/Model/Fit.h"

#include "llvm/Support/Parallel.h"

#include <cmath>

using namespace gemmc;
using namespace gemmc::model;

using Vector = std::vector<double>;

static constexpr int kRounds = 25;
/// The part of a contest's mean error that is forgiven.
static constexpr double kForgiven = 0.75;
/// An error beyond this counts in proportion, not by its square.
static constexpr double kOutlier = 0.04;
/// What it costs to move a coefficient by a factor of e, as the square of an error.
static constexpr double kPrior = 0.003;

/// Solves a symmetric positive definite system, whose last column is its right-hand side.
static Vector solve(std::vector<Vector> rows) {
  size_t size = rows.size();
  for (size_t pivot = 0; pivot < size; ++pivot)
    for (size_t row = 0; row < size; ++row) {
      double factor = row == pivot ? 0 : rows[row][pivot] / rows[pivot][pivot];
      for (size_t column = pivot; column <= size; ++column)
        rows[row][column] -= factor * rows[pivot][column];
    }
  Vector solution;
  for (size_t row = 0; row < size; ++row)
    solution.push_back(rows[row][size] / rows[row][row]);
  return solution;
}

static double dot(const Vector &a, const Vector &b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

namespace {
class Fitter {
public:
  Fitter(ArrayRef<Contest> given, const Coefficients &start)
      : start(start), steps(Coefficients::getEntries().size()) {
    llvm::copy_if(given, std::back_inserter(contests),
                  [](ArrayRef<Trial> contest) { return !contest.empty(); });
  }

  Coefficients run() {
    double damping = 1e-2;
    for (int round = 0; round < kRounds; ++round) {
      reweigh();
      Vector errors = getErrors(steps);
      std::vector<Vector> system = linearize(errors);
      while (damping < 1e6) {
        std::vector<Vector> damped = system;
        for (auto [index, row] : llvm::enumerate(damped))
          row[index] += damping;
        Vector moved = steps;
        for (auto [step, change] : llvm::zip_equal(moved, solve(damped)))
          step -= std::clamp(change, -1.0, 1.0);
        if (getCost(getErrors(moved), moved) < getCost(errors, steps)) {
          steps = moved;
          break;
        }
        damping *= 4;
      }
      damping = std::max(damping / 4, 1e-4);
    }
    return getCoefficients(steps);
  }

private:
  Coefficients getCoefficients(const Vector &logarithms) const {
    Coefficients result = start;
    for (auto [entry, step] : llvm::zip_equal(Coefficients::getEntries(), logarithms))
      result.*entry.second *= std::exp(step);
    return result;
  }

  Vector estimateAll(ArrayRef<Trial> contest, const Coefficients &coefficients) const {
    Vector times;
    for (const Trial &trial : contest)
      times.push_back(estimate(trial.schedule, trial.demand, trial.launch, trial.gpu, coefficients)
                          .nanoseconds);
    return times;
  }

  /// One for each trial, with its weight.
  Vector getErrors(const Vector &logarithms) const {
    Coefficients coefficients = getCoefficients(logarithms);
    Vector all;
    for (auto [contest, weight] : llvm::zip_equal(contests, weights)) {
      Vector errors = estimateAll(contest, coefficients);
      double mean = 0;
      for (auto [error, trial, own] : llvm::zip_equal(errors, contest, weight)) {
        error = std::log(error / trial.nanoseconds);
        mean += error * own * own;
      }
      mean /= dot(weight, weight);
      for (auto [error, own] : llvm::zip_equal(errors, weight))
        all.push_back((error - kForgiven * mean) * own);
    }
    return all;
  }

  void reweigh() {
    weights.clear();
    for (ArrayRef<Trial> contest : contests) {
      Vector times = estimateAll(contest, getCoefficients(steps)), &weight = weights.emplace_back();
      double fastest = INFINITY, least = *llvm::min_element(times), mean = 0;
      for (auto [trial, time] : llvm::zip_equal(contest, times)) {
        fastest = std::min(fastest, trial.nanoseconds);
        mean += std::log(time / trial.nanoseconds) / double(contest.size());
      }
      for (auto [trial, time] : llvm::zip_equal(contest, times)) {
        double error = std::abs(std::log(time / trial.nanoseconds) - kForgiven * mean);
        weight.push_back(std::pow(std::max(fastest / trial.nanoseconds, least / time), 3) *
                         std::sqrt(kOutlier / std::max(error, kOutlier)));
      }
    }
  }

  /// The normal equations for a step from here.
  std::vector<Vector> linearize(const Vector &errors) const {
    constexpr double nudge = 1e-4;
    std::vector<Vector> slopes(steps.size()), system(steps.size());
    llvm::parallelFor(0, steps.size(), [&](size_t index) {
      Vector nudged = steps;
      nudged[index] += nudge;
      slopes[index] = getErrors(nudged);
      for (auto [slope, error] : llvm::zip_equal(slopes[index], errors))
        slope = (slope - error) / nudge;
    });
    llvm::parallelFor(0, steps.size(), [&](size_t row) {
      for (const Vector &column : slopes)
        system[row].push_back(dot(slopes[row], column));
      system[row][row] += kPrior;
      system[row].push_back(dot(slopes[row], errors) + kPrior * steps[row]);
    });
    return system;
  }

  static double getCost(const Vector &errors, const Vector &logarithms) {
    return dot(errors, errors) + kPrior * dot(logarithms, logarithms);
  }

  std::vector<ArrayRef<Trial>> contests;
  Coefficients start;
  /// The logarithm of each coefficient, against its start.
  Vector steps;
  std::vector<Vector> weights;
};
} // namespace

Coefficients model::fit(ArrayRef<Contest> contests, const Coefficients &start) {
  return Fitter(contests, start).run();
}
