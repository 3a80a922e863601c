// What does not fit is itemised against its limit.
// RUN: gemm-opt --pipe-verify-budget %s --split-input-file --verify-diagnostics -o /dev/null

!a = memref<128x256xbf16>
!y = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
// expected-error @below {{this kernel needs 279040 bytes of shared memory, but the limit is 232448 on h100}}
// expected-note @below {{512 bytes: barriers and padding}}
// expected-note @below {{use smaller tiles, fewer `stages` or less `staging`}}
func.func @shared_memory(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  // expected-note @below {{262144 bytes: 32 slots of 8192 bytes for a}}
  %ring = pipe.ring [!y] depth 32
  // expected-note @below {{16384 bytes: 4 buffers of 4096 bytes for staging stores}}
  %staging = pipe.staging warps 1 buffers 1 bytes 4096
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 8192}
    %x = pipe.field %ring[%slot] 0 : !y
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !y
    pipe.publish %ring[%slot]
  }
  pipe.role threads 128 {
  }
  return
}

// -----

// expected-error @below {{needs 16384 bytes of shared memory, but the limit is 1000, by the target's `max_shared_memory`}}
// expected-note @below {{0 bytes: barriers and padding}}
// expected-note @below {{use smaller tiles}}
func.func @capped_shared_memory()
    attributes {tile.target = #tile.target<name = "h20", max_shared_memory = 1000>} {
  // expected-note @below {{16384 bytes}}
  %staging = pipe.staging warps 1 buffers 1 bytes 4096
  pipe.role threads 128 {
  }
  return
}

// -----

// expected-error @below {{this kernel needs 640 threads, but the limit is 512 with `ctas_per_sm` = 4}}
func.func @threads()
    attributes {tile.schedule = #tile.schedule<ctas_per_sm = 4>} {
  // expected-note @below {{512 threads: producer 0}}
  pipe.role producer 0 threads 512 {
  }
  // expected-note @below {{128 threads: the consumer}}
  pipe.role threads 128 {
  }
  return
}

// -----

!a = memref<128x256xbf16>
func.func @one_tile(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  pipe.role threads 128 {
    // expected-error @below {{this tile takes 1024 registers in each thread}}
    %v = tile.load %a[%c0, %c0] : !a -> tensor<1024x1xbf16, #pipe.layout<[reg:1024], []>>
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
func.func @finished_sum_beside_a_running_one()
    attributes {tile.schedule = #tile.schedule<ctas_per_sm = 6>} {
  %ring = pipe.ring [!x] depth 1
  pipe.role threads 128 {
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    // expected-note @below {{32 registers: the result of this MMA, of 64 x 64}}
    %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
    %sum = pipe.mma.await %d pending 0 : !t
    // expected-error @below {{each consumer thread needs 90 registers while its MMAs run, but the limit is 80}}
    // expected-note @below {{32 registers: the result of this MMA}}
    // expected-note @below {{26 registers: the least that ptxas needs}}
    // expected-note @below {{or lower `ctas_per_sm`; or set `warpgroups` to 2}}
    %e = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
    %next = pipe.mma.await %e : !t
    %both = arith.addf %sum, %next : !t
  }
  return
}

// -----

!out = memref<128x64xf32>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
func.func @sum_that_is_done_with_takes_none(%out: !out {tile.name = "out"})
    attributes {tile.schedule = #tile.schedule<ctas_per_sm = 6>} {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 1
  pipe.role threads 128 {
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
    %sum = pipe.mma.await %d pending 0 : !t
    tile.store %sum, %out[%c0, %c0] : !t, !out
    %e = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
    %next = pipe.mma.await %e : !t
  }
  return
}
