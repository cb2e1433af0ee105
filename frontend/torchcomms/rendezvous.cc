#include "rendezvous.h"

#include <limits.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <comms/torchcomms/utils/Utils.hpp>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace shoal::torchcomms {
namespace {

// A handle is "shoal/TOKEN", or "shoal/TOKEN@HOST:PORT" if its rank serves a store.
constexpr std::string_view kHandleStart = "shoal/";

std::string variable(const char* name) { return torch::comms::env_to_value<std::string>(name, ""); }

// Zero if the text is no port.
uint16_t parse_port(std::string_view text) {
  uint16_t port = 0;
  return std::from_chars(text.data(), text.data() + text.size(), port).ptr == text.data() + text.size() ? port : 0;
}

c10::intrusive_ptr<c10d::TCPStore> open_store(const std::string& host, uint16_t port, bool serve, Timeout timeout) {
  c10d::TCPStoreOptions options;
  options.port = port;
  options.isServer = serve;
  options.waitWorkers = false;
  options.timeout = timeout;
  options.multiTenant = port != 0;  // init_process_group may serve the launcher's port too
  return c10::make_intrusive<c10d::TCPStore>(host, options);
}

std::string arrival_key(int rank) { return c10::str("arrived/", rank); }

// Rank 0 waits here before it joins, so this is where it learns of ranks that were never started.
void await_arrivals(c10d::Store& store, int size, Timeout timeout) {
  std::vector<std::string> keys;
  for (int rank = 1; rank < size; rank++) keys.push_back(arrival_key(rank));
  try {
    store.wait(keys);
  } catch (const c10::DistStoreError&) {
    std::vector<int> absent;
    for (int rank = 1; rank < size; rank++) {
      if (!store.check({arrival_key(rank)})) absent.push_back(rank);
    }
    if (absent.empty()) return;
    throw Error(SHOAL_TIMEOUT, c10::str("timed out: rank ", c10::Join(", ", absent), " did not join in ",
                                        timeout.count() / 1e3, " s; check that every rank was started"));
  }
}

// Meets on the launcher's port, and moves to a store on a free one. As with Torchcomms' own backends, the program may
// then serve a store of its own on the launcher's.
StorePointer store_on_free_port(const std::string& host, uint16_t port, int rank, int size, Timeout timeout) {
  const std::string key = "shoal/torchcomms/port";
  auto meeting = open_store(host, port, rank == 0, timeout);
  auto store = open_store(host, rank == 0 ? 0 : parse_port(meeting->get_to_str(key)), rank == 0, timeout);
  store->set(arrival_key(rank), std::vector<uint8_t>{});
  if (rank == 0) {
    meeting->Store::set(key, std::to_string(store->getPort()));
    await_arrivals(*store, size, timeout);
  }
  return store;
}

// It is kept for good: rank 0 may be its server, and others may already be making their next communicator.
StorePointer launcher_store(int rank, int size, Timeout timeout) {
  std::string host = variable("MASTER_ADDR");
  uint16_t port = parse_port(variable("MASTER_PORT"));
  if (host.empty() || !port) {
    refuse("there is no store; start the program with torchrun, set MASTER_ADDR and MASTER_PORT, or pass one");
  }
  static std::mutex mutex;
  static auto& stores = *new std::map<std::pair<std::string, uint16_t>, StorePointer>;
  std::lock_guard lock(mutex);
  StorePointer& store = stores[{host, port}];
  if (!store && variable("TORCHELASTIC_USE_AGENT_STORE") == "True") store = open_store(host, port, false, timeout);
  if (!store) store = store_on_free_port(host, port, rank, size, timeout);
  return with_prefix("torchcomms/" + variable("TORCHELASTIC_RESTART_COUNT"), store);  // torchrun's outlives a restart
}

std::string host_name() {
  char name[HOST_NAME_MAX + 1] = {};
  gethostname(name, HOST_NAME_MAX);
  return name;
}

// Every rank puts a set in the same order.
std::vector<std::string> in_rank_order(const torch::comms::ReconfigureOptions& options) {
  if (auto* list = std::get_if<std::vector<std::string>>(&options.handles)) return *list;
  auto& set = std::get<std::unordered_set<std::string>>(options.handles);
  std::vector<std::string> handles(set.begin(), set.end());
  std::sort(handles.begin(), handles.end());
  return handles;
}

}  // namespace

StorePointer with_prefix(const std::string& prefix, StorePointer store) {
  return c10::make_intrusive<c10d::PrefixStore>(prefix, std::move(store));
}

Membership launched_membership(const torch::comms::CommOptions& options) {
  int rank, size;
  try {
    std::tie(rank, size) = torch::comms::query_ranksize();
  } catch (const std::runtime_error& error) {
    refuse("the rank is unknown; start the program with torchrun, or set RANK and WORLD_SIZE (", error.what(), ")");
  }
  if (options.store) return {options.store, rank, size};
  if (size == 1) return {c10::make_intrusive<c10d::HashStore>(), rank, size};
  return {launcher_store(rank, size, options.timeout), rank, size};
}

InitHandle::InitHandle(const torch::comms::CommOptions& options) : given_(options.store) {
  std::random_device random;
  text_ = c10::str(kHandleStart, std::hex, random(), random(), random(), random());
  if (given_) return;
  auto hint = options.hints.find("address");
  std::string host = hint == options.hints.end() ? host_name() : hint->second;
  auto served = open_store(host, 0, true, options.timeout);
  text_ += c10::str("@", host, ":", served->getPort());
  served_ = std::move(served);
}

Membership InitHandle::membership(const torch::comms::ReconfigureOptions& options, Timeout timeout) const {
  std::vector<std::string> handles = in_rank_order(options);
  std::set<std::string_view> seen;
  for (const std::string& handle : handles) {
    if (handle.rfind(kHandleStart, 0) != 0) refuse("'", handle, "' is no handle; pass what get_init_handle returns");
    if (!seen.insert(handle).second) refuse("the handle ", handle, " is given twice; name each member once");
    if ((handle.find('@') == std::string::npos) != bool(given_)) {
      refuse("some members were made with a store and some without; pass the same one to all, or to none");
    }
  }
  auto own = std::find(handles.begin(), handles.end(), text_);
  if (own == handles.end()) refuse("this rank's handle is not among the members; a rank that leaves calls finalize");

  const std::string& first = handles.front();
  StorePointer store = given_ ? given_ : served_;
  if (!given_ && first != text_) {
    size_t host = first.find('@') + 1, colon = first.rfind(':');
    uint16_t port = colon > host ? parse_port(first.substr(colon + 1)) : 0;
    if (!port) refuse("the handle ", first, " is damaged; pass what get_init_handle returns");
    store = open_store(first.substr(host, colon - host), port, false, timeout);
  }
  return {with_prefix(c10::str(first, "/", options.uuid), store), int(own - handles.begin()), int(handles.size())};
}

}  // namespace shoal::torchcomms
