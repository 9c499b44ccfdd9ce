/// \file
/// mem-opt's C++ interface: train or run a model inside a budget of device memory.
///
/// ```
/// auto model = memopt::optimize(torch::jit::load("gpt2.pt"), {tokens}, {.budget = memopt::gib(8)});
/// for (const auto &batch : data) std::cout << model.step({batch}).loss << '\n';
/// model.staticModule().save("trained.pt");
/// ```
///
/// Or, with `ownLoop`, from a loop that computes the loss itself:
///
/// ```
/// criterion(model({batch}).toTensor(), labels).backward();
/// model.update();
/// model.zeroGrad();
/// ```
///
/// Every failure is a `memopt::Error`. Use a `Model` from one thread at a time.
#pragma once

#include "memopt/options.h"

#include <torch/csrc/jit/api/module.h>

namespace memopt {

/// A model with its own copy of the weights, its optimizer state, and plans for its inputs, which may have
/// any shape.
class MEMOPT_API Model {
public:
  class Impl;
  explicit Model(std::unique_ptr<Impl> impl);
  Model(Model &&) noexcept;
  Model &operator=(Model &&) noexcept;
  ~Model();

  /// Trains on one batch. Part of the update may be left to overlap the next step; every other method sees
  /// the weights as if it were done.
  StepResult step(const Inputs &inputs);

  /// The same, and if `next` has a new shape, its plan is made while the device works on `inputs`.
  StepResult step(const Inputs &inputs, const Inputs &next);

  /// Runs the model without gradients. The results are on the host. If there is a `loss` and the inputs
  /// include its targets, as the example's do, the result is the loss.
  c10::IValue forward(const Inputs &inputs);

  /// Runs the model for a loop that computes the loss itself, so `loss` and `accumulate` play no part. The
  /// results are new tensors on `device()`, outside the budget. With gradient mode on, `backward` through
  /// them adds to the model's gradients, and reaches inputs that require one. It works once for each call,
  /// and not after an `update`. With gradient mode off, or with `infer`, this is an evaluation, which may
  /// come at any point of the loop.
  c10::IValue operator()(const Inputs &inputs);

  /// Applies the gradients that `backward` has summed, and does nothing if there are none. It uses them up,
  /// so call `zeroGrad` before the next one. Like `step`, it may leave work to overlap the next call.
  /// `frozen` names parameters that `updateOnly` leaves out, but that are still updated if `zeroGrad(false)`
  /// has left them a gradient, as frozen ones are by `torch.optim`.
  StepResult update(const std::vector<std::string> &frozen = {});

  /// Discards the gradients that `backward` has summed. Without `setToNone` they become zeros, as in PyTorch:
  /// then weight decay and momentum go on moving a parameter that the next `backward` does not reach.
  void zeroGrad(bool setToNone = true);

  /// The first names of the parameters that have a gradient from `backward`.
  std::vector<std::string> gradientNames() const;

  /// A host copy in fp32, or fp64 for such a parameter, without the loss scale. Undefined if there is none.
  at::Tensor gradient(const std::string &name);

  /// The L2 norm of all gradients, and a factor for all. Neither copies any.
  double gradientNorm();
  void scaleGradients(double factor);

  /// Unless they cover all gradients, these three move them to the host. Updates then run there, with nothing
  /// overlapped, until the gradients have been cleared.
  void setGradient(const std::string &name, const at::Tensor &value);
  void clearGradients(const std::vector<std::string> &names);
  StepResult updateSome(const std::vector<std::string> &names);

  /// Keeps the gradients, but ends the accumulated step, so that a checkpoint can be saved or loaded.
  void moveGradientsToHost();

  /// For a caller who scales an fp16 loss itself. Discards any gradients.
  void stopLossScaling();

  /// Trains these parameters from here on, though they were frozen at `optimize`. The state passes through
  /// the host, and the next call plans anew.
  void unfreeze(const std::vector<std::string> &names);

  /// For all parameters, times their group's factor. This and the next three take effect from the next update
  /// that finishes, and are cheap enough to call before each.
  void setLearningRate(double learningRate);

  /// For the parameters with these names. Those that are frozen are passed over.
  void setHyperparameters(const std::vector<std::string> &names, const Hyperparameters &values);

