// The extension module that python/shoal/torchcomms.py compiles and loads.
#include "backend.h"

PYBIND11_MODULE(shoal_torchcomms, module) {
  shoal::start_runtime();
  module.def("new_backend",
             [](std::string name, std::string version) -> std::shared_ptr<torch::comms::TorchCommBackend> {
               return std::make_shared<shoal::torchcomms::Backend>(std::move(name), std::move(version));
             });
}
