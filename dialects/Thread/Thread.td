include "dialects/Thread/Base.td"
include "dialects/Thread/ControlOps.td"
include "dialects/Thread/MemoryOps.td"
include "dialects/Thread/ComputeOps.td"