  /// Only the parameters with these names are updated, and count in the gradient norm. At first all do.
  void updateOnly(const std::vector<std::string> &names);

  /// The largest global gradient norm; 0 turns clipping off.
  void setClip(double clip);

  /// Sets `training` throughout a TorchScript module. A callable should take its mode as an input.
  void train(bool on = true);

  /// Where the model runs.
  c10::Device device() const;

  Position position() const;

  /// Replaces the count of updates, for a caller whose steps are not one `update` each.
  void setSteps(int64_t steps);

  /// Replaces the checkpoint in `folder`, whole or not at all, with all that training needs to go on:
  /// weights, buffers, optimizer state and settings, loss scale, the default generators and the position.
  /// `extra` is UTF-8 text of your own, such as a schedule, and `attachment` is any bytes. Only between
  /// updates. Throws, and keeps the old checkpoint, if a tensor that is finite there no longer is.
  void saveCheckpoint(const std::string &folder, const std::string &extra = {},
                      std::string_view attachment = {});

  /// Goes on from a checkpoint of the same model, made with any budget, precision or device. A checkpoint
  /// that is refused changes nothing.
  void loadCheckpoint(const std::string &folder, Restore restore = Restore::State);

  /// The first names of the parameters and buffers that hold NaN or infinity. Reads all of them, except
  /// frozen weights that the model has only as rounded copies.
  std::vector<std::string> nonFiniteTensors();

  /// Host copies of the parameters and buffers, in their original types. Tied names share a tensor.
  NamedTensors state(const Gather &gather = {});

  /// One of those. A 16-bit weight that is read in a wider `dtype` has its master's digits.
  at::Tensor tensor(const std::string &name, std::optional<c10::ScalarType> dtype = {});

  /// The first names of the weights that `Options::quantize` has encoded. `loadState` rounds their new
  /// values.
  std::vector<std::string> quantizedNames() const;

  /// Gives the named parameters and buffers new values of their shapes. The others, and the optimizer's
  /// state, stay. An unknown name or a wrong shape changes nothing.
  void loadState(const NamedTensors &values);

  /// The first names of the parameters that have been updated, and so have optimizer state.
  std::vector<std::string> updatedNames() const;

  /// Host copies, for each of those: NAME.step (one int64) and NAME.exp_avg and NAME.exp_avg_sq, or for SGD
  /// NAME.momentum_buffer.
  NamedTensors optimizerState();

  /// Replaces the optimizer's state with one in that form. A parameter that it leaves out starts afresh.
  void loadOptimizerState(const NamedTensors &values);

  /// A plain module on the host with the same names, shapes and ties, sharing nothing with this model. For
  /// a callable it has the tensors but no methods.
  torch::jit::Module staticModule(const Gather &gather = {}) &;

  /// The same, but frees the optimizer state first, so that host memory does not grow. Ends the model.
  torch::jit::Module staticModule(const Gather &gather = {}) &&;

  Report report() const;

  /// What `MemoryTracker::modulePeaks` gives for eager code, read from the plan for the example inputs.
  ModulePeaks plannedPeaks() const;

  /// The plan for the example inputs, as `.mir` text.
  std::string ir() const;

  /// The step as it was captured and chunked, which is what the solver starts from.
  std::string logicalIr() const;

  /// The plan with what it was made for, for `saveModel` and `Options::plan`.
  std::string storedPlan() const;

  /// The predicted step time at about `points` budgets, from the smallest to one that moves nothing.
  std::vector<SweepPoint> sweep(int points = 12) const;

  /// Times each call and copy of the next `step` or `forward`, which slows it a little.
  void traceNextStep();

  /// The predicted step and, if one was traced, the measured one, in the JSON format that Perfetto opens.
  std::string timeline() const;

  /// One self-contained HTML page that explains the plan. Solves it again at several budgets.
  std::string htmlReport(const std::string &title = "model") const;

private:
  friend std::function<c10::IValue()> takeDeferredResults(Model &model);
  friend std::vector<std::string> takeWrittenNames(Model &model);
  friend class DirectCaller;

