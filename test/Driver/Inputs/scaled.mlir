// A block-scaled FP8 GEMM in tiles of 128 x 128, with 8 steps of K.
!a = memref<?x1024xf8E4M3FN>
!a_scale = memref<?x8xf32, strided<[1, ?]>>
!b = memref<512x1024xf8E4M3FN>
!b_scale = memref<4x8xf32>
!out = memref<?x512xbf16>
!operand = tensor<128x128xf8E4M3FN>
!scales = tensor<128x1xf32>
!sum = tensor<128x128xf32>

func.func @scaled(%a: !a {tile.name = "a"}, %a_scale: !a_scale {tile.name = "a_scale"},
                  %b: !b {tile.name = "b"}, %b_scale: !b_scale {tile.name = "b_scale"},
                  %out: !out {tile.name = "out"})
    attributes {tile.schedule = #tile.schedule<SCHEDULE>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c4 = arith.constant 4 : i32
  %c8 = arith.constant 8 : i32
  %c128 = arith.constant 128 : i32
  %zero = arith.constant dense<0.0> : !sum
  %M = tile.dim %a, 0 : !a
  %rows = arith.ceildivsi %M, %c128 : i32
  tile.work (%i, %j) in (%rows, %c4) {
    %m = arith.muli %i, %c128 : i32
    %n = arith.muli %j, %c128 : i32
    %sum = scf.for %step = %c0 to %c8 step %c1 iter_args(%acc = %zero) -> !sum : i32 {
      %k = arith.muli %step, %c128 : i32
      %x = tile.load %a[%m, %k] : !a -> !operand
      %w = tile.load %b[%n, %k] : !b -> !operand
      %sx = tile.load %a_scale[%m, %step] : !a_scale -> !scales
      %sw = tile.load %b_scale[%n, %step] block [128, 1] : !b_scale -> !scales
      %next = tile.scaled_dot %x by %sx, %w by %sw, %acc : !operand by !scales, !operand by !scales -> !sum
      scf.yield %next : !sum
    }
    %d = arith.truncf %sum : !sum to tensor<128x128xbf16>
    tile.store %d, %out[%m, %n] : tensor<128x128xbf16>, !out
  }
  return
}
