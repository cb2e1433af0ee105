// Reads an algSelection. That is a union of terms joined by ",", each an intersection of tags joined by "+". A tag
// stands for all of NCCL's algorithms whose names start with it, or after "^" for all others.
#include <ctype.h>
#include <string.h>
#include <strings.h>

#include "config.h"

#define ONLY(collective) (1u << SHOAL_##collective)
#define GATHERING (ONLY(ALL_GATHER) | ONLY(REDUCE_SCATTER))
#define RINGS (ONLY(ALL_REDUCE) | ONLY(BROADCAST) | ONLY(REDUCE) | GATHERING)

// The first that a selection admits for a collective is taken. Shoal lacks those that serve none.
static const struct {
  const char* name;
  unsigned collectives;
  int algorithm, protocol;
} known[] = {
    {"RING_SIMPLE", RINGS, SHOAL_RING, SHOAL_SIMPLE},
    {"RING_LL", RINGS, SHOAL_RING, SHOAL_LL},
    {"RING_LL128", RINGS, SHOAL_RING, SHOAL_LL128},
    {"TREE_SIMPLE", ONLY(ALL_REDUCE), SHOAL_TREE, SHOAL_SIMPLE},
    {"TREE_LL", ONLY(ALL_REDUCE), SHOAL_TREE, SHOAL_LL},
    {"TREE_LL128", ONLY(ALL_REDUCE), SHOAL_TREE, SHOAL_LL128},
    {"PAT_SIMPLE", GATHERING, SHOAL_PAT, SHOAL_SIMPLE},
    {"", ~0u, SHOAL_ONE_SHOT, SHOAL_ANY_PROTOCOL},  // Shoal's own, which only a "^" admits
    {.name = "COLLNET_DIRECT_SIMPLE"},
    {.name = "COLLNET_CHAIN_SIMPLE"},
    {.name = "NVLS_SIMPLE"},
    {.name = "NVLSTREE_SIMPLE"},
    {.name = "SYMK_"},  // and any ending
};
enum { KNOWN = sizeof known / sizeof *known, EVERY = (1 << KNOWN) - 1, PROTOCOLS = 3 };

static unsigned named(const char* tag, size_t length) {
  unsigned set = 0;
  for (int i = 0; i < KNOWN && length > 0; i++) {
    size_t own = strlen(known[i].name), compared = i == KNOWN - 1 && length > own ? own : length;
    if (strncasecmp(known[i].name, tag, compared) == 0) set |= 1u << i;
  }
  return set;
}

// Returns zero if the text is not valid.
static unsigned admitted(const char* text) {
  unsigned all = 0, term = EVERY;
  for (;; text++) {
    while (isspace((unsigned char)*text)) text++;
    bool negated = *text == '^';
    for (text += negated; isspace((unsigned char)*text);) text++;
    size_t length = strcspn(text, ",+ \t\r\n");
    unsigned set = named(text, length);
    for (text += length; isspace((unsigned char)*text);) text++;
    if (!set || !(term &= negated ? ~set : set)) return 0;
    if (*text == '+') continue;
    all |= term, term = EVERY;
    if (*text != ',') return *text ? 0 : all;
  }
}

bool select_algorithm(const char* selection, shoal_call* call) {
  unsigned set = admitted(selection), serving = 0;
  for (int i = 0; i < KNOWN; i++) serving |= (known[i].collectives >> call->collective & 1) << i;
  if (!(set &= serving)) return false;
  if (set == serving) return true;
  int first = __builtin_ctz(set);
  const unsigned every_protocol = ((1u << PROTOCOLS) - 1) << first;
  call->algorithm = known[first].algorithm;
  bool any = known[first].protocol == SHOAL_SIMPLE && known[first].algorithm != SHOAL_PAT &&
             (set & every_protocol) == every_protocol;
  call->protocol = any ? SHOAL_ANY_PROTOCOL : known[first].protocol;
  return true;
}
