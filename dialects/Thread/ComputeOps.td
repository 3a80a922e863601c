#ifndef GEMMC_THREAD_COMPUTE_OPS
#define GEMMC_THREAD_COMPUTE_OPS

include "dialects/Thread/Base.td"

def Thread_Sum : AnyTypeOf<[F32, I32]>;

def Thread_WgmmaOp : Thread_Op<"wgmma", "One group of wgmmas, with its fence and its commit",
                               [AttrSizedOperandSegments]> {
  let description = [{
    The results are whole accumulators of `width / 2` registers each, in wgmma's order. Each accumulator
    gets an equal number of the MMAs in turn, and each MMA has two `descriptors`: that of its 64-row
    operand, then the other's. If there are `fragments`, each MMA has four of those words as its 64-row
    operand, and one descriptor. `initial` holds the registers that the group runs in, and may be empty.
    With `from_zero`, the first MMA on each accumulator ignores what those hold.
  }];
  let arguments = (ins Variadic<I64>:$descriptors, Variadic<I32>:$fragments,
                       Variadic<Thread_Sum>:$initial, I32Attr:$width,
                       TypeAttr:$row_element, TypeAttr:$column_element, UnitAttr:$transpose_rows,
                       UnitAttr:$transpose_columns, UnitAttr:$from_zero);
  let results = (outs Variadic<Thread_Sum>:$accumulators);
  let assemblyFormat = [{
    `[` $descriptors `]` (`fragments` `[` $fragments^ `]`)? `[` ($initial^ `:` type($initial))? `]` attr-dict
    `:` type($accumulators)
  }];
  let hasVerifier = 1;
}

class Thread_PassingOp<string mnemonic, string what, dag attributes = (ins)> : Thread_Op<mnemonic, what, [
    TypesMatchWith<"it gives back what it takes", "results", "values", "$_self", "llvm::equal">]> {
  let arguments = !con((ins Variadic<Thread_Sum>:$values), attributes);
  let results = (outs Variadic<Thread_Sum>:$results);
  let assemblyFormat = "$values attr-dict (`:` type($results)^)?";
}

def Thread_WgmmaWaitOp : Thread_PassingOp<"wgmma.wait", "`wgmma.wait_group`", (ins I32Attr:$pending)> {
  let description = "It takes the accumulators and gives them back, so that no use of them moves above it.";
}
def Thread_PinOp : Thread_PassingOp<"pin", "Has its values computed before any later MMA or barrier">;
def Thread_CopyOp : Thread_PassingOp<"copy", "Moves its values to registers that an MMA may then take over",
                                     (ins OptionalAttr<I32Attr>:$salt)> {
  let description = [{
    ptxas drops a copy that it does not need. With a `salt` it cannot: value `i` is XORed with `salt + i`
    ANDed with a register that is always 0, and two copies with different salts cannot be merged.
  }];
}

def Thread_ShuffleOp : Thread_Op<"shuffle", "`shfl.sync`: reads from a lane or, with `xor`, from this lane xor `lane`",
                                 [AllTypesMatch<["value", "result"]>]> {
  let arguments = (ins AnyTypeOf<[I32, F32]>:$value, I32:$lane, UnitAttr:$butterfly);
  let results = (outs AnyTypeOf<[I32, F32]>:$result);
  let assemblyFormat = "$value `,` (`xor` $butterfly^)? $lane attr-dict `:` type($value)";
}

def Thread_ComputeOp : Thread_Op<"compute", "A PTX instruction with no side effects, which LLVM cannot see through",
                                 [Pure]> {
  let description = [{
    ```mlir
    %y = thread.compute "ex2.approx.ftz.f32"(%x) : (f32) -> f32
    ```
  }];
  let arguments = (ins StrAttr:$instruction, Variadic<Thread_Register>:$inputs);
  let results = (outs Thread_Register:$result);
  let assemblyFormat = "$instruction `` `(` $inputs `)` attr-dict `:` functional-type($inputs, $result)";
}

def Thread_FreezeOp : Thread_Op<"freeze", "Gives some fixed value in place of poison",
                                [Pure, SameOperandsAndResultType]> {
  let arguments = (ins AnySignlessInteger:$value);
  let results = (outs AnySignlessInteger:$result);
  let assemblyFormat = "$value attr-dict `:` type($value)";
}

#endif
