// RUN: gemm-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{expected reg:N, or lane:N/S or warp:N/S within 32}}
#layout = #pipe.layout<[thread:4]>

// -----

// expected-error @below {{expected reg:N, or lane:N/S or warp:N/S within 32}}
#layout = #pipe.layout<[lane:16/4]>

// -----

// expected-error @below {{expected reg:N, or lane:N/S or warp:N/S within 32}}
#layout = #pipe.layout<[reg:0]>

// -----

// expected-error @below {{the layout is too large}}
#layout = #pipe.layout<[reg:2048], [reg:2048]>

// -----

// expected-error @below {{two factors of the layout use the same lanes or warps}}
#layout = #pipe.layout<[lane:8], [lane:4/4]>

// -----

// expected-error @below {{a buffer holds 1 to 1048576 elements}}
!buffer = !pipe.buffer<0x8xf32, minor 1>

// -----

// expected-error @below {{a buffer holds 1 to 1048576 elements}}
!buffer = !pipe.buffer<4294967296x4294967296xf32, minor 1>

// -----

// expected-error @below {{a buffer holds numbers, and `minor` is one of its dimensions}}
!buffer = !pipe.buffer<8x8xf32, minor 2>

// -----

// expected-error @below {{a swizzle is 32, 64 or 128 bytes, and divides a row}}
!buffer = !pipe.buffer<8x24xf32, minor 1, swizzle 64>

// -----

func.func @rank_along_no_axis() attributes {tile.schedule = #tile.schedule<cluster = [2]>} {
  // expected-error @below {{names an axis that the schedule's cluster does not have}}
  %rank = pipe.cluster_rank 2
  return
}

// -----

!b = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @ring_too_deep() {
  // expected-error @below {{attribute 'depth' failed to satisfy constraint}}
  %ring = pipe.ring [!b] depth 33
  return
}

// -----

func.func @ring_passed_in(%ring: !pipe.ring) {
  // expected-error @below {{the ring comes straight from a pipe.ring}}
  %slot = pipe.wait %ring
  return
}

// -----

!b = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @field_out_of_range() {
  %ring = pipe.ring [!b]
  %slot = pipe.wait %ring
  // expected-error @below {{does not match a field of its ring}}
  %x = pipe.field %ring[%slot] 1 : !b
  return
}

// -----

func.func @map_of_an_unstrided_view(%a: memref<8xf32, affine_map<(i) -> (i floordiv 2)>>) {
  // expected-error @below {{needs a view that is a strided argument of the kernel}}
  %map = pipe.tensor_map %a order [0] box [8] swizzle 0 : memref<8xf32, affine_map<(i) -> (i floordiv 2)>>
  return
}

// -----

func.func @order_repeats(%a: memref<64x64xbf16>) {
  // expected-error @below {{needs an `order` and a `box` over a view of 1 to 5 dimensions}}
  %map = pipe.tensor_map %a order [1, 1] box [8, 8] swizzle 0 : memref<64x64xbf16>
  return
}

// -----

func.func @inner_dimension_is_strided(%a: memref<64x64xbf16>) {
  // expected-error @below {{needs contiguous rows that start on multiples of 16 bytes}}
  %map = pipe.tensor_map %a order [0, 1] box [8, 8] swizzle 0 : memref<64x64xbf16>
  return
}

// -----

func.func @rows_are_misaligned(%a: memref<64x63xbf16>) {
  // expected-error @below {{needs contiguous rows that start on multiples of 16 bytes}}
  %map = pipe.tensor_map %a order [1, 0] box [8, 8] swizzle 0 : memref<64x63xbf16>
  return
}

// -----

func.func @box_too_tall(%a: memref<64x64xbf16>) {
  // expected-error @below {{needs a box of 1 to 256 a side, whose rows are multiples of 16 bytes}}
  %map = pipe.tensor_map %a order [1, 0] box [257, 8] swizzle 0 : memref<64x64xbf16>
  return
}

// -----

func.func @swizzle_is_not_the_row(%a: memref<64x64xbf16>) {
  // expected-error @below {{needs a swizzle of 0, or of 32, 64 or 128 that equals the box's rows}}
  %map = pipe.tensor_map %a order [1, 0] box [8, 32] swizzle 128 : memref<64x64xbf16>
  return
}

// -----

!a = memref<64x64xbf16>
!b = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @copy_with_too_few_indices(%a: !a, %i: i32) {
  %ring = pipe.ring [!b]
  %slot = pipe.acquire %ring producer 0
  %x = pipe.field %ring[%slot] 0 : !b
  // expected-error @below {{needs one index, `along` entry and `block` size}}
  pipe.copy staged %a[%i] along [0] to %x : !a, !b
  return
}

