// RCCL's one C++ function, which PyTorch for ROCm links. It adds to a std::unordered_map of strings.
#include "comm.h"

__attribute__((visibility("default"))) ncclResult_t dump(ncclComm_t comm, void* entries) __asm__(
    "_Z12ncclCommDumpP8ncclCommRSt13unordered_mapINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES7_St4hashIS7_"
    "ESt8equal_toIS7_ESaISt4pairIKS7_S7_EEE");

// Shoal has no entries for it: "shoal status" shows a communicator's state.
ncclResult_t dump(ncclComm_t comm, void* entries) {
  (void)entries;
  return check_comm(comm, ALIVE);
}
