// Built with NCCL's headers: asks about the device API, as XLA does.
#include <assert.h>
#include <nccl.h>
#include <nccl_device.h>
#include <string.h>

int main(void) {
  ncclComm_t comms[3];
  assert(ncclCommInitAll(comms, 3, NULL) == ncclSuccess);
  ncclCommProperties_t p = NCCL_COMM_PROPERTIES_INITIALIZER;
  memset(&p.rank, 1, sizeof p - offsetof(ncclCommProperties_t, rank));
  assert(ncclCommQueryProperties(comms[1], &p) == ncclSuccess);
  assert(p.size == sizeof p && p.rank == 1 && p.nRanks == 3 && p.cudaDev == 1 && p.nLsaTeams == 3);
  assert(!p.deviceApiSupport && !p.multimemSupport && p.ginType == NCCL_GIN_TYPE_NONE && p.hostRmaSupport);
  assert(!p.cftCountedSupport);

  ncclTeam_t world = ncclTeamWorld(comms[2]), near = ncclTeamLsa(comms[2]);
  assert(world.nRanks == 3 && world.rank == 2 && world.stride == 1 && near.nRanks == 1);
  assert(ncclTeamRankToWorld(comms[2], near, 0) == 2 && ncclTeamRankToLsa(comms[2], world, 2) == 0);

  ncclDevCommRequirements_t requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  ncclDevComm_t made;
  assert(ncclDevCommCreate(comms[0], &requirements, &made) == ncclInvalidUsage);
  assert(strstr(ncclGetLastError(NULL), "device-side API"));
}
