#include "funcdata.h"

// The runtime doubles a stack until the frame fits. Go itself would put so large a variable on the heap.
TEXT ·Grow(SB), 0, $4194304-0
	NO_LOCAL_POINTERS
	RET
