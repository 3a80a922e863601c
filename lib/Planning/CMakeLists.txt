gemmc_mlir_library(GemmcPlanning
  AllocateRegisters.cpp AllocateSharedMemory.cpp AssignLayouts.cpp Buffers.cpp CheckKernel.cpp
  Chunks.cpp DeriveCounts.cpp DistributeWork.cpp ExpandDots.cpp FormRings.cpp HoistScales.cpp OverlapEpilogue.cpp
  PipelineMmas.cpp PlanDependentLaunch.cpp PlanStores.cpp PlanTma.cpp PlanTransfers.cpp
  Relays.cpp ResolveSchedule.cpp Rewriting.cpp ShiftEdges.cpp SimplifyTiles.cpp SplitK.cpp SplitRoles.cpp
  ConvertedDots.cpp Parts.cpp TransferCosts.cpp
  AddForwarders.cpp CheckRequests.cpp HoldIndices.cpp OrderUpdates.cpp PlaceSums.cpp
  RecordTimeline.cpp ReuseRings.cpp
  HoistLoads.cpp OrderStores.cpp Overlaps.cpp PadTiles.cpp Races.cpp Scans.cpp
  Balance.cpp Chains.cpp Masks.cpp PingPong.cpp Products.cpp Reassociate.cpp RotateLoops.cpp SkipMasks.cpp
  Orientations.cpp WarnOfSlowPaths.cpp
  Converter.cpp CutConversions.cpp Handovers.cpp PlanConsumers.cpp PlanConversions.cpp SplitConsumers.cpp
  LINK GemmcAnalysis GemmcVerify MLIRDialectUtils MLIRTransforms)
