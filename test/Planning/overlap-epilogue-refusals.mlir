// RUN: %through-pipe-overlap-epilogue %s --split-input-file --verify-diagnostics

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
func.func @no_loop(%a: !a, %out: memref<?x64xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<overlap_epilogue = true, prefetch = 0>} {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %zero = arith.constant dense<0.0> : !d
  // expected-error @below {{`overlap_epilogue` cannot be met: the item has no loop}}
  tile.work (%i) in (%n) {
    %m = arith.muli %i, %c64 : i32
    %x = tile.load %a[%m, %c0] : !a -> !x
    %d = tile.dot %x, %x, %zero : !x, !x -> !d
    tile.store %d, %out[%m, %c0] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
func.func @loop_may_be_empty(%a: !a, %out: memref<?x64xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<overlap_epilogue = true, prefetch = 0>} {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %zero = arith.constant dense<0.0> : !d
  // expected-error @below {{`overlap_epilogue` cannot be met: the last loop may start no MMA}}
  tile.work (%i) in (%n) {
    %m = arith.muli %i, %c64 : i32
    %d = scf.for %k = %c0 to %n step %c64 iter_args(%acc = %zero) -> !d : i32 {
      %w = tile.load %a[%m, %k] : !a -> !x
      %next = tile.dot %w, %w, %acc : !x, !x -> !d
      scf.yield %next : !d
    }
    tile.store %d, %out[%m, %c0] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
func.func @dot_after_the_loop(%a: !a, %out: memref<?x64xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<overlap_epilogue = true, prefetch = 0>} {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %zero = arith.constant dense<0.0> : !d
  // expected-error @below {{`overlap_epilogue` cannot be met: the epilogue has loops, branches or MMAs}}
  tile.work (%i) in (%n) {
    %m = arith.muli %i, %c64 : i32
    %sum = scf.for %k = %c0 to %c64 step %c64 iter_args(%acc = %zero) -> !d : i32 {
      %w = tile.load %a[%m, %k] : !a -> !x
      %next = tile.dot %w, %w, %acc : !x, !x -> !d
      scf.yield %next : !d
    }
    %x = tile.load %a[%m, %c0] : !a -> !x
    %d = tile.dot %x, %x, %sum : !x, !x -> !d
    tile.store %d, %out[%m, %c0] : !d, memref<?x64xf32>
  }
  return
}