// -----

!a = memref<64x64xbf16>
!b = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @copy_outside_a_ring(%a: !a, %i: i32, %x: !b) {
  // expected-error @below {{must fill a pipe.field that holds the view's elements}}
  pipe.copy staged %a[%i, %i] along [0, 1] to %x : !a, !b
  return
}

// -----

!a = memref<64x64xbf16>
!b = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @direct_copy(%a: !a, %i: i32) {
  %ring = pipe.ring [!b]
  %slot = pipe.acquire %ring producer 0
  %x = pipe.field %ring[%slot] 0 : !b
  // expected-error @below {{cannot be direct; use tile.load}}
  pipe.copy direct %a[%i, %i] along [0, 1] to %x : !a, !b
  return
}

// -----

!a = memref<64x64xbf16>
!b = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @multicast_without_an_axis(%a: !a, %i: i32) {
  %ring = pipe.ring [!b]
  %slot = pipe.acquire %ring producer 0
  %x = pipe.field %ring[%slot] 0 : !b
  // expected-error @below {{takes an `axis` of the schedule's cluster if, and only if, it multicasts}}
  pipe.copy multicast %a[%i, %i] along [0, 1] to %x : !a, !b
  return
}

// -----

!a = memref<64x64xbf16>
!b = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @map_without_tma(%a: !a, %i: i32) {
  %map = pipe.tensor_map %a order [1, 0] box [64, 64] swizzle 128 : !a
  %ring = pipe.ring [!b]
  %slot = pipe.acquire %ring producer 0
  %x = pipe.field %ring[%slot] 0 : !b
  // expected-error @below {{takes a tensor map only for TMA}}
  pipe.copy cp_async %a[%i, %i] along [0, 1] map %map to %x : !a, !b
  return
}

// -----

!a = memref<64x64xbf16>
!b = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @map_of_another_view(%a: !a, %other: !a, %i: i32) {
  %map = pipe.tensor_map %a order [1, 0] box [64, 64] swizzle 128 : !a
  %ring = pipe.ring [!b]
  %slot = pipe.acquire %ring producer 0
  %x = pipe.field %ring[%slot] 0 : !b
  // expected-error @below {{needs a pipe.tensor_map of its own view}}
  pipe.copy tma %other[%i, %i] along [0, 1] map %map to %x : !a, !b
  return
}

// -----

!a = memref<64x64xbf16>
!b = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @boxes_overhang(%a: !a, %i: i32) {
  %map = pipe.tensor_map %a order [1, 0] box [48, 64] swizzle 128 : !a
  %ring = pipe.ring [!b]
  %slot = pipe.acquire %ring producer 0
  %x = pipe.field %ring[%slot] 0 : !b
  // expected-error @below {{has a tensor map whose boxes do not tile}}
  pipe.copy tma %a[%i, %i] along [0, 1] map %map to %x : !a, !b
  return
}

// -----

!a = memref<64x64xbf16>
!b = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @prefetch_with_too_few_indices(%a: !a, %i: i32) {
  // expected-error @below {{needs one index, `along` entry and `block` size}}
  pipe.prefetch %a[%i] along [0] as !b producer 1 : !a
  return
}

// -----

!a = memref<64x64xbf16>
!b = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @staging_too_small(%a: !a, %i: i32, %t: tensor<64x64xbf16>) {
  %staging = pipe.staging warps 4 buffers 1 bytes 4096
  // expected-error @below {{needs a pipe.staging whose buffers hold its share}}
  pipe.staged_store %t, %a[%i, %i] along [0, 1] through %staging as !b : tensor<64x64xbf16>, !a
  return
}

// -----

!a = memref<64x64xbf16>
!b = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @share_of_another_type(%a: !a, %i: i32, %t: tensor<64x64xbf16>) {
  %staging = pipe.staging warps 4 buffers 1 bytes 8192
  // expected-error @below {{needs a tile, share and view of one element type}}
  pipe.staged_store %t, %a[%i, %i] along [0, 1] through %staging as !pipe.buffer<64x64xf16, minor 1> : tensor<64x64xbf16>, !a
  return
}

// -----

!a = memref<64x64xbf16>
!b = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @staged_store_to_a_constant(%a: !a {tile.constant}, %i: i32, %t: tensor<64x64xbf16>) {
  %staging = pipe.staging warps 4 buffers 1 bytes 8192
  // expected-error @below {{writes a view that is declared constant}}
  pipe.staged_store %t, %a[%i, %i] along [0, 1] through %staging as !b : tensor<64x64xbf16>, !a
  return
}

