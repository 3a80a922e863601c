#ifndef GEMMC_PIPE_RING_OPS
#define GEMMC_PIPE_RING_OPS

include "dialects/Pipe/Base.td"

def Pipe_RingOp : Pipe_MemoryOwnerOp<"ring", [Pipe_Declares]> {
  let summary = "A ring of slots in shared memory, with a full and an empty mbarrier each";
  let description = [{
    A slot is a pipeline stage, and holds one buffer of each field. Each of the ring's `producers` takes
    every slot in turn with `pipe.acquire`, fills its fields and calls `pipe.publish`. Each of its
    `consumers` takes the slots in the same order with `pipe.wait`, and hands them back with
    `pipe.release`. In a `multicast` ring, the consumers of all CTAs that have the same rank along
    `split_k` hand back each slot.

    A ring that `reuses` another has no memory or mbarriers of its own. Its turns take the other's next
    slot, and lay their own fields out in it. Both must have the same roles.

    ```mlir
    %ring = pipe.ring [!pipe.buffer<128x128xf8E4M3FN, minor 1, swizzle 128>] depth 4 multicast
        producers [0] consumers [0]
    ```
  }];
  let arguments = (ins TypedArrayAttrBase<Pipe_BufferTypeAttr, "buffer types">:$fields,
                       Optional<Pipe_RingType>:$reuses, OptionalAttr<Pipe_Within<1, 32>>:$depth,
                       UnitAttr:$multicast, OptionalAttr<DenseI64ArrayAttr>:$producers,
                       OptionalAttr<DenseI64ArrayAttr>:$consumers, Pipe_Derived<1>:$full_arrivals,
                       Pipe_Derived<1>:$empty_arrivals, Pipe_Place:$place);
  let results = (outs Pipe_RingType:$ring);
  let builders = [OpBuilder<(ins "::mlir::ArrayAttr":$fields), [{
    $_state.getOrAddProperties<Properties>().fields = fields;
    $_state.addTypes($_builder.getType<RingType>());
  }]>];
  let assemblyFormat = [{
    $fields (`reuses` $reuses^)? (`depth` $depth^)? (`multicast` $multicast^)? (`producers` $producers^)?
    (`consumers` $consumers^)? attr-dict
  }];
  let extraClassDeclaration = memoryMethods # [{
    BufferType getField(int64_t index) {
      return ::llvm::cast<BufferType>(::llvm::cast<::mlir::TypeAttr>(getFields()[index]).getValue());
    }
    /// The ring that owns this one's slots, which is itself unless it `reuses` another.
    RingOp getOwner();
    /// For each field, a copy that fills it; null if there is none.
    ::llvm::SmallVector<CopyOp> getFills();
    /// The views whose elements reach the ring, by copies or through a converter.
    ::llvm::SmallVector<::mlir::Value> getViews();
    /// Those of the fills that go by dsm. Each has a third mbarrier in every slot, on which the CTA's
    /// own part lands.
    ::llvm::SmallVector<CopyOp> getForwardedFills();
    /// The buffers and mbarriers of one slot; 0 if the slots are another ring's.
    int64_t getSlotBytes();
    /// Where a field's first buffer lies in the owner's memory, and how far apart its buffers are.
    std::pair<int64_t, int64_t> getFieldOffsetAndStride(int64_t field);
  }];
  let hasVerifier = 1;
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

class Pipe_RingStepOp<string mnemonic, list<Trait> traits>
    : Pipe_RingUserOp<mnemonic, traits # [Pipe_RingStepOpInterface]>;

def Pipe_AcquireOp : Pipe_RingStepOp<"acquire", [Pipe_InProducer, Pipe_NamesProducerOpInterface, Pipe_Timed]> {
  let summary = "A producer waits until its next slot is empty";
  let description = [{
    `bytes` is what TMA will deliver to this CTA for this producer's fields, including the parts that
    other CTAs of the cluster load.

    ```mlir
    %slot = pipe.acquire %ring producer 0
    ```
  }];
  let arguments = (ins Pipe_SteppedRing:$ring, Pipe_Within<0, 7>:$producer, Pipe_Derived<0>:$bytes);
  let results = (outs Pipe_SlotType:$slot);
  let assemblyFormat = "$ring `producer` $producer attr-dict";
}

def Pipe_PublishOp : Pipe_RingStepOp<"publish", [Pipe_InProducer, Pipe_InForwarder]> {
  let summary = "A producer or a forwarder has issued its copies into a slot";
  let description = [{
    Each thread of the producer arrives on the full barrier once its copies have landed. If it has `dsm`
    copies in this ring, its forwarder arrives in its place. `fence` makes what `pipe.write` put in the
    slot visible to wgmma.

    ```mlir
    pipe.publish %ring[%slot]
    ```
  }];
  let arguments = (ins Pipe_SteppedRing:$ring, Pipe_SlotType:$slot, UnitAttr:$fence);
  let assemblyFormat = "$ring `[` $slot `]` (`fence` $fence^)? attr-dict";
}

def Pipe_FollowOp : Pipe_RingStepOp<"follow", [Pipe_InForwarder]> {
  let summary = "A forwarder moves on to its producer's next slot";
  let description = [{
    It does not wait: a part can land in the slot only after every CTA has handed the slot back.

    ```mlir
    %slot = pipe.follow %ring
    ```
  }];
  let arguments = (ins Pipe_SteppedRing:$ring);
  let results = (outs Pipe_SlotType:$slot);
  let assemblyFormat = "$ring attr-dict";
}

def Pipe_WaitOp : Pipe_RingStepOp<"wait", [Pipe_InConsumer, Pipe_Timed]> {
  let summary = "The consumer waits until its next slot is full";
  let description = [{
    `fence` makes fields that threads wrote visible to wgmma.

    ```mlir
    %slot = pipe.wait %ring
    ```
  }];
  let arguments = (ins Pipe_SteppedRing:$ring, UnitAttr:$fence);
  let results = (outs Pipe_SlotType:$slot);
  let assemblyFormat = "$ring (`fence` $fence^)? attr-dict";
}

def Pipe_ReleaseOp : Pipe_RingStepOp<"release", [Pipe_InConsumer]> {
  let summary = "The consumer hands a slot back";
  let description = [{
    An arrival on an mbarrier can overtake earlier loads from shared memory, and the producer would then
    refill the slot under them. With `after_reads`, the arrival depends on the words that each `pipe.read`
    of this ring has loaded.

    ```mlir
    pipe.release %ring[%slot] after_reads
    ```
  }];
  let arguments = (ins Pipe_SteppedRing:$ring, Pipe_SlotType:$slot, UnitAttr:$after_reads);
  let assemblyFormat = "$ring `[` $slot `]` (`after_reads` $after_reads^)? attr-dict";
}

def Pipe_DrainOp : Pipe_RingUserOp<"drain", [Pipe_InProducer]> {
  let summary = "A producer waits until every slot has been handed back";
  let description = [{
    Keeps a CTA alive while other CTAs may still arrive on a multicast ring's barriers.
  }];
  let arguments = (ins Pipe_SteppedRing:$ring);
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
