#include "api/CheckpointTensors.h"

#include "frontend/files/TensorFile.h"
#include "runtime/Operators.h"
#include "runtime/Tensors.h"
#include "runtime/optimizer/Kernels.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <cstring>

namespace memopt::api {
namespace {

using ir::Role;
using runtime::StateTensor;

constexpr int64_t kBlock = 1 << 20; ///< Elements converted at a time.
constexpr int64_t kNarrowBytes = 2; ///< Of a bf16 or fp16 working copy.

/// Consecutive elements of one tensor, in the order in which the store keeps them.
struct Run {
  const StateTensor &tensor;
  int64_t first, count;
  std::byte *weight;
  std::array<std::byte *, 2> moments{}; ///< Null unless it is trained.
  std::byte *master = nullptr;          ///< Null unless it has one.

  bool endsTensor() const { return first + count == ir::elementCount(tensor.view); }
  int64_t bytesOf(int64_t elements) const {
    return elements * static_cast<int64_t>(c10::elementSize(tensor.originalType));
  }
};
using Visit = llvm::function_ref<void(const Run &)>;

void visitPiece(const StateTensor &tensor, const passes::Piece &piece, std::byte *weight, std::byte *state,
                Visit visit) {
  const ElementSizes sizes = elementSizes(*tensor.format);
  for (int64_t done = 0; done < piece.count; done += kBlock)
    visit({tensor,
           piece.first + done,
           std::min(kBlock, piece.count - done),
           weight + (piece.first + done) * sizes.weight,
           {state + piece.firstMoment.count + done * sizes.moment,
            state + piece.secondMoment.count + done * sizes.moment},
           sizes.master > 0 ? state + piece.master.count + done * sizes.master : nullptr});
}

void visitUntrained(const StateTensor &tensor, std::byte *data, Visit visit) {
  const int64_t count = ir::elementCount(tensor.view);
  for (int64_t done = 0; done < count; done += kBlock)
    visit({tensor, done, std::min(kBlock, count - done), data + done * ir::elementSize(tensor.view.dtype)});
}

/// A tensor that shares memory may have gaps or repeat elements, so it is visited through a copy.
void visitShared(StateTensor tensor, bool writes, std::byte *data, Visit visit) {
  const at::Tensor view = runtime::tensorAt(data, tensor.view, c10::kCPU);
  const at::Tensor copy = view.clone(c10::MemoryFormat::Contiguous);
  tensor.view = runtime::viewOf(copy);
  visitUntrained(tensor, static_cast<std::byte *>(copy.mutable_data_ptr()), visit);
  if (writes)
    runtime::copyInto(view, copy);
}

void visitChunk(runtime::Store &store, const passes::Chunk &chunk, bool writes, std::byte *weights,
                Visit visit) {
  for (const passes::ChunkMember &member : chunk.members) {
    const StateTensor &tensor = store.tensor(Role::Parameter, member.name);
    if (!tensor.format && tensor.sharesMemory())
      visitShared(tensor, writes, weights + member.offset.count, visit);
    else if (!tensor.format)
      visitUntrained(tensor, weights + member.offset.count, visit);
  }
  for (int32_t slice = 0; slice < std::ssize(chunk.slices); ++slice)
    store.access(Role::OptimizerState, chunk.sliceName(slice), writes, [&](std::byte *state) {
      for (const passes::ChunkMember &member : chunk.members)
        for (const passes::Piece &piece : member.pieces)
          if (piece.slice == slice)
            visitPiece(store.tensor(Role::Parameter, member.name), piece, weights + member.offset.count,
                       state, visit);
    });
}

/// Visits each tensor's runs in order. After a failure it walks on without visiting, as other ranks wait for
/// it.
void forEachRun(runtime::Store &store, const std::vector<frontend::ModelTensor> &tensors, bool writes,
                Visit visitor) {
  std::exception_ptr failure;
  const auto visit = [&](const Run &run) {
    try {
      if (!failure)
        visitor(run);
    } catch (const std::exception &) {
      failure = std::current_exception();
    }
  };
  for (const passes::Chunk &chunk : store.layout().wholeChunks())
    store.access(Role::Parameter, chunk.name, writes,
                 [&](std::byte *weights) { visitChunk(store, chunk, writes, weights, visit); });
  for (const frontend::ModelTensor &tensor : tensors)
    if (const std::string &name = tensor.state.name; tensor.state.role == Role::ModuleBuffer)
      store.access(Role::ModuleBuffer, name, writes, [&](std::byte *data) {
        visitUntrained(store.tensor(Role::ModuleBuffer, name), data, visit);
      });
  if (failure)
    std::rethrow_exception(failure);
}

bool isRowMajor(const ir::Operand &view) {
  int64_t stride = 1;
  for (size_t dim = view.sizes.size(); dim-- > 0; stride *= view.sizes[dim])
    if (view.sizes[dim] != 1 && view.strides[dim] != stride)
      return false;
  return true;
}

at::Tensor blankInStoreOrder(const StateTensor &tensor) {
  return at::empty_strided(shapeOf(tensor), {tensor.view.strides.data(), tensor.view.strides.size()},
                           tensor.originalType);
}

std::byte *addressOf(const Run &run, const at::Tensor &whole) {
  return static_cast<std::byte *>(whole.mutable_data_ptr()) + run.bytesOf(run.first);
}

/// Takes runs in the store's order. A tensor whose order is not the file's is held until it is complete.
class RunWriter {
public:
  explicit RunWriter(checkpoint::SafetensorsWriter &file) : file(file) {}

