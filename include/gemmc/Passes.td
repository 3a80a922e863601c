include "mlir/Pass/PassBase.td"

class KernelPass<string flag, string what> : Pass<flag, "::mlir::func::FuncOp"> {
  let summary = what;
  let dependentDialects = ["::gemmc::pipe::PipeDialect"];
}

def CheckKernel : KernelPass<"tile-check-kernel", "Refuse what the compiler cannot take">;
def SimplifyTiles : KernelPass<"tile-simplify", "Fold constants, transposes and repeated work">;
def ResolveSchedule : KernelPass<"tile-resolve-schedule", "Fill in the schedule">;
def DistributeWork : KernelPass<"tile-distribute-work", "Turn the work loop into a persistent loop over clusters">;
def SplitK : KernelPass<"tile-split-k", "Share reduction loops among the CTAs of a cluster">;
def ExpandDots : KernelPass<"tile-expand-dots", "Turn dots into asynchronous MMAs and promotions">;
def PlanTransfers : KernelPass<"pipe-plan-transfers", "Choose how each load reaches its consumer">;
def FormRings : KernelPass<"pipe-form-rings", "Carry loads through rings of shared memory">;
def PlanTma : KernelPass<"pipe-plan-tma", "Give each TMA copy its tensor map">;
def AssignLayouts : KernelPass<"pipe-assign-layouts", "Give each tile a layout">;
def PlanStores : KernelPass<"pipe-plan-stores", "Choose how each store leaves, and cut it to fit its staging">;
def PlanDependentLaunch : KernelPass<"pipe-plan-dependent-launch", "Wait for the previous kernel, and prefetch until then">;
def OverlapEpilogue : KernelPass<"pipe-overlap-epilogue", "Store each tile under the next tile's first MMAs">;
def PipelineMmas : KernelPass<"pipe-pipeline-mmas", "Unroll MMA loops and start MMAs ahead">;
def SplitRoles : KernelPass<"pipe-split-roles", "Split the kernel into producers and a consumer">;
def AllocateSharedMemory : KernelPass<"pipe-allocate-shared-memory", "Choose each ring's depth">;
def AllocateRegisters : KernelPass<"pipe-allocate-registers", "Give each role its warps and registers">;
def DeriveCounts : KernelPass<"pipe-derive-counts", "Derive arrival, byte and wait counts, fences and drains">;

def VerifyAccumulators : KernelPass<"pipe-verify-accumulators", "Reject MMA patterns that race or serialize">;
def VerifyRings : KernelPass<"pipe-verify-rings", "Prove rings free of deadlocks and races">;
def VerifyBudget : KernelPass<"pipe-verify-budget", "Hold shared memory, registers and threads to the target's limits">;
def VerifyLowerable : KernelPass<"pipe-verify-lowerable", "Check roles, layouts and transfers against what lowering needs">;

def LowerToNvvm : Pass<"pipe-lower-to-nvvm", "::mlir::ModuleOp"> {
  let summary = "Write each kernel as per-thread code, and its launch plan";
  let dependentDialects = ["::mlir::LLVM::LLVMDialect", "::gemmc::pipe::PipeDialect"];
}
