// A request that made no difference warns. The compiler's own choices never do.
// RUN: gemm-opt --pipe-check-requests %s --split-input-file --verify-diagnostics -o /dev/null

!out = memref<128x64xf32>
!t = tensor<64x64xf32>
// expected-warning @below {{`swap` has no effect: the kernel has no dot}}
// expected-warning @below {{`unroll` has no effect}}
// expected-warning @below {{`in_flight` has no effect: the kernel has no dot}}
// expected-warning @below {{`stages` has no effect}}
// expected-warning @below {{`staging` has no effect}}
// expected-warning @below {{`prefetch` has no effect}}
// expected-warning @below {{`launch_after_wait` has no effect}}
func.func @no_dot_and_no_shared_memory(%out: !out {tile.name = "out"}, %n: i32)
    attributes {tile.schedule = #tile.schedule<swap = true, stages = 2, staging = 1024, launch_after_wait = true>} {
  %c0 = arith.constant 0 : i32
  %zero = arith.constant dense<0.0> : !t
  pipe.role threads 128 {
    pipe.work %item in %n attributes {tile.schedule = #tile.schedule<in_flight = 2, unroll = 2, prefetch = 2>} {
      tile.store %zero, %out[%item, %c0] : !t, !out
    }
  }
  return
}

// -----

!out = memref<128x64xf32>
!t = tensor<64x64xf32>
func.func @chosen_fields(%out: !out {tile.name = "out"})
    attributes {tile.chosen = #tile.schedule<swap = true, stages = 2, in_flight = 2, prefetch = 2>} {
  %c0 = arith.constant 0 : i32
  %zero = arith.constant dense<0.0> : !t
  pipe.role threads 128 {
    tile.store %zero, %out[%c0, %c0] : !t, !out
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32>
!f = !tile.in_flight<!t>
// expected-warning @below {{`in_flight` has no effect: no MMA can start before the previous one is awaited}}
func.func @one_mma_at_a_time()
    attributes {tile.schedule = #tile.schedule<in_flight = 2>} {
  %ring = pipe.ring [!x]
  pipe.role threads 128 {
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
    %part = pipe.mma.await %d pending 0 : !t
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32>
!f = !tile.in_flight<!t>
func.func @two_mmas_at_a_time()
    attributes {tile.schedule = #tile.schedule<in_flight = 2, stages = 2>} {
  %ring = pipe.ring [!x]
  pipe.role threads 128 {
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
    %e = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
    %part = pipe.mma.await %d pending 1 : !t
  }
  return
}

// -----

!a = memref<128x256xbf16>
!out = memref<128x64xf32>
!t = tensor<64x64xf32>
// expected-warning @below {{the transfer of `a` has no effect}}
// expected-warning @below {{the eviction of `out` has no effect}}
func.func @views(%a: !a {tile.name = "a"}, %out: !out {tile.name = "out"})
    attributes {tile.schedule = #tile.schedule<transfers = {a = "tma"}, eviction = {out = "first"}>} {
  %c0 = arith.constant 0 : i32
  %zero = arith.constant dense<0.0> : !t
  pipe.role threads 128 {
    %rows = tile.dim %a, 0 : !a
    tile.store %zero, %out[%rows, %c0] : !t, !out
  }
  return
}
