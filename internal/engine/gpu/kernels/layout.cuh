// Code generated from layout.go and arguments.go, which explain it. DO NOT EDIT.
// clang-format off
#pragma once
#include "platform.cuh"

constexpr u32 kMaxMembers = 64;
constexpr u32 kDepth = 4;
constexpr u32 kRecorderLength = 64;
constexpr u32 kMaxOperands = 384;
constexpr u32 kMaxInlineRanks = 8;
constexpr u32 kInlineSlots = 3;
constexpr u32 kOneShotRowPacks = 2;
constexpr u32 kTwoShotRowPacks = 4;
constexpr u32 kResultSlots = 2;
constexpr u32 kDoorbellWords = 16;
constexpr u32 kSliceGrain = 256;
constexpr u64 kNumberStride = 0x9e3779b97f4a7c15ull;
constexpr u64 kPrivate = 0xffffffffffffffffull;
constexpr u32 kUnregistered = 65535;
constexpr u32 kUnneeded = 65534;
constexpr u32 kInput = 0;
constexpr u32 kOutput = 1;
constexpr u32 kScratch = 2;
constexpr u32 kWire = 3;
constexpr u32 kPackedWire = 1;
constexpr u32 kInCodedMove = 2;
constexpr u32 kSumTo = 2;
constexpr u32 kResultFrom = 3;
constexpr u32 kResultTo = 4;
constexpr u32 kRailEnds = 6;
constexpr u32 kCollective = 0;
constexpr u32 kSending = 1;
constexpr u32 kReceiving = 2;
constexpr u32 kAwaitingSignals = 3;
constexpr u32 kWrongSignature = 1;
constexpr u32 kOverlappingCalls = 2;
constexpr u32 kBadLayout = 3;
constexpr u32 kUnequalOwnParts = 4;
constexpr u32 kGroupCapacity = 32;
constexpr u32 kTilePacks = 8;
constexpr u32 kAwaitWord = 0;
constexpr u32 kWriteWord = 1;
constexpr u32 kSendsEach = 1;
constexpr u32 kKeepsEach = 2;
constexpr u32 kReduces = 4;
constexpr u32 kFromRoot = 8;
constexpr u32 kToRoot = 16;
constexpr u32 kRingSlots = 8;
constexpr u32 kRingSlotBytes = 524288;
constexpr u32 kReadInPlace = 1;
constexpr u32 kConfirm = 2;
constexpr u32 kSlotPosted = 1;
constexpr u32 kSlotAnswered = 2;
constexpr u32 kSlotRefused = 3;
constexpr u32 kPhases = 4;
constexpr u32 kInt8 = 0;
constexpr u32 kUint8 = 1;
constexpr u32 kInt32 = 2;
constexpr u32 kUint32 = 3;
constexpr u32 kInt64 = 4;
constexpr u32 kUint64 = 5;
constexpr u32 kFloat16 = 6;
constexpr u32 kFloat32 = 7;
constexpr u32 kFloat64 = 8;
constexpr u32 kBFloat16 = 9;
constexpr u32 kFloat8E4M3 = 10;
constexpr u32 kFloat8E5M2 = 11;
constexpr u32 kFloat8E4M3FNUZ = 12;
constexpr u32 kFloat8E5M2FNUZ = 13;
constexpr u32 kSum = 0;
constexpr u32 kProd = 1;
constexpr u32 kMax = 2;
constexpr u32 kMin = 3;
constexpr u32 kAvg = 4;
constexpr u32 kRunBytes = 32768;
constexpr u32 kNoScale = 0;
constexpr u32 kGivenScale = 1;
constexpr u32 kRowScale = 2;
constexpr u32 kGroupScale = 3;
constexpr u32 kAnd = 5;
constexpr u32 kOr = 6;
constexpr u32 kXor = 7;
constexpr u32 kMaxExperts = 2048;
constexpr u32 kScaledLength = 128;
constexpr u32 kDotSums = 32;
constexpr u32 kExpertSlots = 3;
constexpr u32 kEntriesHeaderBytes = 16;
constexpr u32 kDroppedEntry = 32767;
constexpr u32 kRepeatedRank = 32768;
constexpr u32 kNowhere = 4294967295;
constexpr u32 kMaxTopK = 32;
constexpr u32 kFewTokens = 16;
constexpr u32 kMaxFewEntries = 1024;
constexpr u32 kRoutingSeal = 0;
constexpr u32 kRoutingCall = 1;
constexpr u32 kRoutingRows = 2;
constexpr u32 kRoutingTokens = 3;
constexpr u32 kByExpert = 0;
constexpr u32 kTokensIn = 1;
constexpr u32 kRowsOut = 2;
constexpr u32 kTokensOut = 3;
constexpr u32 kRowsIn = 4;
constexpr u32 kNumOrders = 5;
constexpr u32 kListEntries = 0;
constexpr u32 kPackTokens = 1;
constexpr u32 kUnpackTokens = 2;
constexpr u32 kPackRows = 3;
constexpr u32 kAddRows = 4;
constexpr u32 kListWeights = 5;
constexpr u32 kWeighRows = 6;
constexpr u32 kTakeDots = 7;
constexpr u32 kBadRouting = 5;
constexpr u32 kExpertOutOfRange = 0;
constexpr u32 kTooManyRows = 1;
constexpr u32 kNoRouting = 2;
constexpr u32 kOtherTokenCount = 3;

