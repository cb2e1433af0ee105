// The tensors that a program has registered with one communicator.
#ifndef SHOAL_TORCHCOMMS_REGISTRATIONS_H
#define SHOAL_TORCHCOMMS_REGISTRATIONS_H

#include <map>

#include "../torch/group.h"

namespace shoal::torchcomms {

// Peers map a registered tensor of a GPU, so its memory is kept until they have let go. Host memory needs no mapping,
// and is only counted. A tensor that is added twice must be removed twice.
class Registrations {
 public:
  void add(Group& group, const at::Tensor& tensor);
  // The group is null once it is closed, which has ended its mappings.
  void remove(Group* group, const at::Tensor& tensor);
  // Registers them all with the group that replaces a closed one.
  void renew(Group& group);
  // The group must be closed.
  void clear() { entries_.clear(); }

 private:
  using Range = std::pair<void*, size_t>;
  struct Entry {
    c10::Storage storage;
    shoal_registration handle = 0;
    int uses = 0;
  };

  static shoal_registration map(Group& group, c10::Device device, Range range);

  std::map<Range, Entry> entries_;
};

}  // namespace shoal::torchcomms

#endif
