// Lets python/shoal/torch/_flight_recorder.py act at the right moments of a group's life.
#ifndef SHOAL_TORCH_C10D_FLIGHT_RECORDING_H
#define SHOAL_TORCH_C10D_FLIGHT_RECORDING_H

#include <functional>
#include <utility>

namespace shoal {

// Each action runs at most once, and is then dropped, since it refers to the group.
struct FlightRecording {
  // PyTorch names a group once it is whole.
  void begin() {
    if (auto action = std::exchange(on_begin, nullptr)) action();
  }
  void end() {
    if (auto action = std::exchange(on_end, nullptr)) action();
  }

  std::function<void()> on_begin, on_end;
};

}  // namespace shoal

#endif