struct alignas(16) Header {
  u64 word[2];
  u64 note[4];
};
static_assert(sizeof(Header) == 48);

struct alignas(16) Fifo {
  Header headers[4];
  u64 released;
  u64 wanted;
  u64 arrived;
  u64 probe;
  u64 padding[4];
};
static_assert(sizeof(Fifo) == 256);

struct alignas(16) Path {
  Fifo* in;
  Fifo* out;
  char* in_slots;
  char* out_slots;
  char* results;
  u32 slot_bytes;
  u16 rank;
  u8 seat;
  u8 proxied;
};
static_assert(sizeof(Path) == 48);

struct alignas(16) Counters {
  u64 bytes_sent;
  u32 sent;
  u32 credited;
  u32 received;
  u32 ll_sent;
  u32 ll_received;
  u32 padding;
};
static_assert(sizeof(Counters) == 32);

struct alignas(16) BlockState {
  u64 calls;
  u64 inline_calls;
  u64 busy;
  u64 direct;
};
static_assert(sizeof(BlockState) == 32);

struct alignas(16) ChannelRecord {
  u32 first_step;
  u32 steps;
  u32 max_lag;
  u32 padding;
};
static_assert(sizeof(ChannelRecord) == 16);

struct Batch {
  u16 moves;
  u16 widest;
  u32 reciprocal;
};
static_assert(sizeof(Batch) == 8);

struct alignas(16) StepRecord {
  u32 first_operand;
  u16 operands;
  u16 lag;
  Batch batch;
};
static_assert(sizeof(StepRecord) == 16);

struct alignas(16) OperandRecord {
  u32 index;
  u32 extent_index;
  u8 place;
  u8 extent_place;
  u8 move;
  u8 sources;
  u8 targets;
  u8 position;
  u8 final;
  u8 coding;
};
static_assert(sizeof(OperandRecord) == 16);

struct Pause {
  u64 position;
  u64 offset;
  u64 call;
  u64 owed;
  u64 wake;
  u32 progress;
  u32 waits;
};
static_assert(sizeof(Pause) == 48);

struct Packed {
  u64 kind;
  u64 count;
};
static_assert(sizeof(Packed) == 16);

struct Entry {
  u64 number;
  Packed shape;
  u64 signature;
  u64 started;
  u64 finished;
};
static_assert(sizeof(Entry) == 48);

struct Waiting {
  u64 present;
  u64 call;
  u64 progress;
};
static_assert(sizeof(Waiting) == 24);

struct Status {
  u64 abort;
  u64 trouble;
  u64 activity;
  u64 peer;
  u64 call;
  u64 got;
  u64 want;
  u64 padding;
  Entry recorder[64];
  Waiting waiting[256];
  u64 receipts[2];
};
static_assert(sizeof(Status) == 9296);

struct Launch {
  u64* doorbells;
  Pause* pauses;
  u32 first;
  u32 last;
};
static_assert(sizeof(Launch) == 24);

struct Comm {
  const Path* columns;
  BlockState* blocks;
  u64* troubled;
  Status* status;
  const Path* const* roster;
  u32 rank;
  u32 size;
  u32 members;
  u32 width;
  u32 max_blocks;
  u32 slots_at;
  u32 slot_bytes;
  u32 padding;
};
static_assert(sizeof(Comm) == 72);

struct Collective {
  Comm comm;
  Packed shape;
  u64 hash;
  char* buffer[2];
  u64 part_bytes;
  u64 chunk_bytes;
  u32 slice_bytes;
  u32 slices;
  u32 type;
  u32 op;
  u32 divisor;
  u32 recorded;
};
static_assert(sizeof(Collective) == 152);

