// Reads and validates a launch plan. No other file knows that it is JSON.
#include "gemmc/Runtime/Failure.h"
#include "gemmc/Runtime/Plan.h"

#include <nlohmann/json.hpp>

#include <limits>

namespace gemmc::runtime {
namespace {

using Op = Expression::Op;
constexpr int64_t planVersion = 1;
constexpr int maxExpressionDepth = 200;

/// A JSON value that knows its path, so that every complaint can name it.
class Field {
public:
  Field(const nlohmann::json &json, std::string path) : json(json), path(std::move(path)) {}

  template <typename... Parts> [[noreturn]] void reject(const Parts &...parts) const {
    fail(GEMMC_ERROR_KERNEL, "bad launch plan: ", path, " ", parts...);
  }

  bool has(const char *key) const { return json.contains(key); }
  bool isList() const { return json.is_array(); }

  Field operator[](const char *key) const {
    if (!has(key))
      reject("has no \"", key, "\"");
    return {json[key], concat(path, ".", key)};
  }

  std::vector<Field> list(size_t least = 0,
                          size_t most = std::numeric_limits<size_t>::max()) const {
    if (!isList())
      reject("must be a list");
    if (json.size() < least || json.size() > most)
      reject("must have ", json.size() < least ? "at least " : "at most ",
             json.size() < least ? least : most, " elements");
    std::vector<Field> elements;
    elements.reserve(json.size());
    for (const nlohmann::json &element : json)
      elements.emplace_back(element, concat(path, "[", elements.size(), "]"));
    return elements;
  }

  const std::string &string() const {
    if (!json.is_string())
      reject("must be a string");
    return json.get_ref<const std::string &>();
  }

  int64_t integer() const {
    if (!json.is_number_integer() || (json.is_number_unsigned() && json.get<int64_t>() < 0))
      reject("must be a 64-bit integer");
    return json.get<int64_t>();
  }

  uint32_t between(int64_t least, int64_t most) const {
    if (integer() < least || integer() > most)
      reject("must be from ", least, " to ", most);
    return static_cast<uint32_t>(integer());
  }

  uint32_t oneOf(std::initializer_list<uint32_t> values) const {
    for (uint32_t value : values)
      if (value == integer())
        return value;
    reject("cannot be ", integer());
  }

  template <typename T> T choose(std::initializer_list<std::pair<const char *, T>> choices) const {
    for (const auto &[name, value] : choices)
      if (string() == name)
        return value;
    reject("cannot be \"", string(), "\"");
  }

  /// False if absent.
  bool flag(const char *key) const {
    if (!has(key))
      return false;
    if (!json[key].is_boolean())
      (*this)[key].reject("must be true or false");
    return json[key].get<bool>();
  }

private:
  const nlohmann::json &json;
  std::string path;
};

class Reader {
public:
  Plan read(const Field &root) {
    if (root["format"].string() != "gemmc-plan")
      root["format"].reject("must be \"gemmc-plan\"");
    if (root["version"].integer() != planVersion)
      root["version"].reject("is ", root["version"].integer(), ", but this runtime reads version ",
                             planVersion);
    if (root["architecture"].string() != "sm_90a")
      root["architecture"].reject("must be \"sm_90a\"");
    plan.name = root["name"].string();
    for (const Field &field : root["arguments"].list())
      plan.arguments.push_back(readArgument(field));
    for (const Field &field : root["guards"].list())
      plan.guards.push_back(readGuard(field));
    for (const Field &field : root["workspaces"].list(0, maxWorkspaces))
      plan.workspaces.push_back(
          {readExpression(field["bytes"], Place::Call), field.flag("zeroed")});
    for (const Field &field : root["launches"].list(0, maxLaunches))
      plan.launches.push_back(readLaunch(field));
    return std::move(plan);
  }

private:
  /// Where an expression stands decides which leaves have values by then.
  enum class Place : uint8_t { Call, Grid, Parameter };

