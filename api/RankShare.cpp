#include "api/RankShare.h"

#include "runtime/Tensors.h"
#include "runtime/ranks/Ranks.h"
#include "support/Failure.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/xxhash.h>

#include <bit>

namespace memopt::api {
namespace {

/// As "Long[*, 128]". The first dimension is each rank's own.
std::string describeShapes(const Inputs &inputs) {
  std::vector<std::string> shapes;
  for (const at::Tensor &tensor : runtime::tensorsIn(inputs)) {
    if (!tensor.defined())
      continue;
    std::string &shape = shapes.emplace_back(c10::str(tensor.scalar_type(), tensor.dim() > 0 ? "[*" : "["));
    for (int64_t dim = 1; dim < tensor.dim(); ++dim)
      shape += ", " + std::to_string(tensor.size(dim));
    shape += "]";
  }
  return llvm::join(shapes, " ");
}

at::Tensor withRows(const at::Tensor &tensor, int64_t from, int64_t to) {
  if (!tensor.defined() || tensor.dim() == 0 || tensor.size(0) != from)
    return tensor;
  std::vector<int64_t> sizes = tensor.sizes().vec();
  sizes.front() = to;
  return tensor.new_zeros(sizes);
}

} // namespace

int64_t rowsOf(const Inputs &inputs) {
  for (const at::Tensor &tensor : runtime::tensorsIn(inputs))
    if (tensor.defined() && tensor.dim() > 0)
      return tensor.size(0);
  return 1;
}

RankShare shareBatch(Ranks &ranks, const char *topic, const Inputs &inputs, const std::string &planKey) {
  const int64_t ownRows = rowsOf(inputs);
  const std::vector<std::string> messages =
      ranks.exchange(topic, c10::str(ownRows, ":", llvm::xxHash64(planKey), "|", describeShapes(inputs)));
  RankShare share;
  int64_t total = 0, most = 0;
  const llvm::StringRef expected = llvm::StringRef(messages.front()).split('|').second;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const auto [key, shapes] = llvm::StringRef(messages[rank]).split('|');
    if (shapes != expected)
      throw Failure(c10::str("rank ", rank, " has a batch of other shapes than rank 0\nnote: it has ",
                             shapes.take_front(300).str(), ", and rank 0 has ",
                             expected.take_front(300).str()),
                    "let batches differ only in their first dimension; pad sequences to one length");
    const int64_t rows = std::stoll(key.str());
    total += rows;
    share.someAreIdle |= rows == 0;
    if (rows > most)
      std::tie(most, share.leader) = std::pair(rows, rank);
    share.key += key.str() + " ";
  }
  if (total == 0)
    throw Failure("the batch has no rows on any rank", "leave empty batches out");
  share.weight = static_cast<double>(ownRows) / static_cast<double>(total);
  if (share.isIdle())
    for (const c10::IValue &input : inputs)
      share.inputs.push_back(
          runtime::mapTensors(input, [&](const at::Tensor &tensor) { return withRows(tensor, 0, most); }));
  return share;
}

double meanLoss(Ranks &ranks, const RankShare &share, double loss) {
  const auto bits = std::bit_cast<uint64_t>(share.isIdle() ? 0 : loss * share.weight);
  double mean = 0;
  for (const std::string &part : ranks.exchange("averaging the loss", std::to_string(bits)))
    mean += std::bit_cast<double>(static_cast<uint64_t>(std::stoull(part)));
  return mean;
}

c10::IValue withoutRows(const c10::IValue &result, const RankShare &share) {
  const int64_t rows = rowsOf(share.inputs);
  return runtime::mapTensors(result, [&](const at::Tensor &tensor) {
    return tensor.defined() ? withRows(tensor, rows, 0).zero_() : tensor;
  });
}

} // namespace memopt::api
