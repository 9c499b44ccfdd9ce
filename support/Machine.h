/// \file
/// The rates that the simulator prices a plan with. The defaults only serve graphs planned from text.
#pragma once

#include "support/Units.h"

#include <string>

namespace memopt {

/// Each rate is measured alone, and then under the contention that its name gives.
struct Machine {
  std::string name = "nominal";
  Bandwidth toDevice{40e9}, toHost{45e9};
  Bandwidth toDeviceDuplex{27e9}, toHostDuplex{27e9}; ///< While the other direction copies too.
  Bandwidth toDeviceBusy{21e9}, toHostBusy{21e9};     ///< While the host updates as well.
  Bandwidth hostUpdate{90e9};                         ///< Bytes read plus written by the host's optimizer.
  Bandwidth hostUpdateBusy{70e9};                     ///< While both directions copy.
  double encodedShare = 0.5; ///< What is left of those two with 8-bit state, which takes more arithmetic.
  Bandwidth deviceUpdate{2500e9};       ///< Bytes read plus written by the device's optimizer.
  Seconds copyLatency{8e-6};            ///< Added to each copy.
  Seconds kernelLatency{2e-6};          ///< The time of a kernel that does next to nothing.
  Bandwidth interconnect{20e9};         ///< What one rank receives in a collective.
  Seconds hopLatency{5e-6};             ///< A collective takes this once per other rank.
  Bandwidth fromDisk{2e9}, toDisk{1e9}; ///< Measured on the files in use, so no machine file has them.
};

} // namespace memopt
