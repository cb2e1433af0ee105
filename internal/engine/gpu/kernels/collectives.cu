// The kernels of collectives, for the arithmetic that SHOAL_MATH names.
#include "allreduce.cuh"
#include "inline.cuh"
#include "plan.cuh"

static_assert(sizeof(PlanArgs) == SHOAL_PLAN_ARGS && sizeof(AllReduceArgs) == SHOAL_ALLREDUCE_ARGS &&
                  sizeof(Link) == SHOAL_LINK && sizeof(Status) == SHOAL_STATUS && sizeof(Mailbox) == SHOAL_MAILBOX &&
                  sizeof(InlineArgs) == SHOAL_INLINE_ARGS,
              "layout.cuh and layout.go differ");

typedef FloatSum<kFloat32> Float32Sum;
typedef FloatSum<kFloat16> Float16Sum;
typedef FloatSum<kBFloat16> BFloat16Sum;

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

KERNEL(allreduce, AllReduceArgs, args) {
  SHARED(AllReduceState, state);
  run_allreduce<SHOAL_MATH>(args, state);
}

KERNEL(inline_flat, InlineArgs, args) { run_inline<SHOAL_MATH, kFlat>(args); }

KERNEL(inline_tree, InlineArgs, args) { run_inline<SHOAL_MATH, kTree>(args); }

KERNEL(inline_exchange, InlineArgs, args) { run_inline<SHOAL_MATH, kExchange>(args); }
