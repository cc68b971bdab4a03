// One caller's streams, buffers and CUDA graphs for a whole network: frames in, detections out.
#pragma once

#include "runtime/executor.hpp"
#include "runtime/frames.hpp"

namespace grpedge {

void check_thresholds(const Thresholds& thresholds);

// grpedge.hpp describes submit, collect and reserve.
class Session {
 public:
  explicit Session(std::shared_ptr<const Executor> executor);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  void submit(const FrameRecord* frames, int count, const Thresholds& thresholds, CUstream_st* stream);
  const Detections& collect();
  void reserve(std::size_t batch_bytes);

  // Runs one frame, and writes its raw heads to `logits`, float32 [anchors, 5 + classes].
  const Detections& run_with_logits(const FrameRecord& frame, const Thresholds& thresholds, float* logits);

  // Orders later batches on stream() after the work now in `producer`. Null is the default stream.
  void wait_for(CUstream_st* producer);

  // Waits for the frames under way, and forgets them.
  void discard();

  // Throws Error unless every submitted frame has been collected.
  void require_idle(const char* purpose) const;

  CUstream_st* stream() const { return compute_.get(); }
  const std::shared_ptr<const Executor>& executor() const { return executor_; }

 private:
  // All that one batch under way needs for itself. The graphs are frozen to its two pinned buffers.
  struct Slot {
    Slot(const cuda::Context& context, const Program& program);

    Uploader uploader;
    cuda::Owned<cuda::PinnedMemory> control, results;
    Findings findings;
    cuda::Owned<CUevent_st> uploaded, done;
    std::vector<cuda::Owned<CUgraphExec_st>> graphs;  // by batch size, made on first use
    int count = 0, collected = 0;
  };

  CUgraphExec_st* graph_for(Slot& slot, int batch);
  void start(const FrameRecord* frames, int count, const Thresholds& thresholds, CUstream_st* stream,
             cuda::Address logits);
  void drain() noexcept;

  std::shared_ptr<const Executor> executor_;
  const Program& program_;
  const cuda::Context& context_;
  cuda::Owned<CUstream_st> compute_, upload_;
  cuda::Owned<CUevent_st> produced_;
  cuda::Owned<cuda::DeviceMemory> scratch_;
  std::vector<Slot> slots_;
  int next_ = 0, under_way_ = 0;
  Detections found_;
};

// Runs the Program's stored picture, and throws Error unless the heads and the boxes are the reference's.
void run_self_test(Session& session);

}  // namespace grpedge
