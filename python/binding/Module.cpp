/// \file
/// The extension `memopt._C`: the C++ interface with Python's types. `memopt/_C.pyi` describes it.
///
/// Every call into a model gives up the GIL, since autograd and LibTorch's threads may need it. A callback
/// takes it again, on whichever thread it runs.

#include "api/ReportFields.h"
#include "memopt/callable.h"
#include "memopt/ranks.h"
#include "python/binding/Contents.h"
#include "python/binding/Exports.h"
#include "python/binding/Shortcuts.h"
#include "support/MachineFile.h"
#include "support/Size.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/jit/python/pybind_utils.h>

#include <chrono>
#include <csignal>

namespace memopt::python {
namespace {

using Unlocked = py::call_guard<py::gil_scoped_release>;
using namespace py::literals;

/// A Python object that any thread may let go of.
struct Held final : torch::CustomClassHolder {
  explicit Held(py::object object) : object(std::move(object)) {}
  ~Held() override {
    const py::handle last = object.release();
    if (!Py_IsInitialized())
      return;
    const py::gil_scoped_acquire locked;
    last.dec_ref();
  }
  py::object object;
};

/// Calls `work` with the object and the GIL. The package keeps a Python exception, to raise it again itself.
template <class Work> auto callback(py::object object, Work work) {
  return [held = c10::make_intrusive<Held>(std::move(object)), work](const auto &...arguments) {
    const py::gil_scoped_acquire locked;
    try {
      return work(held->object, arguments...);
    } catch (const py::error_already_set &error) {
      throw std::runtime_error(py::str(error.value()).cast<std::string>());
    }
  };
}

/// A Python forward takes a number and tensors. It returns tensors, and perhaps an object that says where
/// they go.
c10::IValue runForward(const py::object &forward, const Inputs &inputs) {
  std::vector<at::Tensor> tensors;
  for (size_t index = 1; index < inputs.size(); ++index)
    tensors.push_back(inputs[index].toTensor());
  const py::tuple returned = forward(inputs.front().toInt(), tensors);
  Inputs results;
  for (const py::handle tensor : returned[0])
    results.emplace_back(tensor.cast<at::Tensor>());
  if (!returned[1].is_none())
    results.push_back(c10::IValue::make_capsule(c10::make_intrusive<Held>(returned[1])));
  return c10::ivalue::Tuple::create(std::move(results));
}

py::object toPython(c10::IValue result) {
  if (!result.isTuple() || result.toTupleRef().size() == 0 ||
      !result.toTupleRef().elements().back().isCapsule())
    return torch::jit::toPyObject(std::move(result));
  const auto &items = result.toTupleRef().elements();
  py::list tensors;
  for (size_t index = 0; index + 1 < items.size(); ++index)
    tensors.append(items[index].toTensor());
  return py::make_tuple(tensors, static_cast<Held &>(*items.back().toCapsule()).object);
}

Callable makeCallable(py::object forward, NamedTensors parameters, NamedTensors buffers, py::object save,
                      py::object load, py::object leave, py::object enter, bool runsInEveryCall) {
  return {callback(std::move(forward), runForward),
          std::move(parameters),
          std::move(buffers),
          callback(std::move(save), [](const py::object &call) { return call().cast<std::string>(); }),
          callback(std::move(load),
                   [](const py::object &call, const std::string &bytes) { call(py::bytes(bytes)); }),
          callback(std::move(leave),
                   [](const py::object &call) {
                     // A backward pass that failed leaves its Python error set.
                     call(PyErr_Occurred() ? py::error_already_set().value() : py::object(py::none()));
                   }),
          callback(std::move(enter), [](const py::object &call, bool backward) { call(backward); }),
          runsInEveryCall};
}

/// Has `run` call the backward pass. Autograd hands a `python_error` to Python as the original exception.
BackwardWrapper makeBackwardWrapper(py::object run) {
  return callback(std::move(run), [](const py::object &call, const std::function<void()> &pass) {
    try {
      call(py::cpp_function([&pass] { pass(); }, Unlocked()));
    } catch (py::error_already_set &error) {
      error.restore();
      python_error raised;
      raised.persist();
      throw raised;
    }
  });
}

/// Calls `check` only a few times a second, because another thread may be slow to give up the GIL.
std::function<void()> makeInterruptCheck(py::object check) {
  return [ask = callback(std::move(check), [](const py::object &call) { call(); })] {
    using Clock = std::chrono::steady_clock;
    thread_local Clock::time_point next;
    if (Clock::now() < next)
      return;
    ask();
    next = Clock::now() + std::chrono::milliseconds(50);
  };
}

/// Like `signal.signal`, but keeps what native code such as `faulthandler` has set up for the signal.
void replaceSignalHandler(int number, const py::object &handler) {
  struct sigaction native {};
  ::sigaction(number, nullptr, &native);
  py::module_::import("_signal").attr("signal")(number, handler);
  ::sigaction(number, &native, nullptr);
}

/// Like `setattr`, but also for a class that is written in C.
void setClassAttribute(const py::type &kind, const char *name, const py::object &value) {
  auto *type = reinterpret_cast<PyTypeObject *>(kind.ptr());
  py::reinterpret_borrow<py::dict>(type->tp_dict)[name] = value;
  PyType_Modified(type);
}

/// Keeps `Inputs` from being converted to a list.
struct Batch {
  Inputs inputs;
};

/// The arguments of a TorchScript `forward`. Unlike the module, it holds no weights.
struct Signature {
  explicit Signature(const torch::jit::Module &module)
      : schema(module.get_method("forward").function().getSchema()) {
    schema = schema.cloneWithArguments({std::next(schema.arguments().begin()), schema.arguments().end()});
  }
  c10::FunctionSchema schema;
};

/// Autograd's hooks for saved tensors, which keep those from counting as the model's own. With hooks,
/// autograd no longer checks versions itself.
std::pair<at::Tensor, int64_t> pack(const at::Tensor &tensor) {
  return {running::untracked(tensor, /*withHistory=*/false), tensor._version()};
}

at::Tensor unpack(const std::pair<at::Tensor, int64_t> &saved) {
  const auto &[tensor, version] = saved;
  if (tensor._version() != version)
    throw std::runtime_error(
        c10::str("one of the variables needed for gradient computation has been modified by an inplace "
                 "operation: a tensor of shape ",
                 tensor.sizes()));
  return tensor;
}

/// The nodes of autograd's graph that are not LibTorch's own formulas: leaves and `autograd.Function`s. The
/// search stops at the nodes with the sequence numbers `ends`.
py::list specialNodesBehind(const std::vector<at::Tensor> &tensors, const std::set<uint64_t> &ends) {
  torch::autograd::edge_list pending;
  for (const at::Tensor &tensor : tensors)
    pending.emplace_back(tensor.grad_fn(), 0);
  ska::flat_hash_set<const void *> seen;
  py::list found;
  while (!pending.empty()) {
    const auto node = std::move(pending.back().function);
    pending.pop_back();
    if (!node || ends.contains(node->sequence_nr()) || !seen.insert(node.get()).second)
      continue;
    pending.insert(pending.end(), node->next_edges().begin(), node->next_edges().end());
    const auto &actual = *node;
    if (!std::string_view(typeid(actual).name()).starts_with("N5torch8autograd9generated"))
      found.append(py::reinterpret_steal<py::object>(torch::autograd::functionToPyObject(node)));
  }
  return found;
}

/// `words` are in the order of the enumeration.
template <class Enum> Enum choice(const py::dict &given, const char *name, std::vector<std::string> words) {
  const std::string word = py::str(given[name]);
  const auto found = std::find(words.begin(), words.end(), word);
  if (found == words.end())
    throw py::value_error(std::string(name) + " cannot be '" + word + "'\nhint: choose one of " +
                          c10::Join(", ", words));
  return static_cast<Enum>(found - words.begin());
}

/// A percentage is of `whole`, or else of all that `memory` has.
std::optional<int64_t> sizeIn(const py::dict &given, const char *name, Backend memory,
                              std::optional<int64_t> whole = {}) {
  llvm::Expected<Size> size = parseSize(py::str(given[name]).cast<std::string>());
  if (!size)
    throw py::value_error(name + (" " + llvm::toString(size.takeError())));
  const std::optional<Bytes> bytes =
      resolve(*size, [&] { return Bytes{whole ? *whole : totalMemory(memory)}; });
  return bytes ? std::optional(bytes->count) : std::nullopt;
}

Options makeOptions(const py::kwargs &given) {
  const auto device = choice<Backend>(given, "device", {"auto", "cuda", "cpu"});
  const auto share = [&](const char *name) { return given[name].cast<std::optional<double>>(); };
  Options options{.budget =
                      sizeIn(given, "budget", device, given["gpu_memory"].cast<std::optional<int64_t>>()),
                  .device = device,
                  .amp = choice<Amp>(given, "amp", {"auto", "off", "bf16", "fp16"}),
                  .solver = choice<Solver>(given, "solver", {"async", "sync"}),
                  .recompute = choice<Recompute>(given, "recompute", {"auto", "always", "never"}),
                  .mode = choice<Mode>(given, "mode", {"auto", "planned", "paged"}),
                  .hostBudget = sizeIn(given, "host_budget", Backend::Cpu)};
  options.infer = given["infer"].cast<bool>();
  options.exact = given["exact"].cast<bool>();
  options.ownLoop = true;
  options.lossScale = given["loss_scale"].cast<double>();
  options.lossScaleGrowthInterval = given["loss_scale_growth_interval"].cast<int>();
  options.cudaGraphs = given["cuda_graphs"].cast<bool>();
  if (const py::object group = given["process_group"]; !group.is_none())
    options.ranks = useProcessGroup(group.cast<c10::intrusive_ptr<c10d::ProcessGroup>>());
  options.reduceInFp32 = given["reduce_in_fp32"].cast<bool>();
  options.placement = {share("shard_parameters"), share("offload_parameters"), share("offload_optimizer")};
  const auto tell = [](const py::object &call, const std::string &text) { call(text); };
  options.notice = callback(given["notice"], tell);
  if (!given["progress"].is_none())
    options.progress = callback(given["progress"], tell);
  options.optimizerState = choice<OptimizerState>(given, "optimizer_state", {"full", "8bit"});
  options.quantize = choice<Quantization>(given, "quantize", {"none", "nf4", "int8", "fp8"});
  options.unquantized = given["unquantized"].cast<std::vector<std::string>>();
  options.offloadDir = given["offload_dir"].cast<std::string>();
  options.checkInterrupt = makeInterruptCheck(given["check_interrupt"]);
  return options;
}

py::dict describe(const Report &report) {
  py::dict fields;
  addReportFields(fields, report);
  return fields;
}

template <class Work> auto unlocked(Work work) {
  const py::gil_scoped_release release;
  return work();
}

/// Ending a model waits for its threads.
std::shared_ptr<Model> share(Model model) {
  return {new Model(std::move(model)), [](Model *ended) { unlocked([ended] { delete ended; }); }};
}

/// Empty unless `machine` names a card, or a file that describes a GPU.
std::optional<int64_t> gpuMemoryOf(const std::string &machine) try {
  const std::optional<GpuSpec> gpu = findMachine(machine).gpu;
  return gpu ? std::optional(gpu->memory.count) : std::nullopt;
} catch (const std::runtime_error &failure) {
  throw Error(failure.what());
}

void translateErrors() {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    const auto type = [](const char *name) { return py::module_::import("memopt._errors").attr(name); };
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const BudgetError &error) {
      py::set_error(type("BudgetError"), type("BudgetError")(error.what(), error.minimumBytes));
    } catch (const Error &error) {
      py::set_error(type("Error"), error.what());
    } catch (const c10::Error &error) {
      py::set_error(type("Error"), error.what_without_backtrace());
    }
  });
}

