// A BF16 GEMM in tiles of 64 x 128. K is known only at run time, and no kernel writes b.
!a = memref<?x?xbf16>
!b = memref<256x?xbf16>
!out = memref<?x256xf32>
!sum = tensor<64x128xf32>

func.func @plain(%a: !a {tile.name = "a"}, %b: !b {tile.name = "b", tile.constant},
                 %out: !out {tile.name = "out"})
    attributes {tile.schedule = #tile.schedule<SCHEDULE>} {
  %c0 = arith.constant 0 : i32
  %c2 = arith.constant 2 : i32
  %c64 = arith.constant 64 : i32
  %c128 = arith.constant 128 : i32
  %zero = arith.constant dense<0.0> : !sum
  %M = tile.dim %a, 0 : !a
  %K = tile.dim %a, 1 : !a
  %rows = arith.ceildivsi %M, %c64 : i32
  tile.work (%i, %j) in (%rows, %c2) {
    %m = arith.muli %i, %c64 : i32
    %n = arith.muli %j, %c128 : i32
    %sum = scf.for %k = %c0 to %K step %c64 iter_args(%acc = %zero) -> !sum : i32 {
      %x = tile.load %a[%m, %k] : !a -> tensor<64x64xbf16>
      %w = tile.load %b[%n, %k] : !b -> tensor<128x64xbf16>
      %next = tile.dot %x, %w, %acc : tensor<64x64xbf16>, tensor<128x64xbf16> -> !sum
      scf.yield %next : !sum
    }
    tile.store %sum, %out[%m, %n] : !sum, !out
  }
  return
}
