// What a pass may ask of an operation without knowing which one it is.
#ifndef GEMMC_TILE_INTERFACES
#define GEMMC_TILE_INTERFACES

include "mlir/IR/OpBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Tile_ViewAccessOpInterface : OpInterface<"ViewAccessOpInterface"> {
  let cppNamespace = "::gemmc::tile";
  let description = [{
    An operation that addresses a tile of a view. Its memory effects on the view say whether it
    reads or writes that tile.
  }];
  let methods = [
    InterfaceMethod<"The view.", "::mlir::TypedValue<::mlir::MemRefType>", "getView">,
    InterfaceMethod<"The elements that it addresses.", "::gemmc::tile::Access", "getAccess">,
  ];
}

def Tile_StoreOpInterface : OpInterface<"StoreOpInterface", [Tile_ViewAccessOpInterface]> {
  let cppNamespace = "::gemmc::tile";
  let description = [{
    An operation that writes a tile from registers to a view. Planning switches it off, through its
    `when` operand, in a CTA that has no item of its own or that does not own a split sum.
  }];
  let methods = [
    InterfaceMethod<"The tile.", "::mlir::TypedValue<::mlir::RankedTensorType>", "getValue">,
    InterfaceMethod<"The optional i1 condition.", "::mlir::MutableOperandRange", "getWhenMutable">,
  ];
}

// Tile.h defines and explains the traits and resources.
class Tile_Trait<string name> : NativeOpTrait<name> { let cppNamespace = "::gemmc::tile"; }
def Tile_Declaration : Tile_Trait<"Declaration">;
def Tile_Dot : Tile_Trait<"Dot">;
def Tile_HasSchedule : Tile_Trait<"HasSchedule">;
def Tile_NeedsPlanning : Tile_Trait<"NeedsPlanning">;
def Tile_Pointwise : Tile_Trait<"Pointwise">;
def Tile_Rearranges : Tile_Trait<"Rearranges">;

def Tile_GlobalMemory : Resource<"::gemmc::tile::GlobalMemory">;
def Tile_Launch : Resource<"::gemmc::tile::Launch">;
def Tile_TensorCores : Resource<"::gemmc::tile::TensorCores">;

def Tile_UsesTensorCores : MemoryEffects<[MemWrite<Tile_TensorCores>]>;

#endif
