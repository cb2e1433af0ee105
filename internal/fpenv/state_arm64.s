#include "textflag.h"

TEXT ·load(SB), NOSPLIT, $0-4
	MRS  FPCR, R0
	MOVW R0, ret+0(FP)
	RET

TEXT ·store(SB), NOSPLIT, $0-4
	MOVWU state+0(FP), R0
	MSR   R0, FPCR
	RET
