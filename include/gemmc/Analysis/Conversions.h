// Which operands a converter can make.
//
// A converter is a role of a few warps that stands between two rings. It reads loaded tiles from
// the first, widens, scales or transposes them, and writes an MMA's operand to the second. The
// consumer then spends no instruction on that operand, and its warpgroups meet at no barrier.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

struct Conversion {
  /// The operations on tiles that make the operand, each after those that it uses.
  SmallVector<Operation *> steps;
  SmallVector<tile::LoadOp> loads;

  /// Nothing unless any part of `matrix` can be made from loads that can go through a ring, and
  /// from scalars that a role other than the consumer can compute.
  static std::optional<Conversion> find(Value matrix);

  /// Whether it does more than move elements.
  bool hasArithmetic() const;
};

/// The converter's warps, where the schedule leaves that open. Two fit beside the producers, in
/// their warpgroup. Four take another, and with it some of the consumer's registers.
int64_t chooseConverterWarps(bool hasArithmetic, int64_t warpgroups);

/// An operand of this many bytes or fewer costs the consumer too little to be worth a converter.
inline constexpr int64_t kSmallOperandBytes = 4096;

/// A consumer can also make an operand for other consumers, from a dot that it runs alone. These
/// bound that dot's columns and the operand's rows, by the registers that they take.
inline constexpr int64_t kMostLeadColumns = 128, kMostHandedRowBytes = 256;

} // namespace gemmc
