// Dispatch and combine on tensors. python/shoal/torch/_experts.py documents them, and adds autograd.
#ifndef SHOAL_TORCH_C10D_EXPERTS_H
#define SHOAL_TORCH_C10D_EXPERTS_H

#include <pybind11/pybind11.h>

namespace shoal {

// Adds the class Experts.
void bind_experts(pybind11::module_& module);

}  // namespace shoal

#endif
