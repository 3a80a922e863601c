// The text of `gemm-lint --explain`. The rules were measured with ptxas 13.0 for sm_90a at -O3.
#include "Text.h"
#include "gemmc/Lint/Lint.h"

#include <algorithm>
#include <cctype>

namespace gemmc::lint {
namespace {

struct Explanation {
  std::string_view code, title, cause, fix;
  bool serializes = false;
};

constexpr std::string_view kSerialization =
    "Serialized means that every wgmma of the kernel is awaited before the next one starts. One "
    "fault is enough; ptxas names no line and still exits with 0. At -O0 and with -G (ptxas -g) "
    "it serializes every kernel, correct ones too, so a message from such a build says nothing "
    "about the code.";

constexpr Explanation kExplanations[] = {
    {"C7504", "setmaxnreg is dropped in a relocatable build",
     "With -rdc=true (ptxas -c), ptxas cannot see all the code that shares the registers. The PTX "
     "does not show this option, so gemm-lint cannot report it.",
     "Compile the kernel as a whole program."},
    {"C7505", "setmaxnreg is dropped in a debug build",
     "The kernel was compiled with -G (ptxas -g).", "Use -lineinfo."},
    {"C7506", "setmaxnreg is dropped beside a call to unknown code",
     "The kernel makes an indirect call, whose need for registers is unknown.",
     "Call the function directly."},
    {"C7507", "setmaxnreg is dropped because its count is too low",
     "An MMA after it needs its accumulator, its A registers and 26 more.", "Raise the count."},
    {"C7508", "setmaxnreg is dropped because the count at launch is unknown",
     ".maxntid or .reqntid alone does not fix how many registers a thread starts with, unless one "
     "MMA needs so many that two CTAs cannot share an SM.",
     "Add .minnctapersm or .maxnreg. In CUDA, write __launch_bounds__(threads, 1)."},
    {"C7509", "wgmmas are serialized because of recursion or separate compilation",
     "The kernel reaches a recursive function. With -rdc=true any call does it, even to the helper "
     "behind div.rn.f32 or div.u64.",
     "Remove the recursion, and compile the kernel as a whole program.", true},
    {"C7510", "wgmmas are serialized because of a call",
     "The kernel can reach printf, assert or an indirect call, anywhere and in any warp, or it "
     "calls a function that holds an MMA.",
     "Inline the function. Use trap in place of assert.", true},
    {"C7511", "wgmmas are serialized for a reported lack of registers",
     "The accumulators in flight reach the register limit. The same message appears when a "
     "register "
     "has different places in two accumulators, even across a wait, and when part of a running "
     "MMA's result with scale-d 0 is overwritten.",
     "Use smaller tiles or setmaxnreg.inc. Keep each register in one place, or mov it to a fresh "
     "one after a wait.",
     true},
    {"C7512", "wgmmas are serialized because too few registers are left over",
     "The operands in flight fit, but not with the 26 registers that ptxas needs beside them.",
     "Raise the limit to the accumulators and A registers in flight plus 26.", true},
    {"C7513", "wgmmas are serialized because an A operand is written in flight",
     "Registers that a loop carries to an MMA as A are written between that MMA and its wait.",
     "Write them after the wait, or alternate two sets of registers.", true},
    {"C7514", "wgmmas are serialized because an accumulator is read in flight",
     "The accumulator is read between the fence and the last MMA, or behind a wait that leaves its "
     "group in flight, or with its wait missing in a function that has an earlier one. ptxas also "
     "rejects legal code that retires a group from the previous trip "
     "of a loop with wait_group 1 or higher.",
     "Read before the fence or after a wait that retires the group. Retire a group that crosses a "
     "back edge with wait_group 0.",
     true},
    {"C7515", "wgmmas are serialized because an accumulator is written in flight",
     "The accumulator is overwritten between its MMA and the wait. ptxas also rejects legal code "
     "that sets it on a path, such as the bypass of an empty loop, which joins the MMA's path "
     "ahead of the wait.",
     "Write it after the wait. Wait before the paths join.", true},
    {"C7516", "wgmmas are serialized because a stage is ill formed",
     "No PTX is known to cause this message.",
     "Keep the fence, its MMAs and the commit in one basic block.", true},
    {"C7517", "ptxas injects a wait",
     "A read, an update or the end of the kernel meets a group that no wait covers. The injected "
     "wait is for all groups, so in a loop it ends all overlap.",
     "Add wgmma.wait_group where it belongs."},
    {"C7518", "wgmmas are serialized because a wait is missing in divergent code",
     "ptxas would inject a wait (C7517), but control flow there depends on the thread's index.",
     "Add wgmma.wait_group.", true},
    {"C7519", "ptxas injects a fence",
     "An MMA has no fence, its registers are written after the fence, or a loop, a branch, a call "
     "or a memory barrier lies between the fence and the commit.",
     "Write the operands first, then keep the fence, its MMAs and the commit in one basic block."},
    {"C7520", "wgmmas are serialized because a fence is missing in divergent code",
     "ptxas would inject a fence (C7519), but control flow there depends on the thread's index. "
     "Even tid / 128 counts, unless it went through a shfl.",
     "Add wgmma.fence.", true},
    {"C7602", "an MMA does not fit in the registers",
     "Its accumulator, its A registers and 26 more exceed what a thread has at launch. "
     "setmaxnreg does not help, and ptxas fails.",
     "Use a narrower MMA, fewer threads or a higher .maxnreg."},
    {"race", "registers are touched while an MMA uses them, and ptxas says nothing",
     "The machine code keeps the access, so the result depends on timing.",
     "Touch an accumulator or an A operand only after the wait that retires its last MMA."},
    {"undefined", "the PTX ISA leaves this undefined, and ptxas says nothing",
     "A commit or a fence is missing, or a register is set after the fence or copied before the "
     "wait. Today's ptxas usually repairs or optimizes away the fault; another need not.",
     "Keep the order: write the operands, fence, MMAs, commit, wait, read."},
    {"repeated", "two identical MMAs may become one",
     "At -O1 and above, ptxas can merge adjacent accumulating MMAs that have the same registers "
     "and "
     "descriptors, which loses a product.",
     "Give consecutive MMAs different descriptors."},
    {"partial-warpgroup", "only part of a warpgroup runs an MMA",
     "All 128 threads of a warpgroup must run each wgmma instruction. ptxas does not check this.",
     "Branch on the warpgroup's index, not on the thread's or the warp's."},
    {"debug-build", "the PTX comes from a debug build",
     "Its .target says debug, as nvcc -G writes. ptxas also drops setmaxnreg there (C7505).",
     "Use -lineinfo.", true},
};

std::string wrap(std::string_view paragraph) {
  constexpr size_t width = 80;
  std::string text;
  while (paragraph.size() > width) {
    size_t end = paragraph.rfind(' ', width);
    text += concat(paragraph.substr(0, end), "\n");
    paragraph.remove_prefix(end + 1);
  }
  return concat(text, paragraph, "\n");
}

} // namespace

std::optional<std::string> explainCode(std::string_view code) {
  auto lower = [](unsigned char c) { return std::tolower(c); };
  for (const Explanation &entry : kExplanations) {
    if (!std::ranges::equal(code, entry.code, {}, lower, lower))
      continue;
    return concat(entry.code, ": ", entry.title, "\n\n", wrap(entry.cause), "\n",
                  wrap(concat("Fix: ", entry.fix)),
                  entry.serializes ? "\n" + wrap(kSerialization) : "");
  }
  return std::nullopt;
}

std::vector<std::string_view> getCodes() {
  std::vector<std::string_view> codes;
  for (const Explanation &entry : kExplanations)
    codes.push_back(entry.code);
  return codes;
}

} // namespace gemmc::lint
