// Each operation must stand in a role that can run it, and the roles must fit the CTA.
// RUN: gemm-opt --pipe-verify-lowerable %s --split-input-file --verify-diagnostics -o /dev/null

func.func @accepted() {
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0} {
  }
  pipe.role producer 0 threads 1 attributes {first_warp = 4} {
  }
  return
}

// -----

// expected-error @below {{this kernel has no consumer role}}
func.func @no_consumer() {
  pipe.grid
  pipe.role producer 0 threads 1 attributes {first_warp = 4} {
  }
  return
}

// -----

func.func @consumers_at_a_barrier() attributes {tile.schedule = #tile.schedule<warpgroups = 2>} {
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0} {
    // expected-error @below {{consumers meet only at rings}}
    pipe.barrier
  }
  pipe.role consumer 1 threads 128 attributes {first_warp = 4} {
  }
  return
}

// -----

func.func @two_consumers_of_one_number() {
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0} {
  }
  // expected-error @below {{consumers are numbered from 0, in order}}
  pipe.role threads 128 attributes {first_warp = 4} {
  }
  return
}

// -----

func.func @one_number_twice() {
  pipe.grid
  pipe.role producer 0 threads 1 attributes {first_warp = 4} {
  }
  // expected-error @below {{two roles have this producer number}}
  pipe.role producer 0 threads 1 attributes {first_warp = 5} {
  }
  return
}

// -----

func.func @consumer_of_another_size() {
  pipe.grid
  // expected-error @below {{the consumer needs 128 threads}}
  pipe.role threads 256 attributes {first_warp = 0} {
  }
  return
}

// -----

func.func @effect_above_the_roles() {
  pipe.grid
  // expected-error @below {{must be inside a role}}
  pipe.grid_wait
  pipe.role threads 128 attributes {first_warp = 0} {
  }
  return
}

// -----

func.func @scalar_after_the_roles() {
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0} {
  }
  // expected-error @below {{must come before the roles}}
  %late = pipe.cluster_id
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @another_producers_step() {
  pipe.grid
  %ring = pipe.ring [!x] depth 1 {full_arrivals = 1, empty_arrivals = 4}
  pipe.role threads 128 attributes {first_warp = 0} {
  }
  pipe.role producer 0 threads 1 attributes {first_warp = 4} {
    // expected-error @below {{can run only in producer 1}}
    %slot = pipe.acquire %ring producer 1
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @wait_in_a_producer() {
  pipe.grid
  %ring = pipe.ring [!x] depth 1 {full_arrivals = 1, empty_arrivals = 4}
  pipe.role threads 128 attributes {first_warp = 0} {
  }
  pipe.role producer 0 threads 1 attributes {first_warp = 4} {
    // expected-error @below {{can run only in the consumer}}
    %slot = pipe.wait %ring
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @follow_in_a_producer() {
  pipe.grid
  %ring = pipe.ring [!x] depth 1 {full_arrivals = 1, empty_arrivals = 4}
  pipe.role threads 128 attributes {first_warp = 0} {
  }
  pipe.role producer 0 threads 1 attributes {first_warp = 4} {
    // expected-error @below {{can run only in a forwarder}}
    %slot = pipe.follow %ring
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @drain_in_the_consumer() {
  pipe.grid
  %ring = pipe.ring [!x] depth 1 {full_arrivals = 1, empty_arrivals = 4}
  pipe.role threads 128 attributes {first_warp = 0} {
    // expected-error @below {{can run only in a producer}}
    pipe.drain %ring
  }
  return
}

// -----

!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
func.func @unplanned_operation() {
  %zero = arith.constant dense<0.0> : !t
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0} {
    // expected-error @below {{cannot stand in a role}}
    %r = tile.reduce %zero sum dim 1 : !t -> tensor<64x1xf32>
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @select_of_buffers(%ok: i1) {
  pipe.grid
  %ring = pipe.ring [!x] depth 1 {full_arrivals = 1, empty_arrivals = 4}
  pipe.role threads 128 attributes {first_warp = 0} {
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    // expected-error @below {{works only on scalars and tiles}}
    %y = arith.select %ok, %x, %x : !x
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
func.func @branch_that_gives_a_buffer(%ok: i1) {
  pipe.grid
  %ring = pipe.ring [!x] depth 1 {full_arrivals = 1, empty_arrivals = 4}
  pipe.role threads 128 attributes {first_warp = 0} {
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    // expected-error @below {{can carry only scalars, tiles, slots and MMAs}}
    %y = scf.if %ok -> !x {
      scf.yield %x : !x
    } else {
      scf.yield %x : !x
    }
  }
  return
}

// -----

func.func @mma_in_some_warps() {
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0} {
    %owns = pipe.owns_sum owners 1
    scf.if %owns {
      // expected-error @below {{needs every consumer warp}}
      pipe.mma.retire
    }
  }
  return
}

// -----

func.func @consumer_not_first() {
  pipe.grid
  // expected-error @below {{each role needs a `first_warp`, and the consumer's is 0}}
  pipe.role threads 128 attributes {first_warp = 8} {
  }
  return
}

// -----

func.func @warp_in_two_roles() {
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0} {
  }
  // expected-error @below {{warp 3 belongs to two roles}}
  pipe.role producer 0 threads 1 attributes {first_warp = 3} {
  }
  return
}

// -----

// expected-error @below {{a kernel needs exactly one pipe.grid}}
func.func @two_grids() {
  pipe.grid
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0} {
  }
  return
}

// -----

func.func @limit_from_the_device() {
  %id = pipe.cluster_id
  // expected-error @below {{the host cannot compute this limit}}
  pipe.grid at_most %id
  pipe.role threads 128 attributes {first_warp = 0} {
  }
  return
}

// -----

func.func @registers_on_some_roles() {
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0, registers = 248} {
  }
  // expected-error @below {{either every role has `registers`, or none}}
  pipe.role producer 0 threads 1 attributes {first_warp = 4} {
  }
  return
}

// -----

func.func @registers_not_in_eights() {
  pipe.grid
  // expected-error @below {{`registers` must be a multiple of 8}}
  pipe.role threads 128 attributes {first_warp = 0, registers = 100} {
  }
  return
}

// -----

func.func @unequal_producers() {
  pipe.grid
  pipe.role threads 128 attributes {first_warp = 0, registers = 248} {
  }
  pipe.role producer 0 threads 1 attributes {first_warp = 4, registers = 40} {
  }
  // expected-error @below {{all producers must have the same `registers`}}
  pipe.role producer 1 threads 1 attributes {first_warp = 5, registers = 48} {
  }
  return
}

// -----

func.func @consumer_gives_registers_away() {
  pipe.grid
  // expected-error @below {{the consumer starts with 248 registers}}
  pipe.role threads 128 attributes {first_warp = 0, registers = 40} {
  }
  return
}

// -----

func.func @more_than_the_pool() {
  pipe.grid
  // expected-error @below {{the roles ask for more registers than the CTA has}}
  pipe.role threads 128 attributes {first_warp = 0, registers = 256} {
  }
  pipe.role producer 0 threads 1 attributes {first_warp = 4, registers = 256} {
  }
  return
}
