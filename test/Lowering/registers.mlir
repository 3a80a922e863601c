// RUN: rm -rf %t && split-file %s %t
// DEFINE: %{check} = --emit=ptx --no-cubin | FileCheck %s --implicit-check-not=call --check-prefix

// Functions are expanded in place, and one instruction narrows and packs two elements.
// RUN: gemm-opt %t/math.mlir %{check}=MATH
// MATH: @%p[[#]] ld.global.v4
// MATH-DAG: ex2.approx
// MATH-DAG: lg2.approx
// MATH-DAG: rcp.approx
// MATH-COUNT-2: cvt.rn.satfinite.e4m3x2.f32
// MATH-NOT: cvt.rn.satfinite
// MATH: @%p[[#]] st.global.u32

// A row in one warp takes five shuffles and no shared memory.
// RUN: gemm-opt %t/reduce.mlir %{check}=REDUCE --implicit-check-not=st.shared
// REDUCE-COUNT-5: shfl.sync.bfly
// REDUCE-NOT: shfl.sync.bfly

// The elements of one block share a load.
// RUN: gemm-opt %t/block.mlir %{check}=BLOCK --implicit-check-not=ld.global
// BLOCK: ld.global.u32

//--- math.mlir
func.func @math(%x: memref<512xf32>, %y: memref<512xf8E4M3FN>, %n: i32) {
  %c512 = arith.constant 512 : i32
  tile.work (%i) in (%n) {
    %start = arith.muli %i, %c512 : i32
    %0 = tile.load %x[%start] : memref<512xf32> -> tensor<512xf32>
    %1 = math.erf %0 : tensor<512xf32>
    %2 = math.log %1 : tensor<512xf32>
    %3 = math.tanh %2 : tensor<512xf32>
    %4 = arith.truncf %3 : tensor<512xf32> to tensor<512xf8E4M3FN>
    tile.store %4, %y[%start] : tensor<512xf8E4M3FN>, memref<512xf8E4M3FN>
  }
  return
}

//--- reduce.mlir
func.func @reduce(%x: memref<?x128xf32>, %y: memref<?x1xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  tile.work (%i) in (%n) {
    %rows = tile.load %x[%i, %c0] : memref<?x128xf32> -> tensor<4x128xf32>
    %top = tile.reduce %rows max dim 1 : tensor<4x128xf32> -> tensor<4x1xf32>
    tile.store %top, %y[%i, %c0] : tensor<4x1xf32>, memref<?x1xf32>
  }
  return
}

//--- block.mlir
func.func @block(%x: memref<?xf32>, %y: memref<?xf32>, %n: i32) {
  %c2048 = arith.constant 2048 : i32
  tile.work (%i) in (%n) {
    %start = arith.muli %i, %c2048 : i32
    %t = tile.load %x[%start] block [2048] : memref<?xf32> -> tensor<2048xf32>
    tile.store %t, %y[%start] : tensor<2048xf32>, memref<?xf32>
  }
  return
}
