// The interpreter for a plan whose wires between hosts are compressed. A move with such a wire gives the bits of the
// host engine's coded.go. The others are copies, and are made as in any plan.
#include "compress_blocks.cuh"
#include "plan.cuh"

// A move as do_block takes it. Its packed targets come first, and at most one other follows.
struct CodedMove {
  const OperandRecord* records;
  const Operand* operands;
  char* kept;
  u32 source_count, slot_count, count, divisor;

  DEVICE Source source(u32 i) const { return {operands[i].at, records[i].coding & kPackedWire}; }
  DEVICE char* slot(u32 i) const { return operands[source_count + i].at; }
};

// A block of values takes all the registers that a thread has, so the move stays in shared memory.
struct CodedState : PlanState {
  CodedMove move;
};

struct CodedWire : Simple {
  static constexpr bool kCoded = true;

  static DEVICE u32 plain_bytes(OperandRecord r, u32 bytes) { return r.coding & kInCodedMove ? 0 : bytes; }

  static DEVICE u32 message_bytes(const PlanArgs& args, OperandRecord r, u32 bytes) {
    return r.coding & kPackedWire ? wire_bytes(bytes / type_bytes(args.call.type), args.format) : bytes;
  }

  static DEVICE void make_coded_moves(const PlanArgs& args, PlanState& state, const OperandRecord* records,
                                      StepRecord step, u32 slice) {
    const Collective& call = args.call;
    CodedMove& move = static_cast<CodedState&>(state).move;
#pragma unroll 1
    for (u32 i = 0; i < step.batch.moves; i++) {
      const Move m = state.table.moves[i];
      const OperandRecord r = records[m.first];
      if (!(r.coding & kInCodedMove)) continue;
      const u32 last = m.first + m.sources + m.targets - 1, keeps = !(records[last].coding & kPackedWire);
      if (threadIdx.x == 0)
        move = {records + m.first,
                state.table.operands + m.first,
                keeps ? state.table.operands[last].at : nullptr,
                m.sources,
                m.targets - keeps,
                Slice(args, state, r, slice).bytes / type_bytes(call.type),
                m.final ? call.divisor : 0};
      sync_block();
#pragma unroll 1
      for (u32 block = threadIdx.x; block < blocks_of(move.count); block += blockDim.x)
        do_block(move, block, call.type, args.format);
      sync_block();
    }
  }
};

KERNEL(coded_plan, PlanArgs, args) {
  SHARED(CodedState, state);
  run_plan<Float32Sum, CodedWire>(args, state);
}
