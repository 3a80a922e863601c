// Every pair of roles takes the same turns, whatever the counts of their loops.
// RUN: gemm-opt --pipe-verify-rings %s --split-input-file --verify-diagnostics -o /dev/null

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @greedy_iteration(%a: !a {tile.name = "a"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    // expected-note @below {{the producer's side is here}}
    scf.for %i = %c0 to %n step %c1 : i32 {
      %slot = pipe.acquire %ring producer 0 {bytes = 4096}
      %x = pipe.field %ring[%slot] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
      pipe.publish %ring[%slot]
    }
  }
  pipe.role threads 128 {
    // expected-error @below {{in each iteration of this loop, the consumer takes 1 more slot(s) of the ring of `a` than producer 0 fills}}
    scf.for %i = %c0 to %n step %c1 : i32 {
      %slot = pipe.wait %ring
      pipe.release %ring[%slot]
      %more = pipe.wait %ring
      pipe.release %ring[%more]
    }
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @one_more_in_all(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  // expected-error @below {{deadlock: the consumer takes 1 more slot(s)}}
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
    pipe.release %ring[%slot]
    %more = pipe.wait %ring
    pipe.release %ring[%more]
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @other_bounds(%a: !a {tile.name = "a"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    // expected-note @below {{the producer is here at that point}}
    scf.for %i = %c1 to %n step %c1 : i32 {
      %slot = pipe.acquire %ring producer 0 {bytes = 4096}
      %x = pipe.field %ring[%slot] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
      pipe.publish %ring[%slot]
    }
  }
  pipe.role threads 128 {
    // expected-error @below {{cannot prove that producer 0 and the consumer take the same slots: this loop has no counterpart}}
    // expected-note @below {{give both roles the same loops}}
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
func.func @work_loops_are_counterparts(%a: !a {tile.name = "a"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    pipe.work %item in %n {
      %slot = pipe.acquire %ring producer 0 {bytes = 4096}
      %x = pipe.field %ring[%slot] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
      pipe.publish %ring[%slot]
    }
  }
  pipe.role threads 128 {
    pipe.work %item in %n {
      %slot = pipe.wait %ring
      pipe.release %ring[%slot]
    }
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!y = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @rings_that_use_one_set_of_slots_in_turn(%a: !a {tile.name = "a"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  %second = pipe.ring [!y] reuses %ring producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %slot = pipe.acquire %ring producer 0 {bytes = 4096}
      %x = pipe.field %ring[%slot] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
      pipe.publish %ring[%slot]
    }
    scf.for %i = %c0 to %n step %c1 : i32 {
      %next = pipe.acquire %second producer 0 {bytes = 8192}
      %y = pipe.field %second[%next] 0 : !y
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %y : !a, !y
      pipe.publish %second[%next]
    }
  }
  pipe.role threads 128 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %slot = pipe.wait %ring
      pipe.release %ring[%slot]
    }
    scf.for %i = %c0 to %n step %c1 : i32 {
      %next = pipe.wait %second
      pipe.release %second[%next]
    }
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!y = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @those_rings_in_another_order(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  %second = pipe.ring [!y] reuses %ring producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    // expected-note @below {{that turn is here}}
    pipe.publish %ring[%slot]
    %next = pipe.acquire %second producer 0 {bytes = 8192}
    %y = pipe.field %second[%next] 0 : !y
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %y : !a, !y
    pipe.publish %second[%next]
  }
  pipe.role threads 128 {
    // expected-error @below {{this turn of the ring of `a` may meet a turn of another ring that uses the same slots}}
    // expected-note @below {{in the same order}}
    %next = pipe.wait %second
    pipe.release %second[%next]
    %slot = pipe.wait %ring
    pipe.release %ring[%slot]
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!y = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @those_rings_with_other_roles(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  // expected-error @below {{rings that share their slots need the same roles}}
  %second = pipe.ring [!y] reuses %ring producers [1] consumers [0]
      {full_arrivals = 1, empty_arrivals = 4}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
  }
  pipe.role producer 1 threads 1 {
    %next = pipe.acquire %second producer 1 {bytes = 8192}
    %y = pipe.field %second[%next] 0 : !y
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %y : !a, !y
    pipe.publish %second[%next]
  }
  pipe.role threads 128 {
    %slot = pipe.wait %ring
    pipe.release %ring[%slot]
    %next = pipe.wait %second
    pipe.release %second[%next]
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @forwarder_in_step(%a: !a {tile.name = "a"}, %n: i32)
    attributes {tile.schedule = #tile.schedule<cluster = [2]>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %ring = pipe.ring [!x] depth 2 multicast producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 8}
  pipe.role producer 0 threads 1 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %slot = pipe.acquire %ring producer 0 {bytes = 4096}
      %x = pipe.field %ring[%slot] 0 : !x
      pipe.copy dsm %a[%c0, %c0] along [0, 1] to %x {axis = 0} : !a, !x
      pipe.publish %ring[%slot]
    }
    pipe.drain %ring
  }
  pipe.role forwarder 0 threads 1 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %slot = pipe.follow %ring
      %x = pipe.field %ring[%slot] 0 : !x
      pipe.forward %x : !x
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
func.func @no_forwarder(%a: !a {tile.name = "a"})
    attributes {tile.schedule = #tile.schedule<cluster = [2]>} {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 multicast producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 8}
  // expected-error @below {{a producer with dsm copies needs a forwarder}}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy dsm %a[%c0, %c0] along [0, 1] to %x {axis = 0} : !a, !x
    pipe.publish %ring[%slot]
    pipe.drain %ring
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
func.func @forwarder_that_stops_short(%a: !a {tile.name = "a"})
    attributes {tile.schedule = #tile.schedule<cluster = [2]>} {
  %c0 = arith.constant 0 : i32
  // expected-error @below {{the forwarder of producer 0 takes 1 fewer slot(s)}}
  %ring = pipe.ring [!x] depth 2 multicast producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 8}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy dsm %a[%c0, %c0] along [0, 1] to %x {axis = 0} : !a, !x
    pipe.publish %ring[%slot]
    pipe.drain %ring
  }
  pipe.role forwarder 0 threads 1 {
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
func.func @forwarder_that_skips_a_field(%a: !a {tile.name = "a"})
    attributes {tile.schedule = #tile.schedule<cluster = [2]>} {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 multicast producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 8}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy dsm %a[%c0, %c0] along [0, 1] to %x {axis = 0} : !a, !x
    pipe.publish %ring[%slot]
    pipe.drain %ring
  }
  pipe.role forwarder 0 threads 1 {
    %slot = pipe.follow %ring
    // expected-error @below {{this publishes a slot whose field 0 is not forwarded}}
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
func.func @field_that_is_sometimes_forwarded(%a: !a {tile.name = "a"})
    attributes {tile.schedule = #tile.schedule<cluster = [2]>} {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] depth 2 multicast producers [0] consumers [0]
      {full_arrivals = 1, empty_arrivals = 8}
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    // expected-note @below {{it is also filled here}}
    pipe.copy dsm %a[%c0, %c0] along [0, 1] to %x {axis = 0} : !a, !x
    // expected-error @below {{field 0 must be filled by dsm along one axis every time, or never}}
    pipe.copy multicast %a[%c0, %c0] along [0, 1] to %x {axis = 0} : !a, !x
  }
  pipe.role threads 128 {
  }
  return
}
