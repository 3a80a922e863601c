// Each misuse of an MMA in flight is an error, and ptxas or the emulator objects to it too.
// REQUIRES: ptxas
// RUN: split-file %s %t
// RUN: cat %t/head %t/back-edge %t/tail | %rejected=EDGE
// RUN: cat %t/head %t/partial-back-edge %t/tail | %rejected=PARTIAL
// RUN: cat %t/head %t/partial-back-edge %t/tail | %ptxas-objects=C7514
// RUN: cat %t/head %t/count %t/tail | %rejected=HIGH
// RUN: cat %t/head %t/count %t/tail | %ptxas-objects=C7514
// RUN: cat %t/head %t/count-on-one-path %t/tail | %rejected=HIGH
// RUN: cat %t/head %t/twice %t/tail | %rejected=TWICE
// RUN: cat %t/head %t/twice %t/tail | %ptxas-objects=C7517
// RUN: cat %t/head %t/never %t/tail | %rejected=NEVER
// RUN: cat %t/head %t/never %t/tail | %ptxas-objects=C7517
// RUN: cat %t/head %t/one-side %t/tail | %rejected=SIDE
// RUN: cat %t/head %t/every-trip %t/tail | %rejected=TRIP
// RUN: cat %t/head %t/select %t/tail | %rejected=SELECT
// RUN: cat %t/head %t/idle-count %t/tail | %rejected=IDLE
// RUN: cat %t/head %t/idle-count %t/tail | %ptxas-objects=C7517
// RUN: cat %t/head %t/idle-retire %t/tail | %rejected=IDLE
// RUN: cat %t/head %t/idle-retire %t/tail | %ptxas-objects=C7517
// RUN: cat %t/head %t/swapped %t/tail | %rejected=SWAP
// RUN: cat %t/head %t/swapped %t/tail | %ptxas-objects=COPY
// RUN: cat %t/head %t/overwritten %t/tail | %rejected=OLD
// RUN: cat %t/head %t/overwritten %t/tail | %ptxas-objects=COPY
// RUN: cat %t/head %t/borrowed %t/tail | %rejected=LOAN
// RUN: cat %t/head %t/borrowed %t/tail | %emulator-objects=RACE
// RUN: cat %t/head %t/returned %t/tail | %accepted

//--- head
// A consumer that holds one slot. Each case goes between this and the tail, and gives %result.
!a = memref<64x32xbf16>
!b = memref<64x32xbf16>
!out = memref<64x64xf32>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32>
!f = !tile.in_flight<!t>
func.func @mmas(%a: !a, %b: !b, %out: !out, %n: i32) attributes {
    tile.schedule = #tile.schedule<warpgroups = 1, dependent_launch = false>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %odd = arith.trunci %n : i32 to i1
  pipe.grid at_most %c1
  %ring = pipe.ring [!x, !x] depth 1
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0
    %x = pipe.field %ring[%slot] 0 : !x
    %w = pipe.field %ring[%slot] 1 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.copy tma %b[%c0, %c0] along [0, 1] to %w : !b, !x
    pipe.publish %ring[%slot]
  }
  pipe.role threads 128 {
    %zero = arith.constant dense<0.0> : !t
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    %w = pipe.field %ring[%slot] 1 : !x

//--- tail
    pipe.release %ring[%slot]
    tile.store %result, %out[%c0, %c0] : !t, !out
  }
  return
}

//--- back-edge
// EDGE: error: this MMA went round a loop in flight, so it cannot be awaited while a newer one
// EDGE-NEXT: pipe.mma.await %d
// EDGE: note: the loop is here
// EDGE: note: the newer MMA starts here
// EDGE-NEXT: %e =
// EDGE: note: the MMA starts here
// EDGE-NEXT: %first =
// EDGE: note: {{.*}}(C7514); await it before the next MMA starts
%first = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%last, %total = scf.for %i = %c0 to %n step %c1 iter_args(%d = %first, %sum = %zero) -> (!f, !t) : i32 {
  %e = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
  %p = pipe.mma.await %d : !t
  %s1 = arith.addf %sum, %p : !t
  %f = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
  %q = pipe.mma.await %e : !t
  %s2 = arith.addf %s1, %q : !t
  scf.yield %f, %s2 : !f, !t
}
%p = pipe.mma.await %last : !t
%result = arith.addf %total, %p : !t

//--- partial-back-edge
// PARTIAL: error: this MMA went round a loop in flight
// C7514: (C7514)
%first = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%last, %total = scf.for %i = %c0 to %n step %c1 iter_args(%d = %first, %sum = %zero) -> (!f, !t) : i32 {
  %e = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
  %p = pipe.mma.await %d pending 1 : !t
  %s1 = arith.addf %sum, %p : !t
  %f = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
  %q = pipe.mma.await %e pending 1 : !t
  %s2 = arith.addf %s1, %q : !t
  scf.yield %f, %s2 : !f, !t
}
%p = pipe.mma.await %last : !t
%result = arith.addf %total, %p : !t

