// Every tile needs a layout, and no operation may move elements between threads unseen.
// RUN: gemm-opt --pipe-verify-lowerable %s --split-input-file --verify-diagnostics -o /dev/null

func.func @no_layout() {
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0} {
    // expected-error @below {{gives a tile with no layout}}
    %v = tile.iota 0 : tensor<64xi32>
  }
  return
}

// -----

func.func @more_warps_than_the_role() {
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0} {
    // expected-error @below {{gives a tile whose layout needs 256 threads}}
    %v = tile.iota 0 : tensor<8xi32, #pipe.layout<[warp:8]>>
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:16, lane:4]>>
!f = !tile.in_flight<!t>
func.func @not_wgmmas_layout() {
  pipe.grid
  %ring = pipe.ring [!x] depth 1 {full_arrivals = 1, empty_arrivals = 4}
  pipe.role threads 128 attributes {first_warp = 0} {
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    // expected-error @below {{needs a result of layout}}
    %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
  }
  return
}

// -----

!a = memref<128x256xbf16>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!h = tensor<64x64xbf16, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
func.func @operands_in_registers(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0} {
    %v = tile.load %a[%c0, %c0] : !a -> !h
    // expected-error @below {{needs operands in shared memory}}
    %d = pipe.mma.start %v[0, 0], %v[0, 0] depth 32 : !h, !h -> !f
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<8x8xf32, #pipe.layout<[reg:8], [reg:8]>>
!f = !tile.in_flight<!t>
func.func @too_few_rows() {
  pipe.grid
  %ring = pipe.ring [!x] depth 1 {full_arrivals = 1, empty_arrivals = 4}
  pipe.role threads 128 attributes {first_warp = 0} {
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    // expected-error @below {{the schedule's warpgroups cannot cover this MMA}}
    %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
  }
  return
}

// -----

!a = memref<128x256xbf16>
!y = !pipe.buffer<64x64xbf16, minor 0, swizzle 128>
!t = tensor<64x8xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [lane:4, reg:2]>>
!h = tensor<64x64xbf16, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
func.func @part_of_a_transposed_panel(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0} {
    %v = tile.load %a[%c0, %c0] : !a -> !h
    %y = pipe.share %v : !h -> !y
    // expected-error @below {{reads a transposed operand 8 rows at a time}}
    %d = pipe.mma.start %y[0, 0], %y[0, 0] depth 32 : !y, !y -> !f
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
func.func @register_set_of_a_running_sum() {
  %zero = arith.constant dense<0.0> : !t
  pipe.grid
  %ring = pipe.ring [!x] depth 1 {full_arrivals = 1, empty_arrivals = 4}
  pipe.role threads 128 attributes {first_warp = 0} {
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    // expected-error @below {{can have a `register_set` only if it starts from zero}}
    %d = pipe.mma.start %x[0, 0], %x[0, 0], %zero depth 32 {register_set = 0} : !x, !x, !t -> !f
  }
  return
}

// -----

!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!h = tensor<64x1xf32, #pipe.layout<[reg:64], []>>
func.func @broadcast_across_threads() {
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0} {
    %v = arith.constant dense<1.0> : !h
    // expected-error @below {{needs an operand of layout}}
    %u = tile.broadcast %v : !h -> !t
  }
  return
}

// -----

!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
func.func @transpose_across_threads() {
  %zero = arith.constant dense<0.0> : !t
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0} {
    // expected-error @below {{needs a result of layout}}
    %v = tile.transpose %zero [1, 0] : !t -> !t
  }
  return
}

// -----

!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!h = tensor<64x8xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [lane:4, reg:2]>>
func.func @slice_across_threads() {
  %zero = arith.constant dense<0.0> : !t
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0} {
    // expected-error @below {{would move elements between threads}}
    %v = tile.slice %zero dim 1 at 4 : !t -> !h
  }
  return
}
