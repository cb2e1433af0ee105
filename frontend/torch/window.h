// A tensor that a group's other ranks may put into.
#ifndef SHOAL_TORCH_WINDOW_H
#define SHOAL_TORCH_WINDOW_H

#include "group.h"

namespace shoal {

// Its calls only fill batches, which the front end launches like any other. Each window counts its own signals.
// It is used from one thread at a time.
class Window {
 public:
  explicit Window(std::shared_ptr<Group> group) : group(std::move(group)) {}
  Window(const Window&) = delete;
  // Closes it on this rank alone.
  ~Window();

  // Every rank calls these two. Without `owning`, the program keeps the tensor's memory alive.
  void open(const at::Tensor& tensor, bool owning);
  void close();

  Batch put(const at::Tensor& tensor, int64_t peer, int64_t offset) const;
  Batch signal(int64_t peer) const { return signalling(SHOAL_SIGNAL, peer); }
  Batch wait_signal(int64_t peer) const { return signalling(SHOAL_WAIT_SIGNAL, peer); }

  // Whether a rank's part is mapped in this process.
  bool reaches(int64_t rank) const { return rank == group->rank ? (check_open(), true) : bool(part(rank).first); }
  // A view of that part, with this rank's type, and its shape too if the sizes agree. It is good until the window
  // closes.
  at::Tensor map(int64_t rank) const;

  const std::shared_ptr<Group> group;

 private:
  void check_open() const;
  void release();
  Batch signalling(int kind, int64_t peer) const;
  std::pair<void*, size_t> part(int64_t rank) const;

  shoal_window handle_ = 0;
  int counter_ = 0;
  at::Tensor own_;  // which does not own its memory unless the window does
};

}  // namespace shoal

#endif
