// Registers the pipe dialect, and parses, prints and checks its types and attributes.

#include "dialects/Pipe/Pipe.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace gemmc;
using namespace gemmc::pipe;
using tile::parseIndices; // NOLINT(misc-unused-using-decls): the generated parsers call it.
using tile::printIndices; // NOLINT(misc-unused-using-decls)

#include "dialects/Pipe/Dialect.cpp.inc"
#include "dialects/Pipe/Interfaces.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/Pipe/Attributes.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "dialects/Pipe/Types.cpp.inc"
#define GET_OP_CLASSES
#include "dialects/Pipe/Ops.cpp.inc"

namespace {
/// Prints layouts and buffers by short names.
struct Aliases : OpAsmDialectInterface {
  using OpAsmDialectInterface::OpAsmDialectInterface;

  AliasResult getAlias(Attribute attribute, raw_ostream &os) const override {
    return name(isa<LayoutAttr>(attribute), "layout", os);
  }
  AliasResult getAlias(Type type, raw_ostream &os) const override {
    return name(isa<BufferType>(type), "buffer", os);
  }
  static AliasResult name(bool matches, StringRef alias, raw_ostream &os) {
    if (!matches)
      return AliasResult::NoAlias;
    os << alias;
    return AliasResult::FinalAlias;
  }
};
} // namespace

void PipeDialect::initialize() {
  addAttributes<LayoutAttr, PlaceAttr>();
  addTypes<BufferType, RingType, SlotType, SortedType, StagingType, TensorMapType>();
  addOperations<
#define GET_OP_LIST
#include "dialects/Pipe/Ops.cpp.inc"
      >();
  addInterfaces<Aliases>();
}

RoleOp pipe::getRole(Operation *op) {
  auto role = dyn_cast<RoleOp>(op);
  return role ? role : op->getParentOfType<RoleOp>();
}

int64_t pipe::getConsumerWarps(Operation *op) {
  int64_t warps = 0;
  // Roles come last in a kernel, so a search from its end is short.
  for (Operation &top : llvm::reverse(tile::getKernel(op).front().without_terminator())) {
    auto role = dyn_cast<RoleOp>(top);
    if (!role)
      break;
    warps += role.isConsumer() ? role.getWarps() : 0;
  }
  return warps > 0 ? warps : tile::Schedule::of(op).getConsumerWarps();
}

int64_t pipe::getTileThreads(RoleOp role) {
  return role.isConsumer() ? getConsumerWarps(role) * kWarpThreads : int64_t(role.getThreads());
}

int64_t pipe::getRegisterCount(Type type) {
  LayoutAttr layout = getLayoutAttr(type);
  return layout ? layout.getLayout().getRegisterCount() : 0;
}

LayoutAttr pipe::getLayoutAttr(Type type) {
  if (auto mma = dyn_cast<tile::InFlightType>(type))
    type = mma.getTile();
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor ? dyn_cast_or_null<LayoutAttr>(tensor.getEncoding()) : nullptr;
}

Layout pipe::getLayout(Value value) { return getLayoutAttr(value.getType()).getLayout(); }

Type pipe::withLayout(Type type, const Layout &layout) {
  if (auto mma = dyn_cast<tile::InFlightType>(type))
    return tile::InFlightType::get(cast<RankedTensorType>(withLayout(mma.getTile(), layout)));
  return RankedTensorType::get(layout.getShape(), getElementTypeOrSelf(type),
                               LayoutAttr::get(type.getContext(), layout));
}

static ParseResult parseFactor(AsmParser &parser, Factor &factor) {
  SMLoc loc = parser.getCurrentLocation();
  StringRef owner;
  int64_t stride = 1;
  if (parser.parseKeyword(&owner) || parser.parseColon() || parser.parseInteger(factor.size) ||
      (succeeded(parser.parseOptionalSlash()) && parser.parseInteger(stride)))
    return failure();
  bool inRange = factor.size >= 1 && stride >= 1;
  if (owner == "reg" && inRange && stride == 1 && factor.size <= tile::kMaxTileElements)
    return success();
  if ((owner != "lane" && owner != "warp") || !inRange || factor.size > 32 || stride > 32 ||
      (owner == "lane" && kWarpThreads % (factor.size * stride) != 0))
    return parser.emitError(loc, "expected reg:N, or lane:N/S or warp:N/S within 32");
  factor.stride = owner == "lane" ? stride : stride * kWarpThreads;
  return success();
}

