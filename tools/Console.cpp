#include "tools/Console.h"

#include <llvm/Support/FormatVariadic.h>

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <iostream>

namespace memopt::tool {
namespace {

using namespace std::chrono_literals;

const char *const kClearLine = "\r\033[K";

bool muted = false;

bool isTerminal() {
  const char *terminal = std::getenv("TERM");
  return ::isatty(STDERR_FILENO) != 0 && (!terminal || std::string_view(terminal) != "dumb");
}

void print(const std::string &line) { std::cerr << (isTerminal() ? kClearLine : "") + line + '\n'; }

std::string repeat(const char *cell, int times) {
  std::string text;
  for (int i = 0; i < times; ++i)
    text += cell;
  return text;
}

std::string asClock(Seconds time) {
  auto seconds = static_cast<int64_t>(std::ceil(time.count()));
  if (seconds >= 3600)
    return llvm::formatv("{0}:{1:d2}:{2:d2}", seconds / 3600, seconds / 60 % 60, seconds % 60);
  return llvm::formatv("{0}:{1:d2}", seconds / 60, seconds % 60);
}

} // namespace

std::string styled(const std::string &text, Style style) {
  constexpr std::array kCodes{"\033[1m", "\033[2m", "\033[1;31m", "\033[32m"};
  if (!isTerminal() || std::getenv("NO_COLOR"))
    return text;
  return kCodes[static_cast<size_t>(style)] + text + "\033[0m";
}

std::string bar(double fraction, int width) {
  int filled = fraction > 0 ? std::max(1, static_cast<int>(std::lround(std::min(fraction, 1.0) * width))) : 0;
  return styled(repeat("█", filled), Style::Green) + styled(repeat("·", width - filled), Style::Dim);
}

void muteAllButErrors() { muted = true; }

void printLine(const std::string &text) {
  if (!muted)
    print(text);
}

void printError(const std::string &message) {
  llvm::StringRef text = llvm::StringRef(message).rtrim();
  bool located = text.split('\n').first.contains(": error: ");
  print(located ? text.str() : styled("error:", Style::Red) + " " + text.str());
}

void Progress::advance(Seconds stepTime, std::optional<double> loss) {
  ++done;
  sinceShown += stepTime;
  // The first steps pay for set-up, so they say little about the rest.
  pace = done <= first + 3 ? stepTime : 0.9 * pace + 0.1 * stepTime;

  bool terminal = isTerminal();
  bool due =
      terminal ? sinceShown >= 50ms : sinceShown >= 10s || done * 10 / steps != (done - 1) * 10 / steps;
  if (muted || (!due && done != first + 1 && done != steps))
    return;
  sinceShown = 0s;

  std::string total = std::to_string(steps), count = std::to_string(done);
  std::string line = "step " + std::string(total.size() - count.size(), ' ') + count + "/" + total;
  if (loss)
    line += llvm::formatv("  loss {0:f4}", *loss);
  line += "  " + toString(stepTime);
  if (!terminal)
    return printLine(line);
  line = bar(static_cast<double>(done) / static_cast<double>(steps), 20) + "  " + line;
  if (done == steps)
    return printLine(line);
  std::cerr << kClearLine + line + "  " + asClock(pace * (steps - done)) + " left";
}

} // namespace memopt::tool
