#include "support/Shifts.h"

#include <map>

namespace memopt {
namespace {

class ShiftOrder {
public:
  ShiftOrder(llvm::ArrayRef<Shift> shifts, Bytes spare, Bytes end)
      : shifts(shifts), spare(spare), end(end), places(shifts.size()), visited(shifts.size()) {
    for (size_t index = 0; index < shifts.size(); ++index)
      if (shifts[index].size > Bytes{})
        occupants[*(places[index] = shifts[index].from)] = index;
    for (size_t index = 0; index < shifts.size(); ++index)
      if (!visited[index])
        bringHome(index);
  }

  std::vector<ShiftStep> steps;

private:
  /// One of the buffers that overlap the range now.
  std::optional<size_t> occupantOf(Bytes start, Bytes size) const {
    auto last = occupants.lower_bound(start + size);
    if (size == Bytes{} || last == occupants.begin())
      return std::nullopt;
    --last;
    return last->first + shifts[last->second].size > start ? std::optional(last->second) : std::nullopt;
  }

  void move(size_t index, std::optional<Bytes> to) {
    if (const std::optional<Bytes> from = std::exchange(places[index], to))
      occupants.erase(*from);
    if (to && shifts[index].size > Bytes{})
      occupants[*to] = index;
    steps.push_back({index, to});
  }

  void setAside(size_t index) {
    Bytes start = spare;
    while (const std::optional<size_t> other = occupantOf(start, shifts[index].size))
      start = aligned(*places[*other] + shifts[*other].size);
    move(index, start + shifts[index].size <= end ? std::optional(start) : std::nullopt);
  }

  void bringHome(size_t index) {
    visited[index] = true;
    const Shift &shift = shifts[index];
    // One that has been visited is waiting for this one, or is this one.
    while (const std::optional<size_t> other = occupantOf(shift.to, shift.size)) {
      if (visited[*other])
        setAside(*other);
      else
        bringHome(*other);
    }
    if (places[index] || shift.size == Bytes{})
      move(index, shift.to);
  }

  llvm::ArrayRef<Shift> shifts;
  Bytes spare, end;
  std::vector<std::optional<Bytes>> places;
  std::vector<bool> visited;
  std::map<Bytes, size_t> occupants; ///< By offset.
};

} // namespace

std::vector<ShiftStep> orderShifts(llvm::ArrayRef<Shift> shifts, Bytes spare, Bytes end) {
  return ShiftOrder(shifts, spare, end).steps;
}

} // namespace memopt
