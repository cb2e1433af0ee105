// The kernels of collectives, for the arithmetic that SHOAL_MATH names.
#include "exchange.cuh"
#include "flagless.cuh"
#include "plan.cuh"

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

KERNEL(exchange, ExchangeArgs, args) {
  SHARED(ExchangeState, state);
  run_exchange<SHOAL_MATH, false>(args, state);
}

KERNEL(exchange_shifted, ExchangeArgs, args) {
  SHARED(ExchangeState, state);
  run_exchange<SHOAL_MATH, true>(args, state);
}

KERNEL(inline_one_shot, InlineArgs, args) { run_inline_all_reduce<SHOAL_MATH, kOneShot>(args); }

KERNEL(inline_two_shot, InlineArgs, args) { run_inline_all_reduce<SHOAL_MATH, kTwoShot>(args); }

KERNEL(inline_exchange, InlineArgs, args) { run_inline<SHOAL_MATH, kExchange>(args); }
