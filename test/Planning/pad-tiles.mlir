// RUN: gemm-opt --tile-pad %s --split-input-file | FileCheck %s

!row = tensor<4x1001xf32>
// CHECK-LABEL: @a_reduction_leaves_the_padding_out
// CHECK: %[[X:.*]] = tile.load {{.*}} -> tensor<4x1024xf32>
// CHECK-DAG: arith.constant dense<1001> : tensor<1x1024xi32>
// CHECK-DAG: %[[LEAST:.*]] = arith.constant dense<0xFF800000>
// CHECK: %[[REAL:.*]] = arith.select %{{.*}}, %[[X]], %[[LEAST]]
// CHECK: tile.reduce %[[REAL]] max
// CHECK: tile.store {{.*}} : tensor<4x1024xf32>, memref<?x1001xf32>
func.func @a_reduction_leaves_the_padding_out(%a: memref<?x1001xf32>, %b: memref<?x1001xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  tile.work (%i) in (%n) {
    %x = tile.load %a[%i, %c0] : memref<?x1001xf32> -> !row
    %top = tile.reduce %x max dim 1 : !row -> tensor<4x1xf32>
    %y = tile.broadcast %top : tensor<4x1xf32> -> !row
    tile.store %y, %b[%i, %c0] : !row, memref<?x1001xf32>
  }
  return
}

// -----

!row = tensor<4x1001xf32>
// CHECK-LABEL: @a_store_that_ends_inside_its_view
// CHECK-NOT: 1024
func.func @a_store_that_ends_inside_its_view(%a: memref<?x1001xf32>, %b: memref<?x1002xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  tile.work (%i) in (%n) {
    %x = tile.load %a[%i, %c0] : memref<?x1001xf32> -> !row
    tile.store %x, %b[%i, %c0] : !row, memref<?x1002xf32>
  }
  return
}

// -----

!row = tensor<4x1001xf32>
// CHECK-LABEL: @a_reshape_that_would_mix_in_the_padding
// CHECK-NOT: 1024
func.func @a_reshape_that_would_mix_in_the_padding(%a: memref<?x1001xf32>, %b: memref<?x143xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  tile.work (%i) in (%n) {
    %x = tile.load %a[%i, %c0] : memref<?x1001xf32> -> !row
    %y = tile.reshape %x : !row -> tensor<28x143xf32>
    tile.store %y, %b[%i, %c0] : tensor<28x143xf32>, memref<?x143xf32>
  }
  return
}
