#include "report/Report.h"

#include "report/Html.h"
#include "report/Sections.h"

namespace memopt::report {
namespace {

std::string countOf(int64_t parameters) {
  const auto count = static_cast<double>(parameters);
  return count >= 1e9   ? format("{0:f1} billion", count / 1e9)
         : count >= 1e6 ? format("{0:f1} million", count / 1e6)
                        : std::to_string(parameters);
}

std::string tile(const char *label, const std::string &value, const std::string &note) {
  return format("<div><dt>{0}</dt><dd>{1}<small>{2}</small></dd></div>", label, value, note);
}

std::string header(const Facts &facts, const char *mode, const std::string &lastTile) {
  const std::string without = facts.resident > facts.budget
                                  ? format("{0:f1}× the budget", ratio(facts.resident, facts.budget))
                                  : "within the budget";
  return format("<header><h1>{0}</h1><p>{1} on {2}, {3} · {4} parameters · {5}</p></header>\n",
                escape(facts.title), facts.trains ? "Training" : "Inference", escape(facts.device),
                facts.amp == "off" ? "no mixed precision" : escape(facts.amp), countOf(facts.parameterCount),
                mode) +
         "<dl class=tiles>" +
         tile("Device memory", toString(facts.peak), "budget " + toString(facts.budget)) +
         tile("With no budget", toString(facts.resident), without) +
         tile("Copied per step", toString(facts.toDevice + facts.toHost),
              toString(facts.host) + " on the host" +
                  (facts.withDisk > Bytes{} ? "; " + toString(facts.withDisk) + " of copies use the disk"
                                            : "")) +
         lastTile + "</dl>\n";
}

std::string sizes(const char *heading, std::initializer_list<std::pair<Key, Bytes>> parts) {
  std::vector<Share> shares;
  for (const auto &[key, size] : parts)
    if (size > Bytes{})
      shares.push_back({key, static_cast<double>(size.count), toString(size)});
  return format("<h3>{0}</h3>{1}", heading, shares.empty() ? "None." : labelledBar(shares));
}

} // namespace

std::string plannedPage(const Facts &facts, const Plan &plan) {
  const Schedule schedule(plan.graph, plan.summary);
  const std::string time =
      tile("Predicted step", toString(plan.summary.time), "no plan beats " + toString(plan.bound.time));
  return document(facts.title, header(facts, "planned by mem-opt", time) +
                                   stepSection(facts, plan, schedule) + limitsSection(facts, plan, schedule) +
                                   sweepSection(facts, plan) + modulesSection(facts, plan));
}

std::string pagedPage(const Facts &facts, const std::string &pagedBecause) {
  std::string advice =
      "<li><b>A plan is usually faster.</b> A model is planned if its operators do not depend "
      "on tensor values, and " +
      code("--mode paged") + " is not given.</li>";
  if (facts.resident > facts.budget)
    advice += "<li><b>More memory would help.</b> In about " + toString(facts.resident) +
              ", nothing needs to be evicted.</li>";
  const std::string limits = section("limits", "What limits the speed",
                                     "Tensors are fetched as operators ask for them, so there is no schedule "
                                     "to draw and no time to predict. The reason: " +
                                         escape(pagedBecause) + ".",
                                     "<ul class=advice>" + advice + "</ul>");
  std::string measured =
      sizes("Copies", {{{"blue", "to the device"}, facts.toDevice}, {{"sky", "to the host"}, facts.toHost}}) +
      sizes("Activations that were evicted",
            {{{"sky", "offloaded"}, facts.offloaded}, {{"amber", "recomputed"}, facts.recomputed}});
  if (facts.trains)
    measured += sizes("Optimizer state",
                      {{{"teal", "updated on the device"}, facts.stateResident + facts.stateStreamed},
                       {{"violet", "updated on the CPU"}, facts.stateOnHost}});
  return document(facts.title, header(facts, "paged by mem-opt",
                                      tile("Smallest budget", toString(facts.minimum), "the largest call")) +
                                   limits + section("step", "The last step", "As measured.", measured));
}

} // namespace memopt::report
