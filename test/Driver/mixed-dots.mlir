// ptxas objects to an overlapped epilogue here (C7517), which must not fail a schedule left open.
// The source file's name has a quote, which PTX cannot spell.
// REQUIRES: ptxas
// RUN: gemm-opt %s --emit=ptx | FileCheck %s
// CHECK: .file {{.*}} "it's 'quoted'.py"

!x = tensor<64x128xf8E4M3FN>
!s = tensor<64x1xf32>
!d = tensor<64x64xf32>
func.func @mixed(%a: memref<?x512xf8E4M3FN>, %scales: memref<?x4xf32>, %out: memref<?x64xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c128 = arith.constant 128 : i32
  %c512 = arith.constant 512 : i32
  %zero = arith.constant dense<0.0> : !d
  tile.work (%i) in (%n) {
    %m = arith.muli %i, %c128 : i32
    %sum = scf.for %k = %c0 to %c512 step %c128 iter_args(%acc = %zero) -> !d : i32 {
      %x = tile.load %a[%m, %k] : memref<?x512xf8E4M3FN> -> !x
      %s = tile.load %scales[%m, %c0] : memref<?x4xf32> -> !s
      %scaled = tile.scaled_dot %x by %s, %x by %s, %acc : !x by !s, !x by !s -> !d
      %next = tile.dot %x, %x, %scaled : !x, !x -> !d
      scf.yield %next : !d
    }
    tile.store %sum, %out[%m, %c0] : !d, memref<?x64xf32> loc("it's \"quoted\".py":3:4)
  }
  return
}
