// RUN: gemm-opt --tile-resolve-schedule --tile-distribute-work --tile-expand-dots --pipe-plan-transfers --mlir-print-local-scope %s --split-input-file --verify-diagnostics | FileCheck %s

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @operand_goes_by_tma
// CHECK: tile.load {{.*}} by tma
func.func @operand_goes_by_tma(%a: !a, %out: memref<?x64xf32>, %n: i32) {
  %c64 = arith.constant 64 : i32
  %zero = arith.constant dense<0.0> : !d
  tile.work (%i) in (%n) {
    %k = arith.muli %i, %c64 : i32
    %x = tile.load %a[%k, %k] : !a -> !x
    %d = tile.dot %x, %x, %zero : !x, !x -> !d
    tile.store %d, %out[%k, %k] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @tile_that_the_cluster_shares_is_multicast
// CHECK: tile.load {{.*}} by multicast
func.func @tile_that_the_cluster_shares_is_multicast(%a: !a, %out: memref<?x64xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<cluster = [2]>} {
  %c64 = arith.constant 64 : i32
  %zero = arith.constant dense<0.0> : !d
  tile.work (%i) in (%n) {
    %k = arith.muli %i, %c64 : i32
    %x = tile.load %a[%c64, %c64] : !a -> !x
    %d = tile.dot %x, %x, %zero : !x, !x -> !d
    tile.store %d, %out[%k, %k] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @tile_that_differs_within_the_cluster_is_not
// CHECK: tile.load {{.*}} by tma
func.func @tile_that_differs_within_the_cluster_is_not(%a: !a, %out: memref<?x64xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<cluster = [2]>} {
  %c64 = arith.constant 64 : i32
  %zero = arith.constant dense<0.0> : !d
  tile.work (%i) in (%n) {
    %k = arith.muli %i, %c64 : i32
    %x = tile.load %a[%k, %k] : !a -> !x
    %d = tile.dot %x, %x, %zero : !x, !x -> !d
    tile.store %d, %out[%k, %k] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @wgmma_transposes_bf16
// CHECK: tile.load {{.*}} by tma
func.func @wgmma_transposes_bf16(%a: !a, %out: memref<?x64xf32>, %n: i32) {
  %c64 = arith.constant 64 : i32
  %zero = arith.constant dense<0.0> : !d
  tile.work (%i) in (%n) {
    %k = arith.muli %i, %c64 : i32
    %x = tile.load %a[%k, %k] along [1, 0] : !a -> !x
    %d = tile.dot %x, %x, %zero : !x, !x -> !d
    tile.store %d, %out[%k, %k] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x66xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @rows_aligned_to_4_bytes_go_by_cp_async
// CHECK: tile.load {{.*}} by cp_async
func.func @rows_aligned_to_4_bytes_go_by_cp_async(%a: !a, %out: memref<?x64xf32>, %n: i32) {
  %c64 = arith.constant 64 : i32
  %zero = arith.constant dense<0.0> : !d
  tile.work (%i) in (%n) {
    %k = arith.muli %i, %c64 : i32
    // expected-warning @below {{`arg0` is loaded the slow way, without TMA, as its address and strides are not all multiples of 16 bytes}}
    %x = tile.load %a[%k, %k] : !a -> !x
    %d = tile.dot %x, %x, %zero : !x, !x -> !d
    tile.store %d, %out[%k, %k] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @unknown_start_goes_directly
// CHECK: tile.load {{.*}} by direct
func.func @unknown_start_goes_directly(%a: !a, %out: memref<?x64xf32>, %n: i32) {
  %c64 = arith.constant 64 : i32
  %zero = arith.constant dense<0.0> : !d
  tile.work (%i) in (%n) {
    %k = arith.muli %i, %c64 : i32
    // expected-warning @below {{the tile may start off a multiple of 16 bytes}}
    %x = tile.load %a[%k, %n] : !a -> !x
    %d = tile.dot %x, %x, %zero : !x, !x -> !d
    tile.store %d, %out[%k, %k] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x?xf8E4M3FN>
!x = tensor<64x64xf8E4M3FN>
!d = tensor<64x64xf32>
// CHECK-LABEL: @transposed_fp8_goes_directly
// CHECK: tile.load {{.*}} by direct
func.func @transposed_fp8_goes_directly(%a: !a, %out: memref<?x64xf32>, %n: i32) {
  %c64 = arith.constant 64 : i32
  %zero = arith.constant dense<0.0> : !d
  tile.work (%i) in (%n) {
    %k = arith.muli %i, %c64 : i32
    // expected-warning @below {{it is not contiguous along the tile's rows}}
    %x = tile.load %a[%k, %k] along [1, 0] : !a -> !x
    %d = tile.dot %x, %x, %zero : !x, !x -> !d
    tile.store %d, %out[%k, %k] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @request_is_kept_without_a_warning
// CHECK: tile.load {{.*}} by cp_async
func.func @request_is_kept_without_a_warning(%a: !a, %out: memref<?x64xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<transfers = {arg0 = "cp_async"}>} {
  %c64 = arith.constant 64 : i32
  %zero = arith.constant dense<0.0> : !d
  tile.work (%i) in (%n) {
    %k = arith.muli %i, %c64 : i32
    %x = tile.load %a[%k, %k] : !a -> !x
    %d = tile.dot %x, %x, %zero : !x, !x -> !d
    tile.store %d, %out[%k, %k] : !d, memref<?x64xf32>
  }
  return
}

// -----

// CHECK-LABEL: @tile_that_no_mma_waits_for_goes_to_registers
// CHECK: tile.load {{.*}} by direct
func.func @tile_that_no_mma_waits_for_goes_to_registers(%a: memref<64xf32>, %b: memref<64xf32>, %n: i32) {
  tile.work (%i) in (%n) {
    %t = tile.load %a[%i] : memref<64xf32> -> tensor<8xf32>
    tile.store %t, %b[%i] : tensor<8xf32>, memref<64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
func.func @multicast_without_a_cluster(%a: !a, %out: memref<?x64xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<transfers = {arg0 = "multicast"}>} {
  %c64 = arith.constant 64 : i32
  %zero = arith.constant dense<0.0> : !d
  tile.work (%i) in (%n) {
    %k = arith.muli %i, %c64 : i32
    // expected-error @below {{`arg0` cannot be loaded by multicast: no other CTA of the cluster loads the same tile}}
    %x = tile.load %a[%k, %k] : !a -> !x
    %d = tile.dot %x, %x, %zero : !x, !x -> !d
    tile.store %d, %out[%k, %k] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
func.func @tma_of_a_gather(%a: !a, %out: memref<?x64xf32>, %n: i32) {
  %c64 = arith.constant 64 : i32
  %zero = arith.constant dense<0.0> : !d
  tile.work (%i) in (%n) {
    %k = arith.muli %i, %c64 : i32
    %rows = tile.iota 0 : tensor<64x1xi32>
    // expected-error @below {{`arg0` cannot be loaded by tma: it is indexed by a tile}}
    %x = tile.load %a[%rows : tensor<64x1xi32>, %k] along [-1, 1] by tma : !a -> !x
    %d = tile.dot %x, %x, %zero : !x, !x -> !d
    tile.store %d, %out[%k, %k] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x65xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
func.func @cp_async_of_odd_rows(%a: !a, %out: memref<?x64xf32>, %n: i32) {
  %c64 = arith.constant 64 : i32
  %zero = arith.constant dense<0.0> : !d
  tile.work (%i) in (%n) {
    %k = arith.muli %i, %c64 : i32
    // expected-error @below {{`arg0` cannot be loaded by cp_async: it has no aligned runs of 4 bytes}}
    %x = tile.load %a[%k, %k] by cp_async : !a -> !x
    %d = tile.dot %x, %x, %zero : !x, !x -> !d
    tile.store %d, %out[%k, %k] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
func.func @tma_of_a_repeated_row(%a: !a, %out: memref<?x64xf32>, %n: i32) {
  %c64 = arith.constant 64 : i32
  %zero = arith.constant dense<0.0> : !d
  tile.work (%i) in (%n) {
    %k = arith.muli %i, %c64 : i32
    // expected-error @below {{`arg0` cannot be loaded by tma: the tile repeats its elements}}
    %x = tile.load %a[%k, %k] along [-1, 1] by tma : !a -> !x
    %d = tile.dot %x, %x, %zero : !x, !x -> !d
    tile.store %d, %out[%k, %k] : !d, memref<?x64xf32>
  }
  return
}

// -----

// CHECK-LABEL: @unaligned_tile_for_registers_still_goes_by_tma
// CHECK: tile.load {{.*}} by tma
func.func @unaligned_tile_for_registers_still_goes_by_tma(%a: memref<64xf32>, %b: memref<64xf32>, %n: i32) {
  tile.work (%i) in (%n) {
    %t = tile.load %a[%i] by tma : memref<64xf32> -> tensor<8xf32>
    tile.store %t, %b[%i] : tensor<8xf32>, memref<64xf32>
  }
  return
}

// -----

func.func @ring_for_a_view_that_is_written(%a: memref<64xf32>) {
  %n = arith.constant 1 : i32
  tile.work (%i) in (%n) {
    // expected-error @below {{`arg0` cannot be loaded by staged: the kernel also writes it}}
    %t = tile.load %a[%i] by staged : memref<64xf32> -> tensor<8xf32>
    tile.store %t, %a[%i] : tensor<8xf32>, memref<64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!rows = tensor<64x1xi32>
!d = tensor<64x64xf32>
// CHECK-LABEL: @gathered_rows_go_by_cp_async
// CHECK: tile.load %arg0{{.*}} by cp_async
func.func @gathered_rows_go_by_cp_async(%a: !a, %table: memref<?x?xi32>, %out: memref<?x64xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %zero = arith.constant dense<0.0> : !d
  tile.work (%i) in (%n) {
    %rows = tile.load %table[%c0, %i] : memref<?x?xi32> -> !rows
    %x = tile.load %a[%rows : !rows, %c0] along [-1, 1] : !a -> !x
    %d = tile.dot %x, %x, %zero : !x, !x -> !d
    tile.store %d, %out[%i, %c0] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!rows = tensor<64x1xi32>
!d = tensor<64x64xf32>
// CHECK-LABEL: @producer_cannot_reduce_an_index
// CHECK: tile.load %arg0{{.*}} by direct
func.func @producer_cannot_reduce_an_index(%a: !a, %table: memref<?x?xi32>, %out: memref<?x64xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %zero = arith.constant dense<0.0> : !d
  tile.work (%i) in (%n) {
    %pairs = tile.load %table[%c0, %i] : memref<?x?xi32> -> tensor<64x2xi32>
    %rows = tile.reduce %pairs sum dim 1 : tensor<64x2xi32> -> !rows
    // expected-warning @below {{without cp.async, as a producer cannot compute its index tile}}
    %x = tile.load %a[%rows : !rows, %c0] along [-1, 1] : !a -> !x
    %d = tile.dot %x, %x, %zero : !x, !x -> !d
    tile.store %d, %out[%i, %c0] : !d, memref<?x64xf32>
  }
  return
}

// -----

// CHECK-LABEL: @long_stream_goes_through_a_ring
// CHECK: tile.load {{.*}} by tma
!t = tensor<64x32xf32>
func.func @long_stream_goes_through_a_ring(%a: memref<?x1024xf32>, %b: memref<?x32xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c32 = arith.constant 32 : i32
  %c1024 = arith.constant 1024 : i32
  %zero = arith.constant dense<0.0> : !t
  tile.work (%i) in (%n) {
    %sum = scf.for %k = %c0 to %c1024 step %c32 iter_args(%acc = %zero) -> !t : i32 {
      %t = tile.load %a[%i, %k] : memref<?x1024xf32> -> !t
      %next = arith.addf %acc, %t : !t
      scf.yield %next : !t
    }
    tile.store %sum, %b[%i, %c0] : !t, memref<?x32xf32>
  }
  return
}

// -----

// CHECK-LABEL: @stream_that_may_be_short_does_not
// CHECK: tile.load {{.*}} by direct
!t = tensor<64x32xf32>
func.func @stream_that_may_be_short_does_not(%a: memref<?x1024xf32>, %b: memref<?x32xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c32 = arith.constant 32 : i32
  %zero = arith.constant dense<0.0> : !t
  tile.work (%i) in (%n) {
    %sum = scf.for %k = %c0 to %n step %c32 iter_args(%acc = %zero) -> !t : i32 {
      %t = tile.load %a[%i, %k] : memref<?x1024xf32> -> !t
      %next = arith.addf %acc, %t : !t
      scf.yield %next : !t
    }
    tile.store %sum, %b[%i, %c0] : !t, memref<?x32xf32>
  }
  return
}

// -----

func.func @request_for_scalars(%a: memref<64xf32>, %b: memref<64xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<transfers = {arg0 = "tma"}>} {
  tile.work (%i) in (%n) {
    // expected-error @below {{`arg0` cannot be loaded by tma: it gives only scalars}}
    %x = tile.load %a[%i] : memref<64xf32> -> f32
    %t = tile.splat %x : tensor<8xf32>
    tile.store %t, %b[%i] : tensor<8xf32>, memref<64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @in_an_epilogue_a_tie_gives_only_a_vector_a_ring
// CHECK: tile.load {{.*}} by tma {{.*}} -> tensor<1x64xf32>
// CHECK: tile.load {{.*}} by direct {{.*}} -> tensor<64x64xf32>
func.func @in_an_epilogue_a_tie_gives_only_a_vector_a_ring(%a: !a, %c: memref<?x64xf32>, %out: memref<?x64xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %depth = arith.constant 8192 : i32
  %zero = arith.constant dense<0.0> : !d
  tile.work (%i) in (%n) {
    %m = arith.muli %i, %c64 : i32
    %sum = scf.for %k = %c0 to %depth step %c64 iter_args(%acc = %zero) -> !d : i32 {
      %x = tile.load %a[%m, %k] : !a -> !x
      %d = tile.dot %x, %x, %acc : !x, !x -> !d
      scf.yield %d : !d
    }
    %row = tile.load %c[%i, %c0] : memref<?x64xf32> -> tensor<1x64xf32>
    %residual = tile.load %c[%m, %c0] : memref<?x64xf32> -> !d
    %bias = tile.broadcast %row : tensor<1x64xf32> -> !d
    %biased = arith.addf %sum, %bias : !d
    %y = arith.addf %biased, %residual : !d
    tile.store %y, %out[%m, %c0] : !d, memref<?x64xf32>
  }
  return
}
