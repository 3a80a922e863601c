#ifndef GEMMC_PIPE_RING_OPS
#define GEMMC_PIPE_RING_OPS

include "dialects/Pipe/Base.td"

def Pipe_RingOp : Pipe_Op<"ring", [Pipe_InKernel]> {
  let summary = "A ring of slots in shared memory, with a full and an empty barrier each";
  let description = [{
    Every slot holds one buffer of each field. Each of the ring's producers takes every slot in turn with
    `pipe.acquire`, fills its fields and calls `pipe.publish`. The consumer takes the slots in the same
    order with `pipe.wait`, and hands them back with `pipe.release`. In a `multicast` ring the consumers of
    all CTAs that share a rank along `split_k` hand back each slot.

    ```mlir
    %ring = pipe.ring [!pipe.buffer<128x128xf8E4M3FN, minor 1, swizzle 128>] depth 4 multicast
    ```
  }];
  let arguments = (ins TypedArrayAttrBase<Pipe_BufferTypeAttr, "buffer types">:$fields,
                       OptionalAttr<Pipe_Within<1, 32>>:$depth, UnitAttr:$multicast,
                       Pipe_Derived<1>:$full_arrivals, Pipe_Derived<1>:$empty_arrivals);
  let results = (outs Pipe_RingType:$ring);
  let assemblyFormat = "$fields (`depth` $depth^)? (`multicast` $multicast^)? attr-dict";
  let extraClassDeclaration = [{
    BufferType getField(int64_t index) {
      return ::llvm::cast<BufferType>(::llvm::cast<::mlir::TypeAttr>(getFields()[index]).getValue());
    }
  }];
}

def Pipe_DirectRing : PredOpTrait<"the ring comes straight from a pipe.ring",
    CPred<"$_op.getOperand(0).getDefiningOp<::gemmc::pipe::RingOp>()">>;

class Pipe_RingUserOp<string mnemonic, list<Trait> traits = []>
    : Pipe_Op<mnemonic, traits # [Pipe_DirectRing]> {
  let extraClassDeclaration = "RingOp getRingOp();";
  let extraClassDefinition = [{
    RingOp $cppClass::getRingOp() { return getRing().getDefiningOp<RingOp>(); }
  }];
}

def Pipe_AcquireOp : Pipe_RingUserOp<"acquire"> {
  let summary = "A producer waits until its next slot is empty";
  let description = [{
    `bytes` is what TMA will deliver to this CTA for this producer's fields, its peers' copies included.

    ```mlir
    %slot = pipe.acquire %ring producer 0
    ```
  }];
  let arguments = (ins Pipe_RingType:$ring, Pipe_Within<0, 7>:$producer, Pipe_Derived<0>:$bytes);
  let results = (outs Pipe_SlotType:$slot);
  let assemblyFormat = "$ring `producer` $producer attr-dict";
}

def Pipe_PublishOp : Pipe_RingUserOp<"publish"> {
  let summary = "A producer has issued its copies into a slot";
  let description = [{
    Each thread of the producer arrives on the full barrier once its copies have landed.

    ```mlir
    pipe.publish %ring[%slot]
    ```
  }];
  let arguments = (ins Pipe_RingType:$ring, Pipe_SlotType:$slot);
  let assemblyFormat = "$ring `[` $slot `]` attr-dict";
}

def Pipe_WaitOp : Pipe_RingUserOp<"wait"> {
  let summary = "The consumer waits until its next slot is full";
  let description = [{
    `fence` makes fields that threads wrote visible to wgmma.

    ```mlir
    %slot = pipe.wait %ring
    ```
  }];
  let arguments = (ins Pipe_RingType:$ring, UnitAttr:$fence);
  let results = (outs Pipe_SlotType:$slot);
  let assemblyFormat = "$ring (`fence` $fence^)? attr-dict";
}

def Pipe_ReleaseOp : Pipe_RingUserOp<"release"> {
  let summary = "The consumer hands a slot back";
  let description = [{
    ```mlir
    pipe.release %ring[%slot]
    ```
  }];
  let arguments = (ins Pipe_RingType:$ring, Pipe_SlotType:$slot);
  let assemblyFormat = "$ring `[` $slot `]` attr-dict";
}

def Pipe_DrainOp : Pipe_RingUserOp<"drain"> {
  let summary = "A producer waits until every slot has been handed back";
  let description = [{
    Keeps a CTA alive while its peers may still arrive on a multicast ring's barriers.
  }];
  let arguments = (ins Pipe_RingType:$ring);
  let assemblyFormat = "$ring attr-dict";
}

def Pipe_FieldOp : Pipe_RingUserOp<"field", [NoMemoryEffect]> {
  let summary = "One buffer of a slot";
  let description = [{
    ```mlir
    %x = pipe.field %ring[%slot] 0 : !pipe.buffer<128x128xf8E4M3FN, minor 1, swizzle 128>
    ```
  }];
  let arguments = (ins Pipe_RingType:$ring, Pipe_SlotType:$slot, I64Attr:$index);
  let results = (outs Pipe_BufferType:$buffer);
  let assemblyFormat = "$ring `[` $slot `]` $index attr-dict `:` qualified(type($buffer))";
  let hasVerifier = 1;
}

#endif
