// RUN: gemm-opt %s --emit=plan --no-cubin | FileCheck %s

// CHECK: "arguments":[{"access":"read","constant":true,"dtype":"f32","kind":"tensor","name":"x","rank":2},
// CHECK-SAME: {"access":"readwrite","constant":false,"dtype":"f32","kind":"tensor","name":"y","rank":2},
// CHECK-SAME: {"access":"none",{{[^}]*}}"name":"unused","rank":1},
// CHECK-SAME: {"dtype":"i32","kind":"scalar","name":"rows"}]

// Every assumption is a guard.
// CHECK-SAME: "argument":"x",{{[^}]*}}"must have under 2^31 elements along dimension 0"
// CHECK-SAME: "argument":"x",{{[^}]*}}"may be empty along dimension 0 only if
// CHECK-SAME: "argument":"x","check":["==",["size","x",1],128]
// CHECK-SAME: "argument":"x",{{[^}]*}}"must start on a multiple of 8 bytes"
// CHECK-SAME: "argument":"x",{{[^}]*}}"must have a stride that is a multiple of 2 along dimension 0"
// CHECK-SAME: "argument":"y",{{[^}]*}}"must have a stride of 128 along dimension 0"
// CHECK-SAME: {"argument":"rows","check":["<=",["scalar","rows"],["size","x",0]],"message":"must not exceed x"}

// The grid counts CTAs, and the entry's name is one that PTX takes.
// CHECK-SAME: "cluster":2,
// CHECK-SAME: "entry":"gemmc_add_rows_",
// CHECK-SAME: "grid":["*",2,["min",{{.*}}["cdiv",{{.*}}["scalar","rows"]{{.*}},["resident_clusters"]]],
// CHECK-SAME: "name":"add rows!"

!x = memref<?x128xf32, strided<[?, 1]>>
!y = memref<64x128xf32>
func.func @"add rows!"(%x: !x {tile.name = "x", tile.constant, tile.align = 8}, %y: !y {tile.name = "y"},
                       %unused: memref<4xi8> {tile.name = "unused"}, %rows: i32 {tile.name = "rows"})
    attributes {tile.schedule = #tile.schedule<cluster = [2]>} {
  %c0 = arith.constant 0 : i32
  %size = tile.dim %x, 0 : !x
  %fits = arith.cmpi sge, %size, %rows : i32
  tile.require %fits, "must not exceed x" for "rows"
  tile.work (%i) in (%rows) {
    %new = tile.load %x[%i, %c0] : !x -> tensor<128xf32>
    %old = tile.load %y[%i, %c0] : !y -> tensor<128xf32>
    %sum = arith.addf %old, %new : tensor<128xf32>
    tile.store %sum, %y[%i, %c0] : tensor<128xf32>, !y
  }
  return
}
