/// \file
/// What people see on stderr while a command works. Colour and redrawing need a terminal.
#pragma once

#include "support/Units.h"

#include <optional>
#include <string>

namespace memopt::tool {

enum class Style : uint8_t { Bold, Dim, Red, Green };

std::string styled(const std::string &text, Style style);

/// `width` cells, of which `fraction` are filled.
std::string bar(double fraction, int width);

/// Prints a line, in place of the progress bar if one is showing.
void printLine(const std::string &text);

/// For every rank but the first.
void muteAllButErrors();

/// Adds "error: ", unless the message is a located one that has it already.
void printError(const std::string &message);

/// A bar that redraws itself on a terminal. Elsewhere, a line at every tenth of the way or ten seconds.
class Progress {
public:
  Progress(int64_t first, int64_t steps) : first(first), steps(steps), done(first) {}

  void advance(Seconds stepTime, std::optional<double> loss);

private:
  int64_t first, steps, done;
  Seconds sinceShown{0};
  Seconds pace{0}; ///< A moving average of the step time.
};

} // namespace memopt::tool
