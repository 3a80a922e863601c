// Each role takes and gives up slots in order, and touches shared memory only while it may.
// RUN: gemm-opt --pipe-verify-rings %s --split-input-file --verify-diagnostics -o /dev/null

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32>
!f = !tile.in_flight<!t>
func.func @release_under_an_mma(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
  }
  pipe.role threads 128 {
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    // expected-note @below {{the MMA starts here}}
    %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
    // expected-error @below {{this releases a slot that an MMA may still be reading}}
    // expected-note @below {{await or retire the MMA first}}
    pipe.release %ring[%slot]
    %sum = pipe.mma.await %d pending 0 : !t
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32>
!f = !tile.in_flight<!t>
func.func @use_after_release(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
  }
  pipe.role threads 128 {
    // expected-note @below {{the slot comes from here}}
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.release %ring[%slot]
    // expected-error @below {{this uses a slot outside its turn: it was released}}
    %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @never_released(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
  }
  pipe.role threads 128 {
    // expected-error @below {{this slot is not released on every path}}
    %slot = pipe.wait %ring
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @never_published(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    // expected-error @below {{this slot is not published on every path}}
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
  }
  pipe.role threads 128 {
    %slot = pipe.wait %ring
    pipe.release %ring[%slot]
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @released_on_one_side(%a: !a {tile.name = "a"}, %ok: i1) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
  }
  pipe.role threads 128 {
    // expected-note @below {{the slot comes from here}}
    %slot = pipe.wait %ring
    // expected-error @below {{a slot must be held in the same place after both sides of this branch}}
    scf.if %ok {
      pipe.release %ring[%slot]
    }
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @released_out_of_order(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
  }
  pipe.role threads 128 {
    // expected-note @below {{this older slot is still held}}
    %slot = pipe.wait %ring
    %new = pipe.wait %ring
    // expected-error @below {{slots must be released in order}}
    pipe.release %ring[%new]
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @released_to_another_ring(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  %other = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
    %next = pipe.acquire %other producer 0 {bytes = 4096}
    %w = pipe.field %other[%next] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %w : !a, !x
    pipe.publish %other[%next]
  }
  pipe.role threads 128 {
    // expected-note @below {{the slot comes from here}}
    %slot = pipe.wait %ring
    // expected-error @below {{this uses a slot of another ring}}
    pipe.release %other[%slot]
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @filled_twice(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    // expected-error @below {{this fills field 0 twice in one turn}}
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
  }
  pipe.role threads 128 {
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @published_empty(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
    %next = pipe.acquire %ring producer 0 {bytes = 4096}
    // expected-error @below {{this publishes a slot whose field 0 is not filled}}
    pipe.publish %ring[%next]
  }
  pipe.role threads 128 {
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @filled_on_one_side(%a: !a {tile.name = "a"}, %ok: i1) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    // expected-note @below {{the slot comes from here}}
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    // expected-error @below {{a slot must be filled to the same point after both sides of this branch}}
    scf.if %ok {
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    }
  }
  pipe.role threads 128 {
  }
  return
}

// -----

!y = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
!t = tensor<64x64xbf16>
func.func @exchanges_that_take_turns() {
  %c0 = arith.constant 0 : i32
  %zero = arith.constant dense<0.0> : !t
  pipe.role threads 128 {
    %first = pipe.share %zero fence {place = #pipe.place<buffers = 0, barriers = 0>} : !t -> !y
    %tile = pipe.read %first[%c0, %c0] block [1, 1] : !y -> !t
    %second = pipe.share %zero fence {place = #pipe.place<buffers = 0, barriers = 0>} : !t -> !y
    %again = pipe.read %second[%c0, %c0] block [1, 1] : !y -> !t
  }
  return
}

// -----

!y = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
!t = tensor<64x64xbf16>
func.func @exchange_over_a_live_one() {
  %c0 = arith.constant 0 : i32
  %zero = arith.constant dense<0.0> : !t
  pipe.role threads 128 {
    // expected-note @below {{the tile is written here}}
    %first = pipe.share %zero fence {place = #pipe.place<buffers = 0, barriers = 0>} : !t -> !y
    %second = pipe.share %zero fence {place = #pipe.place<buffers = 4096, barriers = 0>} : !t -> !y
    // expected-error @below {{another exchange may have overwritten the tile that this reads}}
    %tile = pipe.read %first[%c0, %c0] block [1, 1] : !y -> !t
  }
  return
}

// -----

!y = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
!t = tensor<64x64xbf16>
func.func @exchange_over_one_that_the_next_iteration_reads(%n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %zero = arith.constant dense<0.0> : !t
  pipe.role threads 128 {
    // expected-note @below {{the tile is written here}}
    %first = pipe.share %zero fence {place = #pipe.place<buffers = 0, barriers = 0>} : !t -> !y
    scf.for %i = %c0 to %n step %c1 : i32 {
      // expected-error @below {{another exchange may have overwritten}}
      %tile = pipe.read %first[%c0, %c0] block [1, 1] : !y -> !t
      %second = pipe.share %zero fence {place = #pipe.place<buffers = 0, barriers = 0>} : !t -> !y
    }
  }
  return
}

// -----

!y = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
!t = tensor<64x64xbf16>
!f = !tile.in_flight<tensor<64x64xf32>>
func.func @exchange_under_an_mma() {
  %zero = arith.constant dense<0.0> : !t
  pipe.role threads 128 {
    %first = pipe.share %zero fence {place = #pipe.place<buffers = 0, barriers = 0>} : !t -> !y
    // expected-note @below {{the MMA starts here}}
    %d = pipe.mma.start %first[0, 0], %first[0, 0] depth 32 : !y, !y -> !f
    // expected-error @below {{this overwrites a tile that an MMA may still be reading}}
    // expected-note @below {{await or retire the MMA first}}
    %second = pipe.share %zero fence {place = #pipe.place<buffers = 0, barriers = 0>} : !t -> !y
  }
  return
}

// -----

!y = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
!t = tensor<64x64xbf16>
!f = !tile.in_flight<tensor<64x64xf32>>
func.func @exchange_that_wgmma_may_not_see() {
  %zero = arith.constant dense<0.0> : !t
  pipe.role threads 128 {
    // expected-error @below {{this needs a `fence`}}
    %y = pipe.share %zero : !t -> !y
    %d = pipe.mma.start %y[0, 0], %y[0, 0] depth 32 : !y, !y -> !f
  }
  return
}