struct PlanArgs {
  Collective call;
  const Pack* program;
  u32 records;
  u32 channels;
  u32 chunks_per_part;
  u32 premultiplied;
  u32 chunk_bits;
  u32 roster_per_channel;
  u32 bundled;
  u32 format;
  const Path* own_column;
  const i64* counts[2];
  const i64* offsets[2];
  u64 limit[2];
  u32 parts[2];
  u64 scalar;
  const void* device_scalar;
  char* residual;
};
static_assert(sizeof(PlanArgs) == 280);

struct PlanLaunch {
  Launch launch;
  PlanArgs args;
};
static_assert(sizeof(PlanLaunch) == 304);

struct BufferDescriptor {
  const u64* shifts;
  u32* drawn;
  u32 row[2];
};
static_assert(sizeof(BufferDescriptor) == 24);

struct TwoShotArgs {
  Collective call;
  BufferDescriptor buffers;
};
static_assert(sizeof(TwoShotArgs) == 176);

struct Rail {
  u8 places[6];
  u8 terms;
  u8 targets;
  u32 lag;
};
static_assert(sizeof(Rail) == 12);

struct HostsArgs {
  TwoShotArgs inside;
  Rail rails[2];
  u32 pattern;
  u32 channels;
  u32 hosts;
  u32 home;
  u32 passes;
  u32 group;
};
static_assert(sizeof(HostsArgs) == 224);

struct ExchangeArgs {
  Collective call;
  BufferDescriptor buffers;
  u32 pattern;
  u32 root;
  u32 lag;
  u32 discards;
};
static_assert(sizeof(ExchangeArgs) == 192);

struct InlineArgs {
  Collective call;
  char* to[8];
  char* from[8];
  u32 pattern;
  u32 root;
  u32 chunk_starts[8];
  u32 chunk_lengths[8];
  u32 wide;
  u32 padding;
};
static_assert(sizeof(InlineArgs) == 360);

struct CompressArgs {
  Collective call;
  u64 share;
  u64 total;
  u32 length;
  u32 format;
  u32 offers;
  u32 sums;
  u32 spreads;
  u32 collects;
};
static_assert(sizeof(CompressArgs) == 192);

struct Transfers {
  Comm comm;
  Launch launch;
  const u64* shifts;
  char* own_from;
  char* own_to;
  u32 own_bytes;
  u32 count;
};
static_assert(sizeof(Transfers) == 128);

struct Transfer {
  char* data;
  u64 signature;
  u8 peer;
  u8 activity;
  u16 blocks;
  u16 slice_grains;
  u16 row;
};
static_assert(sizeof(Transfer) == 24);

struct FewTransfers {
  Transfers all;
  u16 ranks[16];
  Transfer list[16];
};
static_assert(sizeof(FewTransfers) == 544);

struct ManyTransfers {
  Transfers all;
  u16 ranks[64];
  Transfer list[160];
};
static_assert(sizeof(ManyTransfers) == 4096);

struct StoreArgs {
  u64* to;
  u64 count;
  u64 words[256];
};
static_assert(sizeof(StoreArgs) == 2064);

struct ProbeArgs {
  Fifo* fifos[64];
  u64* seen;
  u64 token;
};
static_assert(sizeof(ProbeArgs) == 528);

struct LaunchEnd {
  Launch launch;
  Comm comm;
  u32 blocks;
  u32 collective;
};
static_assert(sizeof(LaunchEnd) == 104);

struct Roles {
  u8 targets;
  u8 sources;
  u8 readers;
  u8 owners;
};
static_assert(sizeof(Roles) == 4);

struct GroupedCall {
  Packed shape;
  u64 hash;
  char* buffer[2];
  u32 start;
  u32 chunk_bytes;
  u32 bytes;
  Roles roles;
  u8 pattern;
  u8 type;
  u8 op;
  u8 divisor;
  u32 root;
};
static_assert(sizeof(GroupedCall) == 64);

struct GroupArgs {
  Collective call;
  u64 group_hash;
  u32 count;
  u32 stream_bytes;
  u32 shots;
  u32 padding;
  u32 bytes_sent[8];
  GroupedCall calls[32];
};
static_assert(sizeof(GroupArgs) == 2256);

struct RemotePut {
  const char* src;
  u64 offset;
  u64 bytes;
  u32 window;
  u32 peer;
  u32 signal;
  u32 flags;
};
static_assert(sizeof(RemotePut) == 40);

struct Command {
  u64 turn;
  RemotePut put;
  u64 padding[2];
};
static_assert(sizeof(Command) == 64);

