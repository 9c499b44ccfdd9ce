/// \file
/// Picks a share of the bytes in a sequence of items, spread evenly over it.
#pragma once

#include "support/Units.h"

namespace memopt {

class EvenShare {
public:
  /// At any time, the items picked so far hold at most that share, about that share, or at least that share.
  enum class Rounding : uint8_t { Down, Nearest, Up };

  EvenShare(double share, Rounding rounding) : share(share), rounding(rounding) {}
  EvenShare(Bytes part, Bytes whole, Rounding rounding)
      : EvenShare(whole > Bytes{} ? static_cast<double>(part.count) / static_cast<double>(whole.count) : 0,
                  rounding) {}

  /// Offers the next item. Later ones make up for one that is due but not `isAllowed`.
  bool picks(Bytes size, bool isAllowed = true) {
    owed += scaled(size, share);
    const bool isDue = rounding == Rounding::Down      ? owed >= size
                       : rounding == Rounding::Nearest ? owed * 2 > size
                                                       : owed > Bytes{};
    if (isDue && isAllowed)
      owed -= size;
    return isDue && isAllowed;
  }

private:
  double share;
  Rounding rounding;
  Bytes owed;
};

} // namespace memopt
