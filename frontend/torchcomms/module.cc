// The extension module that python/shoal/torchcomms.py compiles and loads.
#include <torch/csrc/utils/pybind.h>

#include "backend.h"

PYBIND11_MODULE(shoal_torchcomms, module) {
  namespace py = pybind11;
  namespace tc = torch::comms;
  using namespace py::literals;
  using shoal::torchcomms::Backend;

  shoal::start_runtime();
  // get_mem_allocator cannot return even None for a type that Python does not know.
  if (!py::detail::get_type_info(typeid(c10::Allocator))) {
    py::class_<c10::Allocator, std::shared_ptr<c10::Allocator>>(module, "Allocator");
  }
  py::class_<Backend, tc::TorchCommBackend, std::shared_ptr<Backend>>(module, "Backend")
      .def(py::init<std::string, std::string>())
      .def("device_alltoallv_single", &Backend::device_alltoallv_single, "output"_a, "input"_a, "output_split_sizes"_a,
           "input_split_sizes"_a, "async_op"_a, py::call_guard<py::gil_scoped_release>());
}
