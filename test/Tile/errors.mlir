// RUN: gemm-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{`warpgroups` must be from 1 to 4, not 5}}
#schedule = #tile.schedule<warpgroups = 5>

// -----

// expected-error @below {{`stages` must be from 1 to 32, not 0}}
#schedule = #tile.schedule<stages = 0>

// -----

// expected-error @below {{`staging` must be from 0 to 65536, not -1}}
#schedule = #tile.schedule<staging = -1>

// -----

// expected-error @below {{`cluster` and `split_k` together must make 1 to 8 CTAs}}
#schedule = #tile.schedule<cluster = [2, 2], split_k = 3>

// -----

// expected-error @below {{`cluster` and `split_k` together must make 1 to 8 CTAs}}
#schedule = #tile.schedule<cluster = [4611686018427387904, 4]>

// -----

// expected-error @below {{the transfer of `a` must be tma, multicast, dsm, cp_async, staged or direct, not "dma"}}
#schedule = #tile.schedule<transfers = {a = "dma"}>

// -----

// expected-error @below {{the eviction of `a` must be normal, first or last, not 1}}
#schedule = #tile.schedule<eviction = {a = 1}>

// -----

// expected-error @below {{duplicate or unknown struct parameter name: stage}}
#schedule = #tile.schedule<stage = 2>

// -----

// expected-error @below {{unknown attribute "tile.shedule"}}
func.func private @misspelt() attributes {tile.shedule}

// -----

// expected-error @below {{'tile.schedule' must be a #tile.schedule on a function}}
func.func private @schedule_of_another_kind() attributes {tile.schedule = 3}

// -----

// expected-error @below {{"tile.name" of argument 0 must be a string that is not empty}}
func.func private @empty_name(i32 {tile.name = ""})

// -----

// expected-error @below {{"tile.align" of argument 0 must be a power of two up to 1024}}
func.func private @odd_alignment(memref<4xf32> {tile.align = 12})

// -----

// expected-error @below {{"tile.constant" of argument 0 takes no value}}
func.func private @constant_false(memref<4xf32> {tile.constant = false})

// -----

// expected-error @below {{"tile.stride" of argument 0 is unknown}}
func.func private @unknown_argument_attribute(memref<4xf32> {tile.stride})

// -----

func.func @dim_out_of_range(%a: memref<8x8xf32>, %i: i32) {
  // expected-error @below {{names a dimension that the view does not have}}
  %n = tile.dim %a, 2 : memref<8x8xf32>
  return
}

// -----

func.func @dim_of_a_computed_view(%a: memref<8x8xf32>, %i: i32, %c: i1) {
  %b = arith.select %c, %a, %a : memref<8x8xf32>
  // expected-error @below {{needs a view that is a strided argument of the kernel}}
  %n = tile.dim %b, 0 : memref<8x8xf32>
  return
}

// -----

func.func @load_of_a_computed_view(%a: memref<8x8xf32>, %i: i32, %c: i1) {
  %b = arith.select %c, %a, %a : memref<8x8xf32>
  // expected-error @below {{needs a view that is a strided argument of the kernel}}
  %t = tile.load %b[%i, %i] : memref<8x8xf32> -> f32
  return
}

// -----

func.func @work_without_axes() {
  // expected-error @below {{needs at least one axis, and one i32 for each}}
  "tile.work"() ({ ^body: }) : () -> ()
  return
}

// -----

func.func @work_with_too_few_counts(%n: i32) {
  // expected-error @below {{expected 2 operands}}
  tile.work (%i, %j) in (%n) {}
  return
}

// -----

func.func @too_few_indices(%a: memref<8x8xf32>, %i: i32) {
  // expected-error @below {{needs one index, `along` entry and `block` size for each of the 2 dimensions of `arg0`}}
  %t = tile.load %a[%i] : memref<8x8xf32> -> tensor<4xf32>
  return
}

// -----

func.func @along_repeats(%a: memref<8x8xf32>, %i: i32) {
  // expected-error @below {{`along` must hold -1 or distinct dimensions of the tile}}
  %t = tile.load %a[%i, %i] along [0, 0] : memref<8x8xf32> -> tensor<4x4xf32>
  return
}

// -----

func.func @along_out_of_range(%a: memref<8x8xf32>, %i: i32) {
  // expected-error @below {{`along` must hold -1 or distinct dimensions of the tile}}
  %t = tile.load %a[%i, %i] along [0, 1] : memref<8x8xf32> -> tensor<4xf32>
  return
}

// -----

func.func @empty_block(%a: memref<8x8xf32>, %i: i32) {
  // expected-error @below {{`block` sizes must be from 1 to 2^30}}
  %t = tile.load %a[%i, %i] block [0, 1] : memref<8x8xf32> -> tensor<4x4xf32>
  return
}

