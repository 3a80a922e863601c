// Gives the same bytes as gemmc.export does for one kernel, from the same template.

#include "Export.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

using namespace gemmc;
namespace json = llvm::json;

namespace {
constexpr int version = 1;
constexpr size_t longestName = 200, bytesPerLine = 64;
constexpr llvm::StringLiteral headerTemplate =
#include "Header.inc"
    ;

bool isWordCharacter(char c) { return llvm::isAlnum(c) || c == '_'; }

/// The runtime's identifiers begin with `gemmc_`, and NAME.h must not hide a header that it needs.
bool isReserved(StringRef name) {
  return name.split('_').first.equals_insensitive("gemmc") ||
         llvm::is_contained({"features", "stddef", "stdint"}, name);
}

/// The nearest name to the kernel's that can begin identifiers and files' names.
std::string getName(StringRef text) {
  std::string words;
  for (auto [i, c] : llvm::enumerate(text))
    if (isWordCharacter(c) || i == 0 || isWordCharacter(text[i - 1]))
      words += isWordCharacter(c) ? c : '_';
  StringRef core = StringRef(words).trim('_');
  bool isUsable = !core.empty() && llvm::isAlpha(core[0]) && !isReserved(core);
  std::string name = (isUsable ? "" : "kernel_") + core.str();
  return StringRef(name).take_front(longestName).rtrim('_').str();
}

/// Three octal digits end an escape whatever follows. A question mark could begin a trigraph.
void printLiteral(raw_ostream &out, StringRef bytes) {
  for (size_t at = 0; at < bytes.size(); at += bytesPerLine) {
    out << (at ? "\n  \"" : "  \"");
    for (char c : bytes.substr(at, bytesPerLine)) {
      if (llvm::isPrint(c) && !StringRef("\"\\?").contains(c))
        out << c;
      else
        out << llvm::format("\\%03o", static_cast<unsigned char>(c));
    }
    out << '"';
  }
  out << ",\n";
}

std::string getPlaces(StringRef name, const json::Array &arguments) {
  std::string places;
  for (auto [position, value] : llvm::enumerate(arguments)) {
    const json::Object &argument = *value.getAsObject();
    StringRef text = argument.getString("name").value_or("");
    bool isUsable = !text.empty() && !llvm::isDigit(text[0]) && llvm::all_of(text, isWordCharacter);
    std::optional<int64_t> rank = argument.getInteger("rank");
    places += llvm::formatv(
        "  {0}_ARGUMENT_{1}, /* {2}{3} */\n", name, isUsable ? text.str() : llvm::utostr(position),
        argument.getString("dtype").value_or(""), rank ? ", rank " + llvm::itostr(*rank) : "");
  }
  return places;
}

/// Replaces each `$field` and `${field}` of the template.
std::string fill(const llvm::StringMap<std::string> &fields) {
  std::string text;
  for (StringRef rest = headerTemplate; !rest.empty();) {
    auto [before, after] = rest.split('$');
    bool isBraced = after.consume_front("{");
    StringRef field = after.take_while(isWordCharacter);
    text += before.str() + fields.lookup(field);
    rest = after.drop_front(field.size() + isBraced);
  }
  return text;
}

std::string getIndex(const std::string &name) {
  std::string text;
  llvm::raw_string_ostream out(text);
  json::OStream index(out, /*IndentSize=*/1);
  index.object([&] {
    index.attribute("format", "gemmc-export");
    index.attribute("version", version);
    index.attributeArray("kernels", [&] {
      index.object([&] {
        index.attribute("plan", name + ".0.plan.json");
        index.attribute("ptx", name + ".0.ptx");
        index.attribute("cubin", name + ".0.cubin");
      });
    });
    index.attributeArray("choices", [&] {
      index.object([&] {
        index.attribute("max_rows", nullptr);
        index.attribute("kernel", 0);
      });
    });
  });
  return text + "\n";
}
} // namespace

std::vector<ExportFile> gemmc::getExportFiles(const Compiled &compiled) {
  json::Value parsed = llvm::cantFail(json::parse(compiled.plan));
  const json::Object &plan = *parsed.getAsObject();
  std::string name = getName(plan.getString("name").value_or("")), code;
  llvm::raw_string_ostream out(code);
  out << " {\n";
  for (StringRef part : {compiled.plan, compiled.text, compiled.cubin})
    printLiteral(out, part);
  out << "  " << compiled.cubin.size() << "},\n";
  std::string header = fill({{"name", name},
                             {"version", llvm::itostr(version)},
                             {"count", "1"},
                             {"places", getPlaces(name, *plan.getArray("arguments"))},
                             {"code", code}});
  return {{name + ".0.plan.json", compiled.plan},
          {name + ".0.ptx", compiled.text},
          {name + ".0.cubin", compiled.cubin},
          {name + ".json", getIndex(name)},
          {name + ".h", header}};
}
