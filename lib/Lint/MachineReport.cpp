// Finds the loops in a cubin's machine code and follows its MMAs through them.
#include "gemmc/Lint/MachineReport.h"

#include "Sass.h"
#include "Text.h"
#include "gemmc/Lint/CudaTools.h"
#include "gemmc/Ptx/Dominators.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <set>
#include <unistd.h>

namespace gemmc::lint {
namespace {

using ptx::kNone;
using Kind = LoopStep::Kind;

/// Half the promotion of a 64 x 128 tile.
constexpr unsigned kLongFfmaRun = 32;
/// 8 KB for a warpgroup, which is a 64 x 128 tile of FP8.
constexpr unsigned kLargeStagingPerThread = 64;
constexpr unsigned kFirstInterleavingToolkit = 129;

bool isGmma(const SassInstruction &instruction) {
  return instruction.getOpcode().ends_with("GMMA");
}

/// ptxas closes an empty group with an MMA into the zero register.
bool isRealMma(const SassInstruction &instruction) {
  return isGmma(instruction) && !instruction.operands.starts_with("RZ");
}

bool isWait(const SassInstruction &instruction) {
  return instruction.mnemonic.starts_with("WARPGROUP.DEPBAR");
}

unsigned getAccessBytes(const SassInstruction &instruction) {
  static constexpr std::pair<std::string_view, unsigned> widths[] = {
      {".128", 16}, {".64", 8}, {".U16", 2}, {".S16", 2}, {".U8", 1}, {".S8", 1}};
  for (auto [suffix, bytes] : widths)
    if (instruction.mnemonic.find(suffix) != std::string_view::npos)
      return bytes;
  return 4;
}

/// Bit n is set if the nth most recent group surely has an MMA in flight. Bit 0 is the open one.
uint32_t advance(uint32_t groups, const SassInstruction &instruction) {
  if (isRealMma(instruction) && !instruction.isGuarded)
    groups |= 1;
  if (isGmma(instruction) && instruction.operands.ends_with("gsb0"))
    return groups << 1;
  if (isWait(instruction))
    return groups & ((2U << std::min(instruction.getImmediate(), 30U)) - 1);
  return groups;
}

std::string formatAddress(uint64_t address) {
  std::array<char, 24> text{};
  std::snprintf(text.data(), text.size(), "0x%04llx", static_cast<unsigned long long>(address));
  return text.data();
}

class LoopAnalysis {
public:
  explicit LoopAnalysis(const SassFunction &function)
      : code(function.instructions), graph(function.getSkeleton()) {
    findLoops();
    findGroupsInFlight();
  }

  std::vector<LoopReport> summarize() const;

private:
  void findLoops();
  void findGroupsInFlight();
  LoopReport summarizeLoop(uint32_t header, const std::vector<uint32_t> &blocks) const;

