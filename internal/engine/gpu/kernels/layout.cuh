// What the kernels share with Go. layout.go declares the same things in the same order.
#pragma once
#include "platform.cuh"

constexpr u32 kMaxRanks = 64;
constexpr u32 kDepth = 4;
constexpr u32 kJournalLength = 64;
constexpr u32 kMaxOperands = 384;  // in one step
constexpr u32 kMaxInlineRanks = 8, kInlineSlots = 3, kInlineSlotBytes = 8192;
constexpr u64 kNumberStride = 0x9e3779b97f4a7c15;
constexpr u64 kPrivate = ~0ull;  // the location of memory that is in no window
constexpr u32 kOffsetBits = 48;
constexpr u32 kMaxWindows = 256;  // the rows of loans follow
constexpr u64 kGranted = 1;

enum Type : u32 {
  kInt8,
  kUint8,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat16,
  kFloat32,
  kFloat64,
  kBFloat16,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat8E4M3FNUZ,
  kFloat8E5M2FNUZ
};
enum Op : u32 { kSum, kProd, kMax, kMin, kAvg, kAnd, kOr, kXor };
enum Place : u32 { kInput, kOutput, kScratch, kWire };
enum Activity : u32 { kCollective, kSending, kReceiving };
enum Trouble : u32 { kNoTrouble, kWrongSignature, kOverlappingCalls, kBadLayout, kUnequalOwnParts };

// Announces one message. Each word is 32 bits of the signature under the message's stamp, so the words
// need no order between them.
struct alignas(16) Header {
  u64 word[2];
  u64 note[4];  // for the proxy, the message's length; between ranks that meet in windows, their buffers' locations
};

// The start of what one block of a peer writes to one block of this rank. The slots follow.
struct Mailbox {
  Header headers[kDepth];
  u64 released;  // how many of this rank's messages the peer has finished with
  u64 wanted;    // for the proxy: how many messages the peer needs before it can go on
  u64 padding[6];
};

// One block's connection with the same block of a peer. The counts wrap.
struct alignas(16) Link {
  Mailbox* in;
  Mailbox* out;
  Mailbox* theirs;  // the peer's mailbox for itself, where it leaves results to be fetched
  u64 bytes_sent;
  u32 sent, credited, received;
  u32 ll_sent, ll_received;
  // Both mailboxes of a proxied link are in host memory, and their slots may be `shift` bytes away.
  u32 proxied;
  i64 shift;
};

struct alignas(16) BlockState {
  u64 calls;
  u64 inline_calls;
  u64 busy, padding;
};

struct Entry {
  u64 number, shape[2], signature;
  u64 started, finished;
};

struct Waiting {
  u64 present, call, progress;
};

// In host memory, where the monitor reads it.
struct Status {
  u64 abort;
  u64 trouble, activity, peer, call, got, want;
  u64 padding;
  Entry journal[kJournalLength];
  Waiting waiting[3 * kMaxRanks];  // by activity, then peer
};

struct Comm {
  Link* links;         // by block, then peer
  BlockState* blocks;  // by block
  u64* troubled;       // taken by the first thread that reports trouble
  Status* status;
  u32 rank, size, max_blocks;
  u32 slots_at, slot_bytes;  // of the protocol in use, within a mailbox
  u32 padding;
};

struct Collective {
  Comm comm;
  u64 shape[2], hash;
  char* buffer[2];  // by place
  u64 part_bytes, chunk_bytes;
  u32 piece_bytes, pieces;
  u32 type, op, divisor;
  u32 padding;
};

// A program is an array of 16-byte records: its lanes, then their steps, then their operands.
struct alignas(16) LaneRecord {
  u32 first_step, steps, max_lag, padding;
};

// Moves that are made together.
struct Batch {
  u16 moves;
  u16 widest;      // the most sources of a reduction; 0 if all are copies
  u32 reciprocal;  // 2^31 / moves, rounded up
};

struct alignas(16) StepRecord {
  u32 first_operand;
  u16 operands, lag;
  Batch batch;
};

struct alignas(16) OperandRecord {
  u16 slice, extent_slice;  // slice is the chunk's number in scratch
  u8 place, part;           // part is the peer of a wire
  u8 extent_place, extent_part;
  u16 move;
  u8 sources, targets;  // of the move
  u8 position;          // among its operands, sources first
  u8 final;
  u8 padding[2];
};

// Where peers find a call's buffers.
struct Reach {
  char* const* windows;  // by window, then rank
  u64* grants;           // by loan: zero, then kGranted, then a mark of the call that saw that
  u32* drawn;            // see Deck
  u64 location[2];
};

// A rank's input, or its output, has a part for each rank. Or it adds what it gets, or keeps the root's.
enum Pattern : u32 { kSendsEach = 1, kKeepsEach = 2, kReduces = 4, kFromRoot = 8 };

struct PlanArgs {
  Collective call;
  const Pack* program;
  u32 records, lanes, slices;
  u32 scratch_at;  // within the block's mailbox for itself
  // With per-rank counts: the parts of each buffer, in elements, and how many elements it has.
  const i64* counts[2];
  const i64* offsets[2];
  u64 limit[2];
  u32 parts[2];
  u32 premultiplied, padding;
  u64 scalar;
  const void* device_scalar;
  Reach reach;
  u32 pattern, root;  // of the direct form, which is not tried if the pattern is zero
};

struct AllReduceArgs {
  Collective call;
  Reach reach;
};

struct InlineArgs {
  Collective call;
  char* areas[kMaxInlineRanks];  // by rank; each holds kInlineSlots for every block and peer
  u32 pattern, root;
};

struct Transfer {
  char* data;
  u64 signature;  // the type, over 56 bits of length
  u32 peer, activity;
};

template <u32 kCapacity>
struct TransferArgs {
  Comm comm;
  u32 count, misaligned;
  Transfer transfers[kCapacity];
};
typedef TransferArgs<4> FewTransfers;
typedef TransferArgs<160> ManyTransfers;

struct LayoutArgs {
  i64* to;
  i64 values[4 * kMaxRanks];
};
