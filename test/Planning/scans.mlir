// RUN: gemm-opt %s --split-input-file --verify-diagnostics --tile-to-pipe | FileCheck %s

// A row that four warps share is summed within each, and then their totals change hands.
// CHECK-LABEL: @across_warps
// CHECK:      pipe.warp_reduce {{.*}} sum dim 1
// CHECK:      pipe.share
// CHECK:      pipe.warp_cumsum {{.*}} exclusive dim 0 : tensor<4xi32
// CHECK:      pipe.share
// CHECK:      pipe.warp_cumsum %{{[0-9]+}} dim 1 : tensor<4x128xi32
func.func @across_warps(%x: memref<512xi32>, %y: memref<512xi32>) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  tile.work (%i) in (%c1) {
    %t = tile.load %x[%c0] : memref<512xi32> -> tensor<512xi32>
    %s = tile.cumsum %t dim 0 : tensor<512xi32>
    tile.store %s, %y[%c0] : tensor<512xi32>, memref<512xi32>
  }
  return
}

// -----

// A CTA past the edge of the work repeats an item, so its atomic is switched off.
// CHECK-LABEL: @histogram
// CHECK:      %[[BINS:.*]] = pipe.share counts
// CHECK:      %[[COUNTS:.*]] = pipe.read %[[BINS]]
// CHECK:      tile.atomic sum %[[COUNTS]], {{.*}} when
func.func @histogram(%x: memref<3x512xi32>, %y: memref<8xi32>)
    attributes {tile.schedule = #tile.schedule<cluster = [2]>} {
  %c0 = arith.constant 0 : i32
  %c3 = arith.constant 3 : i32
  tile.work (%i) in (%c3) {
    %t = tile.load %x[%i, %c0] : memref<3x512xi32> -> tensor<512xi32>
    %h = tile.histogram %t : tensor<512xi32> -> tensor<8xi32>
    tile.atomic sum %h, %y[%c0] : tensor<8xi32>, memref<8xi32>
  }
  return
}

// -----

func.func @while_with_no_guard(%y: memref<8xi32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %true = arith.constant true
  %ones = arith.constant dense<1> : tensor<8xi32>
  tile.work (%i) in (%c1) {
    // expected-error @below {{a 'tile.while' loop holds only an scf.if on its first variable}}
    %last = scf.for %k = %c0 to %n step %c1 iter_args(%going = %true) -> (i1) : i32 {
      tile.atomic sum %ones, %y[%c0] : tensor<8xi32>, memref<8xi32>
      %again = arith.cmpi slt, %k, %c1 : i32
      scf.yield %again : i1
    } {tile.while}
  }
  return
}