void bindSources(py::module_ &module) {
  py::class_<Options>(module, "Options").def(py::init(&makeOptions)).def("free_host_memory", &freeHostMemory);
  py::class_<Callable>(module, "Callable").def(py::init(&makeCallable));
  py::class_<Batch>(module, "Batch").def(py::init([](int64_t number, const std::vector<at::Tensor> &tensors) {
    Batch batch{{number}};
    batch.inputs.insert(batch.inputs.end(), tensors.begin(), tensors.end());
    return batch;
  }));
  py::class_<Signature>(module, "Signature")
      .def(py::init<const torch::jit::Module &>())
      .def("bind", [](const Signature &signature, const py::tuple &args, const py::dict &kwargs) {
        return Batch{torch::jit::createStackForSchema(
            signature.schema, args, py::reinterpret_borrow<py::kwargs>(kwargs), std::nullopt)};
      });
  module.def("is_captured", &running::isCaptured)
      .def("is_known", &running::isKnown)
      .def("kept_tensors", &running::keptTensors)
      .def("take_kept_tensors", &running::takeKeptTensors, Unlocked())
      .def("track", &running::track)
      .def("defer", &running::defer)
      .def("keep_within_budget", &running::keepWithinBudget)
      .def("end_direct_call", &running::endDirectCall)
      .def("fix_address", &fixAddress)
      .def("shortcut_to", &shortcutTo)
      .def("hook_exports", &hookExports)
      .def("untracked", &running::untracked)
      .def("give_value", &giveValue)
      .def("lacks_memory", &running::lacksMemory)
      .def("twin_of", &twinOf)
      .def("release_value", &releaseValue)
      .def("known_value", &running::knownValue, Unlocked())
      .def("is_from_outside", &running::isFromOutside)
      .def("special_nodes_behind", &specialNodesBehind)
      .def("pack", &pack)
      .def("unpack", &unpack)
      .def("value_of", &running::valueOf, Unlocked())
      .def("dispatch_keys", [] { return running::dispatchKeys().raw_repr(); })
      .def("writes_to", &running::writesTo)
      .def("enter_module", &running::enterModule)
      .def("refuse_plan", &running::refusePlan)
      .def("set_python_dispatch",
           [](const at::Tensor &tensor, bool on) { tensor.unsafeGetTensorImpl()->set_python_dispatch(on); })
      .def("gpu_memory_of", &gpuMemoryOf)
      .def("placeholder", &placeholder)
      .def("map_weights", &mapWeights);
  py::class_<Contents>(module, "Contents")
      .def(py::init<const py::list &>())
      .def("are_unchanged", &Contents::areUnchanged);
  py::class_<Leaves>(module, "Leaves")
      .def(py::init<std::vector<std::pair<at::Tensor, at::Tensor>>>())
      .def("differing", &Leaves::differing);
  py::class_<WeightLoader>(module, "WeightLoader")
      .def(py::init<const std::string &>())
      .def("adopt", &WeightLoader::adopt)
      .def("spill", &WeightLoader::spill);
}