// -----

!b = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @read_converts(%x: !b, %i: i32) {
  // expected-error @below {{needs the buffer's rank and elements, and an offset and block for each dim}}
  %t = pipe.read %x[%i, %i] block [1, 1] : !b -> tensor<8x8xf32>
  return
}

// -----

!b = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @read_past_the_end(%x: !b) {
  %c1 = arith.constant 1 : i32
  // expected-error @below {{reads outside its buffer}}
  %t = pipe.read %x[%c1, %c1] block [2, 1] : !b -> tensor<128x8xbf16>
  return
}

// -----

!b = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @share_converts(%t: tensor<64x64xf32>) {
  // expected-error @below {{needs a buffer of the tile's}}
  %x = pipe.share %t : tensor<64x64xf32> -> !b
  return
}

// -----

!b = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @mma_in_f16(%x: !b) {
  // expected-error @below {{accumulates in a matrix of 'f32'}}
  %f = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !b, !b -> !tile.in_flight<tensor<64x8xf16>>
  return
}

// -----

!b = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @mma_from_another_shape(%x: !b, %acc: tensor<64x16xf32>) {
  // expected-error @below {{needs an accumulator of its result's type}}
  %f = pipe.mma.start %x[0, 0], %x[0, 0], %acc depth 32 : !b, !b, tensor<64x16xf32> -> !tile.in_flight<tensor<64x8xf32>>
  return
}

// -----

!b = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @shallow_mma(%x: !b) {
  // expected-error @below {{sums over 8 elements}}
  %f = pipe.mma.start %x[0, 0], %x[0, 0] depth 8 : !b, !b -> !tile.in_flight<tensor<64x8xf32>>
  return
}

// -----

!b = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @mma_past_the_end(%x: !b) {
  // expected-error @below {{reaches outside an operand}}
  %f = pipe.mma.start %x[0, 0], %x[0, 48] depth 32 : !b, !b -> !tile.in_flight<tensor<64x8xf32>>
  return
}

// -----

!b = !pipe.buffer<64x64xbf16, minor 1>
func.func @mma_without_a_swizzle(%x: !b) {
  // expected-error @below {{needs swizzled buffers with a multiple of 8 rows}}
  %f = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !b, !b -> !tile.in_flight<tensor<64x8xf32>>
  return
}

// -----

!b = !pipe.buffer<64x64xf8E4M3FN, minor 0, swizzle 64>
func.func @transposed_fp8(%x: !b) {
  // expected-error @below {{needs 8-bit operands that are contiguous along K}}
  %f = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !b, !b -> !tile.in_flight<tensor<64x8xf32>>
  return
}

// -----

!b = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @mma_from_an_odd_row(%x: !b) {
  // expected-error @below {{starts inside a swizzle pattern}}
  %f = pipe.mma.start %x[0, 0], %x[4, 0] depth 32 : !b, !b -> !tile.in_flight<tensor<64x8xf32>>
  return
}

// -----

!t = tensor<128xf32, #pipe.layout<[warp:4, lane:32]>>
func.func @reduction_across_warps(%t: !t) {
  // expected-error @below {{needs a result whose layout keeps only the source's warps along `dim`}}
  %r = pipe.warp_reduce %t sum dim 0 : !t -> tensor<1xf32, #pipe.layout<[]>>
  return
}

// -----

!t = tensor<128xf16, #pipe.layout<[warp:4, lane:32]>>
func.func @reduction_in_f16(%t: !t) {
  // expected-error @below {{takes f32 or i32}}
  %r = pipe.warp_reduce %t sum dim 0 : !t -> tensor<4xf16, #pipe.layout<[warp:4]>>
  return
}

// -----

func.func @too_few_words(%words: tensor<64x8xi32>, %w: tensor<64x32xbf16>) {
  // expected-error @below {{needs all of a 64 x 16 tile of words as its 64-row operand}}
  %f = pipe.mma.start %words[0, 0], %w[0, 0] depth 32 packed bf16
      : tensor<64x8xi32>, tensor<64x32xbf16> -> !tile.in_flight<tensor<64x64xf32>>
  return
}

// -----

func.func @pack_shape(%x: tensor<64x32xbf16>) {
  // expected-error @below {{gives a word for each four bytes of a row}}
  %words = pipe.pack %x : tensor<64x32xbf16> -> tensor<64x8xi32>
  return
}
