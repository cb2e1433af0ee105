// What a program calls a group and its ranks, for Shoal's errors, status and traces.
#ifndef SHOAL_TORCH_NAMES_H
#define SHOAL_TORCH_NAMES_H

#include <cstdint>
#include <numeric>
#include <string>
#include <vector>

namespace shoal {

struct Names {
  // For a group of torch.distributed, whose default group lists no ranks and needs no name.
  static Names of_process_group(const std::string& name, const std::vector<uint64_t>& global_ranks, int size) {
    if (!global_ranks.empty()) return {name, {global_ranks.begin(), global_ranks.end()}};
    Names world{"", std::vector<int32_t>(size)};
    std::iota(world.job_ranks.begin(), world.job_ranks.end(), 0);
    return world;
  }

  // Whether a group's description is the program's own.
  static bool is_telling(const std::string& description) {
    return !description.empty() && description != "undefined" && description != "default_pg";
  }

  Names of_pair(int low, int high) const {
    if (job_ranks.empty()) return *this;
    if (low == high) return {group, {job_ranks[low]}};
    return {group, {job_ranks[low], job_ranks[high]}};
  }

  std::string group;
  std::vector<int32_t> job_ranks;  // empty leaves them to the launcher
};

}  // namespace shoal

#endif
