include_directories(SYSTEM ${MLIR_INCLUDE_DIRS})
set(LLVM_TARGET_DEFINITIONS Passes.td)
mlir_tablegen(Passes.h.inc -gen-pass-decls -name Gemmc)
add_public_tablegen_target(GemmcPassesIncGen)
