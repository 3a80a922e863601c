#ifndef GEMMC_TILE_HINT_OPS
#define GEMMC_TILE_HINT_OPS

include "dialects/Tile/Base.td"

// These operations speak to the cost model. Each folds to its plain value before planning.

// It is not pure, as two that look alike are still chosen apart.
def Tile_OpenSizeOp : Tile_Op<"open_size", [HasParent<"::mlir::func::FuncOp">]> {
  let summary = "A block size that the compiler may choose";
  let description = [{
    The result is `probe`, and the kernel's tiles are written for that size. A loop whose count is
    a length divided by this result runs over such blocks, so the cost model knows which dimensions
    of which tiles would change with it. `gemm-opt --emit=choices` ranks the values that are `among`
    those listed, if any are, and multiples of `multiple_of`.

    ```mlir
    %size = tile.open_size "M" = 256 among [64, 128, 256] multiple_of 1
    %rows = arith.ceildivsi %M, %size : i32
    ```
  }];
  let arguments = (ins StrAttr:$label, ConfinedAttr<I32Attr, [IntPositive]>:$probe,
                       OptionalAttr<ConfinedAttr<DenseI64ArrayAttr,
                                                 [DenseArrayStrictlyPositive<DenseI64ArrayAttr>]>>:$among,
                       ConfinedAttr<I64Attr, [IntPositive]>:$multiple_of);
  let results = (outs I32:$result);
  let assemblyFormat = "$label `=` $probe (`among` $among^)? `multiple_of` $multiple_of attr-dict";
  let hasFolder = 1;
}

def Tile_ExpectOp : Tile_Op<"expect"> {
  let summary = "The usual value of a number that only the GPU knows";
  let description = [{
    The result is `value`. The cost model takes it to be `usual`, which is made from sizes and scalar
    arguments. A hint on a `tile.dim` holds for that dimension everywhere.

    ```mlir
    %rows = tile.expect %loaded usually %c16
    ```
  }];
  let arguments = (ins I32:$value, I32:$usual);
  let results = (outs I32:$result);
  let assemblyFormat = "$value `usually` $usual attr-dict";
  let hasFolder = 1;
}

#endif
