// Each copy and store must be one that an instruction can make, in memory of its own.
// RUN: gemm-opt --pipe-verify-lowerable %s --split-input-file --verify-diagnostics -o /dev/null

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @ring_without_counts() {
  pipe.grid
  // expected-error @below {{needs a `depth`, `full_arrivals` and `empty_arrivals`}}
  %ring = pipe.ring [!x] depth 1
  pipe.role threads 128 attributes {first_warp = 0} {
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @tma_from_a_warp(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  pipe.grid
  %ring = pipe.ring [!x] depth 1 {full_arrivals = 1, empty_arrivals = 4}
  pipe.role threads 128 attributes {first_warp = 0} {
  }
  pipe.role producer 0 threads 32 attributes {first_warp = 4} {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    // expected-error @below {{a producer that issues TMA copies must have 1 thread}}
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @tma_without_a_map(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  pipe.grid
  %ring = pipe.ring [!x] depth 1 {full_arrivals = 1, empty_arrivals = 4}
  pipe.role threads 128 attributes {first_warp = 0} {
  }
  pipe.role producer 0 threads 1 attributes {first_warp = 4} {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    // expected-error @below {{a TMA copy needs a `map`}}
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @tma_from_anywhere(%a: !a {tile.name = "a"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  pipe.grid
  %ring = pipe.ring [!x] depth 1 {full_arrivals = 1, empty_arrivals = 4}
  %map = pipe.tensor_map %a order [1, 0] box [64, 32] swizzle 64 : !a
  pipe.role threads 128 attributes {first_warp = 0} {
  }
  pipe.role producer 0 threads 1 attributes {first_warp = 4} {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    // expected-error @below {{TMA cannot move `a`: the tile may start off a multiple of 16 bytes}}
    pipe.copy tma %a[%c0, %n] along [0, 1] map %map to %x : !a, !x
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @one_box_for_two_ctas(%a: !a {tile.name = "a"})
    attributes {tile.schedule = #tile.schedule<cluster = [2]>} {
  %c0 = arith.constant 0 : i32
  pipe.grid
  %ring = pipe.ring [!x] depth 1 {full_arrivals = 1, empty_arrivals = 4}
  %map = pipe.tensor_map %a order [1, 0] box [64, 32] swizzle 64 : !a
  pipe.role threads 128 attributes {first_warp = 0} {
  }
  pipe.role producer 0 threads 1 attributes {first_warp = 4} {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    // expected-error @below {{has a tensor map whose boxes 2 CTAs cannot share equally}}
    pipe.copy multicast %a[%c0, %c0] along [0, 1] map %map to %x {axis = 0} : !a, !x
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @cp_async_from_anywhere(%a: !a {tile.name = "a"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  pipe.grid
  %ring = pipe.ring [!x] depth 1 {full_arrivals = 1, empty_arrivals = 4}
  pipe.role threads 128 attributes {first_warp = 0} {
  }
  pipe.role producer 0 threads 1 attributes {first_warp = 4} {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    // expected-error @below {{cp_async needs aligned runs of 4 bytes, and this copy's have 2}}
    pipe.copy cp_async %a[%c0, %n] along [0, 1] to %x : !a, !x
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @dsm_beside_threads(%a: !a {tile.name = "a"})
    attributes {tile.schedule = #tile.schedule<cluster = [2]>} {
  %c0 = arith.constant 0 : i32
  pipe.grid
  %ring = pipe.ring [!x, !x] depth 1 {full_arrivals = 1, empty_arrivals = 4}
  %map = pipe.tensor_map %a order [1, 0] box [32, 32] swizzle 64 : !a
  pipe.role threads 128 attributes {first_warp = 0} {
  }
  pipe.role producer 0 threads 1 attributes {first_warp = 4} {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    %w = pipe.field %ring[%slot] 1 : !x
    pipe.copy dsm %a[%c0, %c0] along [0, 1] map %map to %x {axis = 0} : !a, !x
    // expected-error @below {{a producer that has dsm copies can copy only by TMA}}
    pipe.copy cp_async %a[%c0, %c0] along [0, 1] to %w : !a, !x
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @index_held_by_one_thread(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  pipe.grid
  %ring = pipe.ring [!x] depth 1 {full_arrivals = 1, empty_arrivals = 4}
  pipe.role threads 128 attributes {first_warp = 0} {
  }
  pipe.role producer 0 threads 1 attributes {first_warp = 4} {
    %rows = tile.iota 0 : tensor<64x1xi32>
    // expected-error @below {{needs whole warps}}
    %held = pipe.hold %rows : tensor<64x1xi32>
    %slot = pipe.acquire %ring producer 0 {bytes = 0}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy cp_async %a[%held : tensor<64x1xi32>, %c0] along [0, 1] to %x : !a, !x
  }
  return
}

// -----

!out = memref<128x64xf32>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
func.func @load_through_no_ring(%out: !out {tile.name = "out"}) {
  %c0 = arith.constant 0 : i32
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0} {
    // expected-error @below {{in a role is direct}}
    %v = tile.load %out[%c0, %c0] by tma : !out -> !t
  }
  return
}

// -----

!out = memref<128x64xf32>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!box = !pipe.buffer<16x64xf32, minor 1, swizzle 128>
func.func @teams_that_do_not_divide(%out: !out {tile.name = "out"}) {
  %c0 = arith.constant 0 : i32
  %zero = arith.constant dense<0.0> : !t
  pipe.grid
  // expected-error @below {{teams of 3 warps do not divide the consumer's 4}}
  %staging = pipe.staging warps 3 buffers 1 bytes 4096
  pipe.role threads 128 attributes {first_warp = 0} {
    pipe.staged_store %zero, %out[%c0, %c0] along [0, 1] through %staging as !box : !t, !out
  }
  return
}

// -----

!out = memref<128x64xf32>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!box = !pipe.buffer<16x64xf32, minor 1, swizzle 128>
func.func @staging_off_the_swizzle(%out: !out {tile.name = "out"}) {
  %c0 = arith.constant 0 : i32
  %zero = arith.constant dense<0.0> : !t
  pipe.grid
  %staging = pipe.staging warps 1 buffers 1 bytes 4112
  pipe.role threads 128 attributes {first_warp = 0} {
    // expected-error @below {{needs staging buffers whose size is a multiple of 1024}}
    pipe.staged_store %zero, %out[%c0, %c0] along [0, 1] through %staging as !box : !t, !out
  }
  return
}

// -----

!out = memref<128x64xf32>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!box = !pipe.buffer<16x64xf32, minor 1, swizzle 128>
func.func @box_of_another_team(%out: !out {tile.name = "out"}) {
  %c0 = arith.constant 0 : i32
  %zero = arith.constant dense<0.0> : !t
  pipe.grid
  %staging = pipe.staging warps 2 buffers 1 bytes 4096
  pipe.role threads 128 attributes {first_warp = 0} {
    // expected-error @below {{needs a share that is the box which each team of 2 warp(s) holds}}
    pipe.staged_store %zero, %out[%c0, %c0] along [0, 1] through %staging as !box : !t, !out
  }
  return
}

// -----

!out = memref<128x64xf32>
!t = tensor<16x64xf32, #pipe.layout<[reg:16], [reg:64]>>
!box = !pipe.buffer<16x64xf32, minor 1, swizzle 128>
func.func @staged_copies(%out: !out {tile.name = "out"}) {
  %c0 = arith.constant 0 : i32
  %zero = arith.constant dense<0.0> : !t
  pipe.grid
  %staging = pipe.staging warps 1 buffers 1 bytes 4096
  pipe.role threads 128 attributes {first_warp = 0} {
    // expected-error @below {{needs a tile of which each thread holds its own elements}}
    pipe.staged_store %zero, %out[%c0, %c0] along [0, 1] through %staging as !box : !t, !out
  }
  return
}

// -----

!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
func.func @sum_without_a_split(%ok: i1) {
  %zero = arith.constant dense<0.0> : !t
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0} {
    // expected-error @below {{needs a schedule whose `split_k` is 2 or more}}
    %v = pipe.cluster_sum %zero again %ok owners 1 : !t
  }
  return
}

// -----

!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
func.func @sum_outside_the_work_loop(%ok: i1)
    attributes {tile.schedule = #tile.schedule<split_k = 2>} {
  %zero = arith.constant dense<0.0> : !t
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0} {
    // expected-error @below {{must stand directly in the work loop}}
    %v = pipe.cluster_sum %zero again %ok owners 2 : !t
  }
  return
}

// -----

!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
func.func @sum_that_misstates_again(%n: i32, %ok: i1)
    attributes {tile.schedule = #tile.schedule<split_k = 2>} {
  %zero = arith.constant dense<0.0> : !t
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0} {
    pipe.work %item in %n {
      // expected-error @below {{needs `again` to be}}
      %v = pipe.cluster_sum %zero again %ok owners 2 : !t
    }
  }
  return
}

// -----

func.func @warps_that_meet_in_two_ctas()
    attributes {tile.schedule = #tile.schedule<split_k = 2>} {
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0} {
    pipe.barrier
    // expected-error @below {{needs `owners` to be 1}}
    %owns = pipe.owns_sum owners 2
  }
  return
}

// -----

func.func @no_place() {
  pipe.grid
  // expected-error @below {{needs a `place`}}
  %staging = pipe.staging warps 1 buffers 1 bytes 4096
  pipe.role threads 128 attributes {first_warp = 0} {
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!y = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
!t = tensor<64x64xbf16, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
func.func @exchange_over_a_ring() {
  %zero = arith.constant dense<0.0> : !t
  pipe.grid
  // expected-note @below {{this uses it}}
  %ring = pipe.ring [!x] depth 1 {full_arrivals = 1, empty_arrivals = 4,
      place = #pipe.place<buffers = 0, barriers = 16384>}
  pipe.role threads 128 attributes {first_warp = 0} {
    // expected-error @below {{has a `place` that is already in use}}
    %y = pipe.share %zero {place = #pipe.place<buffers = 2048, barriers = 0>} : !t -> !y
  }
  return
}