  void write(llvm::ArrayRef<std::string> names, const Run &run, const void *values) {
    if (isRowMajor(run.tensor.view))
      return append(names, values, run.bytesOf(run.count));
    if (run.first == 0)
      held[names.front()] = blankInStoreOrder(run.tensor);
    std::memcpy(addressOf(run, held.at(names.front())), values, run.bytesOf(run.count));
    if (run.endsTensor()) {
      const at::Tensor whole = held.extract(names.front()).mapped().contiguous();
      append(names, whole.const_data_ptr(), run.bytesOf(whole.numel()));
    }
  }

private:
  void append(llvm::ArrayRef<std::string> names, const void *values, int64_t size) {
    for (const std::string &name : names)
      file.append(name, values, size);
  }

  checkpoint::SafetensorsWriter &file;
  std::map<std::string, at::Tensor> held;
};

/// The reverse of `RunWriter`.
class RunReader {
public:
  explicit RunReader(const checkpoint::SafetensorsReader &file) : file(file) {}

  void read(const std::string &name, const Run &run, void *values) {
    if (isRowMajor(run.tensor.view))
      return file.read(name, run.bytesOf(run.first), values, run.bytesOf(run.count));
    if (run.first == 0)
      held[name] = blankInStoreOrder(run.tensor).copy_(readWhole(name, run));
    std::memcpy(values, addressOf(run, held.at(name)), run.bytesOf(run.count));
    if (run.endsTensor())
      held.erase(name);
  }

