// The kernels of collectives, for the arithmetic that SHOAL_MATH names.
#include "inline.cuh"
#include "plan.cuh"
#include "two_shot.cuh"

KERNEL(plan_ll, PlanArgs, args) {
  SHARED(PlanState, state);
  run_plan<SHOAL_MATH, LL>(args, state);
}

KERNEL(plan_ll128, PlanArgs, args) {
  SHARED(PlanState, state);
  run_plan<SHOAL_MATH, LL128>(args, state);
}

KERNEL(plan_simple, PlanArgs, args) {
  SHARED(PlanState, state);
  run_plan<SHOAL_MATH, Simple>(args, state);
}

KERNEL(two_shot, TwoShotArgs, args) {
  SHARED(TwoShotState, state);
  run_two_shot<SHOAL_MATH>(args, state);
}

KERNEL(inline_one_shot, InlineArgs, args) { run_inline<SHOAL_MATH, kOneShot>(args); }

KERNEL(inline_two_shot, InlineArgs, args) { run_inline<SHOAL_MATH, kTwoShot>(args); }

KERNEL(inline_exchange, InlineArgs, args) { run_inline<SHOAL_MATH, kExchange>(args); }
