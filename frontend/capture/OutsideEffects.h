/// \file
/// Watches, during a capture, the state that a model can reach without a recorded call: the random
/// generator, and tensors that it closes over. Leaves both as it found them.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

namespace memopt::frontend {

class OutsideEffects {
public:
  OutsideEffects(c10::Device device, bool watchesGenerator);
  OutsideEffects(const OutsideEffects &) = delete;
  OutsideEffects &operator=(const OutsideEffects &) = delete;
  ~OutsideEffects();

  /// To be called at each random call. Throws `NotPlannable` if the model has seeded or rewound the
  /// generator.
  void checkGenerator();

  /// A call is about to change a real tensor on the host.
  void noteWrite(const c10::Storage &storage);

  /// Gives a real tensor that is about to be changed another storage, until this object ends.
  void replaceStorage(const at::Tensor &tensor, const c10::Storage &storage);

  /// After the step. Throws `NotPlannable` if such a tensor lives on, so that the next step would see it.
  void checkWrites() const;

private:
  struct Written {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::string contents;
  };

  static void undo(const Written &write);

  c10::Device device;
  at::Generator generator;
  at::Tensor generatorState; ///< Undefined unless the generator is watched.
  uint64_t seed;             ///< A new one after each random call, so that any earlier state shows.
  std::unordered_map<const c10::StorageImpl *, Written> written;
  std::vector<std::pair<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>, c10::Storage>>
      replaced;
};

} // namespace memopt::frontend
