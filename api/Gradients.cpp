/// \file
/// The public functions for the gradients of a caller's own loop.

#include "api/Impl.h"

namespace memopt {
namespace {

engine::Gradients &gradientsOf(const std::unique_ptr<Model::Impl> &impl) {
  return alive(impl).loop().gradients;
}

} // namespace

StepResult Model::update(const std::vector<std::string> &frozen) {
  return guarded([&] { return gradientsOf(impl).update(frozen); });
}

StepResult Model::updateSome(const std::vector<std::string> &names) {
  return guarded([&] { return gradientsOf(impl).updateSome(names); });
}

void Model::zeroGrad(bool setToNone) {
  guarded([&] { gradientsOf(impl).clear(setToNone); });
}

void Model::clearGradients(const std::vector<std::string> &names) {
  guarded([&] { gradientsOf(impl).clear(names); });
}

void Model::moveGradientsToHost() {
  guarded([&] { gradientsOf(impl).moveToHost(); });
}

std::vector<std::string> Model::gradientNames() const { return gradientsOf(impl).names(); }

at::Tensor Model::gradient(const std::string &name) {
  return guarded([&] { return gradientsOf(impl).read(name); });
}

void Model::setGradient(const std::string &name, const at::Tensor &value) {
  guarded([&] { gradientsOf(impl).write(name, value); });
}

double Model::gradientNorm() {
  return guarded([&] { return gradientsOf(impl).norm(); });
}

void Model::scaleGradients(double factor) {
  guarded([&] { gradientsOf(impl).scale(factor); });
}

void Model::stopLossScaling() {
  zeroGrad();
  impl->control->stopLossScaling();
}

} // namespace memopt
