#include "tools/Interruption.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <string_view>

namespace memopt::tool {
namespace {

using Clock = std::chrono::steady_clock;

/// `timeout` and some schedulers signal a process and then its group, which is one request and not two.
constexpr std::chrono::milliseconds kEcho{50};

constexpr std::string_view kStopping = "\nStopping after this step. Another signal ends mem-opt at once.\n";

std::atomic<bool> announces = true;
std::atomic<int> firstSignal = 0;
std::atomic<Clock::time_point> latestSignalTime;

void onSignal(int number) {
  const Clock::time_point now = Clock::now(), previous = latestSignalTime.exchange(now);
  if (int first = 0; firstSignal.compare_exchange_strong(first, number)) {
    [[maybe_unused]] const ssize_t ignored =
        announces ? ::write(STDERR_FILENO, kStopping.data(), kStopping.size()) : 0;
  } else if (first != number || now - previous > kEcho) {
    std::signal(number, SIG_DFL);
    std::raise(number);
  }
}

} // namespace

void deferInterruptions(bool announce) {
  announces = announce;
  std::signal(SIGINT, onSignal);
  std::signal(SIGTERM, onSignal);
  // Ctrl-C also ends the `tee` that a log is piped to, and a message to it must not prevent the save.
  std::signal(SIGPIPE, SIG_IGN);
}

bool wasInterrupted() { return firstSignal != 0; }

} // namespace memopt::tool
