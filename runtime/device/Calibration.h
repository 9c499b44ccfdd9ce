/// \file
/// Measures the rates that the solver needs, and stores them as a machine description.
#pragma once

#include "runtime/device/Device.h"
#include "support/Machine.h"

namespace memopt::runtime {

/// The most device memory that a calibration can use.
inline constexpr Bytes kCalibrationBytes{256 << 20};

/// This machine's rates, from the cache or else measured, in about a second, within `scratch`. A measurement
/// in much less than `kCalibrationBytes` is rough, and is not cached.
Machine calibrate(Device &device, std::byte *scratch, Bytes scratchSize);

} // namespace memopt::runtime