Attribute LayoutAttr::parse(AsmParser &parser, Type) {
  SMLoc loc = parser.getCurrentLocation();
  SmallVector<Factors> dims;
  Factors threads;
  int64_t elements = 1;
  auto parseDim = [&] {
    Factors &factors = dims.emplace_back();
    return parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, [&]() -> ParseResult {
      if (parseFactor(parser, factors.emplace_back()))
        return failure();
      if (!factors.back().isRegister() && factors.back().size > 1)
        threads.push_back(factors.back());
      elements *= factors.back().size;
      return elements > tile::kMaxTileElements ? parser.emitError(loc, "the layout is too large")
                                               : ParseResult(success());
    });
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::LessGreater, parseDim))
    return {};
  llvm::sort(threads, [](Factor a, Factor b) { return a.stride < b.stride; });
  for (size_t i = 1; i < threads.size(); ++i)
    if (threads[i].stride % (threads[i - 1].stride * threads[i - 1].size) != 0) {
      parser.emitError(loc, "two factors of the layout use the same lanes or warps");
      return {};
    }
  return get(parser.getContext(), Layout(dims));
}

void LayoutAttr::print(AsmPrinter &printer) const {
  Layout layout = getLayout();
  printer << '<';
  llvm::interleaveComma(llvm::seq(layout.getRank()), printer, [&](int64_t dim) {
    printer << '[';
    llvm::interleaveComma(layout.getFactors(dim), printer, [&](Factor factor) {
      StringRef owner = factor.isWarp() ? "warp" : "lane";
      printer << (factor.isRegister() ? "reg" : owner) << ':' << factor.size;
      int64_t stride = factor.isWarp() ? factor.stride / kWarpThreads : factor.stride;
      if (stride > 1)
        printer << '/' << stride;
    });
    printer << ']';
  });
  printer << '>';
}

Type BufferType::parse(AsmParser &parser) {
  SMLoc loc = parser.getCurrentLocation();
  SmallVector<int64_t> shape;
  Type element;
  int64_t minor = 0, swizzle = 0;
  if (parser.parseLess() || parser.parseDimensionList(shape, /*allowDynamic=*/false) ||
      parser.parseType(element) || parser.parseComma() || parser.parseKeyword("minor") ||
      parser.parseInteger(minor) ||
      (succeeded(parser.parseOptionalComma()) &&
       (parser.parseKeyword("swizzle") || parser.parseInteger(swizzle))) ||
      parser.parseGreater())
    return {};
  return parser.getChecked<BufferType>(loc, parser.getContext(), shape, element, minor, swizzle);
}

void BufferType::print(AsmPrinter &printer) const {
  printer << '<';
  printer.printDimensionList(getShape());
  printer << 'x' << getElementType() << ", minor " << getMinor();
  if (getSwizzle())
    printer << ", swizzle " << getSwizzle();
  printer << '>';
}

LogicalResult BufferType::verify(function_ref<InFlightDiagnostic()> emitError,
                                 ArrayRef<int64_t> shape, Type element, int64_t minor,
                                 int64_t swizzle) {
  int64_t elements = 1;
  for (int64_t size : shape) {
    if (size < 1 || size > tile::kMaxTileElements / elements)
      return emitError() << "a buffer holds 1 to " << tile::kMaxTileElements << " elements";
    elements *= size;
  }
  if (!element.isIntOrFloat() || minor < 0 || minor >= int64_t(shape.size()))
    return emitError() << "a buffer holds numbers, and `minor` is one of its dimensions";
  if (!llvm::is_contained({0, 32, 64, 128}, swizzle) ||
      (swizzle && shape[minor] * tile::getElementBytes(element) % swizzle != 0))
    return emitError() << "a swizzle is 32, 64 or 128 bytes, and divides a row";
  return success();
}

BufferType BufferType::swizzled(ArrayRef<int64_t> shape, Type element, int64_t minor) {
  int64_t rowBytes = shape[minor] * tile::getElementBytes(element);
  int64_t swizzle = std::min<int64_t>(rowBytes & -rowBytes, 128);
  // The pattern repeats every 8 rows, and each panel must start a repeat.
  bool wholeRepeats = computeProduct(shape) / shape[minor] % 8 == 0;
  return get(element.getContext(), shape, element, minor,
             swizzle >= 32 && wholeRepeats ? swizzle : 0);
}

int64_t BufferType::getRows() const { return computeProduct(getShape()) / getShape()[getMinor()]; }

int64_t BufferType::getRowBytes() const {
  return getShape()[getMinor()] * tile::getElementBytes(getElementType());
}
