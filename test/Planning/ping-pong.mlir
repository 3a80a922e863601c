// RUN: gemm-opt --pipe-ping-pong %s --split-input-file --verify-diagnostics | FileCheck %s

!x = !pipe.buffer<128x32xbf16, minor 1, swizzle 64>
!t = tensor<128x128xf32>
!f = !tile.in_flight<!t>
// CHECK-LABEL: @baton_goes_round_each_burst
// CHECK: pipe.baton.pass first
// CHECK-NEXT: pipe.work
// CHECK: pipe.baton.take
// CHECK-NEXT: pipe.mma.start
// CHECK-NEXT: pipe.mma.start
// CHECK-NEXT: pipe.baton.pass
// CHECK: pipe.baton.take last
func.func @baton_goes_round_each_burst(%x: !x, %n: i32)
    attributes {tile.schedule = #tile.schedule<warpgroups = 2, ping_pong = true>} {
  pipe.work %item in %n {
    scf.for %k = %item to %n step %n : i32 {
      %a = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
      %b = pipe.mma.start %x[0, 0], %x[0, 0] depth 16 : !x, !x -> !f
      %s = pipe.mma.await %a : !t
      %o = pipe.mma.await %b : !t
    }
  }
  return
}

// -----

!x = !pipe.buffer<128x32xbf16, minor 1, swizzle 64>
!t = tensor<128x128xf32>
func.func @one_warpgroup(%x: !x, %n: i32)
    attributes {tile.schedule = #tile.schedule<warpgroups = 1, ping_pong = true>} {
  // expected-error @below {{`ping_pong` cannot be met: it takes two or more `warpgroups`}}
  pipe.work %item in %n {
    scf.for %k = %item to %n step %n : i32 {
      %a = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !tile.in_flight<!t>
      %s = pipe.mma.await %a : !t
    }
  }
  return
}

// -----

!w = !pipe.buffer<128x32xbf16, minor 1, swizzle 64>
!words = tensor<128x16xi32>
!t = tensor<128x128xf32>
// CHECK-LABEL: @converted_16_bit_operands_take_turns_unasked
// CHECK: pipe.baton.take
// CHECK-NEXT: pipe.mma.start
func.func @converted_16_bit_operands_take_turns_unasked(%words: !words, %w: !w, %n: i32)
    attributes {tile.schedule = #tile.schedule<warpgroups = 2>} {
  pipe.work %item in %n {
    scf.for %k = %item to %n step %n : i32 {
      %a = pipe.mma.start %words[0, 0], %w[0, 0] depth 32 packed bf16
          : !words, !w -> !tile.in_flight<!t>
      %s = pipe.mma.await %a : !t
    }
  }
  return
}

// -----

!w = !pipe.buffer<128x64xf8E4M3FN, minor 1, swizzle 64>
!words = tensor<128x16xi32>
!t = tensor<128x128xf32>
// CHECK-LABEL: @converted_fp8_operands_do_not
// CHECK-NOT: pipe.baton
func.func @converted_fp8_operands_do_not(%words: !words, %w: !w, %n: i32)
    attributes {tile.schedule = #tile.schedule<warpgroups = 2>} {
  pipe.work %item in %n {
    scf.for %k = %item to %n step %n : i32 {
      %a = pipe.mma.start %words[0, 0], %w[0, 0] depth 64 packed f8E4M3FN
          : !words, !w -> !tile.in_flight<!t>
      %s = pipe.mma.await %a : !t
    }
  }
  return
}
