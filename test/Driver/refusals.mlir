// A kernel that does not fit leaves its refusal in the bundle's folder.
// RUN: rm -rf %t && split-file %s %t
// DEFINE: %{compile} = gemm-opt --emit=bundle --no-cubin -o %t/out

// RUN: not %{compile} %t/stages.mlir --max-shared-memory=20000
// RUN: FileCheck %s --check-prefix=MEMORY < %t/out/refusal.json
// MEMORY: {"available":20000,"field":"","kind":"shared_memory","needed":34848}

// A compile that succeeds removes it.
// RUN: %{compile} %t/stages.mlir && not test -e %t/out/refusal.json

// The compiler gives up a choice of its own instead, and says so.
// RUN: %{compile} %t/chosen.mlir --max-shared-memory=20000
// RUN: FileCheck %s --check-prefix=CHOSEN < %t/out/explain.txt
// CHOSEN: stages = 1, of 17424 bytes each: no more fit
// CHOSEN: `stages` is chosen again, as otherwise: this kernel needs 34848 bytes

// RUN: not %{compile} %t/split.mlir && FileCheck %s --check-prefix=FIELD < %t/out/refusal.json
// FIELD: "field":"split_k","kind":"schedule"

// RUN: not %{compile} %t/cluster.mlir && FileCheck %s --check-prefix=CLUSTER < %t/out/refusal.json
// CLUSTER: {"available":8,"field":"","kind":"cluster","needed":16}

// A mistake is no refusal.
// RUN: rm -r %t/out && not %{compile} %t/mistake.mlir && not test -e %t/out

//--- stages.mlir
!view = memref<64x64xf32>
func.func @copy(%a: !view {tile.name = "a"}, %out: !view {tile.name = "out"}) attributes {
    tile.schedule = #tile.schedule<stages = 2, staging = 0>} {
  %c1 = arith.constant 1 : i32
  tile.work (%i) in (%c1) {
    %x = tile.load %a[%i, %i] by staged : !view -> tensor<64x64xf32>
    tile.store %x, %out[%i, %i] : tensor<64x64xf32>, !view
  }
  return
}

//--- chosen.mlir
!view = memref<64x64xf32>
func.func @copy(%a: !view {tile.name = "a"}, %out: !view {tile.name = "out"}) attributes {
    tile.chosen = #tile.schedule<stages = 2, staging = 0>} {
  %c1 = arith.constant 1 : i32
  tile.work (%i) in (%c1) {
    %x = tile.load %a[%i, %i] by staged : !view -> tensor<64x64xf32>
    tile.store %x, %out[%i, %i] : tensor<64x64xf32>, !view
  }
  return
}

//--- split.mlir
!view = memref<64x64xf32>
func.func @copy(%a: !view {tile.name = "a"}, %out: !view {tile.name = "out"}) attributes {
    tile.schedule = #tile.schedule<split_k = 2>} {
  %c1 = arith.constant 1 : i32
  tile.work (%i) in (%c1) {
    %x = tile.load %a[%i, %i] by staged : !view -> tensor<64x64xf32>
    tile.store %x, %out[%i, %i] : tensor<64x64xf32>, !view
  }
  return
}

//--- cluster.mlir
func.func @cluster() attributes {tile.schedule = #tile.schedule<cluster = [4], split_k = 4>} {
  return
}

//--- mistake.mlir
func.func @no_work_loop() {
  return
}
