#include "Flights.h"

#include "gemmc/Verify/WaitCounts.h"

using namespace gemmc;
using namespace gemmc::pipe;

/// The largest count that pipe.mma.await takes.
static constexpr int64_t kMaxPending = 7;

int64_t Flight::getPending() const { return loop ? 0 : newer; }

static Flight *find(Flights &flights, Value value) {
  Flight *found = llvm::find_if(flights, [&](const Flight &f) { return f.value == value; });
  return found == flights.end() ? nullptr : found;
}

static std::optional<Flight> take(Flights &flights, Value value) {
  Flight *found = find(flights, value);
  if (!found)
    return std::nullopt;
  Flight flight = *found;
  flights.erase(found);
  return flight;
}

static void waitUntil(int64_t pending, Flights &flights) {
  for (Flight &flight : flights) {
    if (pending <= flight.getPending()) {
      flight.finished = true;
      flight.loop = flight.overtaker = nullptr;
    }
    flight.newer = std::min(flight.newer, pending);
  }
}

LogicalResult FlightFlow::run(func::FuncOp kernel) {
  Flights flights;
  return kernel.isExternal() ? success() : Flow::run(kernel.front(), flights);
}

LogicalResult FlightFlow::visit(Operation *op, Flights &flights) {
  if (auto start = dyn_cast<MmaStartOp>(op)) {
    std::optional<Flight> chained = take(flights, start.getAcc());
    take(flights, start);
    for (Flight &flight : flights) {
      flight.newer = std::min(flight.newer + 1, kMaxPending);
      flight.overtaker = flight.finished ? nullptr : op;
    }
    flights.push_back({.value = start, .start = op, .loop = chained ? chained->loop : nullptr});
    return started(start, flights);
  }
  if (auto await = dyn_cast<MmaAwaitOp>(op)) {
    Flight flight = take(flights, await.getMma()).value_or(Flight{.start = op});
    if (failed(awaiting(await, flight)))
      return failure();
    waitUntil(await.getPending().value_or(flight.getPending()), flights);
  } else if (isa<MmaRetireOp>(op)) {
    waitUntil(1, flights);
    return retired(op, flights);
  }
  return success();
}

static bool hasMmas(Operation *loop) {
  auto stop = [](Operation *op) {
    return isa<MmaStartOp, MmaAwaitOp, MmaRetireOp>(op) ? WalkResult::interrupt()
                                                        : WalkResult::advance();
  };
  return loop->walk(stop).wasInterrupted();
}

LogicalResult FlightFlow::rename(Operation *edge, ValueRange from, ValueRange to,
                                 Flights &flights) {
  Operation *owner = isYield(edge) ? edge->getParentOp() : edge;
  for (Flight &flight : flights) {
    if (isa<LoopLikeOpInterface>(owner) && !flight.finished && !flight.loop &&
        (llvm::is_contained(from, flight.value) || hasMmas(owner)))
      flight.loop = owner;
    flight.value = getNewName(flight.value, from, to);
  }
  return success();
}

LogicalResult FlightFlow::join(Operation *, Flights &flights, const Flights &others) {
  for (const Flight &other : others) {
    Flight *flight = find(flights, other.value);
    if (!flight)
      continue;
    flight->finished &= other.finished;
    flight->newer = std::min(flight->newer, other.newer);
    flight->overtaker = flight->overtaker ? flight->overtaker : other.overtaker;
    flight->loop = flight->loop ? flight->loop : other.loop;
  }
  return success();
}

namespace {
struct CountFinder : FlightFlow {
  LogicalResult awaiting(MmaAwaitOp await, const Flight &flight) override {
    counts[await] = flight.getPending();
    return success();
  }

  DenseMap<MmaAwaitOp, int64_t> counts;
};
} // namespace

void gemmc::deriveWaitCounts(func::FuncOp kernel) {
  CountFinder finder;
  (void)finder.run(kernel);
  for (auto [await, count] : finder.counts)
    if (!await.getPending())
      await.setPending(count);
}
