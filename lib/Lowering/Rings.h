// A ring's mbarriers: the full one of each slot, then the empty ones, then the landing ones of each
// field that is filled by dsm.
#pragma once

#include "Site.h"

namespace gemmc {

Int getFullBarrier(Site &site, pipe::RingOp ring, Int slot);
/// Where this CTA's own part of a dsm copy into `field` lands.
Int getLandingBarrier(Site &site, pipe::FieldOp field, Int slot);

} // namespace gemmc
