// gemm-lint: explains why ptxas serializes the wgmmas of any PTX, and reports on cubins.
#include "Json.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <getopt.h>
#include <memory>

using namespace gemmc;
using namespace gemmc::lint;

namespace {

enum ExitStatus : uint8_t { Clean, HasFindings, Failed };

constexpr const char *kUsage = R"(usage: gemm-lint [--json] FILE...
       gemm-lint --explain CODE

For PTX, finds the lines that make ptxas serialize wgmmas or that race with them.
For a cubin, reports registers, spills and each loop's schedule (needs nvdisasm).
A FILE of - is standard input.

  --json          print one JSON document
  --explain CODE  explain a code such as C7515
  --version       print the version
  -h, --help      print this text

Exits with 0 if all is clean, 1 on any finding, and 2 if an input is unreadable.
)";

/// Stops just past the size limit, so that an endless input is refused too.
std::optional<std::string> readFile(const std::string &path, std::string &error) {
  std::unique_ptr<FILE, int (*)(FILE *)> opened(
      path == "-" ? nullptr : std::fopen(path.c_str(), "rb"), std::fclose);
  FILE *file = path == "-" ? stdin : opened.get();
  std::string bytes;
  std::array<char, 1 << 16> buffer{};
  while (file && !std::feof(file) && !std::ferror(file) && bytes.size() <= ptx::kMaxInputBytes)
    bytes.append(buffer.data(), std::fread(buffer.data(), 1, buffer.size(), file));
  if (file && !std::ferror(file))
    return bytes;
  error = std::string("cannot read this file: ") + std::strerror(errno);
  return std::nullopt;
}

FileResult examine(const std::string &path) {
  FileResult result{.path = path == "-" ? "<stdin>" : path};
  ptx::ReadError error;
  if (std::optional<std::string> bytes = readFile(path, error.message)) {
    if (looksLikeCubin(*bytes) && bytes->size() <= ptx::kMaxInputBytes)
      result.report = analyzeCubin(*bytes, error.message);
    else if (std::optional<ptx::Module> module = ptx::readModule(*bytes, error))
      result.findings = lintModule(*module, error.message).value_or(std::vector<Finding>());
  }
  if (!error.message.empty())
    result.error = std::move(error);
  return result;
}

void print(const std::string &text) { std::fwrite(text.data(), 1, text.size(), stdout); }

void printText(const FileResult &result) {
  if (result.error) {
    std::string line = result.error->line ? ":" + std::to_string(result.error->line) : "";
    std::fflush(stdout);
    std::fprintf(stderr, "%s%s: error: %s\n", result.path.c_str(), line.c_str(),
                 result.error->message.c_str());
  }
  for (const Finding &finding : result.findings)
    print(renderText(finding, result.path));
  if (result.report)
    print(result.path + ":\n" + renderText(*result.report));
}

ExitStatus explain(const char *code) {
  if (std::optional<std::string> text = explainCode(code)) {
    print(*text);
    return Clean;
  }
  std::string known;
  for (std::string_view other : getCodes())
    known.append(" ").append(other);
  std::fprintf(stderr, "gemm-lint: error: there is no code `%s`; the codes are%s\n", code,
               known.c_str());
  return Failed;
}

ExitStatus run(int argc, char **argv) {
  static constexpr option options[] = {{"json", no_argument, nullptr, 'j'},
                                       {"explain", required_argument, nullptr, 'e'},
                                       {"version", no_argument, nullptr, 'v'},
                                       {"help", no_argument, nullptr, 'h'},
                                       {}};
  bool wantsJson = false;
  for (int flag = 0; (flag = getopt_long(argc, argv, "h", options, nullptr)) != -1;) {
    if (flag == 'e')
      return explain(optarg);
    if (flag == 'h' || flag == 'v') {
      print(flag == 'h' ? kUsage : "gemm-lint " GEMMC_VERSION "\n");
      return Clean;
    }
    if (flag != 'j') {
      std::fputs(kUsage, stderr);
      return Failed;
    }
    wantsJson = true;
  }
  if (optind == argc) {
    std::fprintf(stderr, "gemm-lint: error: no input files\n%s", kUsage);
    return Failed;
  }

  ExitStatus status = Clean;
  std::vector<FileResult> results;
  for (int i = optind; i < argc; ++i) {
    const FileResult &result = results.emplace_back(examine(argv[i]));
    status = std::max(status, result.error              ? Failed
                              : result.findings.empty() ? Clean
                                                        : HasFindings);
    if (!wantsJson)
      printText(result);
  }
  if (wantsJson)
    print(renderJson(results));
  return status;
}

} // namespace

int main(int argc, char **argv) {
  ExitStatus status = run(argc, argv);
  if (std::fflush(stdout) == 0 && !std::ferror(stdout))
    return status;
  std::fprintf(stderr, "gemm-lint: error: cannot write the output: %s\n", std::strerror(errno));
  return Failed;
}
