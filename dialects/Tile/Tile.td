include "dialects/Tile/Base.td"
include "dialects/Tile/Schedule.td"
include "dialects/Tile/MemoryOps.td"
include "dialects/Tile/ValueOps.td"
