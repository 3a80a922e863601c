// The shape of a kernel that is split into roles.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

/// Checks that each operation stands in a role that can run it, and that only values with a place
/// in registers pass through loops and branches. Gives the first consumer.
FailureOr<pipe::RoleOp> verifyRoles(func::FuncOp kernel);

} // namespace gemmc
