// RUN: gemm-opt --tile-simplify %s --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: @static_size_is_a_constant
// CHECK: %[[SIZE:.*]] = arith.constant 64 : i32
// CHECK: return %[[SIZE]]
func.func @static_size_is_a_constant(%a: memref<?x64xf32>) -> i32 {
  %n = tile.dim %a, 1 : memref<?x64xf32>
  return %n : i32
}

// -----

// CHECK-LABEL: @transpose_folds_into_its_load
// CHECK-NEXT: %[[X:.*]] = tile.load {{.*}} along [1, 0] : {{.*}} -> tensor<8x4xf32>
// CHECK-NEXT: return %[[X]]
func.func @transpose_folds_into_its_load(%a: memref<?x64xf32>, %i: i32) -> tensor<8x4xf32> {
  %x = tile.load %a[%i, %i] : memref<?x64xf32> -> tensor<4x8xf32>
  %t = tile.transpose %x [1, 0] : tensor<4x8xf32> -> tensor<8x4xf32>
  return %t : tensor<8x4xf32>
}

// -----

// CHECK-LABEL: @transposes_cancel
// CHECK-NEXT: return %arg0
func.func @transposes_cancel(%x: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %t = tile.transpose %x [1, 0] : tensor<2x2xf32> -> tensor<2x2xf32>
  %u = tile.transpose %t [1, 0] : tensor<2x2xf32> -> tensor<2x2xf32>
  return %u : tensor<2x2xf32>
}

// -----

// CHECK-LABEL: @one_transpose_of_a_square_stays
// CHECK-NEXT: tile.transpose
func.func @one_transpose_of_a_square_stays(%x: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %t = tile.transpose %x [1, 0] : tensor<2x2xf32> -> tensor<2x2xf32>
  return %t : tensor<2x2xf32>
}

// -----

// CHECK-LABEL: @slice_of_a_concat_is_its_part
// CHECK-NEXT: return %arg1
func.func @slice_of_a_concat_is_its_part(%x: tensor<4xf32>, %y: tensor<4xf32>) -> tensor<4xf32> {
  %both = tile.concat %x, %y dim 0 : tensor<4xf32>, tensor<4xf32> -> tensor<8xf32>
  %s = tile.slice %both dim 0 at 4 : tensor<8xf32> -> tensor<4xf32>
  return %s : tensor<4xf32>
}

// -----

// CHECK-LABEL: @splat_of_a_constant
// CHECK-NEXT: arith.constant dense<1.000000e+00> : tensor<4xf32>
// CHECK-NEXT: return
func.func @splat_of_a_constant() -> tensor<4xf32> {
  %one = arith.constant 1.0 : f32
  %t = tile.splat %one : tensor<1xf32>
  %b = tile.broadcast %t : tensor<1xf32> -> tensor<4xf32>
  return %b : tensor<4xf32>
}

// -----

// CHECK-LABEL: @conversion_to_fp8_is_left_to_saturate
// CHECK: arith.truncf
func.func @conversion_to_fp8_is_left_to_saturate() -> f8E4M3FN {
  %large = arith.constant 1024.0 : f32
  %x = arith.truncf %large : f32 to f8E4M3FN
  return %x : f8E4M3FN
}