template <class Source> void bindEntries(py::module_ &module) {
  module.def(
      "optimize",
      [](const Source &source, const std::optional<Batch> &example, const Options &options) {
        return share(example ? optimize(source, example->inputs, options)
                             : optimize(source, std::nullopt, options));
      },
      Unlocked());
  module.def("sweep", [](const Source &source, const Batch &example, Options options,
                         const std::string &machine, int accumulate, int points) {
    options.machineFile = machine;
    options.accumulate = accumulate;
    const Sweep found = unlocked([&] { return sweep(source, example.inputs, options, points); });
    py::dict fields("table"_a = found.table());
    addSweepFields(fields, found);
    py::list rows;
    for (const SweepRow &row : found.rows) {
      py::dict each;
      addRowFields(each, row);
      rows.append(each);
    }
    return py::make_tuple(fields, rows);
  });
  module.def("trace_memory", [](const Source &source, const Batch &example, const Options &options) {
    const MemoryTrace trace = unlocked([&] { return traceMemory(source, example.inputs, options); });
    py::list operators;
    for (const TracedOperator &op : trace.operators)
      operators.append(py::make_tuple(op.name, op.module, op.phase, op.nonModelBytes, op.workspaceBytes));
    return py::make_tuple(trace.peak, operators, trace.parameterOrder);
  });
}

