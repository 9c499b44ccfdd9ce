/// \file
/// The exception for bad input in code that LibTorch calls, where an error value cannot be returned.
#pragma once

#include <stdexcept>
#include <string>

namespace memopt {

/// The text is for the user: a cause, then optional "note: " and "hint: " lines.
class Failure : public std::runtime_error {
public:
  using std::runtime_error::runtime_error;
  Failure(const std::string &cause, const std::string &hint) : runtime_error(cause + "\nhint: " + hint) {}
};

/// A recording of the model's step would not do what the model does next time. Paged mode can run it.
class NotReplayable : public Failure {
public:
  using Failure::Failure;
};

} // namespace memopt
