// A correct kernel with every count written out. Each test breaks it in one place.
!a = memref<128x256xbf16>
!b = memref<64x256xbf16>
!out = memref<128x64xf32>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!share = !pipe.buffer<16x64xf32, minor 1, swizzle 128>
#rows = #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>
!t = tensor<64x64xf32, #rows>
!f = !tile.in_flight<!t>
func.func @ring(%a: !a {tile.name = "a"}, %b: !b {tile.name = "b"}, %out: !out {tile.name = "out"},
                %n: i32) attributes {
    tile.schedule = #tile.schedule<warpgroups = 1, cluster = [2], dependent_launch = true>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c32 = arith.constant 32 : i32
  %c64 = arith.constant 64 : i32
  %rank = pipe.cluster_rank 0
  %m = arith.muli %rank, %c64 : i32
  %first = arith.cmpi eq, %rank, %c0 : i32
  pipe.grid at_most %c1
  %bmap = pipe.tensor_map %b order [1, 0] box [32, 32] swizzle 64 : !b
  %omap = pipe.tensor_map %out order [1, 0] box [16, 32] swizzle 128 : !out
  %staging = pipe.staging warps 1 buffers 1 bytes 4096
  %ring = pipe.ring [!x, !x] depth 2 multicast {full_arrivals = 33, empty_arrivals = 8}
  pipe.role producer 0 threads 1 attributes {first_warp = 4} {
    pipe.grid_wait // of b
    scf.for %i = %c0 to %n step %c1 : i32 {
      %k = arith.muli %i, %c32 : i32
      %tma = pipe.acquire %ring producer 0 {bytes = 4096}
      %w = pipe.field %ring[%tma] 1 : !x
      pipe.copy multicast %b[%c0, %k] along [0, 1] map %bmap to %w {axis = 0} : !b, !x
      pipe.publish %ring[%tma]
    }
    pipe.drain %ring
  }
  pipe.role producer 1 threads 32 attributes {first_warp = 5} {
    pipe.grid_wait // of a
    scf.for %j = %c0 to %n step %c1 : i32 {
      %k = arith.muli %j, %c32 : i32
      %own = pipe.acquire %ring producer 1 {bytes = 0}
      %x = pipe.field %ring[%own] 0 : !x
      pipe.copy cp_async %a[%m, %k] along [0, 1] to %x : !a, !x
      pipe.publish %ring[%own]
    }
  }
  pipe.role threads 128 attributes {first_warp = 0} {
    %zero = arith.constant dense<0.0> : !t
    pipe.grid_wait // of out
    %sum = scf.for %step = %c0 to %n step %c1 iter_args(%acc = %zero) -> !t : i32 {
      %slot = pipe.wait %ring fence
      %x = pipe.field %ring[%slot] 0 : !x
      %w = pipe.field %ring[%slot] 1 : !x
      %mma = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
      %part = pipe.mma.await %mma pending 0 : !t
      pipe.release %ring[%slot]
      %next = arith.addf %acc, %part : !t
      scf.yield %next : !t
    }
    pipe.staged_store %sum, %out[%m, %c0] along [0, 1] through %staging as !share map %omap : !t, !out
  }
  return
}
