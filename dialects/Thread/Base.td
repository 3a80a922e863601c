#ifndef GEMMC_THREAD_BASE
#define GEMMC_THREAD_BASE

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Thread_Dialect : Dialect {
  let name = "thread";
  let cppNamespace = "::gemmc::thread";
  let summary = "What one thread executes: Hopper's instructions, on scalars";
  let description = [{
    `thread` lies between tiles and PTX. A kernel in it has no tiles, rings or roles, only scalar `arith`
    and `math`, `scf` control flow and the operations below, most of which are one PTX instruction.
    **It is not stable.**

    An address in shared memory is an `i32`, and one in global memory an `i64`. Data moves as *words*: one
    `i8` or `i16`, or up to four `i32`. An FP8 value is held as an `i8`.

    **Rationale.** Lowering has two jobs that change for different reasons. One works out which registers
    and addresses a tile means for each thread. The other spells an instruction so that LLVM and ptxas
    keep it as it was meant, which for some takes inline assembly with tied operands. This dialect keeps
    them apart, and gives a dump in which each instruction can still be read. NVVM cannot play the part:
    it lacks predicated accesses and a whole group of wgmmas, and its header is slow to compile. Nothing is
    optimised here, so an operation that is not pure declares no finer effects.
  }];
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
  let hasOperationAttrVerify = 1;
}

class Thread_Op<string mnemonic, string what, list<Trait> traits = []>
    : Op<Thread_Dialect, mnemonic, traits> {
  let summary = what;
}

/// Its operands have fixed types, so they are just listed.
class Thread_PlainOp<string mnemonic, string what, dag operands = (ins), dag outputs = (outs),
                     list<Trait> traits = []> : Thread_Op<mnemonic, what, traits> {
  let arguments = operands;
  let results = outputs;
  let assemblyFormat = "operands attr-dict";
}

class Thread_TypedOp<string mnemonic, string what, dag operands, dag outputs = (outs),
                     list<Trait> traits = []> : Thread_PlainOp<mnemonic, what, operands, outputs, traits> {
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
}

def Thread_TensorMapType : TypeDef<Thread_Dialect, "TensorMap"> {
  let mnemonic = "tensor_map";
  let summary = "a TMA descriptor among the kernel's parameters";
}

def Thread_VariableType : TypeDef<Thread_Dialect, "Variable"> {
  let mnemonic = "variable";
  let summary = "a register that can be assigned";
}

def Thread_Word : AnyTypeOf<[I8, I16, I32]>;
def Thread_Register : AnyTypeOf<[I1, I16, I32, I64, F32]>;

def Thread_PlanAttr : AttrDef<Thread_Dialect, "Plan"> {
  let mnemonic = "plan";
  let summary = "A kernel's launch plan";
  let description = "It stays on the kernel as `thread.plan`, until the driver writes it out beside the PTX.";
  let parameters = (ins AttrParameter<"::mlir::StringAttr", "The plan, as JSON">:$text);
  let assemblyFormat = "`<` $text `>`";
}

class Thread_Enum<string name, string what, list<I32EnumAttrCase> cases> : I32EnumAttr<name, what, cases> {
  let cppNamespace = "::gemmc::thread";
}

def Thread_Fence : Thread_Enum<"Fence", "what a fence orders", [
    I32EnumAttrCase<"AsyncShared", 0, "async_shared">, I32EnumAttrCase<"AsyncGlobal", 1, "async_global">,
    I32EnumAttrCase<"BarrierInit", 2, "barrier_init">, I32EnumAttrCase<"Gpu", 3, "gpu">]>;

#endif
