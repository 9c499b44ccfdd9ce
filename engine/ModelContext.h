/// \file
/// What a model consists of, whichever engine runs it.
#pragma once

#include "compiler/Compiler.h"
#include "compiler/Settings.h"

#include <set>

namespace memopt::engine {

using compiler::Compiled;
using compiler::Purpose;
using compiler::StepKind;

struct ModelContext {
  ModelContext(std::unique_ptr<frontend::Source> source, const Options &given)
      : pool(compiler::openPool(given)), store(pool, given.ranks), options(compiler::resolve(given, pool)),
        compiler(std::move(source), options, store) {}
  ModelContext(const ModelContext &) = delete;
  ModelContext &operator=(const ModelContext &) = delete;

  /// Sets `control` if it is not yet. The store must have its layout.
  void makeControl() {
    if (!control)
      control = compiler::makeUpdateControl(options, store.layout(), compiler.tensors());
  }

  runtime::MemoryPool pool;
  runtime::Store store;
  Options options; ///< Resolved.
  compiler::Compiler compiler;
  std::optional<runtime::UpdateControl> control;
  std::set<std::string> writtenByModel; ///< Names of buffers, parameters and chunks, for `takeWrittenNames`.
};

} // namespace memopt::engine
