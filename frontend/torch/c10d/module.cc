// What python/shoal/torch sees of the backend.
#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include "backend.h"
#include "experts.h"
#include "named_group.h"

namespace shoal {
namespace {

namespace py = pybind11;
using Released = py::call_guard<py::gil_scoped_release>;

c10::intrusive_ptr<Backend::Options> copy_of(const Backend::Options& options) {
  return c10::make_intrusive<Backend::Options>(options);
}

// Lets a shoal.torch.Options, which needs no native code, stand wherever PyTorch takes a backend's options.
PyObject* convert_options(PyObject* given, PyTypeObject*) {
  try {
    if (!py::isinstance(given, py::module_::import("shoal.torch").attr("Options"))) return nullptr;
    auto settings = py::handle(given).attr("_settings")().cast<Group::Settings>();
    return py::cast(c10::make_intrusive<Backend::Options>(std::move(settings))).release().ptr();
  } catch (const py::error_already_set&) {
    return nullptr;
  }
}

void dump_flight_recorder() {
  if (!Py_IsInitialized()) return;
  py::gil_scoped_acquire gil;
  try {
    py::module_::import("shoal.torch._flight_recorder").attr("dump")();
  } catch (py::error_already_set& failure) {
    failure.discard_as_unraisable("Shoal's dump of the flight recorder");
  }
}

py::list flight_log() {
  using namespace py::literals;
  py::list entries;
  for (const auto& e : FlightLog::entries()) {
    entries.append(py::dict("process_group"_a = py::make_tuple(e->group_name, e->group_description),
                            "title"_a = e->title, "ranks"_a = *e->global_ranks, "size"_a = e->size,
                            "input_sizes"_a = std::vector(1, e->input.sizes),
                            "output_sizes"_a = std::vector(1, e->output.sizes),
                            "input_dtypes"_a = std::vector<std::string>{c10::toString(e->input.type)},
                            "output_dtypes"_a = std::vector<std::string>{c10::toString(e->output.type)},
                            "collective_seq_id"_a = e->sequence, "time_created_ns"_a = e->created_ns,
                            "timeout_ms"_a = e->timeout_ms, "retired"_a = e->is_completed()));
  }
  return entries;
}

c10::intrusive_ptr<Backend> create(c10::intrusive_ptr<c10d::Store> store, int rank, int size, Timeout timeout,
                                   std::string name, std::vector<uint64_t> global_ranks, Group::Settings settings) {
  auto options = c10::make_intrusive<Backend::Options>(std::move(settings));
  options->timeout = timeout;
  options->group_name = std::move(name);
  options->global_ranks_in_group = std::move(global_ranks);
  return c10::make_intrusive<Backend>(std::move(store), rank, size, std::move(options));
}

}  // namespace

PYBIND11_MODULE(shoal_torch, module) {
  start_runtime();
  Communicator::on_failure = dump_flight_recorder;
  // As objects, since PyTorch holds its backends in a pointer type of its own.
  py::object base = py::module_::import("torch._C._distributed_c10d").attr("Backend");

  py::class_<Backend::Options, c10::intrusive_ptr<Backend::Options>>(module, "Options", base.attr("Options"))
      .def_readonly("settings", &Backend::Options::settings)
      .def("__copy__", copy_of)
      .def("__deepcopy__", [](const Backend::Options& options, const py::dict&) { return copy_of(options); });
  py::detail::get_type_info(typeid(c10d::Backend::Options))->implicit_conversions.push_back(convert_options);

  py::class_<Backend, c10::intrusive_ptr<Backend>> backend(module, "Backend", base);
  backend.def(py::init(&create), Released())
      .def_property_readonly("options", &Backend::getBackendOptions)
      .def_readwrite("replaces_gloo", &Backend::replaces_gloo)
      .def("_set_default_timeout", &Backend::setTimeout, py::arg("timeout"), Released())
      .def("_add_ephemeral_timeout", &Backend::addEphemeralTimeout, py::arg("timeout"), Released())
      .def("_start_time_estimate", &Backend::startCoalescing, Released())
      .def("_end_time_estimate", &Backend::end_estimate, Released())
      .def("get_error", &Backend::getError, Released())
      .def("suspend", &Backend::suspend, Released())
      .def("resume", &Backend::resume, Released())
      .def("memory_stats", &Backend::getMemoryStats, Released())
      // Ranks outside a new group have no part in making it.
      .def("perform_nocolor_split", [](Backend&, const py::object&) {})
      .def("record_flight",
           [](Backend& backend, std::function<void()> begin, std::function<void()> end) {
             backend.flight_recording = {std::move(begin), std::move(end)};
           })
      .def("sum_into", &Backend::sum_into, Released())
      .def("all_reduce_rms_norm", &Backend::all_reduce_rms_norm, Released())
      .def("register_tensor", &Backend::register_tensor)
      .def("average", &Backend::average, Released());

#if !SHOAL_TORCH_SINCE(2, 14)
  // There _set_pg_timeout passes over a backend unless isinstance takes it for Gloo's or NCCL's.
  py::object gloo = py::getattr(py::module_::import("torch._C._distributed_c10d"), "ProcessGroupGloo", py::none());
  if (!gloo.is_none()) {
    py::object property = py::module_::import("builtins").attr("property");
    // Not setattr, which would take the name to mean the class's own class.
    PyDict_SetItemString(reinterpret_cast<PyTypeObject*>(backend.ptr())->tp_dict, "__class__",
                         property(py::cpp_function([gloo](py::handle) { return gloo; })).ptr());
    PyType_Modified(reinterpret_cast<PyTypeObject*>(backend.ptr()));
  }
#endif

  bind_experts(module);
  module.def("named_group", NamedGroup::in_place_of);
  module.def("flight_log", flight_log);
  module.def("keep_flight_log", [](size_t capacity) { FlightLog::capacity = capacity; });
  module.attr("COMPRESS_FP8") = int{SHOAL_COMPRESS_FP8};
  module.attr("COMPRESS_INT8") = int{SHOAL_COMPRESS_INT8};
}

}  // namespace shoal
