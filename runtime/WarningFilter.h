/// \file
/// Keeps the warnings of kernels from repeating in every step.
#pragma once

#include <c10/util/Exception.h>
#include <llvm/ADT/StringSet.h>

namespace memopt::runtime {

/// LibTorch warns of each wait for the device only when it is asked to, as the profiler does.
inline bool reportsWait(const c10::Warning &warning) {
  return warning.msg().find("synchronizing CUDA operation") != std::string::npos;
}

/// Passes each other warning on once. cuDNN's advice to flatten an RNN's weights cannot be followed here.
class WarningFilter final : public c10::WarningHandler {
public:
  WarningFilter() : outer(c10::WarningUtils::get_warning_handler()), guard(this) {}

  void process(const c10::Warning &warning) override {
    thread_local llvm::StringSet<> heard;
    if (!warning.msg().starts_with("RNN module weights are not part of") &&
        (reportsWait(warning) || heard.insert(warning.msg()).second))
      outer->process(warning);
  }

private:
  c10::WarningHandler *outer;
  c10::WarningUtils::WarningHandlerGuard guard;
};

} // namespace memopt::runtime
