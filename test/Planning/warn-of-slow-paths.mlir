// RUN: gemm-opt --pipe-warn-of-slow-paths %s --split-input-file --verify-diagnostics -o /dev/null

!a = memref<?x64xbf16>
!x = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
!f = !tile.in_flight<tensor<64x64xf32>>
func.func @one_stage(%a: !a {tile.name = "keys"}, %n: i32, %m: i32) {
  // expected-warning @below {{shared memory has room for only one stage of `keys`}}
  %ring = pipe.ring [!x] depth 1
  scf.for %k = %m to %n step %n : i32 {
    %empty = pipe.acquire %ring producer 0
    %to = pipe.field %ring[%empty] 0 : !x
    pipe.copy tma %a[%k, %k] along [0, 1] to %to : !a, !x
    pipe.publish %ring[%empty]
    %full = pipe.wait %ring
    %x = pipe.field %ring[%full] 0 : !x
    %mma = pipe.mma.start %x[0, 0], %x[0, 0] depth 64 : !x, !x -> !f
  }
  return
}

// -----

!a = memref<?x64xf32>
!p = tensor<64x64xbf16>
!x = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
!f = !tile.in_flight<tensor<64x64xf32>>
func.func @copied_in_a_loop(%a: !a {tile.name = "weights"}, %n: i32, %m: i32) {
  %once = tile.load %a[%n, %n] : !a -> tensor<64x64xf32>
  %narrow = arith.truncf %once : tensor<64x64xf32> to !p
  %x = pipe.share %narrow : !p -> !x
  scf.for %k = %m to %n step %n : i32 {
    %each = tile.load %a[%k, %n] : !a -> tensor<64x64xf32>
    %p = arith.truncf %each : tensor<64x64xf32> to !p
    // expected-warning @below {{threads copy this operand, made from `weights`, to shared memory in every iteration}}
    %w = pipe.share %p : !p -> !x
    %mma = pipe.mma.start %x[0, 0], %w[0, 0] depth 64 : !x, !x -> !f
  }
  return
}

func.func @could_be_the_rows(%a: !a, %x: !x, %n: i32, %m: i32) {
  scf.for %k = %m to %n step %n : i32 {
    %each = tile.load %a[%k, %n] : !a -> tensor<64x64xf32>
    %p = arith.truncf %each : tensor<64x64xf32> to !p
    // expected-warning @below {{to keep it in registers, set `swap` to true in the schedule}}
    %w = pipe.share %p : !p -> !x
    %mma = pipe.mma.start %x[0, 0], %w[0, 0] depth 64 : !x, !x -> !f
  }
  return
}

// -----

!t = tensor<128x64xf32>
!b = !pipe.buffer<128x64xf32, minor 1, swizzle 128>
!x = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @exchanged_in_a_loop(%n: i32, %m: i32) {
  %ones = arith.constant dense<1.0> : tensor<64x64xbf16>
  %x = pipe.share %ones : tensor<64x64xbf16> -> !x
  %tile = arith.constant dense<1.0> : !t
  %once = pipe.share %tile : !t -> !b
  %early = pipe.read %once[%m, %m] block [1, 1] : !b -> !t
  scf.for %k = %m to %n step %n : i32 {
    %mma = pipe.mma.start %x[0, 0], %x[0, 0] depth 64 : !x, !x -> !tile.in_flight<tensor<64x64xf32>>
    // expected-warning @below {{a tile of 32768 bytes moves between threads}}
    %each = pipe.share %tile : !t -> !b
    %moved = pipe.read %each[%m, %m] block [1, 1] : !b -> !t
  }
  return
}