  at::Tensor readWhole(const std::string &name, const Run &run) const {
    at::Tensor whole = at::empty(shapeOf(run.tensor), run.tensor.originalType);
    file.read(name, 0, whole.mutable_data_ptr(), run.bytesOf(whole.numel()));
    return whole;
  }

private:
  const checkpoint::SafetensorsReader &file;
  std::map<std::string, at::Tensor> held;
};

/// The store has such a frozen weight only as a working copy, and keeps its source for the digits that lacks.
bool isRounded(const Run &run) {
  return !run.tensor.format && runtime::scalarType(run.tensor.view.dtype) != run.tensor.originalType;
}

WeightFormat roundingOf(const Run &run) {
  return run.tensor.view.dtype == ir::DType::BF16 ? WeightFormat::SplitBF16 : WeightFormat::MasterF16;
}

/// Reads the sources of rounded weights, run by run.
class Sources {
public:
  void read(const Run &run, float *values) {
    const at::Tensor &source = run.tensor.source;
    if (run.first == 0)
      dense = source.is_cpu() && source.is_non_overlapping_and_dense() && !source.is_neg()
                  ? source
                  : blankInStoreOrder(run.tensor).copy_(source);
    std::copy_n(dense.const_data_ptr<float>() + run.first, run.count, values);
    if (run.endsTensor()) {
      dense.reset();
      run.tensor.releaseSource(source);
    }
  }

private:
  at::Tensor dense;
};

/// Where forward has written to a rounded weight, the working copy overrules the source's `values`.
void applyWrites(const Run &run, float *values) {
  std::vector<uint16_t> untouched(run.count);
  optimizer::narrow(roundingOf(run), run.count, values, untouched.data(), nullptr);
  if (std::memcmp(untouched.data(), run.weight, run.count * kNarrowBytes) == 0)
    return;
  const auto *working = reinterpret_cast<const uint16_t *>(run.weight);
  for (int64_t index = 0; index < run.count; ++index)
    if (working[index] != untouched[index])
      values[index] = run.tensor.view.dtype == ir::DType::BF16
                          ? static_cast<float>(c10::BFloat16(working[index], c10::BFloat16::from_bits()))
                          : static_cast<float>(c10::Half(working[index], c10::Half::from_bits()));
}

} // namespace

checkpoint::TensorType storedTypeOf(const StateTensor &tensor) {
  return frontend::storedType(tensor.originalType, shapeOf(tensor));
}

void writeTensors(runtime::Store &store, const std::vector<frontend::ModelTensor> &tensors,
                  const MomentSuffixes &suffixes, checkpoint::SafetensorsWriter &model,
                  checkpoint::SafetensorsWriter &training) {
  std::map<std::string, std::vector<std::string>> names;
  for (const frontend::ModelTensor &tensor : tensors)
    names[tensor.state.name] = tensor.names;
  RunWriter weights(model), moments(training);
  Sources sources;
  std::vector<float> wide(kBlock);
  forEachRun(store, tensors, /*writes=*/false, [&](const Run &run) {
    if (run.master) {
      optimizer::widen(*run.tensor.format, run.count, run.weight, run.master, wide.data());
    } else if (isRounded(run)) {
      sources.read(run, wide.data());
      applyWrites(run, wide.data());
    }
    const bool widened = run.master || isRounded(run);
    weights.write(names.at(run.tensor.name), run, widened ? static_cast<void *>(wide.data()) : run.weight);
    for (size_t moment = 0; run.tensor.format && moment < suffixes.size(); ++moment)
      moments.write({run.tensor.name + suffixes[moment]}, run, run.moments[moment]);
  });
}

void lendTensors(runtime::Store &store, const std::vector<frontend::ModelTensor> &tensors) {
  forEachRun(store, tensors, /*writes=*/false, [](const Run &) {});
}

NamedTensors readMoments(runtime::Store &store, const std::vector<frontend::ModelTensor> &tensors,
                         const MomentSuffixes &suffixes) {
  const runtime::PlainDispatch plain;
  NamedTensors moments;
  std::map<std::string, at::Tensor> byName;
  forEachRun(store, tensors, /*writes=*/false, [&](const Run &run) {
    for (size_t moment = 0; run.tensor.format && moment < suffixes.size(); ++moment) {
      const std::string name = run.tensor.name + suffixes[moment];
      if (run.first == 0)
        moments.emplace_back(name, byName[name] = blankInStoreOrder(run.tensor));
      std::memcpy(addressOf(run, byName.at(name)), run.moments[moment], run.bytesOf(run.count));
    }
  });
  return moments;
}

void writeMoments(runtime::Store &store, const std::vector<frontend::ModelTensor> &tensors,
                  const MomentSuffixes &suffixes, const NamedTensors &moments) {
  const runtime::PlainDispatch plain;
  const std::map<std::string, at::Tensor> given(moments.begin(), moments.end());
  std::map<std::string, at::Tensor> held;
  forEachRun(store, tensors, /*writes=*/true, [&](const Run &run) {
    for (size_t moment = 0; run.tensor.format && moment < suffixes.size(); ++moment) {
      const std::string name = run.tensor.name + suffixes[moment];
      if (run.first == 0) {
        const at::Tensor blank = blankInStoreOrder(run.tensor);
        held[name] = given.contains(name) ? blank.copy_(given.at(name)) : blank.zero_();
      }
      std::memcpy(run.moments[moment], addressOf(run, held.at(name)), run.bytesOf(run.count));
      if (run.endsTensor())
        held.erase(name);
    }
  });
}

void readTensors(runtime::Store &store, const std::vector<frontend::ModelTensor> &tensors,
                 const MomentSuffixes &suffixes, const checkpoint::Checkpoint &from) {
  RunReader weights(*from.model), moments(*from.training);
  Sources sources;
  std::vector<float> wide(kBlock), old(kBlock);
  bool sourceDiffers = false;
  forEachRun(store, tensors, /*writes=*/true, [&](const Run &run) {
    const std::string &name = run.tensor.name;
    const bool narrowed = run.master || isRounded(run);
    weights.read(name, run, narrowed ? static_cast<void *>(wide.data()) : run.weight);
    if (narrowed)
      optimizer::narrow(roundingOf(run), run.count, wide.data(), run.weight, run.master);
    if (isRounded(run)) {
      // A source is usually mapped from the model's file and costs no memory, so it stays if it can.
      sources.read(run, old.data());
      sourceDiffers |= std::memcmp(old.data(), wide.data(), run.bytesOf(run.count)) != 0;
      if (run.endsTensor() && std::exchange(sourceDiffers, false))
        const_cast<StateTensor &>(run.tensor).source =
            blankInStoreOrder(run.tensor).copy_(weights.readWhole(name, run));
    }
    for (size_t moment = 0; run.tensor.format && moment < run.moments.size(); ++moment) {
      if (moment < suffixes.size() && from.training->tensors().contains(name + suffixes[moment]))
        moments.read(name + suffixes[moment], run, run.moments[moment]);
      else
        std::memset(run.moments[moment], 0, run.bytesOf(run.count));
    }
  });
}

} // namespace memopt::api