// -----

func.func @index_of_another_shape(%a: memref<8x8xf32>, %i: i32, %rows: tensor<2x1xi32>) {
  // expected-error @below {{has an index of type 'tensor<2x1xi32>', which does not broadcast to the tile}}
  %t = tile.load %a[%rows : tensor<2x1xi32>, %i] : memref<8x8xf32> -> tensor<4x4xf32>
  return
}

// -----

func.func @load_converts(%a: memref<8x8xf32>, %i: i32) {
  // expected-error @below {{moves 'bf16', but `arg0` holds 'f32'}}
  %t = tile.load %a[%i, %i] : memref<8x8xf32> -> tensor<4x4xbf16>
  return
}

// -----

func.func @store_converts(%a: memref<8x8xf32>, %i: i32, %t: tensor<4xi32>) {
  // expected-error @below {{moves 'i32', but `arg0` holds 'f32'}}
  tile.store %t, %a[%i, %i] : tensor<4xi32>, memref<8x8xf32>
  return
}

// -----

func.func @store_to_a_constant(%a: memref<8x8xf32> {tile.constant}, %i: i32, %t: tensor<4x8xf32>) {
  // expected-error @below {{writes `arg0`, which is declared constant}}
  tile.store %t, %a[%i, %i] : tensor<4x8xf32>, memref<8x8xf32>
  return
}

// -----

func.func @store_collapses_a_dimension(%a: memref<8x8xf32>, %i: i32, %t: tensor<4x8xf32>) {
  // expected-error @below {{writes all of the tile's dimension 0 to one place}}
  tile.store %t, %a[%i, %i] along [-1, 1] : tensor<4x8xf32>, memref<8x8xf32>
  return
}

// -----

func.func @until_out_of_range(%a: memref<8x8xf32>, %i: i32, %t: tensor<4x8xf32>) {
  // expected-error @below {{needs one of the view's dimensions for `until`}}
  tile.store %t, %a[%i, %i] until %i dim 2 : tensor<4x8xf32>, memref<8x8xf32>
  return
}

// -----

func.func @dot_of_two_depths(%x: tensor<64x32xbf16>, %w: tensor<8x64xbf16>, %acc: tensor<64x8xf32>) {
  // expected-error @below {{needs operands of M x K and N x K, and a result of M x N}}
  %d = tile.dot %x, %w, %acc : tensor<64x32xbf16>, tensor<8x64xbf16> -> tensor<64x8xf32>
  return
}

// -----

func.func @dot_of_mixed_types(%x: tensor<64x32xbf16>, %w: tensor<8x32xf16>, %acc: tensor<64x8xf32>) {
  // expected-error @below {{cannot multiply 'bf16' by 'f16'; both must be FP8, or both one of bf16, f16, f32 and i8}}
  %d = tile.dot %x, %w, %acc : tensor<64x32xbf16>, tensor<8x32xf16> -> tensor<64x8xf32>
  return
}

// -----

func.func @shallow_dot(%x: tensor<64x48xf8E5M2>, %w: tensor<8x48xf8E5M2>, %acc: tensor<64x8xf32>) {
  // expected-error @below {{sums over 48 elements, but wgmma takes 'f8E5M2' in multiples of 32}}
  %d = tile.dot %x, %w, %acc : tensor<64x48xf8E5M2>, tensor<8x48xf8E5M2> -> tensor<64x8xf32>
  return
}

// -----

!x = tensor<64x192xf8E4M3FN>
!d = tensor<64x64xf32>
func.func @scale_for_each_tile(%x: !x, %sx: tensor<64x1xf32>, %sw: tensor<1x1xf32>, %acc: !d) {
  // expected-error @below {{needs one row of scales for each row of an operand}}
  %d = tile.scaled_dot %x by %sx, %x by %sw, %acc : !x by tensor<64x1xf32>, !x by tensor<1x1xf32> -> !d
  return
}

// -----

!x = tensor<64x192xf8E4M3FN>
!d = tensor<64x64xf32>
func.func @blocks_that_do_not_nest(%x: !x, %sx: tensor<64x2xf32>, %sw: tensor<64x3xf32>, %acc: !d) {
  // expected-error @below {{cannot cut K into both 2 and 3 blocks}}
  %d = tile.scaled_dot %x by %sx, %x by %sw, %acc : !x by tensor<64x2xf32>, !x by tensor<64x3xf32> -> !d
  return
}

// -----

!x = tensor<64x192xf8E4M3FN>
!d = tensor<64x64xf32>
func.func @blocks_shallower_than_wgmma(%x: !x, %sx: tensor<64x4xf32>, %sw: tensor<64x1xf32>, %acc: !d) {
  // expected-error @below {{sums over 48 elements}}
  %d = tile.scaled_dot %x by %sx, %x by %sw, %acc : !x by tensor<64x4xf32>, !x by tensor<64x1xf32> -> !d
  return
}

