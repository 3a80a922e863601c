// RUN: gemm-opt --tile-check-kernel %s --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: @update_in_place
// CHECK: tile.load
// CHECK-NEXT: tile.store
func.func @update_in_place(%a: memref<64x8xf32>, %n: i32) {
  tile.work (%i) in (%n) {
    %t = tile.load %a[%i, %n] : memref<64x8xf32> -> tensor<8xf32>
    tile.store %t, %a[%i, %n] : tensor<8xf32>, memref<64x8xf32>
  }
  return
}

// -----

func.func @items_update_tiles_that_overlap(%a: memref<64xf32>) {
  %c2 = arith.constant 2 : i32
  // expected-note @below {{the work loop is here}}
  tile.work (%i) in (%c2) {
    %t = tile.load %a[%i] : memref<64xf32> -> tensor<8xf32>
    // expected-error @below {{items of work update the same elements of `arg0` here, which is a race:}}
    tile.store %t, %a[%i] : tensor<8xf32>, memref<64xf32>
  }
  return
}

// -----

func.func @store_ignores_an_axis_of_unknown_count(%a: memref<64xi32>, %n: i32) {
  // expected-note @below {{the work loop is here}}
  tile.work (%i) in (%n) {
    %t = tile.splat %i : tensor<8xi32>
    // expected-warning @below {{which is a race unless there is only one}}
    tile.store %t, %a[%n] : tensor<8xi32>, memref<64xi32>
  }
  return
}

// -----

// expected-error @below {{a kernel has a body of one block, and no results}}
func.func private @no_body()

// -----

// expected-error @below {{a kernel needs exactly one work loop}}
func.func @no_work() {
  return
}

// -----

// expected-error @below {{argument `x` must be a memref, an i32 or an f32, not 'i64'}}
func.func @scalar_of_another_type(%x: i64 {tile.name = "x"}, %n: i32) {
  tile.work (%i) in (%n) {
  }
  return
}

// -----

// expected-error @below {{argument `arg0` holds 'f64', which a view cannot}}
func.func @view_of_doubles(%a: memref<4xf64>, %n: i32) {
  tile.work (%i) in (%n) {
  }
  return
}

// -----

// expected-error @below {{must be strided, with 1 to 8 dimensions, no offset and no memory space}}
func.func @view_with_an_offset(%a: memref<4xf32, strided<[1], offset: 4>>, %n: i32) {
  tile.work (%i) in (%n) {
  }
  return
}

// -----

// expected-error @below {{has a size of 2^31 or more}}
func.func @huge_view(%a: memref<2147483648xi8>, %n: i32) {
  tile.work (%i) in (%n) {
  }
  return
}

// -----

// expected-error @below {{two arguments are named `arg1`}}
func.func @repeated_name(%x: i32 {tile.name = "arg1"}, %n: i32) {
  tile.work (%i) in (%n) {
  }
  return
}

// -----

// expected-error @below {{the schedule names `b`, which is not a tensor of this kernel}}
func.func @schedule_names_nothing(%a: memref<64xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<transfers = {b = "tma"}>} {
  tile.work (%i) in (%n) {
  }
  return
}

// -----

func.func @empty_tile(%s: f32, %n: i32) {
  tile.work (%i) in (%n) {
    // expected-error @below {{a kernel cannot hold a value of type}}
    %t = tile.splat %s : tensor<0xf32>
  }
  return
}

// -----

func.func @huge_tile(%s: f32, %n: i32) {
  tile.work (%i) in (%n) {
    // expected-error @below {{a kernel cannot hold a value of type}}
    %t = tile.splat %s : tensor<4294967296x4294967296xf32>
  }
  return
}

// -----

func.func @layout_of_another_shape(%s: f32, %n: i32) {
  tile.work (%i) in (%n) {
    // expected-error @below {{a kernel cannot hold a value of type}}
    %t = tile.splat %s : tensor<64xf32, #pipe.layout<[lane:32]>>
  }
  return
}

// -----

func.func @constant_table(%s: f32, %n: i32) {
  tile.work (%i) in (%n) {
    // expected-error @below {{a constant tile must hold one value}}
    %t = arith.constant dense<[1, 2]> : tensor<2xi32>
  }
  return
}

// -----

func.func @remainder_of_floats(%s: f32, %n: i32) {
  tile.work (%i) in (%n) {
    // expected-error @below {{'arith.remf' op is not part of the tile language}}
    %r = arith.remf %s, %s : f32
  }
  return
}

// -----

func.func @sine(%s: f32, %n: i32) {
  tile.work (%i) in (%n) {
    // expected-error @below {{'math.atan' op is not part of the tile language}}
    %r = math.atan %s : f32
  }
  return
}

// -----

func.func @math_in_bf16(%s: f32, %n: i32) {
  tile.work (%i) in (%n) {
    %x = arith.truncf %s : f32 to bf16
    // expected-error @below {{takes f32; convert first}}
    %r = math.exp %x : bf16
  }
  return
}

// -----

func.func @to_e8m0(%s: f32, %n: i32) {
  tile.work (%i) in (%n) {
    // expected-error @below {{nothing converts to E8M0}}
    %x = arith.truncf %s : f32 to f8E8M0FNU
  }
  return
}

// -----