  ArgumentSpec readArgument(const Field &field) const {
    ArgumentSpec spec{field["name"].string(), field["dtype"].string()};
    for (const ArgumentSpec &earlier : plan.arguments)
      if (earlier.name == spec.name)
        field["name"].reject("repeats \"", spec.name, "\"");
    spec.isTensor = field["kind"].choose<bool>({{"tensor", true}, {"scalar", false}});
    if (!spec.isTensor) {
      spec.elementBytes = field["dtype"].choose<uint32_t>({{"i32", 4}, {"f32", 4}});
      return spec;
    }
    spec.elementBytes = field["dtype"].choose<uint32_t>({{"e4m3", 1},
                                                         {"e5m2", 1},
                                                         {"e8m0", 1},
                                                         {"i8", 1},
                                                         {"u8", 1},
                                                         {"bf16", 2},
                                                         {"f16", 2},
                                                         {"f32", 4},
                                                         {"i32", 4},
                                                         {"i64", 8}});
    spec.rank = static_cast<int32_t>(field["rank"].between(0, maxRank));
    spec.written = field["access"].choose<bool>(
        {{"none", false}, {"read", false}, {"write", true}, {"readwrite", true}});
    spec.accessed = field["access"].string() != "none";
    spec.constant = field.flag("constant");
    if (field.has("launches")) {
      std::vector<Field> ends = field["launches"].list(2, 2);
      spec.firstLaunch = ends[0].between(0, maxLaunches - 1);
      spec.lastLaunch = ends[1].between(spec.firstLaunch, maxLaunches - 1);
    }
    return spec;
  }

  uint32_t findArgument(const Field &name) const {
    for (uint32_t index = 0; index < plan.arguments.size(); ++index)
      if (plan.arguments[index].name == name.string())
        return index;
    name.reject("names the unknown argument \"", name.string(), "\"");
  }

  uint32_t findTensor(const Field &name) const {
    uint32_t index = findArgument(name);
    if (!plan.arguments[index].isTensor)
      name.reject("must name a tensor");
    return index;
  }

  uint32_t findScalar(const Field &name, const char *dtype) const {
    uint32_t index = findArgument(name);
    if (plan.arguments[index].isTensor || plan.arguments[index].dtype != dtype)
      name.reject("must name an ", dtype, " scalar");
    return index;
  }

  Expression readExpression(const Field &field, Place place, int depth = 0) const {
    if (!field.isList())
      return {.value = field.integer()};
    if (depth > maxExpressionDepth)
      fail(GEMMC_ERROR_KERNEL, "bad launch plan: an expression is nested more than ",
           maxExpressionDepth, " deep");
    std::vector<Field> terms = field.list(1);
    auto [op, arity] =
        terms[0].choose<std::pair<Op, size_t>>({{"size", {Op::Size, 2}},
                                                {"stride", {Op::Stride, 2}},
                                                {"address", {Op::Address, 1}},
                                                {"scalar", {Op::Scalar, 1}},
                                                {"workspace", {Op::Workspace, 1}},
                                                {"resident_clusters", {Op::ResidentClusters, 0}},
                                                {"+", {Op::Add, 2}},
                                                {"-", {Op::Subtract, 2}},
                                                {"*", {Op::Multiply, 2}},
                                                {"/", {Op::Divide, 2}},
                                                {"%", {Op::Remainder, 2}},
                                                {"cdiv", {Op::CeilDivide, 2}},
                                                {"floordiv", {Op::FloorDivide, 2}},
                                                {"min", {Op::Min, 2}},
                                                {"max", {Op::Max, 2}},
                                                {"==", {Op::Equal, 2}},
                                                {"!=", {Op::NotEqual, 2}},
                                                {"<", {Op::Less, 2}},
                                                {"<=", {Op::LessEqual, 2}},
                                                {"and", {Op::And, 2}},
                                                {"or", {Op::Or, 2}},
                                                {"select", {Op::Select, 3}}});
    if (terms.size() != arity + 1)
      field.reject("must give \"", terms[0].string(), "\" ", arity, " operands");

    Expression node{op};
    switch (op) {
    case Op::Size:
    case Op::Stride:
      node.index = findTensor(terms[1]);
      node.value = terms[2].between(0, plan.arguments[node.index].rank - 1);
      break;
    case Op::Address:
      node.index = findTensor(terms[1]);
      break;
    case Op::Scalar:
      node.index = findScalar(terms[1], "i32");
      break;
    case Op::Workspace:
      if (place != Place::Parameter)
        field.reject("uses a workspace outside a parameter");
      node.index = terms[1].between(0, std::ssize(plan.workspaces) - 1);
      break;
    case Op::ResidentClusters:
      if (place == Place::Call)
        field.reject("uses resident_clusters outside a launch");
      break;
    default:
      for (size_t i = 1; i < terms.size(); ++i)
        node.operands.push_back(readExpression(terms[i], place, depth + 1));
    }
    return node;
  }

