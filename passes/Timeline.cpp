#include "passes/Timeline.h"

#include <llvm/ADT/DenseMap.h>
#include <llvm/Support/JSON.h>

#include <array>

namespace memopt::passes {
namespace {

namespace json = llvm::json;

constexpr std::array<const char *, kLaneCount> kLaneNames{"compute", "to device", "to host", "host"};
constexpr std::array kPhaseNames{"forward", "backward", "update"};

std::string asText(const std::string &bytes) { return json::isUTF8(bytes) ? bytes : json::fixUTF8(bytes); }

json::Object label(const char *what, int process, int64_t track, const char *name) {
  return json::Object{
      {"ph", "M"}, {"name", what}, {"pid", process}, {"tid", track}, {"args", json::Object{{"name", name}}}};
}

json::Object slice(const ir::Graph &plan, const ir::Node &node, const Span &span, int process) {
  json::Object event{{"ph", "X"},
                     {"pid", process},
                     {"tid", static_cast<int64_t>(indexOf(node.lane))},
                     {"ts", span.start.count() * 1e6},
                     {"dur", (span.end - span.start).count() * 1e6}};
  if (node.kind == ir::NodeKind::Call) {
    event["name"] = asText(node.op);
    event["cat"] = node.replays ? "recompute" : kPhaseNames[static_cast<size_t>(node.phase)];
    event["args"] = json::Object{{"node", node.id}, {"module", asText(node.module)}};
    return event;
  }
  const ir::Buffer &buffer = plan.buffers[node.buffer];
  event["name"] = buffer.name.empty() ? "activation" : asText(buffer.name);
  event["cat"] = node.kind == ir::NodeKind::Prefetch ? "prefetch" : "offload";
  event["args"] = json::Object{{"node", node.id}, {"bytes", buffer.size.count}};
  return event;
}

} // namespace

std::string timeline(const ir::Graph &plan, llvm::ArrayRef<Span> predicted, llvm::ArrayRef<Span> measured) {
  llvm::DenseMap<ir::NodeId, const ir::Node *> nodes;
  for (const ir::Node &node : plan.nodes)
    nodes[node.id] = &node;
  json::Array events;
  const auto addProcess = [&](int process, const char *name, llvm::ArrayRef<Span> spans) {
    if (spans.empty())
      return;
    events.push_back(label("process_name", process, 0, name));
    for (size_t lane = 0; lane < kLaneCount; ++lane)
      events.push_back(label("thread_name", process, static_cast<int64_t>(lane), kLaneNames[lane]));
    for (const Span &span : spans)
      events.push_back(slice(plan, *nodes.lookup(span.node), span, process));
  };
  addProcess(1, "predicted", predicted);
  addProcess(2, "measured", measured);
  std::string text;
  llvm::raw_string_ostream out(text);
  out << json::Value(json::Object{{"displayTimeUnit", "ms"}, {"traceEvents", std::move(events)}}) << '\n';
  return out.str();
}

} // namespace memopt::passes
