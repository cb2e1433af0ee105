#include "textflag.h"

// func PrefetchForWrite(start unsafe.Pointer, bytes int)
TEXT ·PrefetchForWrite(SB), NOSPLIT, $0-16
	MOVQ start+0(FP), AX
	MOVQ bytes+8(FP), CX

line:
	BYTE $0x0f; BYTE $0x0d; BYTE $0x08 // PREFETCHW (AX), which the assembler does not know
	ADDQ $64, AX
	SUBQ $64, CX
	JG   line
	RET

// func Prefetch(start unsafe.Pointer, bytes int)
TEXT ·Prefetch(SB), NOSPLIT, $0-16
	MOVQ start+0(FP), AX
	MOVQ bytes+8(FP), CX

line:
	PREFETCHT0 (AX)
	ADDQ       $64, AX
	SUBQ       $64, CX
	JG         line
	RET

// func Pause(rests int)
TEXT ·Pause(SB), NOSPLIT, $0-8
	MOVQ rests+0(FP), CX

rest:
	PAUSE
	DECQ CX
	JG   rest
	RET
