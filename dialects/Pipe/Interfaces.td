// What a pass may ask of a pipe operation without knowing which one it is.
#ifndef GEMMC_PIPE_INTERFACES
#define GEMMC_PIPE_INTERFACES

include "mlir/IR/OpBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

class Pipe_Interface<string name> : OpInterface<name> { let cppNamespace = "::gemmc::pipe"; }

def Pipe_RingStepOpInterface : Pipe_Interface<"RingStepOpInterface"> {
  let description = [{
    An operation by which a role takes its next slot of a ring, or gives up its oldest. One that takes
    a slot has it as its result, and one that gives it up has it as its last operand.
  }];
  let methods = [InterfaceMethod<"The ring.", "::mlir::TypedValue<::gemmc::pipe::RingType>", "getRing">];
  let extraClassDeclaration = [{
    RingOp getRingOp();
    bool takesSlot() { return getOperation()->getNumResults() == 1; }
  }];
}

def Pipe_NamesProducerOpInterface : Pipe_Interface<"NamesProducerOpInterface"> {
  let description = [{
    An operation that says which producer runs it. Any other operation of a producer is run by the one
    whose slot it uses.
  }];
  let methods = [InterfaceMethod<"The producer's number.", "uint64_t", "getProducer">];
}

def Pipe_SharedMemoryOpInterface : Pipe_Interface<"SharedMemoryOpInterface"> {
  let description = [{
    An operation that owns shared memory. `pipe-allocate-shared-memory` gives it a `#pipe.place`.
  }];
  let methods = [
    InterfaceMethod<"What it needs.", "::gemmc::pipe::Footprint", "getFootprint">,
    InterfaceMethod<"What the memory is for, in the user's terms.", "std::string", "describeMemory">,
    InterfaceMethod<"Where it lies; null until that is chosen.", "::gemmc::pipe::PlaceAttr", "getPlaceAttr">,
    InterfaceMethod<"Sets where it lies.", "void", "setPlaceAttr", (ins "::gemmc::pipe::PlaceAttr":$place)>,
  ];
}

def Pipe_TimedOpInterface : Pipe_Interface<"TimedOpInterface"> {
  let description = [{
    An operation whose start and end the schedule's `timeline` records. Every store is one too.
  }];
  let methods = [InterfaceMethod<"Its name in the timeline.", "::llvm::StringRef", "getEventName">];
}

// Pipe.h defines and explains the traits and resources.
class Pipe_Trait<string name> : NativeOpTrait<name> { let cppNamespace = "::gemmc::pipe"; }
def Pipe_InConsumer : Pipe_Trait<"InConsumer">;
def Pipe_InForwarder : Pipe_Trait<"InForwarder">;
def Pipe_InProducer : Pipe_Trait<"InProducer">;
def Pipe_SyncsConsumer : Pipe_Trait<"SyncsConsumer">;

def Pipe_Order : Resource<"::gemmc::pipe::Order">;
def Pipe_SharedMemory : Resource<"::gemmc::pipe::SharedMemory">;

def Pipe_Orders : MemoryEffects<[MemWrite<Pipe_Order>]>;

#endif
