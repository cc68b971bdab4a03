// The public C++ interface.
#include "grpedge/grpedge.hpp"
#include "runtime/session.hpp"

namespace grpedge {

struct Detector::State {
  explicit State(std::shared_ptr<const Executor> executor) : session(std::move(executor)) {
    records.reserve(program().batch);
  }
  const Program& program() const { return session.executor()->program(); }

  Session session;
  Thresholds thresholds;
  std::vector<FrameRecord> records;
};

Detector::Detector(const std::string& path, int device) {
  auto program = read_program(path);
  state_ = std::make_unique<State>(std::make_shared<Executor>(std::move(program), cuda::Context::primary(device)));
  run_self_test(state_->session);
}

Detector::Detector(std::unique_ptr<State> state) : state_(std::move(state)) {}
Detector::Detector(Detector&&) noexcept = default;
Detector& Detector::operator=(Detector&&) noexcept = default;
Detector::~Detector() = default;

Detector Detector::clone() const {
  auto state = std::make_unique<State>(state_->session.executor());
  state->thresholds = state_->thresholds;
  return Detector(std::move(state));
}

void Detector::set_thresholds(const Thresholds& thresholds) {
  check_thresholds(thresholds);
  state_->thresholds = thresholds;
}

const Detections& Detector::detect(const Frame& frame, Stream stream) {
  state_->session.require_idle("detect");
  submit(&frame, 1, stream);
  return collect();
}

void Detector::submit(const Frame* frames, int count, Stream stream) {
  if (!frames) throw Error(ErrorCode::InvalidArgument, "the frames are a null pointer");
  state_->records.clear();
  for (int index = 0; index < count && index < max_batch(); ++index)
    state_->records.push_back(record_of(frames[index]));
  state_->session.submit(state_->records.data(), count, state_->thresholds, static_cast<CUstream_st*>(stream));
}

const Detections& Detector::collect() { return state_->session.collect(); }
void Detector::reserve(std::size_t batch_bytes) { state_->session.reserve(batch_bytes); }
const std::vector<std::string>& Detector::class_names() const { return state_->program().class_names; }
int Detector::max_batch() const { return state_->program().batch; }
int Detector::canvas_width() const { return state_->program().canvas_width; }
int Detector::canvas_height() const { return state_->program().canvas_height; }
const std::string& Detector::device_name() const { return state_->session.executor()->context().name(); }

std::shared_ptr<void> allocate_pinned(std::size_t bytes, int device) {
  struct Buffer {
    std::shared_ptr<const cuda::Context> context;
    cuda::Owned<cuda::PinnedMemory> memory;
  };
  const auto buffer = std::make_shared<Buffer>();
  buffer->context = cuda::Context::primary(device);
  const cuda::Context::Scope scope(*buffer->context);
  buffer->memory = buffer->context->allocate_pinned(bytes);
  return {buffer, buffer->memory.get()};
}

}  // namespace grpedge
