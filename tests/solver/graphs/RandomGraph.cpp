#include "tests/solver/graphs/RandomGraph.h"

#include "tests/solver/graphs/Builder.h"

#include <llvm/ADT/STLExtras.h>

#include <random>

namespace memopt::testing {
namespace {

using namespace ir;

class Generator {
public:
  Generator(uint32_t seed, const RandomGraphOptions &options) : random(seed), options(options) {}

  Graph run() {
    activations.push_back(builder.buffer(someSize(), Role::Input));
    for (Role role : {Role::ModuleBuffer, Role::ModuleBuffer, Role::Constant})
      statistics.push_back(builder.buffer(someSize(), role));
    for (int call = 0; call < options.forwardCalls; ++call)
      addForwardCall();
    builder.call("output", someTime(),
                 {recent(activations), {builder.buffer(someSize(), Role::Output), Access::Define}});
    if (options.trains)
      addBackwardPass();
    return builder.finish(options.update, Bytes{int64_t{1024} << below(6)}, options.seat);
  }

private:
  int below(size_t count) { return static_cast<int>(random() % count); }
  bool oneIn(size_t count) { return below(count) == 0; }
  Bytes someSize() { return {int64_t{4} * (1 + below(oneIn(4) ? 8192 : 1024))}; }
  Seconds someTime() { return Seconds(1e-6 * below(oneIn(3) ? 60 : 6)); }

  BufferId recent(llvm::ArrayRef<BufferId> buffers) {
    return buffers[buffers.size() - 1 -
                   below(oneIn(5) ? buffers.size() : std::min<size_t>(buffers.size(), 3))];
  }

  BufferId someParameter() {
    if (!parameters.empty() && oneIn(6))
      return recent(parameters);
    const WeightFormat format = oneIn(3) ? WeightFormat::F32 : WeightFormat::SplitBF16;
    const bool frozen = !options.trains || oneIn(6) != options.mostlyFrozen;
    parameters.push_back(builder.parameter(someSize(), frozen ? std::nullopt : std::optional(format)));
    if (!frozen)
      trainable.push_back(parameters.back());
    return parameters.back();
  }

  BufferId someResult() {
    if (oneIn(10))
      return builder.buffer({0}, oneIn(2) ? Role::HostValue : Role::Activation);
    return builder.buffer(someSize(), Role::Activation);
  }

  void addForwardCall() {
    std::vector<Mention> mentions{recent(activations), recent(activations)};
    if (oneIn(2))
      mentions.emplace_back(someParameter(), oneIn(15) ? Access::Write : Access::Read);
    if (oneIn(5))
      mentions.emplace_back(statistics[below(2)], oneIn(4) ? Access::Write : Access::Effect);
    if (oneIn(8))
      mentions.emplace_back(statistics[below(3)]);
    const bool inPlace = oneIn(4);
    if (inPlace)
      mentions.emplace_back(recent(activations), oneIn(6) ? Access::Define : Access::Write);
    for (int results = int{!inPlace} + int{oneIn(4)}; results > 0; --results)
      mentions.emplace_back(activations.emplace_back(someResult()), Access::Define);
    tape.push_back(mentions);
    if (oneIn(6))
      mentions.emplace_back(builder.buffer(someSize(), Role::Temporary), Access::Workspace);
    Node &node = builder.call("forward", someTime(), mentions);
    if (oneIn(6))
      node.draw = draws++;
  }

  void addBackwardPass() {
    builder.beginBackward();
    std::vector<BufferId> gradients{builder.buffer(someSize(), Role::Input)};
    for (size_t call = tape.size(); call-- > 0;) {
      std::vector<Mention> mentions{recent(gradients)};
      for (const Mention &mention : tape[call])
        if (!oneIn(3))
          mentions.emplace_back(mention.buffer);
      if (oneIn(20))
        mentions.emplace_back(activations[below(activations.size())], Access::Write);
      gradients.push_back(builder.make("backward", someTime(), someSize(), mentions));
      while (!trainable.empty() && (call == 0 || oneIn(3))) {
        const BufferId parameter = trainable.back();
        trainable.pop_back();
        if (!oneIn(10))
          builder.gradient(parameter,
                           builder.make("weight", someTime(), builder.sizeOf(parameter), {gradients.back()}));
      }
    }
  }

  std::mt19937 random;
  const RandomGraphOptions &options;
  Builder builder;
  std::vector<BufferId> activations, parameters, trainable, statistics;
  std::vector<std::vector<Mention>> tape;
  int32_t draws = 0;
};

} // namespace

Graph randomGraph(uint32_t seed, const RandomGraphOptions &options) { return Generator(seed, options).run(); }

} // namespace memopt::testing
