// A slot of the rings here takes 4112 bytes: 64 x 32 in BF16, and two barriers.
// RUN: gemm-opt --pipe-allocate-shared-memory %s --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope | FileCheck %s

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
// CHECK-LABEL: @requested_stages
// CHECK: pipe.grid {shared_memory = 12336 : i64}
// CHECK: pipe.ring {{.*}} depth 3 {place = #pipe.place<buffers = 0, barriers = 12288>}
func.func @requested_stages(%n: i32)
    attributes {tile.schedule = #tile.schedule<stages = 3>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  pipe.grid
  %ring = pipe.ring [!x]
  pipe.role threads 128 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %slot = pipe.wait %ring
      pipe.release %ring[%slot]
    }
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
// CHECK-LABEL: @as_deep_as_fits
// CHECK: depth 5
func.func @as_deep_as_fits(%n: i32)
    attributes {tile.target = #tile.target<name = "h100", max_shared_memory = 20560>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %ring = pipe.ring [!x]
  pipe.role threads 128 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %slot = pipe.wait %ring
      pipe.release %ring[%slot]
    }
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
// CHECK-LABEL: @one_byte_less
// CHECK: depth 4
func.func @one_byte_less(%n: i32)
    attributes {tile.target = #tile.target<name = "h100", max_shared_memory = 20559>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %ring = pipe.ring [!x]
  pipe.role threads 128 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %slot = pipe.wait %ring
      pipe.release %ring[%slot]
    }
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
// CHECK-LABEL: @room_for_other_ctas
// CHECK: depth 3
func.func @room_for_other_ctas(%n: i32)
    attributes {tile.schedule = #tile.schedule<ctas_per_sm = 16>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %ring = pipe.ring [!x]
  pipe.role threads 128 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %slot = pipe.wait %ring
      pipe.release %ring[%slot]
    }
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
// CHECK-LABEL: @outer_ring_stays_shallow
// CHECK: depth 2
// CHECK: depth 16
func.func @outer_ring_stays_shallow(%n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %outer = pipe.ring [!x]
  %ring = pipe.ring [!x]
  pipe.role threads 128 {
    pipe.work %item in %n {
      %once = pipe.wait %outer
      pipe.release %outer[%once]
      scf.for %i = %c0 to %n step %c1 : i32 {
        %slot = pipe.wait %ring
        pipe.release %ring[%slot]
      }
    }
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!y = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
// CHECK-LABEL: @slots_fit_the_largest_ring_that_uses_them
// CHECK: pipe.grid {shared_memory = 16416 : i64}
func.func @slots_fit_the_largest_ring_that_uses_them(%n: i32)
    attributes {tile.schedule = #tile.schedule<stages = 2>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  pipe.grid
  %ring = pipe.ring [!x]
  %second = pipe.ring [!y] reuses %ring
  pipe.role threads 128 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %slot = pipe.wait %ring
      pipe.release %ring[%slot]
    }
    scf.for %i = %c0 to %n step %c1 : i32 {
      %slot = pipe.wait %second
      pipe.release %second[%slot]
    }
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @fewer_stages_than_are_held(%n: i32)
    attributes {tile.schedule = #tile.schedule<stages = 1>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  // expected-error @below {{`stages` is 1, but the MMAs in flight hold 2 slots; raise it, or set `in_flight` to 1}}
  %ring = pipe.ring [!x]
  pipe.role threads 128 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %slot = pipe.wait %ring
      %next = pipe.wait %ring
      pipe.release %ring[%slot]
      pipe.release %ring[%next]
    }
  }
  return
}

// -----

!y = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
!t = tensor<64x64xbf16>
// CHECK-LABEL: @exchanges_share_memory_unless_both_are_live
// CHECK: pipe.share {{.*}}<buffers = 0,
// CHECK: pipe.share {{.*}}<buffers = 8192,
// CHECK: pipe.share {{.*}}<buffers = 0,
func.func @exchanges_share_memory_unless_both_are_live() {
  %c0 = arith.constant 0 : i32
  %zero = arith.constant dense<0.0> : !t
  pipe.role threads 128 {
    %first = pipe.share %zero : !t -> !y
    %second = pipe.share %zero : !t -> !y
    %p = pipe.read %first[%c0, %c0] block [1, 1] : !y -> !t
    %third = pipe.share %p : !t -> !y
    %q = pipe.read %second[%c0, %c0] block [1, 1] : !y -> !t
  }
  return
}

// -----

!y = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
!t = tensor<64x64xbf16>
// CHECK-LABEL: @exchange_is_live_round_a_loop_that_reads_it
// CHECK: pipe.share {{.*}}<buffers = 0,
// CHECK: pipe.share {{.*}}<buffers = 8192,
func.func @exchange_is_live_round_a_loop_that_reads_it(%n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %zero = arith.constant dense<0.0> : !t
  pipe.role threads 128 {
    %first = pipe.share %zero : !t -> !y
    scf.for %i = %c0 to %n step %c1 : i32 {
      %p = pipe.read %first[%c0, %c0] block [1, 1] : !y -> !t
      %second = pipe.share %p : !t -> !y
    }
  }
  return
}

// -----

!y = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
!t = tensor<64x64xf32>
!h = tensor<64x64xbf16>
!f = !tile.in_flight<!t>
// CHECK-LABEL: @exchange_is_live_while_an_mma_reads_it
// CHECK: pipe.share {{.*}}<buffers = 0,
// CHECK: pipe.share {{.*}}<buffers = 8192,
// CHECK: pipe.share {{.*}}<buffers = 0,
func.func @exchange_is_live_while_an_mma_reads_it() {
  pipe.role threads 128 {
    %ones = arith.constant dense<1.0> : !h
    %first = pipe.share %ones : !h -> !y
    %d = pipe.mma.start %first[0, 0], %first[0, 0] depth 32 : !y, !y -> !f
    %second = pipe.share %ones : !h -> !y
    %part = pipe.mma.await %d : !t
    %third = pipe.share %ones : !h -> !y
  }
  return
}

// -----

!x = !pipe.buffer<272x64xbf16, minor 1, swizzle 128>
!w = !pipe.buffer<320x64xbf16, minor 1, swizzle 128>
// Only one of the rings can have another slot.
// CHECK-LABEL: @an_epilogues_ring_yields_to_a_fourth_stage
// CHECK: depth 1
// CHECK: depth 4
func.func @an_epilogues_ring_yields_to_a_fourth_stage(%n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %outer = pipe.ring [!x]
  %ring = pipe.ring [!w]
  pipe.role threads 128 {
    pipe.work %item in %n {
      scf.for %i = %c0 to %n step %c1 : i32 {
        %slot = pipe.wait %ring
        pipe.release %ring[%slot]
      }
      %once = pipe.wait %outer
      pipe.release %outer[%once]
    }
  }
  return
}