// -----

!x = tensor<64x64xbf16>
func.func @start_in_bf16(%x: !x) {
  // expected-error @below {{accumulates in 'f32'}}
  %f = tile.dot_start %x, %x : !x, !x -> !tile.in_flight<!x>
  return
}

// -----

!x = tensor<64x64xbf16>
func.func @start_from_another_shape(%x: !x, %acc: tensor<64x8xf32>) {
  // expected-error @below {{needs an accumulator of its result's type}}
  %f = tile.dot_start %x, %x, %acc : !x, !x, tensor<64x8xf32> -> !tile.in_flight<tensor<64x64xf32>>
  return
}

// -----

func.func @arithmetic_in_flight(%f: !tile.in_flight<tensor<64x8xf32>>) {
  // expected-error @below {{must be floating-point-like}}
  %d = arith.negf %f : !tile.in_flight<tensor<64x8xf32>>
  return
}

// -----

func.func @iota_out_of_range() {
  // expected-error @below {{names a dimension that the tile does not have}}
  %t = tile.iota 1 : tensor<8xi32>
  return
}

// -----

func.func @broadcast_of_a_long_dimension(%t: tensor<4x8xf32>) {
  // expected-error @below {{keeps the rank, and changes only dimensions of size 1}}
  %b = tile.broadcast %t : tensor<4x8xf32> -> tensor<8x8xf32>
  return
}

// -----

func.func @reshape_grows(%t: tensor<4x8xf32>) {
  // expected-error @below {{must keep the number of elements}}
  %r = tile.reshape %t : tensor<4x8xf32> -> tensor<33xf32>
  return
}

// -----

func.func @transpose_repeats(%t: tensor<4x8xf32>) {
  // expected-error @below {{needs a permutation of the tile's dimensions}}
  %r = tile.transpose %t [1, 1] : tensor<4x8xf32> -> tensor<8x8xf32>
  return
}

// -----

func.func @transpose_keeps_the_shape(%t: tensor<4x8xf32>) {
  // expected-error @below {{must have a result of shape [8, 4]}}
  %r = tile.transpose %t [1, 0] : tensor<4x8xf32> -> tensor<4x8xf32>
  return
}

// -----

func.func @slice_past_the_end(%t: tensor<4x8xf32>) {
  // expected-error @below {{reaches outside its source}}
  %r = tile.slice %t dim 1 at 5 : tensor<4x8xf32> -> tensor<4x4xf32>
  return
}

// -----

func.func @slice_before_the_start(%t: tensor<4x8xf32>) {
  // expected-error @below {{reaches outside its source}}
  %r = tile.slice %t dim 1 at -1 : tensor<4x8xf32> -> tensor<4x4xf32>
  return
}

// -----

func.func @slice_of_two_dimensions(%t: tensor<4x8xf32>) {
  // expected-error @below {{must have a result of shape [4, 4]}}
  %r = tile.slice %t dim 1 at 0 : tensor<4x8xf32> -> tensor<2x4xf32>
  return
}

// -----

func.func @reduce_in_bf16(%t: tensor<8xbf16>) {
  // expected-error @below {{takes f32 or i32; convert the tile first}}
  %r = tile.reduce %t sum dim 0 : tensor<8xbf16> -> tensor<1xbf16>
  return
}

// -----

func.func @reduce_drops_the_dimension(%t: tensor<4x8xf32>) {
  // expected-error @below {{must have a result of shape [4, 1]}}
  %r = tile.reduce %t sum dim 1 : tensor<4x8xf32> -> tensor<4xf32>
  return
}

// -----

func.func @concat_too_short(%t: tensor<4x8xf32>) {
  // expected-error @below {{must have a result of shape [8, 8]}}
  %r = tile.concat %t, %t dim 0 : tensor<4x8xf32>, tensor<4x8xf32> -> tensor<4x8xf32>
  return
}

// -----

func.func @concat_of_nothing() {
  // expected-error @below {{expected 1 or more operands}}
  %r = "tile.concat"() {dim = 0} : () -> tensor<4xf32>
  return
}

// -----

func.func @unpack_type(%bytes: tensor<8x8xi8>) {
  // expected-error @below {{gives f32 for e2m1, and i32 for i4 and u4}}
  %w = tile.unpack i4 %bytes dim 1 : tensor<8x8xi8> -> tensor<8x16xf32>
  return
}

// -----

func.func @integer_sum(%x: tensor<64x32xi8>, %acc: tensor<64x64xf32>) {
  // expected-error @below {{accumulates in 'i32'}}
  %d = tile.dot %x, %x, %acc : tensor<64x32xi8>, tensor<64x32xi8> -> tensor<64x64xf32>
  return
}
