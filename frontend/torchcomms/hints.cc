#include "hints.h"

namespace shoal::torchcomms {

std::optional<int> hinted_compression(const Hints& hints) {
  if (hints.empty()) return {};
  auto hint = hints.find("compression");
  if (hint == hints.end()) return {};
  if (hint->second == "off") return SHOAL_COMPRESS_OFF;
  if (hint->second == "fp8") return SHOAL_COMPRESS_FP8;
  if (hint->second == "int8") return SHOAL_COMPRESS_INT8;
  if (hint->second == "int6") return SHOAL_COMPRESS_INT6;
  if (hint->second == "int4") return SHOAL_COMPRESS_INT4;
  if (hint->second == "auto") return SHOAL_COMPRESS_AUTO;
  refuse("compression is '", hint->second, "'; use one of off, fp8, int8, int6, int4, auto");
}

Group::Settings hinted_settings(const Hints& hints) {
  Group::Settings settings;
  if (hinted_compression(hints)) settings.push_back("SHOAL_LOW_PRECISION=" + hints.at("compression"));
  if (auto hint = hints.find("compression_min_bytes"); hint != hints.end()) {
    const std::string& least = hint->second;
    if (least.empty() || least.find_first_not_of("0123456789") != std::string::npos) {
      refuse("compression_min_bytes is '", least, "'; use a whole number from 0 up");
    }
    settings.push_back("SHOAL_LOW_PRECISION_MIN_BYTES=" + least);
  }
  return settings;
}

}  // namespace shoal::torchcomms
