// A language server for the tile, pipe and thread dialects: errors, hovers and jumps in an editor.

#include "gemmc/Driver/Driver.h"

#include "mlir/Tools/mlir-lsp-server/MlirLspServerMain.h"

int main(int argc, char **argv) {
  mlir::DialectRegistry registry;
  gemmc::registerDialects(registry);
  return mlir::failed(mlir::MlirLspServerMain(argc, argv, registry));
}