  Guard readGuard(const Field &field) const {
    Guard guard{std::nullopt, readExpression(field["check"], Place::Call),
                field["message"].string()};
    if (field.has("argument"))
      guard.argument = findArgument(field["argument"]);
    return guard;
  }

  TensorMapRecipe readTensorMap(const Field &field) const {
    TensorMapRecipe recipe;
    recipe.elementBytes = field["element_bytes"].oneOf({1, 2, 4, 8});
    recipe.addsF32 = field.flag("adds_f32");
    if (recipe.addsF32 && recipe.elementBytes != 4)
      field.reject("adds f32, so its \"element_bytes\" must be 4");
    recipe.swizzle = field["swizzle"].oneOf({0, 32, 64, 128});
    recipe.l2Promotion = field["l2_promotion"].oneOf({0, 64, 128, 256});
    for (const Field &size : field["sizes"].list(1, maxTensorMapRank))
      recipe.sizes.push_back(readExpression(size, Place::Parameter));
    size_t rank = recipe.sizes.size();
    for (const Field &stride : field["strides"].list(rank - 1, rank - 1))
      recipe.strides.push_back(readExpression(stride, Place::Parameter));
    for (const Field &extent : field["box"].list(rank, rank))
      recipe.box.push_back(extent.between(1, 256));
    return recipe;
  }

  Parameter readParameter(const Field &field) {
    using Kind = Parameter::Kind;
    Parameter parameter;
    std::tie(parameter.kind, parameter.bytes) = field["kind"].choose<std::pair<Kind, uint32_t>>(
        {{"i32", {Kind::I32, 4}},
         {"i64", {Kind::I64, 8}},
         {"pointer", {Kind::I64, 8}},
         {"f32", {Kind::F32, 4}},
         {"tensor_map", {Kind::TensorMap, tensorMapBytes}}});
    if (parameter.kind == Kind::F32) {
      parameter.argument = findScalar(field["argument"], "f32");
    } else if (parameter.kind == Kind::TensorMap) {
      parameter.value = readExpression(field["address"], Place::Parameter);
      parameter.tensorMap = readTensorMap(field);
    } else {
      parameter.value = readExpression(field["value"], Place::Parameter);
    }
    // Each kind is aligned to its size.
    parameter.offset = (parameterBytes + parameter.bytes - 1) / parameter.bytes * parameter.bytes;
    parameterBytes = parameter.offset + parameter.bytes;
    if (parameterBytes > maxParameterBytes)
      field.reject("takes the plan past ", maxParameterBytes, " bytes of parameters");
    return parameter;
  }

  LaunchSpec readLaunch(const Field &field) {
    LaunchSpec spec{field["entry"].string()};
    spec.threads = field["threads"].between(1, 1024);
    spec.cluster = field["cluster"].between(1, 16);
    if (field.has("ctas_per_sm"))
      spec.ctasPerSm = field["ctas_per_sm"].between(1, 32);
    spec.sharedMemory = field["shared_memory"].between(0, std::numeric_limits<int32_t>::max());
    spec.dependentLaunch = field.flag("dependent_launch");
    spec.grid = readExpression(field["grid"], Place::Grid);
    spec.persistent = spec.grid.uses(Op::ResidentClusters);
    for (const Field &parameter : field["parameters"].list(0, maxParameters))
      spec.parameters.push_back(readParameter(parameter));
    return spec;
  }

  Plan plan;
  uint32_t parameterBytes = 0;
};

} // namespace

Plan readPlan(std::string_view json) {
  try {
    return Reader().read(Field(nlohmann::json::parse(json), "plan"));
  } catch (const nlohmann::json::exception &error) {
    fail(GEMMC_ERROR_KERNEL, "bad launch plan: ", error.what());
  }
}

} // namespace gemmc::runtime
