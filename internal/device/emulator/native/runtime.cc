// The functions that the Go side calls.
#include <thread>

#include "fiber.h"
#include "traps.h"

namespace emulator {

struct Machine {
  Machine(const Settings& settings, const Path* paths) : scheduler(queue, settings, paths), thread([this] { run(); }) {}

  void run() {
    const std::string trap = traps.guard([this] { scheduler.run(); });
    if (trap.empty()) return;
    queue.stop(scheduler.current() ? scheduler.current()->describe(trap.c_str()) : "a copy: " + trap);
  }

  Queue queue;
  Scheduler scheduler;
  Traps traps;
  std::thread thread;
};

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT Machine* machine_start(const Settings* settings, const Path* paths) { return new Machine(*settings, paths); }

EXPORT void machine_stop(Machine* machine) {
  machine->queue.stop("closed");
  machine->thread.join();
}

EXPORT void machine_free(Machine* machine) { delete machine; }

EXPORT void machine_reseed(Machine* machine, Word seed) { machine->scheduler.reseed(seed); }

EXPORT const char* machine_failure(Machine* machine) { return machine->queue.stop_reason(); }

EXPORT Ticket machine_submit(Machine* machine, const Work* work, const void* argument, const Ticket* after,
                             Word count) {
  return machine->queue.submit(*work, argument, after, count);
}

EXPORT Word machine_done(Machine* machine, Ticket ticket) { return machine->queue.done(ticket); }

EXPORT void machine_wait(Machine* machine, Ticket ticket) { machine->queue.wait(ticket); }

EXPORT Word machine_nanoseconds(Machine* machine, Word timer) { return machine->queue.nanoseconds(timer); }

EXPORT void machine_assign(Machine* machine, Word address, Word bytes, Word owner) {
  machine->scheduler.owners.assign(address, bytes, owner);
}

EXPORT Word machine_stored(Machine* machine, Word device, Word owner) {
  return machine->scheduler.routes.from(device)[owner].stored.get();
}

EXPORT Word machine_loaded(Machine* machine, Word device, Word owner) {
  return machine->scheduler.routes.from(device)[owner].loaded.get();
}

EXPORT Word machine_resident_blocks(Machine* machine, Word device) {
  return machine->scheduler.resident_blocks(device);
}

}  // namespace emulator
