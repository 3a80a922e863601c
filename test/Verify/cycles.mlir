// Three roles can wait for each other in a cycle, although no two of them do.
// REQUIRES: ptxas
// RUN: split-file %s %t
// RUN: cat %t/head %t/converter-first %t/converter %t/whole %t/consumer | %accepted
// RUN: cat %t/head %t/consumer-first %t/converter %t/whole %t/consumer | %rejected=CYCLE
// RUN: cat %t/head %t/consumer-first %t/converter %t/whole %t/consumer | %emulator-objects=HANG
// RUN: cat %t/head %t/converter-first %t/converter %t/half %t/consumer | %rejected=HALF
// RUN: cat %t/head %t/converter-first %t/converter %t/twice %t/consumer | %rejected=TWICE
// HANG: emulator: {{.*}}deadlock

//--- head
!a = memref<16x32xf32>
!x = !pipe.buffer<16x32xf32, minor 1>
!half = tensor<8x32xf32, #pipe.layout<[reg:8], [lane:32]>>
func.func @cycle(%a: !a {tile.name = "a"}, %n: i32) attributes {
    tile.schedule = #tile.schedule<warpgroups = 1, dependent_launch = false>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  pipe.grid at_most %c1
  %direct = pipe.ring [!x] depth 1
  %loaded = pipe.ring [!x] depth 1 consumers [3]
  %converted = pipe.ring [!x] depth 1

//--- converter-first
  pipe.role producer 0 threads 1 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %s = pipe.acquire %loaded producer 0
      %sx = pipe.field %loaded[%s] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %sx : !a, !x
      pipe.publish %loaded[%s]
      %t = pipe.acquire %direct producer 0
      %tx = pipe.field %direct[%t] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %tx : !a, !x
      pipe.publish %direct[%t]
      %u = pipe.acquire %direct producer 0
      %ux = pipe.field %direct[%u] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %ux : !a, !x
      pipe.publish %direct[%u]
    }
  }

//--- consumer-first
// CYCLE: error: possible deadlock: these roles wait for each other in a cycle
// CYCLE-DAG: note: producer 0 waits here for the consumer to release a slot of the ring of `a`
// CYCLE-DAG: note: the converter waits here for producer 0 to publish a slot of the ring of `a`
// CYCLE-DAG: note: the consumer waits here for the converter to publish a slot of the ring of converted `a`
  pipe.role producer 0 threads 1 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %t = pipe.acquire %direct producer 0
      %tx = pipe.field %direct[%t] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %tx : !a, !x
      pipe.publish %direct[%t]
      %u = pipe.acquire %direct producer 0
      %ux = pipe.field %direct[%u] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %ux : !a, !x
      pipe.publish %direct[%u]
      %s = pipe.acquire %loaded producer 0
      %sx = pipe.field %loaded[%s] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %sx : !a, !x
      pipe.publish %loaded[%s]
    }
  }

//--- converter
  pipe.role producer 4 reads 3 threads 32 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %full = pipe.wait %loaded
      %empty = pipe.acquire %converted producer 4
      %from = pipe.field %loaded[%full] 0 : !x
      %to = pipe.field %converted[%empty] 0 : !x
      %rows = pipe.read %from[%c0, %c0] block [1, 1] : !x -> !half
      pipe.write %rows to %to[0, 0] : !half, !x

//--- whole
      pipe.write %rows to %to[8, 0] : !half, !x

//--- half
// HALF: error: this publishes a slot whose field 0 is not filled

//--- twice
// TWICE: error: this fills a part of field 0 twice in one turn
      pipe.write %rows to %to[0, 0] : !half, !x

//--- consumer
      pipe.release %loaded[%full]
      pipe.publish %converted[%empty]
    }
  }
  pipe.role threads 128 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %s = pipe.wait %converted
      pipe.release %converted[%s]
      %t = pipe.wait %direct
      pipe.release %direct[%t]
      %u = pipe.wait %direct
      pipe.release %direct[%u]
    }
  }
  return
}
