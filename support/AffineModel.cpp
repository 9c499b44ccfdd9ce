#include "support/AffineModel.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/Support/MathExtras.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

namespace memopt {
namespace {

/// Older samples are forgotten, and with them any that has broken a formula.
constexpr size_t kMostSamples = 32;

/// Differences between numbers up to this size cannot overflow.
constexpr int64_t kLargest = int64_t{1} << 60;

/// A column is its first value plus `step` times `direction`. Two columns are affine functions of each other
/// exactly if they have one direction.
struct Line {
  llvm::SmallVector<int64_t, 8> direction;
  int64_t step = 0; ///< 0 for a constant.
};

bool isTooLarge(int64_t value) { return value > kLargest || value < -kLargest; }

std::optional<Line> lineThrough(llvm::ArrayRef<int64_t> column) {
  if (llvm::is_splat(column))
    return Line{};
  if (llvm::any_of(column, isTooLarge))
    return std::nullopt;
  Line line;
  for (int64_t value : column)
    line.step = std::gcd(line.step, line.direction.emplace_back(value - column.front()));
  if (*llvm::find_if(line.direction, [](int64_t change) { return change != 0; }) < 0)
    line.step = -line.step;
  for (int64_t &change : line.direction)
    change /= line.step;
  return line;
}

/// Code treats negative numbers, 0 and 1 apart.
bool isOfKnownKind(llvm::ArrayRef<int64_t> column, int64_t value) {
  const auto kindOf = [](int64_t number) { return std::clamp<int64_t>(number, -1, 2); };
  return llvm::any_of(column, [&](int64_t seen) { return kindOf(seen) == kindOf(value); });
}

/// A line goes through any two points, so those alone say nothing about a third.
bool isConfirmed(llvm::ArrayRef<int64_t> direction, int64_t steps) {
  const std::set<int64_t> points(direction.begin(), direction.end());
  return points.size() > 2 || points.contains(steps);
}

} // namespace

void AffineModel::Table::add(llvm::ArrayRef<int64_t> row) {
  if (columns.empty()) {
    columnOf.assign(row.size(), 0);
    columns.emplace_back();
  }
  const size_t place = columns.front().size();
  std::map<std::pair<int32_t, int64_t>, int32_t> splits;
  for (auto [id, value] : llvm::zip(columnOf, row)) {
    if (columns[id].size() == place)
      columns[id].push_back(value);
    if (columns[id].back() == value)
      continue;
    const auto [split, isNew] = splits.try_emplace({id, value}, columns.size());
    if (isNew)
      columns.emplace_back(Column(columns[id])).back() = value;
    id = split->second;
  }
  if (row.empty())
    columns.clear();
  for (Column &column : columns)
    if (column.size() > kMostSamples)
      column.erase(column.begin());
}

std::optional<std::vector<int64_t>> AffineModel::Table::byColumn(llvm::ArrayRef<int64_t> row) const {
  if (row.size() != columnOf.size())
    return std::nullopt;
  std::vector<int64_t> values(columns.size());
  for (const auto [id, value] : llvm::zip(columnOf, row))
    values[id] = value;
  for (const auto [id, value] : llvm::zip(columnOf, row))
    if (values[id] != value)
      return std::nullopt;
  return values;
}

bool AffineModel::Table::has(llvm::ArrayRef<int64_t> values, size_t sample) const {
  return std::ranges::equal(values, columns, {}, {}, [&](const Column &column) { return column[sample]; });
}

void AffineModel::learn(llvm::ArrayRef<int64_t> given, llvm::ArrayRef<int64_t> wanted) {
  if (given.size() != inputs.columnOf.size() || wanted.size() != outputs.columnOf.size())
    *this = {};
  const auto in = inputs.byColumn(given), out = outputs.byColumn(wanted);
  for (size_t sample = 0; in && out && sample < samples; ++sample)
    if (inputs.has(*in, sample) && outputs.has(*out, sample))
      return;
  inputs.add(given);
  outputs.add(wanted);
  samples = std::min(samples + 1, kMostSamples);
}

std::optional<std::vector<int64_t>> AffineModel::predict(llvm::ArrayRef<int64_t> given) const {
  const std::optional<std::vector<int64_t>> values = inputs.byColumn(given);
  if (!values)
    return std::nullopt;
  bool isKnown = false;
  for (size_t sample = 0; sample < samples; ++sample)
    isKnown |= inputs.has(*values, sample);
  if (samples < kFewestSamples && !isKnown)
    return std::nullopt;

  // How many steps the new numbers lie along each direction.
  std::map<decltype(Line::direction), int64_t> stepsAlong;
  for (const auto &[column, value] : llvm::zip(inputs.columns, *values)) {
    const std::optional<Line> line = lineThrough(column);
    if (line && line->step == 0 && value == column.front())
      continue;
    if (!line || line->step == 0 || isTooLarge(value) || (value - column.front()) % line->step != 0 ||
        !isOfKnownKind(column, value))
      return std::nullopt;
    const int64_t steps = (value - column.front()) / line->step;
    if (stepsAlong.try_emplace(line->direction, steps).first->second != steps)
      return std::nullopt;
  }

  std::vector<int64_t> found;
  for (const Column &column : outputs.columns) {
    int64_t &value = found.emplace_back(column.front());
    const std::optional<Line> line = lineThrough(column);
    if (line && line->step == 0)
      continue;
    const auto along = line ? stepsAlong.find(line->direction) : stepsAlong.end();
    int64_t change = 0;
    if (along == stepsAlong.end() || !isConfirmed(along->first, along->second) ||
        llvm::MulOverflow(along->second, line->step, change) || llvm::AddOverflow(value, change, value) ||
        !isOfKnownKind(column, value))
      return std::nullopt;
  }
  std::vector<int64_t> wanted;
  wanted.reserve(outputs.columnOf.size());
  for (int32_t id : outputs.columnOf)
    wanted.push_back(found[id]);
  return wanted;
}

} // namespace memopt