void bindModel(py::module_ &module) {
  using Type = std::optional<at::ScalarType>;
  module.def("checkpoint_settings", [](const std::string &folder) {
    const CheckpointSettings settings = checkpointSettings(folder);
    py::dict parameters;
    for (const auto &[name, values] : settings.parameters)
      parameters[py::str(name)] =
          py::dict("lr"_a = values.learningRate, "betas"_a = py::make_tuple(values.beta1, values.beta2),
                   "eps"_a = values.epsilon, "weight_decay"_a = values.weightDecay);
    return py::make_tuple(parameters, settings.clip, settings.extra);
  });
  module.def("checkpoint_attachment", [](const std::string &folder) {
    return py::bytes(unlocked([&] { return checkpointAttachment(folder); }));
  });
  const py::class_<DirectCaller> directCaller(module, "DirectCaller");
  py::class_<Model, std::shared_ptr<Model>>(module, "Model")
      .def("call",
           [](Model &model, const Batch &batch, py::object runBackward) {
             c10::IValue result = unlocked([&] { return model(batch.inputs); });
             wrapBackward(result, makeBackwardWrapper(std::move(runBackward)));
             const std::function<c10::IValue()> deferred = takeDeferredResults(model);
             const auto compute = [deferred] { return toPython(unlocked(deferred)); };
             return py::make_tuple(toPython(std::move(result)),
                                   deferred ? py::cpp_function(compute) : py::object(py::none()));
           })
      .def("take_written_names", &takeWrittenNames)
      .def("direct_caller",
           [](Model &model, const std::vector<at::Tensor> &inputs) { return DirectCaller(model, inputs); })
      .def("call_directly",
           [](Model &model, DirectCaller &caller, const std::vector<at::Tensor> &inputs,
              std::vector<at::Tensor> caches, py::object work) {
             const auto run = callback(std::move(work), [](const py::object &call) { call(); });
             return unlocked([&] { return caller.call(model, inputs, std::move(caches), run); });
           })
      .def(
          "update",
          [](Model &model, const std::vector<std::string> &names) {
            const StepResult result = model.updateSome(names);
            return std::tuple(result.gradientNorm, result.skipped, result.lossScale);
          },
          Unlocked())
      .def("zero_grad", &Model::zeroGrad, Unlocked())
      .def("clear_gradients", &Model::clearGradients, Unlocked())
      .def("move_gradients_to_host", &Model::moveGradientsToHost, Unlocked())
      .def("gradient_names", &Model::gradientNames)
      .def("gradient", &Model::gradient, Unlocked())
      .def("set_gradient", &Model::setGradient, Unlocked())
      .def("gradient_norm", &Model::gradientNorm, Unlocked())
      .def("scale_gradients", &Model::scaleGradients, Unlocked())
      .def("stop_loss_scaling", &Model::stopLossScaling, Unlocked())
      .def("unfreeze", &Model::unfreeze, Unlocked())
      .def("quantized_names", &Model::quantizedNames)
      .def("tensor", &Model::tensor, Unlocked())
      .def("set_hyperparameters",
           [](Model &model, const std::vector<std::string> &names, const py::kwargs &given) {
             const auto number = [&](const char *name) { return given[name].cast<double>(); };
             const Hyperparameters values{
                 number("lr"),           number("beta1"),
                 number("beta2"),        number("eps"),
                 number("weight_decay"), choice<Optimizer>(given, "optimizer", {"adamw", "adam", "sgd"})};
             unlocked([&] { model.setHyperparameters(names, values); });
           })
      .def("update_only", &Model::updateOnly, Unlocked())
      .def("set_clip", &Model::setClip, Unlocked())
      .def("train", &Model::train, Unlocked())
      .def("steps", [](const Model &model) { return model.position().steps; })
      .def("set_steps", &Model::setSteps)
      .def(
          "state",
          [](Model &model, bool onlyRank0, Type type) {
            return model.state({onlyRank0, type});
          },
          Unlocked())
      .def(
          "static_module",
          [](Model &model, bool onlyRank0, Type type) {
            return model.staticModule({onlyRank0, type});
          },
          Unlocked())
      .def("load_state", &Model::loadState, Unlocked())
      .def("updated_names", &Model::updatedNames)
      .def("optimizer_state", &Model::optimizerState, Unlocked())
      .def("load_optimizer_state", &Model::loadOptimizerState, Unlocked())
      .def("save_checkpoint", &Model::saveCheckpoint, Unlocked())
      .def(
          "load_checkpoint", [](Model &model, const std::string &folder) { model.loadCheckpoint(folder); },
          Unlocked())
      .def("report", [](const Model &model) { return describe(unlocked([&] { return model.report(); })); })
      .def("planned_peaks", &Model::plannedPeaks, Unlocked())
      .def("html_report", &Model::htmlReport, Unlocked())
      .def("ir", &Model::ir, Unlocked())
      .def("trace_next_step", &Model::traceNextStep, Unlocked())
      .def("timeline", &Model::timeline, Unlocked());
}

