#include "textflag.h"

TEXT ·load(SB), NOSPLIT, $0-4
	STMXCSR ret+0(FP)
	RET

TEXT ·store(SB), NOSPLIT, $0-4
	LDMXCSR state+0(FP)
	RET
