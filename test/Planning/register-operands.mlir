// RUN: gemm-opt --tile-expand-dots %s --split-input-file | FileCheck %s

!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @a_result_feeds_the_next_dot
// CHECK: %[[P:.*]] = arith.truncf
// CHECK: %[[WORDS:.*]] = pipe.pack %[[P]] : tensor<64x64xbf16> -> tensor<64x32xi32>
// CHECK: pipe.mma.start %[[WORDS]][0, 0], %{{.*}}[0, 0], %arg1 depth 64 packed bf16
func.func @a_result_feeds_the_next_dot(%a: memref<64x64xbf16>, %acc: !d, %i: i32) -> !d {
  %x = tile.load %a[%i, %i] : memref<64x64xbf16> -> !x
  %scores = tile.dot %x, %x, %acc : !x, !x -> !d
  %p = arith.truncf %scores : !d to !x
  %d = tile.dot %p, %x, %acc : !x, !x -> !d
  return %d : !d
}

// -----

!x = tensor<16x256xbf16>
!w = tensor<64x256xbf16>
!d = tensor<16x64xf32>
// CHECK-LABEL: @a_converted_operand_is_made_a_part_at_a_time
// CHECK: tile.unpack e2m1 {{.*}} -> tensor<64x128xf32>
// CHECK: pipe.mma.start %{{.*}}[0, 0], {{.*}} depth 128 swap packed bf16
// CHECK: tile.unpack e2m1 {{.*}} -> tensor<64x128xf32>
// CHECK: pipe.mma.start %{{.*}}[0, 128], {{.*}} depth 128 swap packed bf16
func.func @a_converted_operand_is_made_a_part_at_a_time(%a: memref<16x256xbf16>, %b: memref<64x128xi8>, %acc: !d, %i: i32) -> !d {
  %x = tile.load %a[%i, %i] : memref<16x256xbf16> -> !x
  %bytes = tile.load %b[%i, %i] : memref<64x128xi8> -> tensor<64x128xi8>
  %wide = tile.unpack e2m1 %bytes dim 1 : tensor<64x128xi8> -> tensor<64x256xf32>
  %w = arith.truncf %wide : tensor<64x256xf32> to !w
  %d = tile.dot %x, %w, %acc : !x, !w -> !d
  return %d : !d
}

// -----

!x = tensor<16x256xbf16>
!w = tensor<64x256xbf16>
!d = tensor<16x64xf32>
// CHECK-LABEL: @spare_warpgroups_share_out_k
// CHECK: %[[SUMS:.*]] = scf.for {{.*}} -> (tensor<16x128xf32>)
// CHECK: pipe.mma.start {{.*}} depth 128 swap packed bf16 {k_groups = 2 : i64}
// CHECK: tile.reshape %[[SUMS]] : tensor<16x128xf32> -> tensor<16x2x64xf32>
// CHECK: tile.reduce {{.*}} sum dim 0 : tensor<2x16x64xf32>
func.func @spare_warpgroups_share_out_k(%a: memref<16x?xbf16>, %b: memref<64x?xf8E4M3FN>, %acc: !d, %i: i32, %n: i32) -> !d
    attributes {tile.schedule = #tile.schedule<warpgroups = 2>} {
  %c256 = arith.constant 256 : i32
  %sum = scf.for %k = %i to %n step %c256 iter_args(%old = %acc) -> (!d) : i32 {
    %x = tile.load %a[%i, %k] : memref<16x?xbf16> -> !x
    %narrow = tile.load %b[%i, %k] : memref<64x?xf8E4M3FN> -> tensor<64x256xf8E4M3FN>
    %w = arith.extf %narrow : tensor<64x256xf8E4M3FN> to !w
    %d = tile.dot %x, %w, %old : !x, !w -> !d
    scf.yield %d : !d
  }
  return %sum : !d
}
