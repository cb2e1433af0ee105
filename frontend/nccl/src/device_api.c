// The host's side of NCCL's device API, which Shoal does not offer. Programs link it all the same, and may ask about
// it.
#include <string.h>

#include "comm.h"

// The start of ncclCommProperties_t. Its features, and all that follows, say what is supported.
typedef struct {
  size_t size;
  unsigned magic, version;
  int rank, ranks, device, nvml_device;
  int features[2];
  int direct_teams;
  bool one_sided, padding[3];
} properties;

EXPORT(ncclResult_t, ncclCommQueryProperties, ncclComm_t comm, properties* given) {
  TRY(check_comm(comm, STARTED));
  TRY(check_pointer(given, "the properties"));
  properties p;
  TRY(read_versioned(&p, sizeof p, given, NCCL_API_MAGIC, "NCCL_COMM_PROPERTIES_INITIALIZER"));
  p = (properties){p.size,
                   p.magic,
                   p.version,
                   comm->rank,
                   comm->size,
                   comm->device,
                   -1,
                   .direct_teams = comm->size,
                   .one_sided = comm->options.contexts > 0};
  memset(given, 0, p.size);
  memcpy(given, &p, p.size < sizeof p ? p.size : sizeof p);
  return ncclSuccess;
}

typedef struct {
  int size, rank, stride;
} team;

static team everyone(ncclComm_t comm) {
  return check_comm(comm, STARTED) == ncclSuccess ? (team){comm->size, comm->rank, 1} : (team){0};
}

// No kernel of the program's can reach another rank.
static team alone(ncclComm_t comm) { return check_comm(comm, STARTED) == ncclSuccess ? (team){1, 0, 1} : (team){0}; }

static int translate(team from, int rank, team to) { return to.size ? to.rank + (rank - from.rank) * from.stride : -1; }

EXPORT(team, ncclTeamWorld, ncclComm_t comm) { return everyone(comm); }
EXPORT(team, ncclTeamRail, ncclComm_t comm) { return everyone(comm); }
EXPORT(team, ncclTeamLsa, ncclComm_t comm) { return alone(comm); }
EXPORT(team, ncclTeamCft, ncclComm_t comm) { return alone(comm); }
EXPORT(team, ncclTeamCftMultimem, ncclComm_t comm) { return alone(comm); }
EXPORT(int, ncclTeamRankToWorld, ncclComm_t comm, team from, int rank) { return translate(from, rank, everyone(comm)); }
EXPORT(int, ncclTeamRankToLsa, ncclComm_t comm, team from, int rank) { return translate(from, rank, alone(comm)); }

static ncclResult_t refuse(const char* function) {
  return fail(ncclInvalidUsage, "Shoal does not offer %s, or any of NCCL's device-side API; use the collectives",
              function);
}

// These read no argument, so they declare none.
#define NOT_OFFERED(name) \
  EXPORT(ncclResult_t, name, void) { return refuse(#name); }

NOT_OFFERED(ncclDevCommCreate)
NOT_OFFERED(ncclDevCommDestroy)
NOT_OFFERED(ncclGetPeerDevicePointer)
NOT_OFFERED(ncclGetLsaDevicePointer)
NOT_OFFERED(ncclGetMultimemDevicePointer)
NOT_OFFERED(ncclGetLsaMultimemDevicePointer)
NOT_OFFERED(ncclGetCftDeviceLeInfo)
NOT_OFFERED(ncclGetMultimemDeviceLeInfo)
NOT_OFFERED(ncclGetPeerDeviceLeInfo)
NOT_OFFERED(ncclLsaBarrierCreateRequirement)
NOT_OFFERED(ncclGinBarrierCreateRequirement)
NOT_OFFERED(ncclGinInboxA2ACreateRequirement)
NOT_OFFERED(ncclGinOutboxCreateRequirement)
NOT_OFFERED(ncclLLA2ACreateRequirement)

// It cannot return an error, but the requirement that takes its answer does.
EXPORT(int, ncclLLA2ACalcSlots, void) {
  refuse("ncclLLA2ACalcSlots");
  return 0;
}
