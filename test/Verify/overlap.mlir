// The safe ways to overlap MMAs pass the verifiers, ptxas and the emulator.
// REQUIRES: ptxas
// RUN: split-file %s %t
// RUN: cat %t/head %t/one %t/tail | %accepted
// RUN: cat %t/head %t/drained %t/tail | %accepted
// RUN: cat %t/head %t/wait-then-issue %t/tail | %accepted
// RUN: cat %t/head %t/mixed %t/tail | %accepted
// RUN: cat %t/head %t/chain %t/tail | %accepted
// RUN: cat %t/head %t/branch-before-wait %t/tail | %accepted
// RUN: cat %t/head %t/wait-on-both-sides %t/tail | %accepted
// RUN: cat %t/head %t/addend %t/tail | %accepted
// RUN: cat %t/head %t/addend-in-branch %t/tail | %accepted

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

//--- one
%result = scf.for %i = %c0 to %n step %c1 iter_args(%sum = %zero) -> (!t) : i32 {
  %d = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
  %p = pipe.mma.await %d : !t
  %next = arith.addf %sum, %p : !t
  scf.yield %next : !t
}

//--- drained
%result = scf.for %i = %c0 to %n step %c1 iter_args(%sum = %zero) -> (!t) : i32 {
  %d = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
  %e = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
  %p = pipe.mma.await %d pending 1 : !t
  %s1 = arith.addf %sum, %p : !t
  %f = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
  %q = pipe.mma.await %e pending 1 : !t
  %s2 = arith.addf %s1, %q : !t
  %r = pipe.mma.await %f pending 0 : !t
  %s3 = arith.addf %s2, %r : !t
  scf.yield %s3 : !t
}

//--- wait-then-issue
%first = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%last, %total = scf.for %i = %c0 to %n step %c1 iter_args(%d = %first, %sum = %zero) -> (!f, !t) : i32 {
  %p = pipe.mma.await %d : !t
  %e = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
  %s1 = arith.addf %sum, %p : !t
  %q = pipe.mma.await %e : !t
  %f = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
  %s2 = arith.addf %s1, %q : !t
  scf.yield %f, %s2 : !f, !t
}
%p = pipe.mma.await %last : !t
%result = arith.addf %total, %p : !t

//--- mixed
%first = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%last, %total = scf.for %i = %c0 to %n step %c1 iter_args(%d = %first, %sum = %zero) -> (!f, !t) : i32 {
  %p = pipe.mma.await %d : !t
  %e = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
  %s1 = arith.addf %sum, %p : !t
  %f = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
  %q = pipe.mma.await %e pending 1 : !t
  %s2 = arith.addf %s1, %q : !t
  scf.yield %f, %s2 : !f, !t
}
%p = pipe.mma.await %last : !t
%result = arith.addf %total, %p : !t

//--- chain
%first = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%last = scf.for %i = %c0 to %n step %c1 iter_args(%d = %first) -> (!f) : i32 {
  %e = pipe.mma.start %x[0, 0], %w[0, 0], %d depth 32 : !x, !x, !f -> !f
  pipe.mma.retire
  scf.yield %e : !f
}
%result = pipe.mma.await %last : !t

//--- branch-before-wait
%d = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%e = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
scf.if %odd {
  tile.store %zero, %out[%c0, %c0] : !t, !out
}
%p = pipe.mma.await %d pending 1 : !t
%q = pipe.mma.await %e : !t
%result = arith.addf %p, %q : !t

//--- wait-on-both-sides
%d = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%result = scf.if %odd -> !t {
  %e = pipe.mma.start %x[0, 0], %w[0, 0], %d depth 32 : !x, !x, !f -> !f
  %p = pipe.mma.await %e : !t
  scf.yield %p : !t
} else {
  %p = pipe.mma.await %d : !t
  scf.yield %p : !t
}

//--- addend
%d = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%p = pipe.mma.await %d : !t
%e = pipe.mma.start %x[0, 0], %w[0, 0], %p depth 32 : !x, !x, !t -> !f
%q = pipe.mma.await %e : !t
%result = arith.mulf %p, %q : !t

//--- addend-in-branch
%d = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
%p = pipe.mma.await %d : !t
%e, %rest = scf.if %odd -> (!f, !t) {
  %f = pipe.mma.start %x[0, 0], %w[0, 0], %p depth 32 : !x, !x, !t -> !f
  scf.yield %f, %zero : !f, !t
} else {
  %f = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
  scf.yield %f, %p : !f, !t
}
%q = pipe.mma.await %e : !t
%result = arith.addf %rest, %q : !t
