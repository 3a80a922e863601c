// Registers the tile dialect, and reads and checks the attributes of kernel arguments.

#include "dialects/Tile/Tile.h"

#include "gemmc/Target/Measurements.h"
#include "gemmc/Target/Target.h"

#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

#include <numeric>

using namespace gemmc;
using namespace gemmc::tile;

static FailureOr<std::optional<bool>> parseSwitch(AsmParser &parser) {
  BoolAttr value;
  if (parser.parseAttribute(value))
    return failure();
  return std::optional<bool>(value.getValue());
}

#include "dialects/Tile/Dialect.cpp.inc"
#include "dialects/Tile/Enums.cpp.inc"
#include "dialects/Tile/Interfaces.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/Tile/Attributes.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "dialects/Tile/Types.cpp.inc"
#define GET_OP_CLASSES
#include "dialects/Tile/Ops.cpp.inc"

void TileDialect::initialize() {
  addAttributes<FallbackAttr, ScheduleAttr, TargetAttr>();
  addTypes<InFlightType>();
  addOperations<
#define GET_OP_LIST
#include "dialects/Tile/Ops.cpp.inc"
      >();
}

Operation *TileDialect::materializeConstant(OpBuilder &builder, Attribute value, Type type,
                                            Location loc) {
  return arith::ConstantOp::materialize(builder, value, type, loc);
}

LogicalResult TileDialect::verifyOperationAttribute(Operation *op, NamedAttribute attribute) {
  StringRef name = attribute.getName();
  Attribute value = attribute.getValue();
  auto expect = [&](bool holds, StringRef type) -> LogicalResult {
    if (holds)
      return success();
    return op->emitError("'") << name << "' must be a " << type << " on a function";
  };
  bool isKernel = isa<func::FuncOp>(op);
  if (name == kScheduleAttr || name == kChosenAttr)
    return expect((isKernel || op->hasTrait<HasSchedule>()) && isa<ScheduleAttr>(value),
                  "#tile.schedule");
  if (name == kTargetAttr)
    return expect(isKernel && isa<TargetAttr>(value), "#tile.target");
  if (name == kFallbackAttr)
    return expect(isKernel && isa<FallbackAttr>(value), "#tile.fallback");
  if (name == kWhileAttr && op->getName().getStringRef() == "scf.for") {
    if (op->getNumResults() == 0 || !op->getResult(0).getType().isInteger(1))
      return op->emitError("a 'tile.while' loop carries an i1 first");
    return success();
  }
  return op->emitError("unknown attribute ") << attribute.getName();
}

LogicalResult TargetAttr::verify(function_ref<InFlightDiagnostic()> emitError, StringAttr name,
                                 std::optional<int64_t> maxSharedMemory, StringAttr measurements) {
  if (!Target::find(name))
    return emitError() << "unknown target '" << name.getValue() << "'; the targets are "
                       << Target::listNames();
  if (maxSharedMemory.value_or(0) < 0)
    return emitError() << "`max_shared_memory` cannot be negative";
  if (measurements)
    if (llvm::Error error = Measurements::parse(measurements).takeError())
      return emitError() << "cannot use the target's measurements: " << toString(std::move(error));
  return success();
}

LogicalResult TileDialect::verifyRegionArgAttribute(Operation *op, unsigned, unsigned index,
                                                    NamedAttribute attribute) {
  auto refuse = [&](StringRef why) {
    return op->emitError() << attribute.getName() << " of argument " << index << " " << why;
  };
  Attribute value = attribute.getValue();
  if (attribute.getName() == kNameAttr) {
    auto name = dyn_cast<StringAttr>(value);
    return name && !name.empty() ? success() : refuse("must be a string that is not empty");
  }
  if (attribute.getName() == kAlignAttr) {
    auto bytes = dyn_cast<IntegerAttr>(value);
    bool valid = bytes && bytes.getValue().isPowerOf2() && bytes.getValue().ule(1024);
    return valid ? success() : refuse("must be a power of two up to 1024");
  }
  if (attribute.getName() == kConstantAttr || attribute.getName() == kUnsignedAttr)
    return isa<UnitAttr>(value) ? success() : refuse("takes no value");
  return refuse("is unknown");
}

func::FuncOp tile::getKernel(Operation *op) {
  auto kernel = dyn_cast<func::FuncOp>(op);
  return kernel ? kernel : op->getParentOfType<func::FuncOp>();
}

TargetAttr tile::getTargetAttr(Operation *op) {
  if (auto target = getKernel(op)->getAttrOfType<TargetAttr>(kTargetAttr))
    return target;
  MLIRContext *context = op->getContext();
  return TargetAttr::get(context, StringAttr::get(context, Target::all().front().name),
                         std::nullopt, nullptr);
}

bool tile::fallsBack(Operation *op, Fallback fallback) {
  auto taken = getKernel(op)->getAttrOfType<FallbackAttr>(kFallbackAttr);
  return taken && bitEnumContainsAll(taken.getValue(), fallback);
}

int64_t tile::getElementBytes(Type type) {
  return llvm::divideCeil(getElementTypeOrSelf(type).getIntOrFloatBitWidth(), 8);
}

ArrayRef<int64_t> tile::getShape(Type type) {
  if (auto mma = dyn_cast<InFlightType>(type))
    return mma.getTile().getShape();
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor ? tensor.getShape() : ArrayRef<int64_t>();
}

Attribute Argument::getAttr(StringRef name) const {
  return cast<func::FuncOp>(argument.getOwner()->getParentOp())
      .getArgAttr(argument.getArgNumber(), name);
}

std::string Argument::getName() const {
  if (auto name = dyn_cast_or_null<StringAttr>(getAttr(kNameAttr)))
    return name.str();
  return "arg" + std::to_string(argument.getArgNumber());
}

bool Argument::isConstant() const { return getAttr(kConstantAttr) != nullptr; }

bool Argument::isUnsigned() const { return getAttr(kUnsignedAttr) != nullptr; }

int64_t Argument::getElementBytes() const { return tile::getElementBytes(getType()); }

SmallVector<int64_t> Argument::getStrides() const { return getType().getStridesAndOffset().first; }

int64_t Argument::getAlignment() const {
  auto bytes = dyn_cast_or_null<IntegerAttr>(getAttr(kAlignAttr));
  return std::max<int64_t>(bytes ? bytes.getValue().getZExtValue() : 16, getElementBytes());
}

int64_t Argument::getRowAlignment(int64_t dim) const {
  int64_t alignment = getAlignment();
  for (auto [other, stride] : llvm::enumerate(getStrides()))
    if (int64_t(other) != dim && ShapedType::isStatic(stride) && getType().getDimSize(other) != 1)
      alignment = std::gcd(alignment, stride * getElementBytes());
  return alignment;
}

std::optional<int64_t> Argument::getContiguousDim() const {
  std::optional<int64_t> found;
  for (auto [dim, stride] : llvm::enumerate(getStrides()))
    if (stride == 1 && (!found || getType().getDimSize(dim) != 1))
      found = dim;
  return found;
}
