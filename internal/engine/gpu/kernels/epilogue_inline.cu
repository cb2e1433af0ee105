// The inline kernels with an epilogue, for the float sum that SHOAL_MATH names.
#include "epilogue_inline.cuh"

KERNEL(inline_one_shot_rows, InlineRowsArgs, args) {
  SHARED(RowPartials, partials);
  run_inline_rows<SHOAL_MATH, kOneShot>(args, partials);
}

KERNEL(inline_two_shot_rows, InlineRowsArgs, args) {
  SHARED(RowPartials, partials);
  run_inline_rows<SHOAL_MATH, kTwoShot>(args, partials);
}
