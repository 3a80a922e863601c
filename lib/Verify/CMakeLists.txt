gemmc_mlir_library(GemmcVerify
  Flights.cpp Progress.cpp Roles.cpp Turns.cpp VerifyAccumulators.cpp VerifyBudget.cpp
  VerifyLowerable.cpp VerifyRings.cpp
  LINK GemmcAnalysis)
