// The safe ways to overlap MMAs pass the verifiers, ptxas and the emulator.
// REQUIRES: ptxas
// RUN: split-file %s %t
// RUN: sed '/CODE/r %t/one' %S/Inputs/mmas.mlir | %accepted
// RUN: sed '/CODE/r %t/drained' %S/Inputs/mmas.mlir | %accepted
// RUN: sed '/CODE/r %t/wait-then-issue' %S/Inputs/mmas.mlir | %accepted
// RUN: sed '/CODE/r %t/mixed' %S/Inputs/mmas.mlir | %accepted
// RUN: sed '/CODE/r %t/chain' %S/Inputs/mmas.mlir | %accepted
// RUN: sed '/CODE/r %t/branch-before-wait' %S/Inputs/mmas.mlir | %accepted
// RUN: sed '/CODE/r %t/wait-on-both-sides' %S/Inputs/mmas.mlir | %accepted
// RUN: sed '/CODE/r %t/addend' %S/Inputs/mmas.mlir | %accepted
// RUN: sed '/CODE/r %t/addend-in-branch' %S/Inputs/mmas.mlir | %accepted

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