  std::unique_ptr<Impl> impl;
};

/// Plans a traced or scripted module, which is left unchanged.
MEMOPT_API Model optimize(const torch::jit::Module &module, const Inputs &example,
                          const Options &options = {});

/// Plans any callable. `tensors` are the parameters and buffers that it uses, and those that require a
/// gradient are trained. They are left unchanged; the callable is only called to capture it.
MEMOPT_API Model optimize(Function function, const NamedTensors &tensors, const Inputs &example,
                          const Options &options = {});

/// The same, with the tensors named by their positions.
MEMOPT_API Model optimize(Function function, const std::vector<at::Tensor> &tensors, const Inputs &example,
                          const Options &options = {});

/// With no example, the first call plans. Until then the model has no report.
MEMOPT_API Model optimize(const torch::jit::Module &module, std::nullopt_t, const Options &options = {});
MEMOPT_API Model optimize(Function function, const NamedTensors &tensors, std::nullopt_t,
                          const Options &options = {});

/// All the memory of a backend's device; for the CPU backend, the machine's or its cgroup's.
MEMOPT_API int64_t totalMemory(Backend device);

/// The calibrated rates of this machine, as text for `Options::machineFile`.
MEMOPT_API std::string describeMachine(Backend device);

/// The options that a stored plan was made with.
MEMOPT_API Options storedOptions(const std::string &plan);

/// Whether `folder` holds a checkpoint, sound or not.
MEMOPT_API bool hasCheckpoint(const std::string &folder);

/// Reads no tensor, so it can come before `optimize`.
MEMOPT_API CheckpointSettings checkpointSettings(const std::string &folder);

/// What `saveCheckpoint` was given. Unless that is empty, this reads the whole checkpoint to check it.
MEMOPT_API std::string checkpointAttachment(const std::string &folder);

/// Creates `folder`, checks that checkpoints can go there, and keeps other processes from saving to it while
/// the result lives. Without this, `saveCheckpoint` holds the folder only while it writes.
[[nodiscard]] MEMOPT_API std::shared_ptr<void> reserveCheckpointFolder(const std::string &folder);

struct ModelFile {
  torch::jit::Module module;
  std::string plan; ///< Empty for a plain module.
};

/// Opens a TorchScript file or a `.pt2` on the host, wherever it was saved. Weights are mapped, not read.
MEMOPT_API ModelFile loadModel(const std::string &path);

/// The tensors of a safetensors file, or of a folder's shards, mapped and not read. A model that is given
/// them reads the files as it needs to, and its checkpoints name the frozen ones instead of copying them. The
/// files must not change while it lives.
MEMOPT_API NamedTensors mapWeights(const std::string &path);

/// Has `module` take those of `weights` that it has names for, without copying them. Throws, and changes
/// nothing, if one has another shape or type, or the module has none of them. Returns the names of the
/// parameters that keep their values.
MEMOPT_API std::vector<std::string> assignWeights(const torch::jit::Module &module,
                                                  const NamedTensors &weights);

/// A host tensor like one on the meta device, which takes no memory. A model that is given one, or a
/// TorchScript module with meta tensors, runs once `loadState` or `loadCheckpoint` has given it a value.
MEMOPT_API at::Tensor placeholder(const at::Tensor &meta);

/// Moves the tensors that are still mapped from model files to temporary copies, after which the files may be
/// rewritten. Call it after `optimize`, once you have dropped the module: then only constants and frozen
/// weights are left to copy. False if a file has more than `mostBytes` of them, or no disk has room.
MEMOPT_API bool detachFromModelFiles(int64_t mostBytes = INT64_MAX);

/// Writes a TorchScript file atomically. With an inference plan, `torch.jit.load` needs this library loaded.
MEMOPT_API void saveModel(const torch::jit::Module &module, const std::string &path,
                          const std::string &plan = {});

/// Reads a `torch.save`d batch or list of batches, or a safetensors file, as positional inputs of `module` on
/// the host. Each batch may end in `targets` inputs that are for a loss. `notice` hears if a list could be
/// one batch or several; by default stderr does.
MEMOPT_API std::vector<Inputs> loadBatches(const std::string &path, const torch::jit::Module &module,
                                           int targets = 0, const Notice &notice = {});

} // namespace memopt
