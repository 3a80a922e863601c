#ifndef GEMMC_PIPE_BASE
#define GEMMC_PIPE_BASE

include "dialects/Pipe/Interfaces.td"
include "dialects/Tile/Base.td"

def Pipe_Dialect : Dialect {
  let name = "pipe";
  let cppNamespace = "::gemmc::pipe";
  let summary = "How a kernel runs: rings, roles, copies and asynchronous MMAs";
  let description = [{
    `pipe` is the schedule made explicit. It can be printed, edited and written by hand, under the same
    verifiers. **It is not stable:** its syntax may change in any release.

    A pipe kernel is a `func.func` with a `pipe.grid`. It keeps `tile`'s value operations, direct loads and
    direct stores, on tensors that carry a `#pipe.layout`. It is first one sequential program, and is then
    split into `pipe.role` regions that run at once and meet only at rings.

    Counts (ring depths, arrivals, bytes, wait counts) and places in shared memory are optional
    attributes. The compiler derives those that are absent and checks those that are present.

    **Rationale.** Hopper's fast paths are all asynchronous, and what goes wrong with them is a matter of
    order: a stage refilled too early, a barrier with the wrong count, an accumulator read in flight.
    `pipe` names the protocol rather than its instructions. Shared memory is reached only through a slot,
    and a running MMA has a type of its own, so each rule becomes a question about SSA values that a
    verifier can answer for every iteration count. Planning works on one sequential program for as long
    as it can, since moving code within one program is ordinary compiler work, and splits it into roles
    last. Tiles stay whole values, so that a pass costs the same whatever their size.
  }];
  let dependentDialects = ["::gemmc::tile::TileDialect", "::mlir::math::MathDialect",
                           "::mlir::scf::SCFDialect"];
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
}

class Pipe_Op<string mnemonic, list<Trait> traits = []> : Op<Pipe_Dialect, mnemonic, traits>;
class Pipe_Type<string name, string typeMnemonic> : TypeDef<Pipe_Dialect, name> {
  let mnemonic = typeMnemonic;
}

def Pipe_InKernel : HasParent<"::mlir::func::FuncOp">;
def Pipe_Timed : DeclareOpInterfaceMethods<Pipe_TimedOpInterface>;
class Pipe_Within<int low, int high> : ConfinedAttr<I64Attr, [IntMinValue<low>, IntMaxValue<high>]>;
class Pipe_Derived<int low = 0> : OptionalAttr<Pipe_Within<low, 1048575>>;

def Pipe_LayoutAttr : AttrDef<Pipe_Dialect, "Layout"> {
  let mnemonic = "layout";
  let summary = "Which thread and register hold each element of a tile";
  let description = [{
    Each dimension is a list of factors, outermost first, like the digits of a number. `reg:N` is a digit
    that picks among a thread's registers. `lane:N/S` is the digit `(lane / S) % N`, and `warp:N/S` is the
    same for the warp within the role; `/1` is left out. Threads that differ only in digits that no factor
    uses hold copies. Sizes need not be powers of two. Two warpgroups' wgmma accumulators are

    ```mlir
    tensor<128x112xf32, #pipe.layout<[warp:8, reg:2, lane:8/4], [reg:14, lane:4, reg:2]>>
    ```
  }];
  let parameters = (ins "Layout":$layout);
  let hasCustomAssemblyFormat = 1;
}

def Pipe_PlaceAttr : AttrDef<Pipe_Dialect, "Place"> {
  let mnemonic = "place";
  let summary = "Where an operation's shared memory lies";
  let description = [{
    Both are offsets in bytes. Buffers may overlap where their lives do not; mbarriers never do.

    ```mlir
    #pipe.place<buffers = 0, barriers = 65536>
    ```
  }];
  let parameters = (ins AttrParameter<"int64_t", "The offset of its buffers">:$buffers,
                        AttrParameter<"int64_t", "The offset of its mbarriers">:$barriers);
  let assemblyFormat = "`<` struct(params) `>`";
}

def Pipe_Place : OptionalAttr<Pipe_PlaceAttr>;

def Pipe_BufferType : Pipe_Type<"Buffer", "buffer"> {
  let summary = "a tile in shared memory";
  let description = [{
    Dimension `minor` is contiguous, and the others, in order, number its rows. With a `swizzle` of 32, 64
    or 128 the rows are cut into panels of that many bytes, stored one after another in the pattern that
    TMA and wgmma share.

    ```mlir
    !pipe.buffer<128x128xf8E4M3FN, minor 1, swizzle 128>
    ```
  }];
  let parameters = (ins ArrayRefParameter<"int64_t">:$shape, "::mlir::Type":$elementType,
                        "int64_t":$minor, "int64_t":$swizzle);
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    /// The buffer with the widest swizzle that its rows allow.
    static BufferType swizzled(::llvm::ArrayRef<int64_t> shape, ::mlir::Type element, int64_t minor);
    int64_t getRank() const { return getShape().size(); }
    int64_t getRows() const;
    int64_t getRowBytes() const;
    /// The bytes of one row within one panel.
    int64_t getPanelBytes() const { return getSwizzle() ? getSwizzle() : getRowBytes(); }
    int64_t getBytes() const { return getRows() * getRowBytes(); }
    int64_t getAlignment() const { return getSwizzle() ? 8 * getSwizzle() : 128; }
    int64_t getAlignedBytes() const { return ::llvm::alignTo(getBytes(), getAlignment()); }
  }];
}

def Pipe_BufferTypeAttr : TypeAttrBase<"::gemmc::pipe::BufferType", "buffer type">;

def Pipe_RingType : Pipe_Type<"Ring", "ring"> { let summary = "a ring of slots"; }
def Pipe_SlotType : Pipe_Type<"Slot", "slot"> { let summary = "one turn at a slot of a ring"; }
def Pipe_TensorMapType : Pipe_Type<"TensorMap", "tensor_map"> { let summary = "a TMA descriptor"; }
def Pipe_SortedType : Pipe_Type<"Sorted", "sorted"> { let summary = "indices in order of their lengths"; }
def Pipe_StagingType : Pipe_Type<"Staging", "staging"> { let summary = "memory that stores pass through"; }

def Pipe_ReadBuffer : Arg<Pipe_BufferType, "", [MemRead<Pipe_SharedMemory>]>;
def Pipe_WrittenBuffer : Arg<Pipe_BufferType, "", [MemWrite<Pipe_SharedMemory>]>;
/// Every step moves a ring's mbarriers on.
def Pipe_SteppedRing : Arg<Pipe_RingType, "", [MemWrite<Pipe_SharedMemory>]>;

class Pipe_MemoryOwnerOp<string mnemonic, list<Trait> traits = []>
    : Pipe_Op<mnemonic, traits # [Pipe_SharedMemoryOpInterface]> {
  code memoryMethods = "Footprint getFootprint(); std::string describeMemory();";
  let extraClassDeclaration = memoryMethods;
}

/// A declaration is neither merged with its like nor dropped.
def Pipe_Declares : TraitList<[Pipe_InKernel, Tile_Declaration, MemoryEffects<[MemWrite<Tile_Launch>]>]>;

#endif