func.func @rounding_mode(%s: f32, %n: i32) {
  tile.work (%i) in (%n) {
    // expected-error @below {{conversions round to nearest even only}}
    %x = arith.truncf %s toward_zero : f32 to bf16
  }
  return
}

// -----

func.func @arithmetic_in_fp8(%s: f32, %n: i32) {
  tile.work (%i) in (%n) {
    %x = arith.truncf %s : f32 to f8E5M2
    // expected-error @below {{there is no arithmetic on FP8}}
    %r = arith.addf %x, %x : f8E5M2
  }
  return
}

// -----

func.func @call(%s: f32, %n: i32) {
  tile.work (%i) in (%n) {
    // expected-error @below {{a call makes ptxas run every wgmma of the kernel one at a time}}
    func.call @call(%s, %n) : (f32, i32) -> ()
  }
  return
}

// -----

func.func @step_known_only_at_run_time(%s: f32, %n: i32) {
  tile.work (%i) in (%n) {
    // expected-error @below {{a loop counts in signed i32, by a positive constant step}}
    scf.for %k = %i to %n step %n : i32 {
    }
  }
  return
}

// -----

func.func @other_control_flow(%s: f32, %n: i32) {
  tile.work (%i) in (%n) {
    // expected-error @below {{'scf.execute_region' op is not part of the tile language}}
    scf.execute_region {
      scf.yield
    }
  }
  return
}

// -----

func.func @requirement_on_data(%a: memref<4xi32>, %n: i32) {
  %x = tile.load %a[%n] : memref<4xi32> -> i32
  %ok = arith.cmpi eq, %x, %n : i32
  // expected-error @below {{the host cannot check this; use only sizes and scalar arguments}}
  tile.require %ok, "must match"
  tile.work (%i) in (%n) {
  }
  return
}

// -----

func.func @store_outside_the_work_loop(%a: memref<64xf32>, %s: f32, %n: i32) {
  %t = tile.splat %s : tensor<8xf32>
  // expected-error @below {{a store must be inside the work loop}}
  tile.store %t, %a[%n] : tensor<8xf32>, memref<64xf32>
  tile.work (%i) in (%n) {
  }
  return
}

// -----

func.func @load_of_what_is_stored_elsewhere(%a: memref<64xf32>, %n: i32) {
  tile.work (%i) in (%n) {
    // expected-error @below {{this load of `arg0` could race with a store to it}}
    %t = tile.load %a[%n] : memref<64xf32> -> tensor<8xf32>
    // expected-note @below {{the store is here}}
    tile.store %t, %a[%i] : tensor<8xf32>, memref<64xf32>
  }
  return
}

// -----

func.func @update_of_one_tile_in_each_trip(%a: memref<64xf32>, %n: i32) {
  %c1 = arith.constant 1 : i32
  tile.work (%i) in (%n) {
    scf.for %k = %i to %n step %c1 : i32 {
      // expected-error @below {{this load of `arg0` could race with a store to it}}
      %t = tile.load %a[%i] : memref<64xf32> -> tensor<8xf32>
      // expected-note @below {{the store is here}}
      tile.store %t, %a[%i] : tensor<8xf32>, memref<64xf32>
    }
  }
  return
}

// -----

func.func @updates_of_tiles_that_overlap(%a: memref<64xf32>, %n: i32) {
  %c1 = arith.constant 1 : i32
  tile.work (%i) in (%n) {
    scf.for %k = %i to %n step %c1 : i32 {
      // expected-error @below {{this load of `arg0` could race with a store to it}}
      %t = tile.load %a[%k] : memref<64xf32> -> tensor<8xf32>
      // expected-note @below {{the store is here}}
      tile.store %t, %a[%k] : tensor<8xf32>, memref<64xf32>
    }
  }
  return
}

// -----

func.func @outer_loop_repeats_the_updates(%a: memref<64xf32>, %n: i32) {
  %c8 = arith.constant 8 : i32
  tile.work (%i) in (%n) {
    scf.for %again = %i to %n step %c8 : i32 {
      scf.for %k = %i to %n step %c8 : i32 {
        // expected-error @below {{this load of `arg0` could race with a store to it}}
        %t = tile.load %a[%k] : memref<64xf32> -> tensor<8xf32>
        // expected-note @below {{the store is here}}
        tile.store %t, %a[%k] : tensor<8xf32>, memref<64xf32>
      }
    }
  }
  return
}

// -----

func.func @race_with_a_transfer_given(%a: memref<64xf32>, %n: i32) {
  tile.work (%i) in (%n) {
    // expected-error @below {{this load of `arg0` could race with a store to it}}
    %t = tile.load %a[%n] by direct : memref<64xf32> -> tensor<8xf32>
    // expected-note @below {{the store is here}}
    tile.store %t, %a[%i] : tensor<8xf32>, memref<64xf32>
  }
  return
}

// -----

func.func @requirement_names_no_argument(%n: i32) {
  %ok = arith.constant true
  // expected-error @below {{`x` is not an argument of this kernel}}
  tile.require %ok, "must fit" for "x"
  tile.work (%i) in (%n) {
  }
  return
}

// -----

// expected-error @below {{the name of argument 0 is not UTF-8}}
func.func @name_is_not_text(%x: i32 {tile.name = "\FF"}, %n: i32) {
  tile.work (%i) in (%n) {
  }
  return
}
