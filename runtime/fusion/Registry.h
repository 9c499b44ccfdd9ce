/// \file
/// The fused programs that this process has met lately, with their kernels.
#pragma once

#include "runtime/fusion/CudaKernel.h"
#include "runtime/fusion/Interpreter.h"

#include <ATen/core/ivalue.h>
#include <llvm/ADT/StringMap.h>

#include <mutex>
#include <set>

namespace memopt::fusion {

/// The device's index, and which inputs are misaligned.
using Variant = std::pair<int, uint64_t>;

struct Known {
  explicit Known(Program parsed) : program(std::move(parsed)), interpreter(program) {}

  Program program;
  Interpreter interpreter;
  std::map<Variant, CudaKernel> kernels;
  /// A CUDA graph runs a kernel without calling the operator. The plan that recorded it also keeps the
  /// call's arguments, so a program stays for as long as any string that it was called with.
  std::set<c10::weak_intrusive_ptr<c10::ivalue::ConstantString>> callers;
  size_t liveCallers = 0; ///< When the expired ones were last dropped.
  int64_t lastRound = 0;
};

/// Any thread may use it. Everything here throws `Failure`.
class Registry {
public:
  static Registry &get();

  /// The result is valid for as long as `text` lives.
  Known &find(const c10::intrusive_ptr<c10::ivalue::ConstantString> &text);
  /// The same for a program that `prepare` has just been given.
  Known &findPrepared(llvm::StringRef text);

  const CudaKernel &kernel(Known &known, Variant variant);

  /// Builds these kernels side by side, and forgets the programs that have long had no use.
  void prepare(const std::set<std::pair<llvm::StringRef, Variant>> &wanted);

private:
  Known &findLocked(llvm::StringRef text);
  void build(const std::vector<std::pair<Known *, Variant>> &wanted);

  std::mutex mutex;
  llvm::StringMap<Known> programs;
  /// By device and text. They are kept, since their number does not grow with that of the shapes.
  std::map<std::pair<int, std::string>, std::shared_ptr<const CudaModule>> modules;
  int64_t rounds = 0; ///< Calls of `prepare`.
};

} // namespace memopt::fusion
