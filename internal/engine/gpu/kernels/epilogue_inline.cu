// The inline kernels with an epilogue, for the float sum that SHOAL_MATH names.
#include "epilogue_inline.cuh"

KERNEL(inline_one_shot_rows, InlineRowsArgs, args) { run_inline_rows<SHOAL_MATH, kOneShot>(args); }

KERNEL(inline_two_shot_rows, InlineRowsArgs, args) { run_inline_rows<SHOAL_MATH, kTwoShot>(args); }
