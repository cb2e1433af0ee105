// The extension module that python/shoal/torchcomms.py compiles and loads.
#include <torch/csrc/utils/pybind.h>

#include "backend.h"

PYBIND11_MODULE(shoal_torchcomms, module) {
  namespace py = pybind11;
  namespace tc = torch::comms;
  using namespace py::literals;
  using shoal::torchcomms::Backend;

  shoal::start_runtime();
  py::class_<Backend, tc::TorchCommBackend, std::shared_ptr<Backend>>(module, "Backend")
      .def(py::init<std::string, std::string>())
      .def("device_alltoallv_single", &Backend::device_alltoallv_single, "output"_a, "input"_a, "output_split_sizes"_a,
           "input_split_sizes"_a, "async_op"_a, py::call_guard<py::gil_scoped_release>());
}
