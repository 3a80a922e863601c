// Each misuse of an MMA in flight is an error, and ptxas or the emulator objects to it too.
// REQUIRES: ptxas
// RUN: split-file %s %t
// RUN: sed '/CODE/r %t/back-edge' %S/Inputs/mmas.mlir | %rejected=EDGE
// RUN: sed '/CODE/r %t/partial-back-edge' %S/Inputs/mmas.mlir | %rejected=PARTIAL
// RUN: sed '/CODE/r %t/partial-back-edge' %S/Inputs/mmas.mlir | %ptxas-objects=C7514
// RUN: sed '/CODE/r %t/count' %S/Inputs/mmas.mlir | %rejected=HIGH
// RUN: sed '/CODE/r %t/count' %S/Inputs/mmas.mlir | %ptxas-objects=C7514
// RUN: sed '/CODE/r %t/count-on-one-path' %S/Inputs/mmas.mlir | %rejected=HIGH
// RUN: sed '/CODE/r %t/twice' %S/Inputs/mmas.mlir | %rejected=TWICE
// RUN: sed '/CODE/r %t/twice' %S/Inputs/mmas.mlir | %ptxas-objects=C7517
// RUN: sed '/CODE/r %t/never' %S/Inputs/mmas.mlir | %rejected=NEVER
// RUN: sed '/CODE/r %t/never' %S/Inputs/mmas.mlir | %ptxas-objects=C7517
// RUN: sed '/CODE/r %t/one-side' %S/Inputs/mmas.mlir | %rejected=SIDE
// RUN: sed '/CODE/r %t/every-trip' %S/Inputs/mmas.mlir | %rejected=TRIP
// RUN: sed '/CODE/r %t/select' %S/Inputs/mmas.mlir | %rejected=SELECT
// RUN: sed '/CODE/r %t/idle-count' %S/Inputs/mmas.mlir | %rejected=IDLE
// RUN: sed '/CODE/r %t/idle-count' %S/Inputs/mmas.mlir | %ptxas-objects=C7517
// RUN: sed '/CODE/r %t/idle-retire' %S/Inputs/mmas.mlir | %rejected=IDLE
// RUN: sed '/CODE/r %t/idle-retire' %S/Inputs/mmas.mlir | %ptxas-objects=C7517
// RUN: sed '/CODE/r %t/swapped' %S/Inputs/mmas.mlir | %rejected=SWAP
// RUN: sed '/CODE/r %t/swapped' %S/Inputs/mmas.mlir | %ptxas-objects=COPY
// RUN: sed '/CODE/r %t/overwritten' %S/Inputs/mmas.mlir | %rejected=OLD
// RUN: sed '/CODE/r %t/overwritten' %S/Inputs/mmas.mlir | %ptxas-objects=COPY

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
