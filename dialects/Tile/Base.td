#ifndef GEMMC_TILE_BASE
#define GEMMC_TILE_BASE

include "dialects/Tile/Interfaces.td"
include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Tile_Dialect : Dialect {
  let name = "tile";
  let cppNamespace = "::gemmc::tile";
  let summary = "What a kernel computes: sequential code on tiles of global tensors";
  let description = [{
    `tile` has no threads, shared memory or barriers, so a kernel's meaning does not depend on its
    schedule. Edges are the compiler's job: a load outside a tensor gives zero and a store outside it is
    dropped.

    A kernel is a `func.func` with no results and one `tile.work` loop. Its arguments are `i32` and `f32`
    scalars and *views*: strided memrefs of global memory. Tiles are builtin tensors of static shape, and
    coordinates are `i32`. Arithmetic is `arith` and `math`; control flow is `scf.for` and `scf.if`.

    | Attribute | On | Meaning |
    |---|---|---|
    | `tile.name = "a"` | argument | Its name in the launch plan, the schedule and messages |
    | `tile.align = 16` | view | A power of two that divides the address and every dynamic stride, in bytes; 16 if absent |
    | `tile.constant` | view | No unfinished kernel writes it |
    | `tile.unsigned` | view of `i8` | The caller passes unsigned bytes |
    | `tile.schedule` | function | The author's requests: choices taken away from the compiler |
    | `tile.chosen` | function | A `#tile.schedule` of the compiler's own choices, which it may give up |
    | `tile.target` | function | The GPU to compile for; an H100 if absent |
    | `tile.fallback` | function | What the compiler does differently after an attempt that did not fit |
    | `tile.while` | `scf.for` | The loop ends as soon as its first variable, an `i1`, is false |

    A `tile.while` loop holds only an `scf.if` on that variable, whose `else` changes nothing. Ending it
    early therefore changes no result, and every pass can take it for the counted loop that it is.

    Elements are `f8E4M3FN`, `f8E5M2`, `f8E8M0FNU` (which converts to `f32` only), `bf16`, `f16`, `f32`,
    `i8`, `i32` or `i64`. Conversions to FP8 saturate. A dynamic size is below 2^31, and may be 0 only
    when there is no work.

    **Rationale.** A race or a deadlock needs two agents, and `tile` has only one, so the mistakes that
    cost most time in hand-written Hopper kernels cannot be written in it. Tiles are values rather than
    buffers, which leaves the compiler free to keep each in registers or in shared memory. Sizes of tiles
    are static, as layouts and register counts depend on them; sizes of views need not be. The dialect
    adds only what MLIR lacks: bounds-checked access to views, dots, and a loop whose items are
    independent.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect"];
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
  let hasConstantMaterializer = 1;
  let hasOperationAttrVerify = 1;
  let hasRegionArgAttrVerify = 1;
}

class Tile_Op<string mnemonic, list<Trait> traits = []> : Op<Tile_Dialect, mnemonic, traits>;

def Tile_InFlightType : TypeDef<Tile_Dialect, "InFlight"> {
  let mnemonic = "in_flight";
  let summary = "the result of an MMA that may still be running";
  let description = [{
    It is not a tensor, so arithmetic on it cannot be written. It is used exactly once.
  }];
  let parameters = (ins "::mlir::RankedTensorType":$tile);
  let builders = [TypeBuilderWithInferredContext<(ins "::mlir::RankedTensorType":$tile), [{
    return $_get(tile.getContext(), tile);
  }]>];
  let assemblyFormat = "`<` $tile `>`";
}

def Tile_Element : AnyTypeOf<[F8E4M3FN, F8E5M2, F8E8M0FNU, BF16, F16, F32, I1, I8, I32, I64]>;
def Tile_Tile : StaticShapeTensorOf<[Tile_Element]>;
class Tile_MatrixOf<list<Type> types> : RankedTensorOf<types, [HasStaticShapePred, HasAnyRankOfPred<[2]>], "matrix">;
def Tile_Matrix : Tile_MatrixOf<[F8E4M3FN, F8E5M2, BF16, F16, F32, I8]>;
def Tile_F32Matrix : Tile_MatrixOf<[F32]>;
def Tile_SumMatrix : Tile_MatrixOf<[F32, I32]>;
def Tile_View : MemRefOf<[Tile_Element]>;
def Tile_ReadView : Arg<Tile_View, "", [MemRead<Tile_GlobalMemory>]>;
def Tile_WrittenView : Arg<Tile_View, "", [MemWrite<Tile_GlobalMemory>]>;
def Tile_Index : AnyTypeOf<[I32, StaticShapeTensorOf<[I32]>]>;

def Tile_Combiner : I32EnumAttr<"Combiner", "how a reduction combines two elements", [
    I32EnumAttrCase<"Sum", 0, "sum">, I32EnumAttrCase<"Max", 1, "max">, I32EnumAttrCase<"Min", 2, "min">]> {
  let cppNamespace = "::gemmc::tile";
}

def Tile_Packing : I32EnumAttr<"Packing", "what four bits stand for", [
    I32EnumAttrCase<"E2M1", 0, "e2m1">, I32EnumAttrCase<"I4", 1, "i4">, I32EnumAttrCase<"U4", 2, "u4">]> {
  let cppNamespace = "::gemmc::tile";
}

def Tile_Transfer : I32EnumAttr<"Transfer", "how a tile moves between global memory and the SM", [
    I32EnumAttrCase<"Tma", 0, "tma">, I32EnumAttrCase<"Multicast", 1, "multicast">,
    I32EnumAttrCase<"CpAsync", 2, "cp_async">, I32EnumAttrCase<"Staged", 3, "staged">,
    I32EnumAttrCase<"Direct", 4, "direct">, I32EnumAttrCase<"Dsm", 5, "dsm">]> {
  let cppNamespace = "::gemmc::tile";
}

def Tile_Eviction : I32EnumAttr<"Eviction", "when L2 should evict a tile", [
    I32EnumAttrCase<"Normal", 0, "normal">, I32EnumAttrCase<"First", 1, "first">,
    I32EnumAttrCase<"Last", 2, "last">]> {
  let cppNamespace = "::gemmc::tile";
}

#endif
