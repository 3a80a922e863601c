// out = a . b^T in BF16, with every size fixed. docs/through-the-passes.md follows it to PTX.

!operand = memref<1024x512xbf16>
!out = memref<1024x1024xf32>
!tile = tensor<128x64xbf16>
!sum = tensor<128x128xf32>

func.func @matmul(%a: !operand {tile.name = "a"}, %b: !operand {tile.name = "b"},
                  %out: !out {tile.name = "out"})
    attributes {tile.schedule = #tile.schedule<unroll = 2, overlap_epilogue = false>} {
  %c0 = arith.constant 0 : i32
  %c8 = arith.constant 8 : i32
  %c64 = arith.constant 64 : i32
  %c128 = arith.constant 128 : i32
  %c512 = arith.constant 512 : i32
  %zero = arith.constant dense<0.0> : !sum
  tile.work (%i, %j) in (%c8, %c8) {
    %m = arith.muli %i, %c128 : i32
    %n = arith.muli %j, %c128 : i32
    %sum = scf.for %k = %c0 to %c512 step %c64 iter_args(%acc = %zero) -> !sum : i32 {
      %x = tile.load %a[%m, %k] : !operand -> !tile
      %w = tile.load %b[%n, %k] : !operand -> !tile
      %next = tile.dot %x, %w, %acc : !tile, !tile -> !sum
      scf.yield %next : !sum
    }
    tile.store %sum, %out[%m, %n] : !sum, !out
  }
  return
}
