// A ring's roles, counts, fences and drains must match its copies.
// RUN: gemm-opt --pipe-verify-rings %s --split-input-file --verify-diagnostics -o /dev/null

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @accepted(%a: !a {tile.name = "a"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %slot = pipe.acquire %ring producer 0 {bytes = 4096}
      %x = pipe.field %ring[%slot] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
      pipe.publish %ring[%slot]
    }
  }
  pipe.role threads 128 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %slot = pipe.wait %ring
      pipe.release %ring[%slot]
    }
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @too_many_full_arrivals(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  // expected-error @below {{`full_arrivals` must be 1, one for each thread of the ring's producers; with 2 the barrier never opens}}
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 2, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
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
func.func @too_few_empty_arrivals(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  // expected-error @below {{`empty_arrivals` must be 4, one for each consumer warp of each CTA that shares the ring; with 1 the barrier opens too early}}
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 1}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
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
func.func @wrong_bytes(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    // expected-error @below {{`bytes` must be 4096}}
    %slot = pipe.acquire %ring producer 0 {bytes = 8192}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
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
func.func @no_depth(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  // expected-error @below {{this ring has no `depth`}}
  %ring = pipe.ring [!x] producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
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
func.func @role_that_is_not_named(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [1] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    // expected-error @below {{the ring does not name producer 0 among its roles}}
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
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
func.func @named_role_that_never_comes(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  // expected-error @below {{deadlock: this ring names a role that never uses it}}
  %ring = pipe.ring [!x] depth 2 producers [0, 1] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
  }
  pipe.role threads 128 {
    %slot = pipe.wait %ring
    pipe.release %ring[%slot]
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @no_producer() {
  %ring = pipe.ring [!x] depth 2 producers [] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role threads 128 {
    // expected-error @below {{deadlock: the consumer waits here on a ring that no producer fills}}
    %slot = pipe.wait %ring
    pipe.release %ring[%slot]
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @field_that_no_one_fills(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  // expected-error @below {{no producer fills field 1}}
  %ring = pipe.ring [!x, !x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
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
func.func @field_of_two_engines(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    // expected-note @below {{it is also filled here}}
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    // expected-error @below {{field 0 must always be filled by one producer, and either by TMA or by threads}}
    pipe.copy staged %a[%c0, %c0] along [0, 1] to %x : !a, !x
  }
  pipe.role threads 128 {
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32>
!f = !tile.in_flight<!t>
func.func @threads_write_what_wgmma_reads(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 0}
    %x = pipe.field %ring[%slot] 0 : !x
    // expected-note @below {{threads write it here}}
    pipe.copy staged %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
  }
  pipe.role threads 128 {
    // expected-error @below {{this wait needs a `fence`}}
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    // expected-note @below {{the MMA starts here}}
    %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @release_that_could_overtake_a_read(%a: !a {tile.name = "a"}) {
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
    // expected-note @below {{it is read here}}
    %tile = pipe.read %x[%c0, %c0] block [1, 1] : !x -> tensor<64x32xbf16>
    // expected-error @below {{this release needs `after_reads`}}
    pipe.release %ring[%slot]
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @copy_that_outlives_its_cta(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 0}
    %x = pipe.field %ring[%slot] 0 : !x
    // expected-error @below {{this copy may still be using shared memory when its CTA exits}}
    pipe.copy cp_async %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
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
func.func @multicast_into_a_private_ring(%a: !a {tile.name = "a"})
    attributes {tile.schedule = #tile.schedule<cluster = [2]>} {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    // expected-error @below {{a multicast copy needs a `multicast` ring}}
    pipe.copy multicast %a[%c0, %c0] along [0, 1] to %x {axis = 0} : !a, !x
    pipe.publish %ring[%slot]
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
func.func @multicast_of_different_tiles(%a: !a {tile.name = "a"})
    attributes {tile.schedule = #tile.schedule<cluster = [2]>} {
  %c0 = arith.constant 0 : i32
  %rank = pipe.cluster_rank 0
  %ring = pipe.ring [!x] depth 2 multicast producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 8}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    // expected-error @below {{the CTAs along axis 0 each send a part of this tile to all}}
    pipe.copy multicast %a[%rank, %c0] along [0, 1] to %x {axis = 0} : !a, !x
    pipe.publish %ring[%slot]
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
func.func @ctas_that_make_different_iterations(%a: !a {tile.name = "a"}, %n: i32)
    attributes {tile.schedule = #tile.schedule<cluster = [2]>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %rank = pipe.cluster_rank 0
  %ring = pipe.ring [!x] depth 2 multicast producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 8}
  pipe.role producer 0 threads 1 {
    scf.for %i = %rank to %n step %c1 : i32 {
      // expected-error @below {{deadlock: the CTAs that share a multicast ring must make the same iterations}}
      %slot = pipe.acquire %ring producer 0 {bytes = 4096}
      %x = pipe.field %ring[%slot] 0 : !x
      pipe.copy multicast %a[%c0, %c0] along [0, 1] to %x {axis = 0} : !a, !x
      pipe.publish %ring[%slot]
    }
  }
  pipe.role threads 128 {
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @no_drain(%a: !a {tile.name = "a"})
    attributes {tile.schedule = #tile.schedule<cluster = [2]>} {
  %c0 = arith.constant 0 : i32
  // expected-error @below {{a multicast ring needs a pipe.drain}}
  %ring = pipe.ring [!x] depth 2 multicast producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 8}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy multicast %a[%c0, %c0] along [0, 1] to %x {axis = 0} : !a, !x
    pipe.publish %ring[%slot]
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
func.func @early_drain(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    // expected-error @below {{a ring is drained once, at the end of one of its producers}}
    pipe.drain %ring
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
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
func.func @access_before_the_previous_kernel_ends(%a: !a {tile.name = "a"})
    attributes {tile.schedule = #tile.schedule<dependent_launch = true>} {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    // expected-error @below {{the previous kernel may still be using this tensor}}
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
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
func.func @constant_tensor_needs_no_wait(%b: !a {tile.name = "b", tile.constant})
    attributes {tile.schedule = #tile.schedule<dependent_launch = true>} {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %b[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
  }
  pipe.role threads 128 {
    pipe.grid_wait
    %slot = pipe.wait %ring
    pipe.release %ring[%slot]
  }
  return
}

// -----

func.func @kernel_that_could_end_first()
    attributes {tile.schedule = #tile.schedule<dependent_launch = true>} {
  // expected-error @below {{under `dependent_launch` the consumer needs a pipe.grid_wait}}
  pipe.role threads 128 {
  }
  return
}
