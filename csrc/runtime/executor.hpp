// A Program's kernels and weights on one GPU. It holds no state of a run, so any number of threads may share it.
#pragma once

#include <initializer_list>

#include "runtime/context.hpp"
#include "runtime/program.hpp"

namespace grpedge {

// Where NMS writes: boxes [batch, rows, 4], scores and class_ids [batch, rows], counts and statuses [batch].
struct Findings {
  cuda::Address boxes, scores, class_ids, counts, statuses;
  int rows;
  bool clear;  // zero the rows past a picture's count
};

// An engine's inputs: pixels [batch, height, width, channels], regions [batch, 6] and thresholds [batch, 2].
struct EngineInputs {
  cuda::Address pixels, regions, thresholds;
  int height, width, channels, sample_type, max_detections;
};

// The enqueue functions launch kernels and do nothing else. They need the context to be current.
class Executor {
 public:
  // Throws Error if the GPU or its driver cannot run the Program.
  Executor(std::shared_ptr<const Program> program, std::shared_ptr<const cuda::Context> context);

  void enqueue_describe(const EngineInputs& inputs, cuda::Address scratch, int batch, CUstream_st* stream) const;
  void enqueue_network(cuda::Address scratch, const void* const* inputs, void* const* outputs, int batch,
                       CUstream_st* stream) const;
  void enqueue_nms(const Findings& findings, cuda::Address scratch, int batch, CUstream_st* stream) const;

  const Program& program() const { return *program_; }
  const cuda::Context& context() const { return *context_; }

 private:
  struct Arguments;

  void refuse_mismatch() const;
  void load(const Kernel& kernel);
  void launch(int kernel, const unsigned (&grid)[3], Arguments& arguments, bool may_overlap, CUstream_st* stream) const;

  std::shared_ptr<const Program> program_;
  std::shared_ptr<const cuda::Context> context_;
  std::vector<cuda::Owned<CUmod_st>> modules_;
  std::vector<CUfunc_st*> functions_;
  cuda::Owned<cuda::DeviceMemory> weights_;
};

}  // namespace grpedge
