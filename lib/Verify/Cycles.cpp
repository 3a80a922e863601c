// Proves that no cycle of three or more roles can wait at once.
//
// Join two roles by an edge wherever one fills a ring that the other reads. In a deadlock, roles
// wait for each other round a cycle of those edges, or both ways along one edge. Progress.cpp rules
// out the latter, which is all that can happen in a tree. A converter closes a cycle if the
// producer that feeds it also feeds the consumer:
//
//     producer 0 ──▶ the converter ──▶ the consumer
//          └──────────────────────────────▲
//
// So the roles that lie on cycles are run here together, as Progress.cpp runs two. No step disables
// another, so one order that completes proves all. A loop or a branch is entered at once by all the
// roles that use its rings, while the others stand still.

#include "Rings.h"
#include "Twins.h"

#include "gemmc/Analysis/Protocols.h"
#include "gemmc/Analysis/Scalars.h"

#include "llvm/ADT/MapVector.h"

#include <map>

using namespace gemmc;
using namespace gemmc::pipe;

/// The roles that are left once those with at most one edge have been taken away, again and again.
static SmallVector<RoleOp> findRolesOnCycles(func::FuncOp kernel) {
  SetVector<std::pair<RoleOp, RoleOp>> edges;
  for (RingOp ring : kernel.getOps<RingOp>())
    for (RoleOp producer : getProducers(ring))
      for (RoleOp consumer : getConsumers(ring))
        edges.insert({producer, consumer});
  SmallVector<RoleOp> roles(kernel.getOps<RoleOp>());
  auto isLeaf = [&](RoleOp role) {
    return llvm::count_if(edges,
                          [&](auto edge) { return edge.first == role || edge.second == role; }) < 2;
  };
  for (RoleOp *leaf; (leaf = llvm::find_if(roles, isLeaf)) != roles.end(); roles.erase(leaf))
    edges.remove_if([&](auto edge) { return edge.first == *leaf || edge.second == *leaf; });
  return roles;
}

namespace {
/// How many slots of a ring a role has taken, and given up.
struct Count {
  int64_t taken = 0, given = 0;
};
/// By ring and role.
using Counts = std::map<std::pair<Operation *, Operation *>, Count>;
/// For each role that is running, its next step, or the loop or branch that holds it; null at the
/// end of its block.
using Positions = llvm::SmallMapVector<Operation *, Operation *, 4>;

class Prover {
public:
  explicit Prover(ArrayRef<RoleOp> roles) : roles(roles) {
    auto isHere = [&](RoleOp role) { return llvm::is_contained(roles, role); };
    for (RingOp ring : tile::getKernel(roles.front()).getOps<RingOp>()) {
      Sides own{llvm::filter_to_vector(getProducers(ring), isHere),
                llvm::filter_to_vector(getConsumers(ring), isHere)};
      if (!own.producers.empty() && !own.consumers.empty())
        sides[ring] = std::move(own);
    }
    for (RoleOp role : roles)
      role.walk([&](RingStepOpInterface step) {
        RingOp ring = step.getRingOp().getOwner();
        for (Operation *op = step; op != role && sides.contains(ring); op = op->getParentOp())
          ringsIn[op].insert(ring);
      });
  }

  LogicalResult prove() {
    Positions start;
    for (RoleOp role : roles)
      start[role] = findFirst(role.getRegion());
    Counts counts;
    return run(start, counts);
  }

private:
  struct Sides {
    SmallVector<RoleOp> producers, consumers;

    auto all() const { return llvm::concat<const RoleOp>(producers, consumers); }
  };

  Operation *findFrom(Operation *op) const {
    while (op && !ringsIn.contains(op))
      op = op->getNextNode();
    return op;
  }

  Operation *findFirst(Region &region) const {
    return region.empty() || region.front().empty() ? nullptr : findFrom(&region.front().front());
  }

  /// A role that `step` has to wait for; null if there is none.
  RoleOp findBlocker(RingStepOpInterface step, Counts &counts) {
    RingOp ring = step.getRingOp().getOwner();
    bool fills = isa<AcquireOp>(step);
    int64_t needed =
        counts[{ring, getRole(step)}].taken + 1 - (fills ? int64_t(*ring.getDepth()) : 0);
    for (RoleOp other : fills ? sides[ring].consumers : sides[ring].producers)
      if (step.takesSlot() && counts[{ring, other}].given < needed)
        return other;
    return nullptr;
  }