/// Python decides when a tracker and its scopes end, so each is let go of by hand.
struct Tracker {
  std::optional<MemoryTracker> tracker{std::in_place};
  std::vector<MemoryTracker::Scope> scopes;
};

void bindTracker(py::module_ &module) {
  py::class_<MemorySnapshot>(module, "MemorySnapshot")
      .def_readonly("total_bytes", &MemorySnapshot::totalBytes)
      .def_readonly("categories", &MemorySnapshot::categories);
  py::class_<Tracker>(module, "Tracker")
      .def(py::init())
      .def("close",
           [](Tracker &self) {
             self.scopes.clear();
             self.tracker.reset();
           })
      .def("track", [](Tracker &self, const NamedTensors &parameters,
                       const NamedTensors &buffers) { self.tracker.value().track(parameters, buffers); })
      .def("track_model", [](Tracker &self, const Model &model) { self.tracker.value().track(model); })
      .def("track_input",
           [](Tracker &self, const at::Tensor &input) { self.tracker.value().trackInputs({input}); })
      .def("track_optimizer_state",
           [](Tracker &self, const std::vector<at::Tensor> &state) {
             self.tracker.value().trackOptimizerState(state);
           })
      .def("enter_module",
           [](Tracker &self, const std::string &name) {
             self.scopes.push_back(self.tracker.value().module(name));
           })
      .def("enter_update", [](Tracker &self) { self.scopes.push_back(self.tracker.value().update()); })
      .def("leave",
           [](Tracker &self) {
             if (!self.scopes.empty())
               self.scopes.pop_back();
           })
      .def("current", [](const Tracker &self) { return self.tracker.value().current(); })
      .def("peak", [](const Tracker &self) { return self.tracker.value().peak(); })
      .def("module_peaks", [](const Tracker &self) { return self.tracker.value().modulePeaks(); })
      .def("reset_peaks", [](Tracker &self) { self.tracker.value().resetPeaks(); });
}

} // namespace
} // namespace memopt::python

PYBIND11_MODULE(_C, module) {
  using namespace memopt::python;
  translateErrors();
  module.def("replace_signal_handler", &replaceSignalHandler).def("set_class_attribute", &setClassAttribute);
  bindSources(module);
  bindModel(module);
  bindTracker(module);
  bindEntries<memopt::Callable>(module);
  bindEntries<torch::jit::Module>(module);
}
