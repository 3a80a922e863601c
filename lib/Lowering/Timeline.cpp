// Lowers the records of the timeline. docs/launch-plan.md gives the log's format.

#include "Arithmetic.h"
#include "GlobalMemory.h"

using namespace gemmc;
using namespace gemmc::pipe;

/// The two clocks that open a lane's records, and again close them.
static constexpr int64_t kClockRecords = 2;

static Int readClock(Site &site, StringRef clock) {
  return site.integer(thread::SpecialOp::create(site, site.getI64Type(), clock));
}

static void writeRecord(Site &site, Value log, Int position, Value record, Value when) {
  // A consumer has a lane for each warpgroup, and a producer one.
  RoleOp role = site.getRole();
  int64_t warpsPerLane = role.isConsumer() ? 4 : role.getWarps();
  Int warp = site.warp() - int64_t(role.isConsumer() ? *role.getFirstWarp() : 0);
  GlobalPlace place = locate(site, tile::Access{log},
                             {site.cta(), warp / warpsPerLane + site.getTimelineLane(), position});
  Int isScribe = (site.warp() % warpsPerLane | site.lane()).equals(0);
  thread::StoreGlobalOp::create(site, place.address, place.inside & isScribe & when,
                                Arithmetic(site).pack(record));
}

static void lowerRecord(RecordOp op, Site &site) {
  Value log = op.getLog();
  Int length = getSize(site, log, 2);
  if (!op.getEvent()) {
    Int first = op.getEnd() ? length - kClockRecords : site.integer(0);
    writeRecord(site, log, first, readClock(site, "globaltimer"), site.always());
    writeRecord(site, log, first + 1, readClock(site, "clock64"), site.always());
    return;
  }
  int64_t event = site.kernel.plan.addTimelineEvent(*op.getEvent(), op.getLoc());
  Value records = site.getVariable(nullptr, "records", site.getI32Type());
  Int count = site.read(records);
  site.write(records, count + 1);
  Int record = readClock(site, "clock64") * (1 << 16) | ((event + 1) * 2 + op.getEnd());
  writeRecord(site, log, count + kClockRecords, record, count < length - 2 * kClockRecords);
}

void gemmc::addTimelinePatterns(Patterns &patterns) { patterns.add(lowerRecord); }
