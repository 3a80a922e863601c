#ifndef GEMMC_TILE_SCHEDULE
#define GEMMC_TILE_SCHEDULE

include "dialects/Tile/Base.td"

class Tile_Count<string summary> : OptionalParameter<"std::optional<int64_t>", summary> {
  let printer = "$_printer << *$_self";
}

class Tile_Switch<string summary> : OptionalParameter<"std::optional<bool>", summary> {
  let parser = "parseSwitch($_parser)";
  let printer = [{$_printer << (*$_self ? "true" : "false")}];
}

def Tile_ScheduleAttr : AttrDef<Tile_Dialect, "Schedule"> {
  let mnemonic = "schedule";
  let summary = "Choices that change a kernel's speed and not its meaning";
  let description = [{
    As `tile.schedule` it holds the author's requests. One that cannot be met is an error, and one that
    has no effect on the kernel is a warning. The compiler fills in the other fields, and records them in
    `tile.chosen`.

    ```mlir
    #tile.schedule<cluster = [2, 1], stages = 4, transfers = {a_scale = "cp_async"}>
    ```

    A load's transfer is `tma`, `multicast`, `dsm` (one CTA loads by TMA, and copies to the others),
    `cp_async`, `staged` (ordinary loads into shared memory) or `direct` (into registers). A store's is
    `tma`, `staged` or `direct`.
  }];
  let parameters = (ins
    Tile_Count<"Consumer warpgroups, 1 to 4">:$warpgroups,
    OptionalParameter<"::mlir::DenseI64ArrayAttr", "CTAs of a cluster along each axis of the work loop">:$cluster,
    Tile_Count<"CTAs that share one reduction loop and sum their parts, 1 to 8">:$split_k,
    Tile_Switch<"Put a dot's second operand on wgmma's 64-row side">:$swap,
    Tile_Count<"Slots in the ring of each innermost loop">:$stages,
    Tile_Count<"Width of a scaled dot's partial sum along wgmma's N side">:$piece,
    Tile_Count<"Partial sums in flight, 1 or 2">:$in_flight,
    Tile_Count<"Iterations of each innermost MMA loop that are unrolled into one">:$unroll,
    Tile_Count<"Clusters along the work loop's second-last axis that advance together along its last">:$band,
    Tile_Switch<"Store each tile under the next tile's first MMAs">:$overlap_epilogue,
    Tile_Count<"Bytes of shared memory through which each warp stores">:$staging,
    Tile_Count<"CTAs that must fit on one SM">:$ctas_per_sm,
    Tile_Switch<"Start before the previous kernel ends, and wait for it inside">:$dependent_launch,
    Tile_Switch<"Let the next kernel start only once the previous one has ended">:$launch_after_wait,
    Tile_Count<"Loop iterations prefetched into L2 while the previous kernel ends">:$prefetch,
    Tile_Switch<"Record each role's waits, MMAs and stores in one more argument">:$timeline,
    OptionalParameter<"::mlir::DictionaryAttr", "The transfer of each named argument">:$transfers,
    OptionalParameter<"::mlir::DictionaryAttr", "The L2 hint on the TMA copies of each named argument: normal, first or last">:$eviction,
    Tile_Switch<"Move the last tile along each axis of the work loop back inside its views">:$shift_edges,
    Tile_Switch<"Apply scales that do not change along K once, after the loop">:$late_scales,
    Tile_Switch<"Let arithmetic on a dot's result round differently where that takes fewer instructions">:$reassociate,
    Tile_Switch<"Skip a mask in the iterations where it keeps every element">:$skip_masks,
    Tile_Switch<"Order items of unequal length so that each SM gets the same work">:$balance,
    Tile_Switch<"Give the operands of each dot in a chain a ring of their own">:$split_rings,
    Tile_Switch<"Start each iteration's first dot before the previous iteration's second">:$rotate,
    Tile_Switch<"Have the warpgroups start their MMAs one after another">:$ping_pong,
    Tile_Switch<"Keep a 16-bit tile and its transpose in one buffer">:$transpose_in_place,
    Tile_Count<"Warps that convert operands between two rings: 1, 2 or 4, or 0 to leave that to the consumer">:$converter_warps,
    Tile_Switch<"Leave a chain's first dot to one warpgroup, which hands the result to the others">:$split_consumers,
    Tile_Switch<"Apply `split_k` only to the items of the last wave">:$split_tail
  );
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

def Tile_TargetAttr : AttrDef<Tile_Dialect, "Target"> {
  let mnemonic = "target";
  let summary = "The GPU that a kernel is compiled for";
  let description = [{
    `gemm-opt` writes its `--target`, `--target-file` and `--max-shared-memory` here, so IR that is printed
    after any pass compiles as before with no flags.

    ```mlir
    #tile.target<name = "h200", max_shared_memory = 100000>
    ```
  }];
  let parameters = (ins
    AttrParameter<"::mlir::StringAttr", "As `--target` spells it">:$name,
    Tile_Count<"The most bytes of shared memory that a CTA may take">:$max_shared_memory,
    OptionalParameter<"::mlir::StringAttr", "The text of a target file">:$measurements
  );
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

def Tile_Fallback : I32BitEnum<"Fallback", "what an attempt to compile does differently", [
    I32BitEnumCaseNone<"None", "none">, I32BitEnumCaseBit<"PreferredTransfers", 0, "preferred_transfers">,
    I32BitEnumCaseBit<"OtherRegisterSplit", 1, "other_register_split">,
    I32BitEnumCaseBit<"FreshSums", 2, "fresh_sums">, I32BitEnumCaseBit<"IsolatedSums", 3, "isolated_sums">,
    I32BitEnumCaseBit<"SharedOperands", 4, "shared_operands">, I32BitEnumCaseBit<"LateLoads", 5, "late_loads">,
    I32BitEnumCaseBit<"ExactSizes", 6, "exact_sizes">, I32BitEnumCaseBit<"ScalarRows", 7, "scalar_rows">]> {
  let cppNamespace = "::gemmc::tile";
}

def Tile_FallbackAttr : EnumAttr<Tile_Dialect, Tile_Fallback, "fallback"> {
  let summary = "What the compiler does differently after an attempt that did not fit";
  let description = [{
    These are the compiler's own means, and are not stable.

    - `preferred_transfers`: no estimate of time displaces a load's preferred transfer.
    - `other_register_split`: producers get 24 registers rather than 40, or 56 if their threads copy.
    - `fresh_sums`: each partial sum gets registers of its own.
    - `isolated_sums`: every MMA is `isolated`; see `pipe.mma.start`.
    - `shared_operands`: every operand reaches wgmma through shared memory, and none from registers.
    - `late_loads`: direct loads stay where they are written.
  }];
  let assemblyFormat = "`<` $value `>`";
}

#endif
