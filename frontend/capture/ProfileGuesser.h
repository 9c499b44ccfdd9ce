/// \file
/// Says what a call will return from what the same call of the model has returned for other shapes. Recording
/// a new shape then needs no kernel, and so does not wait for the device.
///
/// The executor checks each result against the plan, and copies one that has other strides.
#pragma once

#include "frontend/capture/Profile.h"
#include "support/AffineModel.h"

#include <unordered_map>

namespace memopt::frontend {

/// `call` has no results yet, and `place` is its position in its step.
class ProfileGuesser {
public:
  void learn(const ir::Node &call, size_t place, const Profile &profile);

  /// Its workspace is unknown.
  std::optional<Profile> guess(const ir::Node &call, size_t place) const;

private:
  struct Site {
    Profile last;
    uint64_t structure = 0; ///< Of `last`.
    AffineModel sizes;      ///< From the call's numbers.
    AffineModel layouts;    ///< Strides and bytes, from products of those sizes.
  };

  std::unordered_map<uint64_t, Site> sites;
};

} // namespace memopt::frontend
