#ifndef GEMMC_PIPE_BASE
#define GEMMC_PIPE_BASE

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

    Counts (ring depths, arrivals, bytes, wait counts) are optional attributes. The compiler
    derives those that are absent and checks those that are present.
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
def Pipe_StagingType : Pipe_Type<"Staging", "staging"> { let summary = "memory that stores pass through"; }

#endif
