// What each way of loading a tile was measured to cost, as `python -m gemmc.calibrate` writes it.
#pragma once

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

#include <map>
#include <string>
#include <vector>

namespace gemmc {

/// One way of loading a tile.
struct LoadKind {
  /// "mma" or "registers".
  std::string consumer;
  std::string transfer;
  /// The longest aligned run of bytes, up to 16.
  int64_t vector = 16;
  /// The CTAs of a cluster that all want the tile.
  int64_t ctas = 1;
  bool gathered = false;

  bool operator==(const LoadKind &) const = default;
};

/// In nanoseconds.
struct LoadCost {
  /// From one tile to the next through a single slot, on an idle GPU.
  double latency;
  /// From one tile to the next through a deep ring, with every SM doing the same.
  double interval;
};

struct Measurements {
  struct Curve {
    LoadKind kind;
    std::vector<int64_t> bytes;
    std::vector<double> latency, interval;
  };

  std::string target;
  std::string card;
  /// The nanoseconds that an SM's TMA unit takes for each box, however small.
  double tmaBox;
  std::vector<Curve> curves;
  /// The cost model's coefficients, by name. A file may leave out any or all of them.
  std::map<std::string, double> model;

  /// Those of one card, which stand in for every target that has none of its own.
  static const Measurements &getBuiltIn();
  static llvm::Expected<Measurements> parse(llvm::StringRef text);

  /// Reads the curve that is most like `kind`.
  LoadCost estimate(const LoadKind &kind, int64_t bytes) const;
};

} // namespace gemmc