  const std::vector<SassInstruction> &code;
  ptx::ControlFlowGraph graph;
  std::vector<uint32_t> innermostHeader;
  std::vector<unsigned> depth;
  std::vector<uint32_t> groupsAtEntry;
};

/// Natural loops, since ptxas moves the slow path of a spin to the end and branches back from it.
void LoopAnalysis::findLoops() {
  ptx::DominatorTree dominators(graph, ptx::DominatorTree::Root::Entry);
  innermostHeader.assign(graph.blocks.size(), kNone);
  depth.assign(graph.blocks.size(), 0);
  for (uint32_t header : graph.reversePostorder) {
    std::vector<uint32_t> pending;
    for (uint32_t latch : graph.blocks[header].predecessors)
      if (dominators.dominates(header, latch))
        pending.push_back(latch);
    while (!pending.empty()) {
      uint32_t block = pending.back();
      pending.pop_back();
      if (innermostHeader[block] == header)
        continue;
      innermostHeader[block] = header;
      ++depth[block];
      if (block != header)
        std::ranges::copy(graph.blocks[block].predecessors, std::back_inserter(pending));
    }
  }
}

void LoopAnalysis::findGroupsInFlight() {
  groupsAtEntry.assign(graph.blocks.size(), UINT32_MAX);
  groupsAtEntry[0] = 0;
  for (bool changed = true; changed;) {
    changed = false;
    for (uint32_t block : graph.reversePostorder) {
      uint32_t groups = groupsAtEntry[block];
      for (uint32_t i = graph.blocks[block].begin; i < graph.blocks[block].end; ++i)
        groups = advance(groups, code[i]);
      for (uint32_t successor : graph.blocks[block].successors) {
        changed |= (groupsAtEntry[successor] & ~groups) != 0;
        groupsAtEntry[successor] &= groups;
      }
    }
  }
}

LoopReport LoopAnalysis::summarizeLoop(uint32_t header, const std::vector<uint32_t> &blocks) const {
  LoopReport loop{.address = code[graph.blocks[header].begin].address, .depth = depth[header]};
  auto extend = [&](Kind kind, uint64_t address) {
    if (loop.steps.empty() || loop.steps.back().kind != kind)
      loop.steps.push_back({kind, 0, address});
    ++loop.steps.back().count;
  };
  unsigned loadedBytes = 0, storedBytes = 0;
  for (uint32_t block : blocks) {
    uint32_t groups = groupsAtEntry[block];
    for (uint32_t i = graph.blocks[block].begin; i < graph.blocks[block].end; ++i) {
      const SassInstruction &instruction = code[i];
      std::string_view opcode = instruction.getOpcode();
      ++loop.instructions;
      if (isRealMma(instruction)) {
        ++loop.mmas;
        extend(Kind::Mmas, instruction.address);
      } else if (isWait(instruction)) {
        ++loop.waits;
        loop.steps.push_back({Kind::Wait, instruction.getImmediate(), instruction.address});
      } else if (opcode == "FFMA") {
        ++loop.ffmas;
        loop.overlappedFfmas += groups != 0;
        extend(groups ? Kind::OverlappedFfmas : Kind::ExposedFfmas, instruction.address);
      } else if (opcode == "LDL" || opcode == "STL") {
        ++loop.localAccesses;
      } else if (opcode == "LDGSTS") {
        loop.stagedBytes += getAccessBytes(instruction);
      } else if (opcode == "LDG" || opcode == "STS") {
        (opcode == "LDG" ? loadedBytes : storedBytes) += getAccessBytes(instruction);
      }
      groups = advance(groups, instruction);
    }
  }
  loop.stagedBytes += std::min(loadedBytes, storedBytes);
  return loop;
}

std::vector<LoopReport> LoopAnalysis::summarize() const {
  std::map<uint32_t, std::vector<uint32_t>> bodies;
  for (uint32_t block : graph.reversePostorder)
    if (innermostHeader[block] != kNone)
      bodies[innermostHeader[block]].push_back(block);
  std::vector<LoopReport> loops;
  for (const auto &[header, blocks] : bodies)
    if (LoopReport loop = summarizeLoop(header, blocks);
        !loop.steps.empty() || loop.localAccesses || loop.stagedBytes)
      loops.push_back(std::move(loop));
  return loops;
}

void addLoopHints(const LoopReport &loop, std::vector<std::string> &hints) {
  std::string where = "the loop at " + formatAddress(loop.address);
  const LoopStep *longest = nullptr;
  for (const LoopStep &step : loop.steps)
    if (step.kind == Kind::ExposedFfmas && (!longest || step.count > longest->count))
      longest = &step;
  if (loop.mmas && longest && longest->count >= kLongFfmaRun)
    hints.push_back(concat(where, " runs ", longest->count, " FFMAs from ",
                           formatAddress(longest->address),
                           " with no MMA in flight; unless another warpgroup keeps the tensor "
                           "cores busy, start the next MMA on a second accumulator first"));
  if (loop.stagedBytes >= kLargeStagingPerThread)
    hints.push_back(concat(where, " stages ", loop.stagedBytes,
                           " bytes for each thread with plain loads; TMA could carry a tile whose "
                           "address and strides are multiples of 16 bytes"));
}

KernelReport summarizeKernel(const SassFunction &function, const std::string &oldVersion) {
  KernelReport kernel{.name = std::string(function.name),
                      .registers = function.registers,
                      .stackBytes = function.stackBytes,
                      .loops = LoopAnalysis(function).summarize()};
  std::set<unsigned> limits;
  for (const SassInstruction &instruction : function.instructions) {
    kernel.localStores += instruction.getOpcode() == "STL";
    kernel.localLoads += instruction.getOpcode() == "LDL";
    if (instruction.getOpcode() == "USETMAXREG")
      limits.insert(instruction.getImmediate());
  }
  kernel.registerLimits.assign(limits.begin(), limits.end());
  for (const LoopReport &loop : kernel.loops)
    addLoopHints(loop, kernel.hints);
  if (!oldVersion.empty() && std::ranges::any_of(function.instructions, isRealMma))
    kernel.hints.push_back("ptxas " + oldVersion +
                           " does not interleave FFMAs with MMAs; assemble with 12.9 or later");
  return kernel;
}

std::string renderLoop(const LoopReport &loop) {
  std::string text =
      concat("  loop at ", formatAddress(loop.address), ", depth ", loop.depth, ": ",
             countOf(loop.instructions, "instruction"), ", ", countOf(loop.mmas, "MMA"), ", ",
             countOf(loop.waits, "wait"), ", ", countOf(loop.ffmas, "FFMA"));
  if (loop.ffmas)
    text += concat(" (", loop.overlappedFfmas, " overlapped)");
  if (loop.localAccesses)
    text += concat(", ", loop.localAccesses, " to or from local memory");
  // One line for each wait, with what leads up to it.
  bool startsLine = true;
  for (const LoopStep &step : loop.steps) {
    text += startsLine ? "\n    " + formatAddress(step.address) + "  " : ", ";
    startsLine = step.kind == Kind::Wait;
    if (step.kind == Kind::Wait)
      text += concat("wait ", step.count);
    else if (step.kind == Kind::Mmas)
      text += countOf(step.count, "MMA");
    else
      text += countOf(step.count, "FFMA") +
              (step.kind == Kind::ExposedFfmas ? " exposed" : " overlapped");
  }
  return text + "\n";
}

/// nvdisasm reads only files.
std::optional<ToolResult> disassemble(std::string_view cubin, std::string &error) {
  const char *directory = std::getenv("TMPDIR");
  std::string path = concat(directory && *directory ? directory : "/tmp", "/gemmc-XXXXXX");
  int file = mkstemp(path.data());
  ssize_t written = 0;
  while (file >= 0 && !cubin.empty() && (written = write(file, cubin.data(), cubin.size())) > 0)
    cubin.remove_prefix(written);
  std::optional<ToolResult> result;
  if (file < 0 || !cubin.empty())
    error = concat("cannot write the temporary file ", path, ": ", std::strerror(errno));
  else
    result = runCudaTool("nvdisasm", {path}, error);
  if (file >= 0) {
    close(file);
    unlink(path.c_str());
  }
  return result;
}

} // namespace

bool looksLikeCubin(std::string_view bytes) { return bytes.starts_with("\177ELF"); }

std::optional<MachineReport> analyzeCubin(std::string_view cubin, std::string &error) {
  constexpr size_t machineOffset = 18;
  constexpr char cudaMachine = '\xBE';
  if (!looksLikeCubin(cubin) || cubin.size() <= machineOffset ||
      cubin[machineOffset] != cudaMachine) {
    error = "this is binary data, but not a cubin; cuobjdump extracts PTX and cubins from programs";
    return std::nullopt;
  }
  std::optional<ToolResult> result = disassemble(cubin, error);
  if (!result)
    return std::nullopt;
  if (result->exitStatus != 0) {
    error = "nvdisasm cannot read this cubin: " +
            result->standardError.substr(0, result->standardError.find('\n'));
    return std::nullopt;
  }
  SassListing listing = readSass(result->standardOutput);
  if (listing.functions.empty()) {
    error = "nvdisasm found no machine code in this cubin";
    return std::nullopt;
  }
  MachineReport report;
  if (listing.toolkitVersion)
    report.ptxasVersion = concat(listing.toolkitVersion / 10, ".", listing.toolkitVersion % 10);
  bool isOld = listing.toolkitVersion < kFirstInterleavingToolkit;
  for (const SassFunction &function : listing.functions)
    report.kernels.push_back(summarizeKernel(function, isOld ? report.ptxasVersion : ""));
  return report;
}

std::string renderText(const MachineReport &report) {
  std::string text;
  if (!report.ptxasVersion.empty())
    text = "assembled by ptxas " + report.ptxasVersion + "\n";
  for (const KernelReport &kernel : report.kernels) {
    text += concat("kernel ", kernel.name, ": ", countOf(kernel.registers, "register"));
    for (size_t i = 0; i < kernel.registerLimits.size(); ++i)
      text += concat(i ? ", " : " (setmaxnreg ", kernel.registerLimits[i],
                     i + 1 == kernel.registerLimits.size() ? ")" : "");
    if (kernel.localStores || kernel.localLoads)
      text += concat(", spills or local arrays: ", kernel.stackBytes, " bytes, ",
                     countOf(kernel.localStores, "store"), ", ", countOf(kernel.localLoads, "load"),
                     "\n");
    else
      text += ", no spills\n";
    for (const LoopReport &loop : kernel.loops)
      text += renderLoop(loop);
    for (const std::string &hint : kernel.hints)
      text += "  hint: " + hint + "\n";
  }
  return text;
}

std::optional<std::string> reportMachineCode(std::string_view cubin, std::string &error) {
  std::optional<MachineReport> report = analyzeCubin(cubin, error);
  return report ? std::optional(renderText(*report)) : std::nullopt;
}

} // namespace gemmc::lint
