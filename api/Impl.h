/// \file
/// The way from a public `Model` to the session behind it.
#pragma once

#include "engine/PublicErrors.h"
#include "engine/Session.h"
#include "memopt/memopt.h"

namespace memopt {

class Model::Impl : public engine::Session {
public:
  using Session::Session;
};

struct Callable;
std::unique_ptr<frontend::Source> sourceOf(Callable callable);

inline Model makeModel(llvm::function_ref<std::unique_ptr<frontend::Source>()> makeSource,
                       const std::optional<Inputs> &example, const Options &options) {
  return guarded([&] { return Model(std::make_unique<Model::Impl>(makeSource(), example, options)); });
}

/// Throws `Error` if another model is running, or this one was moved from or belongs to another process.
inline Model::Impl &alive(const std::unique_ptr<Model::Impl> &impl) {
  if (!impl)
    throw Error("this model was moved from, or ended by std::move(model).staticModule()");
  if (dynamic_cast<engine::DirectRun *>(frontend::Interceptor::current()))
    throw Error("one optimized model cannot be used inside another\nhint: optimize them together");
  engine::refuseInherited(impl->owner);
  return *impl;
}

} // namespace memopt
