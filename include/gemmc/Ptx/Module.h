// A PTX module as the reader leaves it: names resolved, scopes flattened, every instruction
// tied to its PTX line and its source position. Opcodes are not interpreted here.
#ifndef GEMMC_PTX_MODULE_H
#define GEMMC_PTX_MODULE_H

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gemmc::ptx {

/// Stands for "no index".
inline constexpr uint32_t kNone = UINT32_MAX;

enum class StateSpace : uint8_t { Reg, Param, Shared, Global, Const, Local };

/// The size in bytes of a type written without its dot ("b32", "f16x2"); 0 if it is not a type.
/// A predicate counts as one byte.
unsigned getTypeSize(std::string_view type);

/// One scalar register. Each element of a `.reg .v4` is a register of its own.
struct Register {
  std::string name; ///< As written, such as "%r12". Not unique across scopes.
  std::string type; ///< Without the dot: "b32", "pred".
};

enum class OperandKind : uint8_t {
  Register, ///< `id` indexes Function::registers; `negated` for `!p`; `value` for `%r1+4`.
  Special,  ///< `name` is the whole spelling, such as "%tid.x".
  Integer,  ///< `value`. Constant expressions are folded.
  Float32,  ///< `0f3F800000`; `value` holds the bits.
  Float64,  ///< `0d...` or a decimal literal; `value` holds the bits of a double.
  Symbol,   ///< The address of Module::variables[id], plus `value`.
  Function, ///< `id` indexes Module::functions.
  Label,    ///< `id` indexes Function::labels.
  /// `[base+value]`. elements[0] is the base: a Register, a Symbol or an Integer. Whatever follows
  /// a comma comes next, so `[map, {x, y}]` has the Vector {x, y} as elements[1].
  Address,
  Vector, ///< `{a, b}`, in `elements`.
  Pair,   ///< `a|b`, in `elements`.
  List,   ///< `(a, b)` in a call, in `elements`.
  Sink,   ///< `_`.
};

struct Operand {
  OperandKind kind = OperandKind::Sink;
  bool negated = false;
  uint32_t id = kNone;
  int64_t value = 0;
  /// For a Special, its spelling. For a Register, a selector such as "b0" or "h1", if any.
  std::string name;
  std::vector<Operand> elements;

  bool is(OperandKind other) const { return kind == other; }

  /// Calls `visit(id)` for each register in this operand, in the order written.
  template <typename Visit> void forEachRegister(Visit &&visit) const {
    if (kind == OperandKind::Register)
      visit(id);
    for (const Operand &element : elements)
      element.forEachRegister(visit);
  }
};

/// A position in the source that the PTX was compiled from, as given by `.loc`.
struct SourceLocation {
  uint32_t file = 0; ///< A key of Module::files.
  uint32_t line = 0;
  uint32_t column = 0;
  uint32_t inlinedAt = kNone; ///< The call site, in Module::locations; always an earlier entry.
};

struct Instruction {
  std::string opcode;                 ///< The part before the first dot: "ld", "wgmma".
  std::vector<std::string> modifiers; ///< The other parts, without dots: "shared::cta", "b32".
  std::vector<Operand> operands;
  uint32_t guard = kNone; ///< The register of `@p` or `@!p`.
  bool guardNegated = false;
  uint32_t line = 0;         ///< The PTX line of the opcode, from 1.
  uint32_t location = kNone; ///< Indexes Module::locations.

  bool isGuarded() const { return guard != kNone; }
  bool hasModifier(std::string_view modifier) const;
  /// The opcode and modifiers as written: "ld.shared::cta.b32".
  std::string getMnemonic() const;
};

/// Anything that has an address: a parameter or a variable, at module or function scope.
struct Variable {
  std::string name;
  StateSpace space = StateSpace::Global;
  std::string type;       ///< The element type without the dot.
  uint64_t size = 0;      ///< In bytes; 0 for an unsized array, such as dynamic shared memory.
  uint64_t alignment = 1; ///< `.align`, or else the size of an element.
  bool isExtern = false;
  uint32_t function = kNone; ///< The function that declares it; kNone at module scope.
  uint32_t line = 0;
  std::vector<Operand> initializer; ///< Flattened, one operand for each element given.
};

struct Label {
  std::string name; ///< Not unique across scopes.
  /// The instruction that follows it, which may be one past the last. kNone for the name of a
  /// `.branchtargets`, `.calltargets` or `.callprototype`.
  uint32_t instruction = kNone;
  uint32_t line = 0;
  std::vector<Operand> targets; ///< The Labels or Functions of `.branchtargets`, `.calltargets`.
};

/// A directive between a function's parameters and its body, such as `.maxntid 384, 1, 1`.
struct Directive {
  std::string name; ///< Without the dot.
  std::vector<int64_t> values;
  uint32_t line = 0;
};

struct Function {
  std::string name;
  bool isEntry = false;
  bool hasBody = false; ///< A declaration and its later definition are one Function.
  uint32_t line = 0;
  uint32_t endLine = 0; ///< The line of the closing brace.
  /// Symbols for `.param` parameters and Registers for `.reg` ones, in order.
  std::vector<Operand> parameters;
  std::vector<Operand> results;
  std::vector<Directive> directives;
  std::vector<Register> registers; ///< Only those that are used, however many were declared.
  std::vector<Label> labels;
  std::vector<Instruction> instructions; ///< Nested scopes are flattened.

  const Directive *findDirective(std::string_view directive) const;
  /// The x, y and z of a directive such as "reqntid", with 1 for those left out.
  std::optional<std::array<int64_t, 3>> getDimensions(std::string_view directive) const;
};

struct Module {
  std::string version;              ///< "8.8"
  std::vector<std::string> targets; ///< "sm_90a", "debug"
  uint32_t targetLine = 0;
  unsigned addressSize = 32;
  std::vector<Variable> variables;
  std::vector<Function> functions;
  std::map<uint32_t, std::string> files; ///< From `.file`.
  std::vector<SourceLocation> locations;

  const Function *findFunction(std::string_view name) const;
  /// "file:line:column" for an entry of `locations`; empty for kNone or line 0.
  std::string formatLocation(uint32_t location) const;
};

} // namespace gemmc::ptx

#endif // GEMMC_PTX_MODULE_H
