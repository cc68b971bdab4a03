// grpedge._runtime: a Session for grpedge/backends/cuda.py. Records cross as bytes, so it needs no numpy headers.
#include <pybind11/pybind11.h>

#include <cstring>

#include "runtime/session.hpp"

namespace py = pybind11;

namespace grpedge {
namespace {

// The first member of DLPack's DLManagedTensor.
struct DLTensor {
  void* data;
  std::int32_t device_type, device_id, ndim;
  std::uint8_t type_code, bits;
  std::uint16_t lanes;
  std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

// The address, and the strides in bytes or None for a compact array. The capsule stays its producer's to free.
py::tuple read_dlpack(const py::capsule& capsule) {
  const auto* tensor = static_cast<const DLTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (!tensor) throw py::error_already_set();
  const cuda::Address address = cuda::address_of(tensor->data) + tensor->byte_offset;
  if (!tensor->strides) return py::make_tuple(address, py::none());
  py::tuple strides(tensor->ndim);
  for (int axis = 0; axis < tensor->ndim; ++axis) strides[axis] = tensor->strides[axis] * (tensor->bits / 8);
  return py::make_tuple(address, strides);
}

const char* python_error_for(ErrorCode code) {
  if (code == ErrorCode::BadFile || code == ErrorCode::InvalidArgument) return "InputError";
  if (code == ErrorCode::NoDevice || code == ErrorCode::OldDriver || code == ErrorCode::WrongArchitecture) {
    return "UnavailableError";
  }
  return "GrpEdgeError";
}

void translate(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    py::set_error(py::module_::import("grpedge.errors").attr(python_error_for(error.code())), error.what());
  }
}

std::unique_ptr<Session> open_session(std::string bytes, const std::string& name, int device) {
  const py::gil_scoped_release unlocked;
  auto program = parse_program(std::move(bytes), name);
  auto session = std::make_unique<Session>(std::make_shared<Executor>(program, cuda::Context::primary(device)));
  run_self_test(*session);
  return session;
}

std::vector<FrameRecord> records_in(std::string_view bytes) {
  if (bytes.empty() || bytes.size() % sizeof(FrameRecord)) throw py::value_error("these are not frame records");
  std::vector<FrameRecord> records(bytes.size() / sizeof(FrameRecord));
  std::memcpy(records.data(), bytes.data(), bytes.size());
  return records;
}

void submit(Session& session, std::string_view frames, float conf, float iou, int max_detections) {
  const std::vector<FrameRecord> records = records_in(frames);
  const py::gil_scoped_release unlocked;
  session.submit(records.data(), static_cast<int>(records.size()), {conf, iou, max_detections}, session.stream());
}

py::tuple collect(Session& session) {
  const Detections* found = nullptr;
  {
    const py::gil_scoped_release unlocked;
    found = &session.collect();
  }
  const auto* rows = reinterpret_cast<const char*>(found->items.data());
  return py::make_tuple(py::bytes(rows, found->size() * sizeof(Detection)), found->capped);
}

py::bytes logits(Session& session, std::string_view frame) {
  const FrameRecord record = records_in(frame).front();
  const Program& program = session.executor()->program();
  std::vector<float> values(program.anchors * program.logits_per_anchor());
  {
    const py::gil_scoped_release unlocked;
    session.run_with_logits(record, {}, values.data());
  }
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
}

py::dict describe(const Session& session) {
  const Program& program = session.executor()->program();
  using py::literals::operator""_a;
  return py::dict("card"_a = py::bytes(program.card.data(), program.card.size()), "height"_a = program.canvas_height,
                  "width"_a = program.canvas_width, "batch"_a = program.batch,
                  "stream"_a = cuda::address_of(session.stream()), "gpu"_a = session.executor()->context().name());
}

void wait_for(Session& session, cuda::Address stream) { session.wait_for(reinterpret_cast<CUstream_st*>(stream)); }

}  // namespace
}  // namespace grpedge

PYBIND11_MODULE(_runtime, module) {
  using namespace grpedge;
  py::register_local_exception_translator(translate);
  module.def("read_dlpack", read_dlpack);
  py::class_<Session>(module, "Session")
      .def(py::init(&open_session))
      .def("describe", describe)
      .def("submit", submit)
      .def("collect", collect)
      .def("discard", &Session::discard)
      .def("logits", logits)
      .def("wait_for", wait_for);
}
