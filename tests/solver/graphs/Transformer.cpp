#include "tests/solver/graphs/Transformer.h"

#include "tests/solver/graphs/Builder.h"

#include <llvm/ADT/STLExtras.h>

#include <map>

namespace memopt::testing {
namespace {

using namespace ir;

constexpr Bandwidth kMemory{2700e9};
constexpr double kMatmulFlops = 700e12, kAttentionFlops = 400e12;
constexpr Seconds kLaunch{2e-6};

/// Records a tape during the forward pass, and plays it backwards as autograd would.
class Model {
public:
  Model(const TransformerShape &shape, bool trains)
      : shape(shape), trains(trains), tokens(shape.batch * shape.length) {}

  Graph build(const passes::UpdateOptions &options, const Seat &seat) {
    const BufferId ids = builder.buffer({tokens * 8}, Role::Input);
    const BufferId table = weight(shape.vocabulary * shape.width);
    BufferId x = apply("embedding", bf16(shape.width), {table}, {ids}, 0, {ids});
    const BufferId angles = kernel("cos", {shape.length * 256}, {});
    for (int64_t layer = 0; layer < shape.layers; ++layer)
      x = feedForward(attend(x, angles));
    const BufferId logits = linear(normalize(x), shape.width, shape.vocabulary);
    const BufferId wide = apply("to_float", bf16(shape.vocabulary) * 2, {logits}, {});
    const BufferId scores = apply("log_softmax", builder.sizeOf(wide), {wide}, {});
    tape.back().saved = {scores};
    const BufferId loss = apply("nll_loss", {4}, {scores}, {ids}, 0, {ids});
    builder.call("copy", kLaunch, {loss, {builder.buffer({4}, Role::Output), Access::Define}});
    if (trains)
      differentiate(loss);
    return builder.finish(options, std::nullopt, seat);
  }

private:
  struct Entry {
    std::string op;
    BufferId result;
    std::vector<BufferId> inputs, saved;
    double flops;
    bool crossed = false; ///< Each input's gradient reads the other input.
  };

  Bytes bf16(int64_t columns) const { return {tokens * columns * 2}; }

  BufferId weight(int64_t elements, WeightFormat format = WeightFormat::SplitBF16) {
    const Bytes size{elements * elementSizes(format).weight};
    return parameters.emplace_back(builder.parameter(size, trains ? std::optional(format) : std::nullopt));
  }

  BufferId kernel(const std::string &op, Bytes size, const std::vector<BufferId> &reads, double flops = 0) {
    Bytes moved = size;
    for (BufferId read : reads)
      moved += builder.sizeOf(read);
    const Seconds time = kLaunch + std::max(moved / kMemory, Seconds(flops / kMatmulFlops));
    return builder.make(op, time, size, {reads.begin(), reads.end()});
  }

  BufferId apply(const std::string &op, Bytes size, std::vector<BufferId> inputs, std::vector<BufferId> saved,
                 double flops = 0, const std::vector<BufferId> &constants = {}) {
    std::vector<BufferId> reads = inputs;
    llvm::append_range(reads, constants);
    tape.push_back({op, kernel(op, size, reads, flops), std::move(inputs), std::move(saved), flops});
    return tape.back().result;
  }

  BufferId product(const std::string &op, Bytes size, BufferId a, BufferId b, double flops = 0) {
    apply(op, size, {a, b}, {}, flops);
    tape.back().crossed = true;
    return tape.back().result;
  }

  BufferId linear(BufferId x, int64_t in, int64_t out) {
    return product("mm", bf16(out), x, weight(in * out), 2.0 * static_cast<double>(tokens * in * out));
  }

  BufferId add(BufferId a, BufferId b) { return apply("add", builder.sizeOf(a), {a, b}, {}); }

  BufferId normalize(BufferId x) {
    const Bytes narrow = bf16(shape.width), row{tokens * 4};
    const BufferId wide = apply("to_float", narrow * 2, {x}, {});
    const BufferId mean = apply("mean", row, {apply("pow", narrow * 2, {wide}, {wide})}, {});
    const BufferId scale = apply("rsqrt", row, {mean}, {mean});
    const BufferId unit = apply("to_bf16", narrow, {product("mul", narrow * 2, wide, scale)}, {});
    return product("mul", narrow, unit, weight(shape.width, WeightFormat::F32));
  }

  BufferId rotate(BufferId x, BufferId angles) {
    const Bytes size = builder.sizeOf(x);
    const BufferId turned = apply("cat", size, {x}, {});
    const BufferId along = apply("mul", size, {x}, {angles}, 0, {angles});
    return add(along, apply("mul", size, {turned}, {angles}, 0, {angles}));
  }

  BufferId attend(BufferId x, BufferId angles) {
    const BufferId unit = normalize(x);
    const BufferId q = rotate(linear(unit, shape.width, shape.width), angles);
    const BufferId k = rotate(linear(unit, shape.width, shape.width), angles);
    const BufferId v = linear(unit, shape.width, shape.width);
    const double flops = 2.0 * static_cast<double>(tokens * shape.length * shape.width);
    const BufferId mixed =
        apply("attention", bf16(shape.width), {q, k, v}, {q, k, v}, flops * kMatmulFlops / kAttentionFlops);
    tape.back().saved.push_back(mixed);
    return add(x, linear(mixed, shape.width, shape.width));
  }

  BufferId feedForward(BufferId x) {
    const BufferId unit = normalize(x);
    const BufferId gate = linear(unit, shape.width, shape.hidden);
    const BufferId open = apply("silu", bf16(shape.hidden), {gate}, {gate});
    const BufferId gated = product("mul", bf16(shape.hidden), open, linear(unit, shape.width, shape.hidden));
    return add(x, linear(gated, shape.hidden, shape.width));
  }

  void differentiate(BufferId loss) {
    builder.beginBackward();
    std::map<BufferId, BufferId> gradients{{loss, kernel("ones", {4}, {})}};
    for (const Entry &entry : llvm::reverse(tape))
      for (size_t index = 0; index < entry.inputs.size(); ++index) {
        const BufferId input = entry.inputs[index];
        const Bytes size = builder.sizeOf(input);
        std::vector<BufferId> reads = entry.crossed ? std::vector{entry.inputs[1 - index]} : entry.saved;
        reads.push_back(gradients.at(entry.result));
        const BufferId gradient =
            entry.op == "add" ? reads.back() : kernel(entry.op + "_backward", size, reads, entry.flops);
        if (std::ranges::binary_search(parameters, input))
          builder.gradient(input, gradient);
        else if (const auto [sum, isFirst] = gradients.try_emplace(input, gradient); !isFirst)
          sum->second = kernel("add", size, {sum->second, gradient});
      }
  }

  const TransformerShape &shape;
  bool trains;
  int64_t tokens;
  Builder builder;
  std::vector<BufferId> parameters;
  std::vector<Entry> tape;
};

} // namespace

Graph transformerTraining(const TransformerShape &shape, const passes::UpdateOptions &options,
                          const Seat &seat) {
  return Model(shape, true).build(options, seat);
}

Graph transformerInference(const TransformerShape &shape) { return Model(shape, false).build({}, {}); }

} // namespace memopt::testing
