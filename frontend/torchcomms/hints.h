// Reads the hints that Shoal knows. Others are for other backends, and are ignored.
#ifndef SHOAL_TORCHCOMMS_HINTS_H
#define SHOAL_TORCHCOMMS_HINTS_H

#include <optional>
#include <string>
#include <unordered_map>

#include "../torch/group.h"

namespace shoal::torchcomms {

using Hints = std::unordered_map<std::string, std::string>;

// One of SHOAL_COMPRESS_*, if the hints choose one.
std::optional<int> hinted_compression(const Hints& hints);

// The settings of a new communicator.
Group::Settings hinted_settings(const Hints& hints);

}  // namespace shoal::torchcomms

#endif