  bool takeSteps(Positions &positions, Counts &counts) {
    bool moved = false;
    for (auto &[role, next] : positions)
      for (RingStepOpInterface step;
           (step = dyn_cast_or_null<RingStepOpInterface>(next)) && !findBlocker(step, counts);
           next = findFrom(next->getNextNode())) {
        Count &count = counts[{step.getRingOp().getOwner(), role}];
        ++(step.takesSlot() ? count.taken : count.given);
        moved = true;
      }
    return moved;
  }

  /// The roles that must enter `control` together; none unless each has reached its counterpart.
  Positions findParty(Operation *control, const Positions &positions) {
    Positions party;
    party[getRole(control)] = control;
    for (size_t next = 0; next < party.size(); ++next)
      for (Operation *ring : ringsIn[party.begin()[next].second])
        for (RoleOp role : sides[ring].all()) {
          Operation *other = positions.lookup(role);
          if (!other || other->getName() != control->getName() ||
              !twins.areEqual(getControls(control), getControls(other)))
            return {};
          party[role] = other;
        }
    return party;
  }

  LogicalResult runRegion(const Positions &party, unsigned index, Counts &counts) {
    Positions inside;
    for (auto [role, control] : party)
      inside[role] = findFirst(control->getRegion(index));
    return run(inside, counts);
  }

  LogicalResult runControl(const Positions &party, Counts &counts) {
    for (Operation *a : llvm::make_second_range(party))
      for (Operation *b : llvm::make_second_range(party))
        twins.pair(a, b);
    Operation *control = party.front().second;
    Counts taken = counts;
    if (failed(runRegion(party, 0, taken)) ||
        (isa<scf::IfOp>(control) && failed(runRegion(party, 1, counts))))
      return failure();
    // Induction needs each ring to be as full on one path as on the other.
    for (auto &[ring, own] : sides) {
      auto getGain = [&](RoleOp role) {
        return taken[{ring, role}].taken - counts[{ring, role}].taken;
      };
      if (!llvm::all_equal(llvm::map_range(own.all(), getGain)))
        return control->emitError("the roles of ")
               << describe(cast<RingOp>(ring)) << " take different numbers of its slots in here";
    }
    return success();
  }

  LogicalResult run(Positions positions, Counts &counts) {
    while (true) {
      while (takeSteps(positions, counts)) {
      }
      if (llvm::none_of(llvm::make_second_range(positions), [](Operation *op) { return op; }))
        return success();
      Positions party;
      for (Operation *next : llvm::make_second_range(positions))
        if (party.empty() && next && next->getNumRegions() > 0)
          party = findParty(next, positions);
      if (party.empty())
        return refuse(positions, counts);
      if (failed(runControl(party, counts)))
        return failure();
      for (auto [role, control] : party)
        positions[role] = findFrom(control->getNextNode());
    }
  }

  LogicalResult refuse(const Positions &positions, Counts &counts) {
    SmallVector<Operation *> stuck = llvm::filter_to_vector(llvm::make_second_range(positions),
                                                            [](Operation *op) { return op; });
    bool allWait = llvm::all_of(stuck, llvm::IsaPred<RingStepOpInterface>);
    InFlightDiagnostic error = stuck.front()->emitError(
        allWait ? "possible deadlock: these roles wait for each other in a cycle"
                : "cannot prove that these roles, which feed each other in a cycle, keep in step");
    for (Operation *op : stuck) {
      Diagnostic &note = error.attachNote(op->getLoc()) << getRole(op).describe();
      auto step = dyn_cast<RingStepOpInterface>(op);
      if (!step) {
        note << " has reached this " << (isa<scf::IfOp>(op) ? "branch" : "loop");
        continue;
      }
      note << " waits here for " << findBlocker(step, counts).describe() << " to "
           << (isa<AcquireOp>(op) ? "release" : "publish") << " a slot of "
           << describe(step.getRingOp());
    }
    error.attachNote() << "give the roles the same loops and branches, and have them use their "
                          "rings in the same order";
    return error;
  }

  ArrayRef<RoleOp> roles;
  /// For each ring that has these roles on both of its sides.
  llvm::MapVector<Operation *, Sides> sides;
  /// For each step of such a ring, and each loop or branch around one.
  DenseMap<Operation *, SetVector<Operation *>> ringsIn;
  Twins twins;
};
} // namespace

LogicalResult gemmc::verifyCycles(func::FuncOp kernel) {
  SmallVector<RoleOp> roles = findRolesOnCycles(kernel);
  return roles.empty() ? success() : Prover(roles).prove();
}
