// out[M, N] = a[M, K] . b[N, K]^T in E4M3, with a scale for each 1 x 128 of a and 128 x 128 of b.
// M is known only at run time; N = 7168 and K = 2048.
//   gemm-opt examples/dense.mlir --emit=ptx --explain

!a = memref<?x2048xf8E4M3FN>
!a_scale = memref<?x16xf32, strided<[1, ?]>>
!b = memref<7168x2048xf8E4M3FN>
!b_scale = memref<56x16xf32>
!out = memref<?x7168xbf16>

func.func @dense(%a: !a {tile.name = "a"}, %a_scale: !a_scale {tile.name = "a_scale"},
                 %b: !b {tile.name = "b"}, %b_scale: !b_scale {tile.name = "b_scale"},
                 %out: !out {tile.name = "out"})
    attributes {tile.schedule = #tile.schedule<cluster = [2, 1]>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c128 = arith.constant 128 : i32
  %c256 = arith.constant 256 : i32
  %zero = arith.constant dense<0.0> : tensor<128x256xf32>

  %M = tile.dim %a, 0 : !a
  %N = tile.dim %b, 0 : !b
  %steps = tile.dim %b_scale, 1 : !b_scale
  %scale_rows = tile.dim %a_scale, 0 : !a_scale
  %scales_fit = arith.cmpi eq, %scale_rows, %M : i32
  tile.require %scales_fit, "must have as many rows as a" for "a_scale"
  %out_rows = tile.dim %out, 0 : !out
  %out_fits = arith.cmpi eq, %out_rows, %M : i32
  tile.require %out_fits, "must have as many rows as a" for "out"

  %rows = arith.ceildivsi %M, %c128 : i32
  %columns = arith.ceildivsi %N, %c256 : i32
  tile.work (%i, %j) in (%rows, %columns) {
    %m = arith.muli %i, %c128 : i32
    %n = arith.muli %j, %c256 : i32
    %sum = scf.for %step = %c0 to %steps step %c1 iter_args(%acc = %zero) -> tensor<128x256xf32> : i32 {
      %k = arith.muli %step, %c128 : i32
      %x = tile.load %a[%m, %k] : !a -> tensor<128x128xf8E4M3FN>
      %w = tile.load %b[%n, %k] : !b -> tensor<256x128xf8E4M3FN>
      %sx = tile.load %a_scale[%m, %step] : !a_scale -> tensor<128x1xf32>
      %sw = tile.load %b_scale[%n, %step] block [128, 1] : !b_scale -> tensor<256x1xf32>
      %next = tile.scaled_dot %x by %sx, %w by %sw, %acc
          : tensor<128x128xf8E4M3FN> by tensor<128x1xf32>, tensor<256x128xf8E4M3FN> by tensor<256x1xf32>
          -> tensor<128x256xf32>
      scf.yield %next : tensor<128x256xf32>
    }
    %d = arith.truncf %sum : tensor<128x256xf32> to tensor<128x256xbf16>
    tile.store %d, %out[%m, %n] : tensor<128x256xbf16>, !out
  }
  return
}
