// A call's own config, and NCCL's parameters.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "harness.h"

#define INVALID(call, text) GIVES(call, ncclInvalidArgument, text)

static const struct {
  const char *selection, *logged;  // the second is null if the selection cannot be met
} selections[] = {
    {"ring", "-> ring/"},
    {" Tree_LL128 ", "-> tree/ll128"},
    {"nvls, TREE + ^tree_ll", "-> tree/simple"},
    {"^ring+^tree", "-> dda-flat/"},
    {"^symk", "-> "},
    {"^SYMK_LL,pat", "-> "},
    {"pat", NULL},
    {"nvls", NULL},
    {"ring+tree", NULL},
    {"ring,", NULL},
    {"^", NULL},
    {"ring tree", NULL},
    {"^pigeon", NULL},
};
enum { SELECTIONS = sizeof selections / sizeof *selections };

// Each selection has its own count, by which the log tells them apart.
static void selecting(rank* r) {
  for (int i = 0; i < SELECTIONS; i++) {
    int count = 100 + i, *data = new_ints(count, r->rank);
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.algSelection = selections[i].selection;
    if (!selections[i].logged) {
      INVALID(ncclAllReduceConfig(data, data, count, ncclInt, ncclSum, r->comm, r->stream, &config), "algSelection");
      config.forceAlgSelection = 0;
    }
    OK(ncclAllReduceConfig(data, data, count, ncclInt, ncclSum, r->comm, r->stream, &config));
    synchronize(r->stream);
    for (int j = 0; j < count; j++) CHECK(data[j] == 3 * j + 3);
    barrier(r);  // the last error is the process's
  }
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  config.CTAPolicy = 4;
  INVALID(ncclAllGatherConfig(NULL, NULL, 0, ncclInt, r->comm, r->stream, &config), "CTAPolicy is 4");
}

CASE(a_call_selects_its_algorithm) {
  static char path[] = "/tmp/selections-XXXXXX", log[1 << 16], line[100];
  int file = mkstemp(path);
  setenv("NCCL_DEBUG", "INFO", 1), setenv("NCCL_DEBUG_SUBSYS", "TUNING", 1), setenv("NCCL_DEBUG_FILE", path, 1);
  in_threads(3, selecting);
  CHECK(read(file, log, sizeof log - 1) > 0 && unlink(path) == 0);
  for (int i = 0; i < SELECTIONS; i++) {
    snprintf(line, sizeof line, " %d bytes %s", 4 * (100 + i), selections[i].logged ? selections[i].logged : "");
    if (!strstr(log, line)) give_up(__FILE__, __LINE__, line, log);
  }
}

CASE(parameters) {
  setenv("NCCL_MAX_CTAS", "300", 1);
  setenv("RCCL_SOCKET_IFNAME", "lo", 1);
  ncclParamHandle_t blocks, interface;
  OK(ncclParamBind(&blocks, "NCCL_MAX_CTAS"));
  OK(ncclParamBind(&interface, "NCCL_SOCKET_IFNAME"));
  INVALID(ncclParamBind(&blocks, "SHOAL_SECRET"), "no parameter");
  uint16_t number;
  OK(ncclParamGetU16(blocks, &number));
  CHECK(number == 300);
  INVALID(ncclParamGetI8(blocks, &(int8_t){0}), "no number of that type");
  INVALID(ncclParamGetU16(interface, &number), "no number of that type");

  const char *text, **keys;
  char bytes[3];
  int length, count;
  OK(ncclParamGetStr(interface, &text));
  OK(ncclParamGet(interface, bytes, sizeof bytes, &length));
  CHECK(strcmp(text, "lo") == 0 && strcmp(bytes, "lo") == 0 && length == 3);
  INVALID(ncclParamGet(blocks, bytes, sizeof bytes, &length), "give 4");
  OK(ncclParamGetParameter("NCCL_P2P_DISABLE", &text, &length));
  CHECK(strcmp(text, "0") == 0 && length == 1);
  OK(ncclParamGetAllParameterKeys(&keys, &count));
  CHECK(count > 20);
  for (int i = 0; i < count; i++) OK(ncclParamGetParameter(keys[i], &text, &length));
}
