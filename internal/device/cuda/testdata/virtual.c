// The memory calls of fake.c's driver. They keep count of what is held, and one of them can be made to fail.
#include <fcntl.h>
#include <stdint.h>

enum { kOutOfMemory = 2, kGranule = 2 << 20 };
// The same values as in share_test.go. Each area has two granules.
enum { kArea = 1 << 28 };
enum { kOrdinary = 1, kPool, kManaged, kPinned, kVirtual, kNoDescriptors, kNoAccess, kReserved };

int fake_check(int right);

static int held, countdown;
int fake_held(void) { return held; }
void fake_fail_after(int calls) { countdown = calls + 1; }

static int query(int right) { return --countdown == 0 ? kOutOfMemory : fake_check(right); }
static int take(int right) {
  const int result = query(right);
  held += result == 0;
  return result;
}
static int give_back(int right) { return held--, fake_check(right); }
static int area(uint64_t p) { return p % kArea < 2 * kGranule ? p / kArea : 0; }

typedef struct {
  int type, id;
} Location;
typedef struct {
  int type, handle_types;
  Location location;
  void* metadata;
  unsigned char compression, rdma, rest[6];
} Properties;
typedef struct {
  Location location;
  int flags;
} Access;

int cuPointerGetAttributes(unsigned count, const int* which, void** values, uint64_t p) {
  const int a = area(p);
  for (unsigned i = 0; i < count; i++) {
    if (which[i] == 2) *(int*)values[i] = a == 0 ? 0 : a == kPinned ? 1 : 2;
    if (which[i] == 3) *(uint64_t*)values[i] = a ? p : 0;
    if (which[i] == 8) *(int*)values[i] = a == kManaged;
    if (which[i] == 9) *(int*)values[i] = a ? 0 : -2;
    if (which[i] == 10) *(int*)values[i] = a == kOrdinary;
    if (which[i] == 11) *(uint64_t*)values[i] = (uint64_t)a * kArea;
    if (which[i] == 12) *(uint64_t*)values[i] = a ? 2 * kGranule : 0;
    if (which[i] == 17) *(uint64_t*)values[i] = a == kPool;
  }
  return 0;
}
int cuMemGetAddressRange_v2(uint64_t* base, uint64_t* bytes, uint64_t p) {
  return *base = p / kGranule * kGranule, *bytes = kGranule, query(area(p));
}

int cuMemAlloc_v2(uint64_t* p, uint64_t bytes) { return bytes > 1 ? kOutOfMemory : (*p = kOrdinary * kArea, take(1)); }
int cuMemFree_v2(uint64_t p) { return give_back(area(p) == kOrdinary); }
int cuMemGetAllocationGranularity(uint64_t* bytes, const Properties* p, int option) {
  return *bytes = kGranule, query(p->type == 1 && option == 0);
}
int cuMemAddressReserve(uint64_t* p, uint64_t bytes, uint64_t alignment, uint64_t wanted, uint64_t flags) {
  return *p = (uint64_t)kReserved * kArea, take(bytes % kGranule == 0 && !alignment && !wanted && !flags);
}
int cuMemAddressFree(uint64_t p, uint64_t bytes) { return give_back(area(p) == kReserved && bytes == 2 * kGranule); }

// A handle is the number of its area.
int cuMemCreate(uint64_t* handle, uint64_t bytes, const Properties* p, uint64_t flags) {
  *handle = kVirtual;
  return take(bytes == 2 * kGranule && p->type == 1 && p->handle_types == 1 && p->location.type == 1 && p->rdma &&
              !p->compression && !flags);
}
int cuMemRetainAllocationHandle(uint64_t* handle, uint64_t p) { return take((*handle = area(p)) >= kVirtual); }
int cuMemImportFromShareableHandle(uint64_t* handle, intptr_t file, int type) {
  return *handle = kVirtual, take(fcntl(file, F_GETFD) >= 0 && type == 1);
}
int cuMemRelease(uint64_t handle) { return give_back(handle >= kVirtual && handle <= kReserved); }
int cuMemGetAllocationPropertiesFromHandle(Properties* p, uint64_t handle) {
  return p->handle_types = handle != kNoDescriptors, query(1);
}
int cuMemExportToShareableHandle(int* file, uint64_t handle, int type, uint64_t flags) {
  const int result = query(handle != kNoDescriptors && type == 1 && !flags);
  if (result == 0) *file = open("/dev/null", O_RDONLY);
  return result;
}

int cuMemMap(uint64_t p, uint64_t bytes, uint64_t offset, uint64_t handle, uint64_t flags) {
  return take(area(p) == kReserved && area(p + bytes - 1) == kReserved && !offset && handle == kVirtual && !flags);
}
int cuMemUnmap(uint64_t p, uint64_t bytes) { return give_back(area(p) == kReserved && area(p + bytes - 1)); }
int cuMemSetAccess(uint64_t p, uint64_t bytes, const Access* a, uint64_t count) {
  return query(area(p) == kReserved && bytes == 2 * kGranule && a->location.type == 1 && a->flags == 3 && count == 1);
}
int cuMemGetAccess(uint64_t* flags, const Location* location, uint64_t p) {
  return *flags = area(p) == kNoAccess ? 0 : 3, query(location->type == 1);
}

int cuPointerGetAttribute(unsigned* value, int which, uint64_t p) { return *value = 2, query(which == 2 && area(p)); }
int cuMemGetHandleForAddressRange(int* descriptor, uint64_t p, uint64_t bytes, int type, uint64_t flags) {
  *descriptor = open("/dev/null", O_RDONLY);
  return query(p == kOrdinary * kArea && bytes % 4096 == 0 && type == 1 && flags == 0);
}
