// RUN: gemm-opt --tile-reassociate %s --split-input-file --verify-diagnostics | FileCheck %s

!x = tensor<64x64xbf16>
!t = tensor<64x64xf32>
!rows = tensor<64x1xf32>
// CHECK-LABEL: @scale_joins_the_exponential
// CHECK: %[[DOT:.*]] = tile.dot
// CHECK: %[[TOP:.*]] = tile.reduce %[[DOT]] max
// CHECK: arith.mulf %[[TOP]]
// CHECK: %[[POWER:.*]] = math.fma %[[DOT]]
// CHECK: math.exp2 %[[POWER]]
func.func @scale_joins_the_exponential(%a: memref<64x64xbf16>, %out: memref<64x64xf32>, %n: i32) {
  %zero = arith.constant dense<0.0> : !t
  %scale = arith.constant dense<0.125> : !t
  tile.work (%i) in (%n) {
    %x = tile.load %a[%i, %i] : memref<64x64xbf16> -> !x
    %d = tile.dot %x, %x, %zero : !x, !x -> !t
    %s = arith.mulf %d, %scale : !t
    %top = tile.reduce %s max dim 1 : !t -> !rows
    %tops = tile.broadcast %top : !rows -> !t
    %less = arith.subf %s, %tops : !t
    %p = math.exp2 %less : !t
    tile.store %p, %out[%i, %i] : !t, memref<64x64xf32>
  }
  return
}

// -----

!x = tensor<64x64xbf16>
!t = tensor<64x64xf32>
!rows = tensor<64x1xf32>
// A negative scale would turn the maximum into a minimum.
// CHECK-LABEL: @negative_scale_stays
// CHECK-NOT: math.fma
// expected-warning @below {{`reassociate` has no effect}}
func.func @negative_scale_stays(%a: memref<64x64xbf16>, %out: memref<64x64xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<reassociate = true>} {
  %zero = arith.constant dense<0.0> : !t
  %scale = arith.constant dense<-0.125> : !t
  tile.work (%i) in (%n) {
    %x = tile.load %a[%i, %i] : memref<64x64xbf16> -> !x
    %d = tile.dot %x, %x, %zero : !x, !x -> !t
    %s = arith.mulf %d, %scale : !t
    %top = tile.reduce %s max dim 1 : !t -> !rows
    %tops = tile.broadcast %top : !rows -> !t
    %less = arith.subf %s, %tops : !t
    %p = math.exp2 %less : !t
    tile.store %p, %out[%i, %i] : !t, memref<64x64xf32>
  }
  return
}

// -----

!x = tensor<64x64xbf16>
!t = tensor<64x64xf32>
!rows = tensor<64x1xf32>
// CHECK-LABEL: @one_division_for_each_row
// CHECK: arith.divf {{.*}} : tensor<64x1xf32>
// CHECK-NOT: arith.divf
func.func @one_division_for_each_row(%a: memref<64x64xbf16>, %out: memref<64x64xbf16>, %n: i32) {
  %zero = arith.constant dense<0.0> : !t
  tile.work (%i) in (%n) {
    %x = tile.load %a[%i, %i] : memref<64x64xbf16> -> !x
    %d = tile.dot %x, %x, %zero : !x, !x -> !t
    %total = tile.reduce %d sum dim 1 : !t -> !rows
    %totals = tile.broadcast %total : !rows -> !t
    %q = arith.divf %d, %totals : !t
    %y = arith.truncf %q : !t to !x
    tile.store %y, %out[%i, %i] : !x, memref<64x64xbf16>
  }
  return
}

// -----

!x = tensor<64x64xbf16>
!t = tensor<64x64xf32>
!rows = tensor<64x1xf32>
// CHECK-LABEL: @products_join_their_sums
// CHECK: scf.for {{.*}} iter_args(%[[ACC:.*]] =
// CHECK: %[[DOT:.*]] = tile.dot
// CHECK: %[[WEIGHED:.*]] = arith.mulf %[[DOT]], %[[DOT]] fastmath<contract>
// CHECK: tile.reduce %[[WEIGHED]] sum
// CHECK: %[[MINUS:.*]] = arith.negf %[[DOT]]
// CHECK: math.fma %[[MINUS]], %{{.*}}, %[[ACC]]
// The epilogue runs once, and keeps both roundings.
// CHECK: scf.yield
// CHECK: arith.mulf
// CHECK-NEXT: arith.addf
func.func @products_join_their_sums(%a: memref<64x64xbf16>, %sums: memref<64x8xf32>,
                                    %out: memref<64x64xf32>, %n: i32) {
  %one = arith.constant 1 : i32
  %zero = arith.constant dense<0.0> : !t
  %scale = arith.constant dense<0.3> : !t
  tile.work (%i) in (%n) {
    %total = scf.for %k = %i to %n step %one iter_args(%acc = %zero) -> !t : i32 {
      %x = tile.load %a[%i, %k] : memref<64x64xbf16> -> !x
      %d = tile.dot %x, %x, %zero : !x, !x -> !t
      %squares = arith.mulf %d, %d : !t
      %rows = tile.reduce %squares sum dim 1 : !t -> !rows
      tile.store %rows, %sums[%i, %k] : !rows, memref<64x8xf32>
      %s = arith.mulf %d, %scale : !t
      %next = arith.subf %acc, %s : !t
      scf.yield %next : !t
    }
    %scaled = arith.mulf %total, %scale : !t
    %shifted = arith.addf %scaled, %scale : !t
    tile.store %shifted, %out[%i, %i] : !t, memref<64x64xf32>
  }
  return
}
