#include "gemmc/Lint/CudaTools.h"

#include <array>
#include <cctype>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <fcntl.h>
#include <filesystem>
#include <poll.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

namespace gemmc::lint {
namespace {

bool isProgram(const std::string &path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) &&
         access(path.c_str(), X_OK) == 0;
}

std::string getEnvironment(const std::string &name) {
  const char *value = std::getenv(name.c_str());
  return value ? value : "";
}

class Pipe {
public:
  Pipe() : isOpen(pipe2(ends.data(), O_CLOEXEC) == 0) {}
  Pipe(const Pipe &) = delete;
  Pipe &operator=(const Pipe &) = delete;
  ~Pipe() {
    closeEnd(0);
    closeEnd(1);
  }
  void closeEnd(int end) {
    if (ends[end] >= 0)
      close(ends[end]);
    ends[end] = -1;
  }

  std::array<int, 2> ends = {-1, -1};
  bool isOpen;
};

/// Reads both pipes to their end. Returns false if the time runs out first.
bool drain(int output, int errors, ToolResult &result, int timeoutSeconds) {
  using Clock = std::chrono::steady_clock;
  Clock::time_point deadline = Clock::now() + std::chrono::seconds(timeoutSeconds);
  std::array<pollfd, 2> sources = {{{output, POLLIN, 0}, {errors, POLLIN, 0}}};
  std::array<std::string *, 2> sinks = {&result.standardOutput, &result.standardError};
  std::array<char, 1 << 16> buffer{};
  while (sources[0].fd >= 0 || sources[1].fd >= 0) {
    if (Clock::now() > deadline)
      return false;
    if (poll(sources.data(), sources.size(), /*timeout=*/1000) <= 0)
      continue;
    for (size_t i = 0; i < sources.size(); ++i) {
      if (!sources[i].revents)
        continue;
      ssize_t count = read(sources[i].fd, buffer.data(), buffer.size());
      if (count > 0)
        sinks[i]->append(buffer.data(), count);
      else if (count == 0 || errno != EINTR)
        sources[i].fd = -1;
    }
  }
  return true;
}

} // namespace

std::optional<std::string> findCudaTool(std::string_view name, std::string &error) {
  std::string variable = "GEMMC_";
  for (unsigned char c : name)
    variable += static_cast<char>(std::toupper(c));
  if (std::string path = getEnvironment(variable); !path.empty()) {
    if (isProgram(path))
      return path;
    error = variable + " is set to " + path + ", which is not a program";
    return std::nullopt;
  }

  std::vector<std::string> directories(1);
  for (char c : getEnvironment("PATH")) {
    if (c == ':')
      directories.emplace_back();
    else
      directories.back() += c;
  }
  if (std::string home = getEnvironment("CUDA_HOME"); !home.empty())
    directories.push_back(home + "/bin");
  directories.emplace_back("/usr/local/cuda/bin");
  // This program is in build/bin of a checkout, or in gemmc/bin of Python's site-packages.
  std::error_code failure;
  std::filesystem::path program = std::filesystem::read_symlink("/proc/self/exe", failure);
  if (!failure)
    for (const char *folder : {".venv/bin", "nvidia/cu13/bin", "triton/backends/nvidia/bin"})
      directories.push_back(program.parent_path().parent_path().parent_path() / folder);
  for (const std::string &directory : directories)
    if (std::string path = directory + "/" + std::string(name);
        !directory.empty() && isProgram(path))
      return path;
  error = "cannot find " + std::string(name) +
          " on PATH, in $CUDA_HOME/bin, in /usr/local/cuda/bin or in gemmc's Python environment; "
          "install it or set " +
          variable;
  return std::nullopt;
}

std::optional<ToolResult> runCudaTool(std::string_view name,
                                      const std::vector<std::string> &arguments, std::string &error,
                                      int timeoutSeconds) {
  std::optional<std::string> path = findCudaTool(name, error);
  if (!path)
    return std::nullopt;
  auto fail = [&](const std::string &cause) {
    error = *path + " " + cause;
    return std::nullopt;
  };
  Pipe output, errors;
  if (!output.isOpen || !errors.isOpen)
    return fail(std::string("cannot start: ") + std::strerror(errno));

  std::vector<std::string> words = arguments;
  std::vector<char *> argv = {path->data()};
  for (std::string &word : words)
    argv.push_back(word.data());
  argv.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output.ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, errors.ends[1], STDERR_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  pid_t child = 0;
  int failure = posix_spawn(&child, path->c_str(), &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (failure)
    return fail(std::string("cannot start: ") + std::strerror(failure));
  output.closeEnd(1);
  errors.closeEnd(1);

  ToolResult result;
  bool finished = drain(output.ends[0], errors.ends[0], result, timeoutSeconds);
  if (!finished)
    kill(child, SIGKILL);
  int status = 0;
  while (waitpid(child, &status, 0) < 0)
    if (errno != EINTR)
      return fail(std::string("left no exit status: ") + std::strerror(errno));
  if (!finished)
    return fail("did not finish in " + std::to_string(timeoutSeconds) + " s");
  if (WIFSIGNALED(status))
    return fail("died of signal " + std::to_string(WTERMSIG(status)));
  result.exitStatus = WEXITSTATUS(status);
  return result;
}

} // namespace gemmc::lint
