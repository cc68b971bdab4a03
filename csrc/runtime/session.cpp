#include "runtime/session.hpp"

#include <cstring>

namespace grpedge {
namespace {

constexpr int kSlots = 2;

template <typename Value>
Value* at(cuda::Address address) {
  return reinterpret_cast<Value*>(address);
}

[[noreturn]] void refuse_call(const std::string& fault) { throw Error(ErrorCode::InvalidArgument, fault); }

// Asked first, because using such a stream would ruin its owner's capture.
void refuse_capturing(CUstream_st* stream) {
  int status = cuda::kNotCapturing;
  GRPEDGE_CUDA(cuStreamIsCapturing, stream, &status);
  if (status != cuda::kNotCapturing) refuse_call("the stream is being captured, and a Detector replays its own graph");
}

void refuse_status(int status) {
  if (status & kAboveFullScale) {
    throw Error(ErrorCode::NotExamined,
                "the frame holds values that do not fit its stated bit depth, so it was not examined: "
                "if the camera aligns its bits to the top of the word, state 16 bits (Mono16)");
  }
  if (status & ~kCapped) {
    throw Error(ErrorCode::NotExamined, "the network gave values that are not finite, so the frame was not examined");
  }
}

}  // namespace

void check_thresholds(const Thresholds& thresholds) {
  if (!(0 <= thresholds.conf && thresholds.conf <= 1 && 0 <= thresholds.iou && thresholds.iou <= 1)) {
    refuse_call("conf and iou must be from 0 to 1");
  }
  if (thresholds.max_detections < 1 || thresholds.max_detections > kMaxCandidates) {
    refuse_call("max_detections must be from 1 to " + std::to_string(kMaxCandidates));
  }
}

Session::Slot::Slot(const cuda::Context& context, const Program& program)
    : uploader(context, program.batch),
      control(context.allocate_pinned(program.layout.control_bytes)),
      uploaded(context.make_event()),
      done(context.make_event()),
      graphs(program.batch + 1) {
  std::memset(control.get(), 0, program.layout.control_bytes);
  // NMS writes straight to this mapped memory, so only the rows that exist cross the bus.
  const std::size_t words = sizeof(int) * program.batch, column = words * kMaxCandidates;
  results = context.allocate_pinned(6 * column + 2 * words);
  const cuda::Address base = cuda::address_of(results.get());
  findings = {base, base + 4 * column, base + 5 * column, base + 6 * column, base + 6 * column + words, kMaxCandidates,
              false};
}

Session::Session(std::shared_ptr<const Executor> executor)
    : executor_(std::move(executor)), program_(executor_->program()), context_(executor_->context()) {
  if (!program_.whole()) throw Error(ErrorCode::BadFile, program_.name + " is a part of a network, made for TensorRT");
  const cuda::Context::Scope scope(context_);
  compute_ = context_.make_stream();
  upload_ = context_.make_stream();
  produced_ = context_.make_event();
  scratch_ = context_.allocate(program_.layout.scratch_bytes);
  found_.items.reserve(kMaxCandidates);
  slots_.reserve(kSlots);
  for (int index = 0; index < kSlots; ++index) {
    Slot& slot = slots_.emplace_back(context_, program_);
    for (const int batch : {1, program_.batch}) graph_for(slot, batch);
  }
}

Session::~Session() {
  try {
    const cuda::Context::Scope scope(context_);
    drain();
  } catch (const Error&) {
    // The driver has shut down, and its work with it.
  }
}

void Session::drain() noexcept {
  for (const Slot& slot : slots_) cuda::driver().cuEventSynchronize(slot.done.get());
  for (CUstream_st* stream : {upload_.get(), compute_.get()}) cuda::driver().cuStreamSynchronize(stream);
}

CUgraphExec_st* Session::graph_for(Slot& slot, int batch) {
  if (slot.graphs[batch]) return slot.graphs[batch].get();
  const cuda::Address scratch = cuda::address_of(scratch_.get());
  const auto stream = context_.make_stream();
  CUgraph_st* captured = nullptr;
  GRPEDGE_CUDA(cuStreamBeginCapture, stream.get(), cuda::kCaptureRelaxed);
  try {
    GRPEDGE_CUDA(cuMemcpyHtoDAsync, scratch, slot.control.get(), program_.layout.control_bytes, stream.get());
    executor_->enqueue_network(scratch, nullptr, nullptr, batch, stream.get());
    executor_->enqueue_nms(slot.findings, scratch, batch, stream.get());
  } catch (const Error&) {
    cuda::driver().cuStreamEndCapture(stream.get(), &captured);
    context_.own(captured);
    throw;
  }
  GRPEDGE_CUDA(cuStreamEndCapture, stream.get(), &captured);
  const auto graph = context_.own(captured);
  CUgraphExec_st* executable = nullptr;
  GRPEDGE_CUDA(cuGraphInstantiate, &executable, graph.get(), 0);
  slot.graphs[batch] = context_.own(executable);
  return executable;
}

void Session::discard() {
  if (!under_way_) return;
  under_way_ = 0;
  const cuda::Context::Scope scope(context_);
  drain();
}

void Session::require_idle(const char* purpose) const {
  if (under_way_) refuse_call(std::string("collect the submitted frames before calling ") + purpose);
}

void Session::reserve(std::size_t batch_bytes) {
  require_idle("reserve");
  const cuda::Context::Scope scope(context_);
  for (Slot& slot : slots_) slot.uploader.reserve(batch_bytes);
}

void Session::wait_for(CUstream_st* producer) {
  const cuda::Context::Scope scope(context_);
  refuse_capturing(producer);
  GRPEDGE_CUDA(cuEventRecord, produced_.get(), producer);
  GRPEDGE_CUDA(cuStreamWaitEvent, compute_.get(), produced_.get(), 0);
}

void Session::submit(const FrameRecord* frames, int count, const Thresholds& thresholds, CUstream_st* stream) {
  start(frames, count, thresholds, stream, 0);
}

void Session::start(const FrameRecord* frames, int count, const Thresholds& thresholds, CUstream_st* stream,
                    cuda::Address logits) {
  check_thresholds(thresholds);
  if (under_way_ == kSlots) refuse_call("two batches are under way: collect the older one first");
  if (count < 1 || count > program_.batch) {
    refuse_call("a batch of " + std::to_string(count) + " frames: " + program_.name + " takes from 1 to " +
                std::to_string(program_.batch) + " (--batch at export)");
  }
  if (!under_way_) next_ = 0;  // a caller who never overlaps batches needs one set of frame buffers
  Slot& slot = slots_[next_];
  const cuda::Address control = cuda::address_of(slot.control.get());
  FrameRecord* const records = at<FrameRecord>(control + program_.layout.frames);
  *at<Settings>(control + program_.layout.settings) = {thresholds.conf, 0, logits};
  for (int index = 0; index < count; ++index) {
    records[index] = frames[index];
    at<Selection>(control + program_.layout.selections)[index] = {
        thresholds.conf, thresholds.iou, thresholds.max_detections, 0, 0, 0};
    at<int>(slot.findings.counts)[index] = -1;
    if (program_.grey && frames[index].red != frames[index].blue) {
      refuse_call("the frame is in colour, and " + program_.name + " was exported with --grey");
    }
  }

  const cuda::Context::Scope scope(context_);
  if (stream && stream != compute_.get()) refuse_capturing(stream);
  CUstream_st* const compute = stream ? stream : compute_.get();
  // With nothing to overlap, copying on the same stream saves a wait between two streams.
  CUstream_st* const upload = under_way_ && compute == compute_.get() ? upload_.get() : compute;
  CUgraphExec_st* const graph = graph_for(slot, count);
  try {
    const int copied = slot.uploader.upload(records, count, upload);
    for (int index = 0; index < count; ++index) {
      Letterbox& box = records[index].box;
      box = fit(box.source_height, box.source_width, program_.canvas_height, program_.canvas_width);
    }
    if (copied && upload != compute) {
      GRPEDGE_CUDA(cuEventRecord, slot.uploaded.get(), upload);
      GRPEDGE_CUDA(cuStreamWaitEvent, compute, slot.uploaded.get(), 0);
    }
    if (copied < count && !stream) wait_for(nullptr);
    // Both slots use one scratch memory, and the other batch may be on another stream.
    if (under_way_) GRPEDGE_CUDA(cuStreamWaitEvent, compute, slots_[1 - next_].done.get(), 0);
    GRPEDGE_CUDA(cuGraphLaunch, graph, compute);
    GRPEDGE_CUDA(cuEventRecord, slot.done.get(), compute);
  } catch (const Error&) {
    // Whatever was started must not outlive the caller's frames, nor meet this slot's next batch.
    for (CUstream_st* used : {upload, compute}) cuda::driver().cuStreamSynchronize(used);
    throw;
  }
  slot.count = count;
  slot.collected = 0;
  next_ = 1 - next_;
  ++under_way_;
}

const Detections& Session::collect() {
  if (!under_way_) refuse_call("there is nothing to collect: submit a frame first");
  Slot& slot = slots_[(next_ + kSlots - under_way_) % kSlots];
  const int picture = slot.collected++;
  if (slot.collected == slot.count) --under_way_;
  found_.items.clear();
  {
    const cuda::Context::Scope scope(context_);
    const cuda::Result result = cuda::driver().cuEventSynchronize(slot.done.get());
    if (result != cuda::kSuccess) drain();
    cuda::check(result, "cuEventSynchronize");
  }
  const Findings& findings = slot.findings;
  const int count = at<int>(findings.counts)[picture], status = at<int>(findings.statuses)[picture];
  if (count < 0 || count > findings.rows) throw Error(ErrorCode::NotExamined, "the GPU gave no result for the frame");
  refuse_status(status);
  for (int row = picture * findings.rows; row < picture * findings.rows + count; ++row) {
    const float* box = at<float>(findings.boxes) + 4 * row;
    const int class_id = at<int>(findings.class_ids)[row];
    if (static_cast<std::size_t>(class_id) >= program_.class_names.size()) {
      throw Error(ErrorCode::NotExamined, "the GPU gave a class that the model does not have");
    }
    found_.items.push_back({box[0], box[1], box[2], box[3], at<float>(findings.scores)[row], class_id});
  }
  found_.capped = status & kCapped;
  return found_;
}

const Detections& Session::run_with_logits(const FrameRecord& frame, const Thresholds& thresholds, float* logits) {
  require_idle("heads");
  const std::size_t bytes = sizeof(float) * program_.anchors * program_.logits_per_anchor();
  const cuda::Context::Scope scope(context_);
  const auto mapped = context_.allocate_pinned(bytes);
  std::memset(mapped.get(), 0xff, bytes);  // not a number, wherever no kernel writes
  start(&frame, 1, thresholds, nullptr, cuda::address_of(mapped.get()));
  const Detections& found = collect();
  std::memcpy(logits, mapped.get(), bytes);
  return found;
}

}  // namespace grpedge
