// Starts waves and runs them, and has the functions that the Go side calls.
#include <memory>
#include <mutex>

#include "floats.h"
#include "memory.h"
#include "scalar.h"

namespace cdna {

// The twin of the Go type entry: what a kernel's descriptor and notes say.
struct Entry {
  const Program* program;
  u64 first_instruction, argument_bytes, shared_bytes, stack_bytes;
  u64 properties;      // a bit for each value that the first scalar registers hold
  u64 user_registers;  // how many those are
};

struct MachineKernel : emulator::Kernel {
  Entry entry;
  std::string own_name;
};

// A block and all that its waves use.
struct Workgroup : Block {
  Wave waves[kMostWaves];
  // The kernel's own argument, then the runtime's hidden ones.
  alignas(kLineBytes) u8 arguments[8 << 10];
  alignas(kLineBytes) u32 dispatch_packet[16];
};

// They are large, so they are used again, with whatever is left in their registers and shared memory.
class Workgroups {
 public:
  Workgroup* take() {
    std::lock_guard lock(mutex_);
    if (free_.empty()) return new Workgroup;
    Workgroup* group = free_.back();
    free_.pop_back();
    return group;
  }

  void give_back(Workgroup* group) {
    std::lock_guard lock(mutex_);
    free_.push_back(group);
  }

 private:
  std::mutex mutex_;
  std::vector<Workgroup*> free_;
};

Workgroups& workgroups = *new Workgroups;

Workgroup* start_block(const Thread& thread, const Entry& entry, const void* argument) {
  Workgroup* group = workgroups.take();
  const u32 threads = thread.block_size.x, blocks = thread.grid_size.x;
  group->running = (threads + kLanes - 1) / kLanes;
  group->shared.assign(entry.shared_bytes, 0xa5);
  group->caches.start_block();

  const struct {
    u32 blocks[3];
    u16 threads[3], remainders[3];
  } hidden = {{blocks, 1, 1}, {u16(threads), 1, 1}};
  memcpy(group->arguments, argument, entry.argument_bytes);
  memcpy(group->arguments + (entry.argument_bytes + 7) / 8 * 8, &hidden, sizeof hidden);
  const u32 packet[] = {0, threads | 1 << 16, 1, blocks * threads, 1, 1};
  memcpy(group->dispatch_packet, packet, sizeof packet);
  return group;
}

void set_first_registers(Wave& wave, const Entry& entry, const Workgroup& group) {
  wave.scalars = {};
  // By property: a buffer for the stack, the packet, the queue, the arguments. Any further ones stay zero.
  const std::pair<u32, const void*> values[] = {
      {4, nullptr}, {2, group.dispatch_packet}, {2, nullptr}, {2, group.arguments}};
  for (u32 property = 0, first = 0; property < std::size(values); property++) {
    if ((entry.properties >> property & 1) == 0) continue;
    wave.set_pair(first, reinterpret_cast<u64>(values[property].second));
    first += values[property].first;
  }
  wave.scalars[entry.user_registers] = wave.thread->block_index.x;
  wave.set_pair(kSharedBase, kSharedAperture);
  wave.set_pair(kPrivateBase, kPrivateAperture);
  const u32 first_thread = wave.number * kLanes;
  wave.threads = ~0ull >> (kLanes - std::min(kLanes, wave.thread->block_size.x - first_thread));
  wave.set_pair(kExec, wave.threads);
  for (u32 lane = 0; lane < kLanes; lane++) wave.vectors[0][lane] = first_thread + lane;
}

// The body of a fiber.
void run_wave(const void* argument) {
  Thread& thread = emulator::self();
  const Entry& entry = static_cast<const MachineKernel&>(thread.kernel()).entry;
  const Program& program = *entry.program;
  if (!thread.block_state()) thread.block_state() = start_block(thread, entry, argument);
  Workgroup* group = static_cast<Workgroup*>(thread.block_state());

  Wave& wave = group->waves[thread.thread_index.x];
  wave.thread = &thread, wave.program = &program, wave.block = group, wave.number = thread.thread_index.x;
  wave.stacks.resize(entry.stack_bytes * kLanes);
  wave.accesses = 0, wave.last_polls = {}, wave.polled_in_vain = false;
  set_first_registers(wave, entry, *group);

  for (wave.next = program.instructions + entry.first_instruction; wave.next;) {
    const Instruction& in = *wave.next++;
    if (u8& ran = program.ran[&in - program.instructions]; !ran) ran = in.scalar || wave.exec() != 0;
    in.opcode.run(wave, in);
  }

  group->caches.await(thread, wave.number, wave.accesses);
  if (--group->running > 0) return;
  group->caches.end_block(thread);
  workgroups.give_back(group);
}

Opcodes all_opcodes() {
  Opcodes op;
  add_control(op);
  add_scalar_arithmetic(op);
  add_lane_operations(op);
  add_bit_operations(op);
  add_integer_arithmetic(op);
  add_float_arithmetic(op);
  add_conversions(op);
  add_memory(op);
  return op;
}

#define EXPORT extern "C" __attribute__((visibility("default")))

// Returns null for a name that the interpreter does not know.
EXPORT const Opcode* cdna_opcode(const char* name) {
  static const Opcodes opcodes = all_opcodes();
  const auto found = opcodes.find(name);
  return found == opcodes.end() ? nullptr : &found->second;
}

// A kernel stays until the process ends.
EXPORT const emulator::Kernel* cdna_kernel(const Entry* entry, const char* name) {
  auto* kernel = new MachineKernel{{entry->argument_bytes, nullptr, 1, kLineBytes, run_wave, kLanes}, *entry, name};
  kernel->name = kernel->own_name.c_str();
  return kernel;
}

}  // namespace cdna