//--- count
// HIGH: error: `pending 1` may leave this MMA running, as only 0 newer group(s) are certain
// HIGH: note: the MMA starts here
// HIGH: (C7514); lower the count
%d = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%result = pipe.mma.await %d pending 1 : !t

//--- count-on-one-path
%d = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
scf.if %odd {
  %e = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
  %p = pipe.mma.await %e : !t
  tile.store %p, %out[%c0, %c0] : !t, !out
}
%result = pipe.mma.await %d pending 1 : !t

//--- twice
// TWICE: error: this MMA is used twice
// TWICE-NEXT: pipe.mma.await %d
// TWICE: note: its first use is here
// TWICE-NEXT: %e =
// C7517: (C7517)
%d = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%e = pipe.mma.start %x[0, 0], %w[0, 0], %d depth 32 : !x, !x, !f -> !f
%p = pipe.mma.await %d pending 1 : !t
%q = pipe.mma.await %e : !t
%result = arith.addf %p, %q : !t

//--- never
// NEVER: error: this MMA is never awaited
// NEVER: (C7517)
%d = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%result = arith.constant dense<1.0> : !t

//--- one-side
// SIDE: error: only one side of this branch awaits the MMA
// SIDE-NEXT: scf.if
// SIDE: note: the MMA starts here
// SIDE: (C7517)
%d = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%result = scf.if %odd -> !t {
  %p = pipe.mma.await %d : !t
  scf.yield %p : !t
} else {
  scf.yield %zero : !t
}

//--- every-trip
// TRIP: error: every trip of the loop uses this MMA, which starts only once
%d = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%result = scf.for %i = %c0 to %n step %c1 iter_args(%sum = %zero) -> (!t) : i32 {
  %p = pipe.mma.await %d : !t
  %next = arith.addf %sum, %p : !t
  scf.yield %next : !t
}

//--- select
// SELECT: error: this reads an MMA that is still running
%d = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%e = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%f = arith.select %odd, %d, %e : !f
%result = pipe.mma.await %f : !t

//--- idle-count
// IDLE: error: this wait leaves running more MMAs than are in flight
%d = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%e = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%q = pipe.mma.await %e : !t
%p = pipe.mma.await %d pending 1 : !t
%result = arith.addf %p, %q : !t

//--- idle-retire
%d = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%e = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%q = pipe.mma.await %e : !t
%p = pipe.mma.await %d : !t
pipe.mma.retire
%result = arith.addf %p, %q : !t

//--- swapped
// SWAP: error: a loop or branch puts this MMA in the place of another that has not been awaited
// COPY: (C751{{[1457]}})
%d = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%e = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%f, %g = scf.for %i = %c0 to %n step %c1 iter_args(%u = %d, %v = %e) -> (!f, !f) : i32 {
  %more = pipe.mma.start %x[0, 0], %w[0, 0], %u depth 32 : !x, !x, !f -> !f
  scf.yield %v, %more : !f, !f
}
%p = pipe.mma.await %f pending 0 : !t
%q = pipe.mma.await %g : !t
%result = arith.subf %p, %q : !t

//--- overwritten
// OLD: error: this reads an MMA's result after the next MMA has started in the same registers
// OLD-NEXT: %next =
// OLD: note: the result is awaited here
// OLD: note: the MMA starts here
// OLD-NEXT: %e =
%first = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%last, %total = scf.for %i = %c0 to %n step %c1 iter_args(%d = %first, %sum = %zero) -> (!f, !t) : i32 {
  %p = pipe.mma.await %d : !t
  %e = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
  %next = arith.addf %sum, %p : !t
  scf.yield %e, %next : !f, !t
}
%p = pipe.mma.await %last : !t
%result = arith.addf %total, %p : !t

//--- borrowed
// LOAN: error: this MMA may still be reading an operand's registers when the loop writes them again
// LOAN-NEXT: %e =
// LOAN: note: the loop is here
// RACE: wgmma
%first = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%last = scf.for %i = %c0 to %n step %c1 iter_args(%d = %first) -> (!f) : i32 {
  %real = arith.sitofp %i : i32 to bf16
  %rows = tile.splat %real : tensor<64x32xbf16>
  %words = pipe.pack %rows : tensor<64x32xbf16> -> tensor<64x16xi32>
  %e = pipe.mma.start %words[0, 0], %w[0, 0], %d depth 32 packed bf16 : tensor<64x16xi32>, !x, !f -> !f
  scf.yield %e : !f
}
%result = pipe.mma.await %last : !t

//--- returned
%result = scf.for %i = %c0 to %n step %c1 iter_args(%d = %zero) -> (!t) : i32 {
  %real = arith.sitofp %i : i32 to bf16
  %rows = tile.splat %real : tensor<64x32xbf16>
  %words = pipe.pack %rows : tensor<64x32xbf16> -> tensor<64x16xi32>
  %e = pipe.mma.start %words[0, 0], %w[0, 0], %d depth 32 packed bf16 : tensor<64x16xi32>, !x, !t -> !f
  %sum = pipe.mma.await %e : !t
  scf.yield %sum : !t
}