struct Delivery {
  u64 to;
  u64 bytes;
};
static_assert(sizeof(Delivery) == 16);

struct Rings {
  Command commands[8];
  Delivery deliveries[8];
  u64 posted;
  u64 delivered;
};
static_assert(sizeof(Rings) == 656);

struct RemoteState {
  u64 tickets;
  u64 delivering;
  u64 delivered;
};
static_assert(sizeof(RemoteState) == 24);

struct Remote {
  Comm comm;
  Rings* rings;
  RemoteState* state;
  char* outgoing;
  char* incoming;
  u64* arrived;
  u64* taken;
  u64 count;
};
static_assert(sizeof(Remote) == 128);

struct RemotePuts {
  Remote all;
  RemotePut list[16];
};
static_assert(sizeof(RemotePuts) == 768);

struct RemoteWait {
  u32 cell;
  u32 rank;
  u32 count;
};
static_assert(sizeof(RemoteWait) == 12);

struct RemoteWaits {
  Remote all;
  RemoteWait list[32];
};
static_assert(sizeof(RemoteWaits) == 512);

struct AccessState {
  u32 finished;
  u32 taken;
};
static_assert(sizeof(AccessState) == 8);

struct Accesses {
  Comm comm;
  Launch launch;
  AccessState* state;
  u64* receipt;
  u64 number;
  u32 puts;
  u32 signals;
  u32 waits;
  u32 padding;
};
static_assert(sizeof(Accesses) == 136);

struct Access {
  char* own;
  char* target;
  u64 amount;
  u32 end_tile;
  u32 rank;
};
static_assert(sizeof(Access) == 32);

struct SingleAccesses {
  Accesses all;
  Access list[3];
};
static_assert(sizeof(SingleAccesses) == 232);

struct FewAccesses {
  Accesses all;
  Access list[24];
};
static_assert(sizeof(FewAccesses) == 904);

struct ManyAccesses {
  Accesses all;
  Access list[120];
};
static_assert(sizeof(ManyAccesses) == 3976);

struct WordOp {
  u64 kind;
  u64* address;
  u64 value;
};
static_assert(sizeof(WordOp) == 24);

struct WordOps {
  u64 count;
  WordOp list[64];
};
static_assert(sizeof(WordOps) == 1544);

struct ExpertArgs {
  Collective call;
  u32 experts;
  u32 local;
  u32 top_k;
  u32 hidden;
  u32 max_tokens;
  u32 max_rows;
  u32 ranks;
  u32 rank;
  u32 seal;
  u32 entries_bytes;
  u32 row_bytes;
  u32 wire_bytes;
  u32 row_type;
  u32 token_count;
  u32 row_limit;
  u32 index_bytes;
  char* tokens;
  char* ids;
  char* rows;
  char* outputs;
  float* weights;
  float* scales;
  float* weight_gradients;
  u32* counts;
  u32* routing;
  u32* own;
  u32* places[5];
  u32* starts[5];
  char* entries;
  char* token_side;
  char* expert_side;
  i64* layouts;
  float* all_weights;
  float* dots;
  float* own_dots;
  BufferDescriptor buffers;
  u32 step;
  u32 round_tokens;
  u32 few_tokens;
  u32 columns;
  u32 unit_parts;
  u64 flagged_bytes;
  u64 round_bytes;
  u64 block_bytes;
  char** regions;
};
static_assert(sizeof(ExpertArgs) == 512);

struct Epilogue {
  const char* residual;
  const char* weight;
  const char* bias;
  char* out;
  float* scales;
  u32 rows;
  u32 row_bytes;
  u32 last_row_bytes;
  u32 segments;
  float hidden;
  float epsilon;
  float offset;
  u32 out_type;
  u32 scaling;
  u32 row_scales;
  u32 group_bits;
  u32 row_warps;
  u32 row_warps_reciprocal;
  u32 pitch;
  u32 padded_bytes;
  u32 notes_at;
  u32 padding;
  u32 chunk_rows;
  u32 slice_rows;
  u32 unaligned;
};
static_assert(sizeof(Epilogue) == 120);

struct InlineRowsArgs {
  InlineArgs plain;
  Epilogue epilogue;
};
static_assert(sizeof(InlineRowsArgs) == 480);

struct TwoShotRowsArgs {
  TwoShotArgs plain;
  Epilogue epilogue;
};
static_assert(sizeof(TwoShotRowsArgs) == 296);

struct FollowUpArgs {
  char* sums;
  u64 bytes;
  u32 type;
  u32 op;
  Epilogue epilogue;
};
static_assert(sizeof(FollowUpArgs) == 144);
