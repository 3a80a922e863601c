// Roles may run ahead of each other and carry slots round loops, but never wait for each other.
// REQUIRES: ptxas
// RUN: split-file %s %t
// RUN: cat %t/head %t/two-slots %t/ahead | %accepted
// RUN: cat %t/head %t/one-slot %t/ahead | %rejected=SHALLOW
// RUN: cat %t/head %t/one-slot %t/ahead | %emulator-objects=HANG
// RUN: cat %t/head %t/one-slot %t/crossed | %rejected=CROSSED
// RUN: cat %t/head %t/one-slot %t/crossed | %emulator-objects=HANG
// RUN: cat %t/head %t/two-slots %t/crossed | %accepted
// RUN: cat %t/head %t/branches %t/same-branches | %accepted
// RUN: cat %t/head %t/branches %t/other-branches | %rejected=BRANCH
// RUN: cat %t/head %t/stall | %rejected=STALL
// RUN: cat %t/head %t/stall | %emulator-objects=HANG
// RUN: cat %t/head %t/constant | %accepted
// RUN: cat %t/head %t/share | %rejected=SHARE
// RUN: cat %t/head %t/share | %emulator-objects=RACE
// HANG: emulator: {{.*}}deadlock

//--- head
!a = memref<8x32xf32>
!x = !pipe.buffer<8x32xf32, minor 1>
!y = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!f = !tile.in_flight<tensor<64x64xf32>>
func.func @turns(%a: !a {tile.name = "a"}, %n: i32) attributes {
    tile.schedule = #tile.schedule<warpgroups = 1, dependent_launch = false>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c2 = arith.constant 2 : i32
  %odd = arith.trunci %n : i32 to i1
  %few = arith.cmpi slt, %n, %c2 : i32
  pipe.grid at_most %c1

//--- one-slot
  %ring = pipe.ring [!x] depth 1

//--- two-slots
  %ring = pipe.ring [!x] depth 2

//--- ahead
// SHALLOW: error: possible deadlock: the consumer waits here for a full slot of the ring of `a`
  pipe.role producer 0 threads 1 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %s = pipe.acquire %ring producer 0
      %sx = pipe.field %ring[%s] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %sx : !a, !x
      pipe.publish %ring[%s]
    }
    %t = pipe.acquire %ring producer 0
    %tx = pipe.field %ring[%t] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %tx : !a, !x
    pipe.publish %ring[%t]
  }
  pipe.role threads 128 {
    %first = pipe.wait %ring
    %last = scf.for %i = %c0 to %n step %c1 iter_args(%old = %first) -> !pipe.slot : i32 {
      %new = pipe.wait %ring
      pipe.release %ring[%old]
      scf.yield %new : !pipe.slot
    }
    pipe.release %ring[%last]
  }
  return
}

//--- crossed
// CROSSED: error: deadlock: the consumer waits here for producer 0 to publish a slot of the ring of `a`
// CROSSED-NEXT: pipe.wait %late
// CROSSED: note: producer 0 waits here for the consumer to release a slot
// CROSSED-NEXT: %t = pipe.acquire %ring
// CROSSED: note: that ring has 1 slot(s); add more, or use the rings in the same order in both roles
  %late = pipe.ring [!x] depth 1
  pipe.role producer 0 threads 1 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %s = pipe.acquire %ring producer 0
      %sx = pipe.field %ring[%s] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %sx : !a, !x
      pipe.publish %ring[%s]
      %t = pipe.acquire %ring producer 0
      %tx = pipe.field %ring[%t] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %tx : !a, !x
      pipe.publish %ring[%t]
      %u = pipe.acquire %late producer 0
      %ux = pipe.field %late[%u] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %ux : !a, !x
      pipe.publish %late[%u]
    }
  }
  pipe.role threads 128 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %u = pipe.wait %late
      pipe.release %late[%u]
      %s = pipe.wait %ring
      pipe.release %ring[%s]
      %t = pipe.wait %ring
      pipe.release %ring[%t]
    }
  }
  return
}

//--- branches
  %ring = pipe.ring [!x] depth 1
  pipe.role producer 0 threads 1 {
    %both = arith.andi %odd, %few : i1
    scf.if %both {
      %s = pipe.acquire %ring producer 0
      %sx = pipe.field %ring[%s] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %sx : !a, !x
      pipe.publish %ring[%s]
    }
  }

//--- same-branches
  pipe.role threads 128 {
    scf.if %odd {
      pipe.grid_wait
      scf.if %few {
        %s = pipe.wait %ring
        pipe.release %ring[%s]
      }
    }
  }
  return
}

//--- other-branches
// BRANCH: error: cannot prove that {{.*}} this branch has no counterpart
  pipe.role threads 128 {
    scf.if %odd {
      %s = pipe.wait %ring
      pipe.release %ring[%s]
    }
  }
  return
}

//--- stall
// STALL: error: deadlock: the consumer waits here for a full slot of {{.*}}, which producer 0 never publishes
  %one = pipe.ring [!x] depth 1
  %two = pipe.ring [!x] depth 1
  pipe.role producer 0 threads 1 {
    %s = pipe.acquire %one producer 0
    %sx = pipe.field %one[%s] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %sx : !a, !x
    pipe.publish %one[%s]
    %t = pipe.acquire %two producer 0
    %tx = pipe.field %two[%t] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %tx : !a, !x
    pipe.publish %two[%t]
  }
  pipe.role threads 128 {
    %s = pipe.wait %one
    pipe.release %one[%s]
    %t = pipe.wait %two
    pipe.release %two[%t]
    %u = pipe.wait %one
    pipe.release %one[%u]
  }
  return
}

//--- constant
  %ring = pipe.ring [!x] depth 1
  pipe.role producer 0 threads 1 {
    scf.for %i = %c0 to %c2 step %c1 : i32 {
      %s = pipe.acquire %ring producer 0
      %sx = pipe.field %ring[%s] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %sx : !a, !x
      pipe.publish %ring[%s]
    }
  }
  pipe.role threads 128 {
    %s = pipe.wait %ring
    pipe.release %ring[%s]
    %t = pipe.wait %ring
    pipe.release %ring[%t]
  }
  return
}

//--- share
// SHARE: error: this overwrites a tile that an MMA may still be reading
// RACE: emulator: race
  pipe.role threads 128 {
    %ones = arith.constant dense<1.0> : tensor<64x32xbf16>
    %x = pipe.share %ones : tensor<64x32xbf16> -> !y
    %first = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !y, !y -> !f
    %last = scf.for %i = %c0 to %n step %c1 iter_args(%d = %first) -> !f : i32 {
      %w = pipe.share %ones : tensor<64x32xbf16> -> !y
      %e = pipe.mma.start %x[0, 0], %w[0, 0], %d depth 32 : !y, !y, !f -> !f
      scf.yield %e : !f
    }
    %sum = pipe.mma.await %last : tensor<64x64xf32>
    tile.store %sum, %a[%c0, %c0] : tensor<64x64xf32>, !a
  }
  return
}
