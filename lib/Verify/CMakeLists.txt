gemmc_mlir_library(GemmcVerify
  Baton.cpp Cycles.cpp Flights.cpp Progress.cpp Roles.cpp Turns.cpp Twins.cpp
  VerifyAccumulators.cpp VerifyBudget.cpp
  VerifyHeadroom.cpp VerifyLowerable.cpp VerifyRings.cpp
  LINK GemmcAnalysis)
