gemmc_mlir_library(GemmcVerify
  Baton.cpp Flights.cpp Progress.cpp Roles.cpp Turns.cpp VerifyAccumulators.cpp VerifyBudget.cpp
  VerifyHeadroom.cpp VerifyLowerable.cpp VerifyRings.cpp
  LINK GemmcAnalysis)
