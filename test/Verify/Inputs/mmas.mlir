// A kernel whose consumer holds one slot. A test's code replaces the marked line, and gives %result.
!a = memref<64x32xbf16>
!b = memref<64x32xbf16>
!out = memref<64x64xf32>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32>
!f = !tile.in_flight<!t>
func.func @mmas(%a: !a, %b: !b, %out: !out, %n: i32) attributes {
    tile.schedule = #tile.schedule<warpgroups = 1, dependent_launch = false>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %odd = arith.trunci %n : i32 to i1
  pipe.grid at_most %c1
  %ring = pipe.ring [!x, !x] depth 1
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0
    %x = pipe.field %ring[%slot] 0 : !x
    %w = pipe.field %ring[%slot] 1 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.copy tma %b[%c0, %c0] along [0, 1] to %w : !b, !x
    pipe.publish %ring[%slot]
  }
  pipe.role threads 128 {
    %zero = arith.constant dense<0.0> : !t
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    %w = pipe.field %ring[%slot] 1 : !x
    // CODE
    pipe.release %ring[%slot]
    tile.store %result, %out[%c0, %c0] : !t, !out
  }
  return
}
