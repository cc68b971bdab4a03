// Callers' frames: their formats, their checks, and their way to the GPU.
#pragma once

#include "grpedge/grpedge.hpp"
#include "kernels/records.h"
#include "runtime/context.hpp"

namespace grpedge {

// The record of a caller's frame, with its own address and, of the letterbox, only the source's size.
FrameRecord record_of(const Frame& frame);

// Gives the GPU the pixels of one batch. Frames in device memory stay where they are.
class Uploader {
 public:
  Uploader(const cuda::Context& context, int max_batch);

  // Checks every record, then starts the copies on `stream` and points the records at device memory.
  // Returns how many frames it copied. The GPU must have finished with the previous batch.
  int upload(FrameRecord* records, int count, CUstream_st* stream);
  void reserve(std::size_t batch_bytes);

 private:
  enum class Route { InPlace, Direct, Staged };

  Route route_of(const FrameRecord& record) const;
  void grow(std::size_t device_bytes, std::size_t staging_bytes);
  void stage(const FrameRecord& record, std::size_t offset, CUstream_st* stream);

  const cuda::Context& context_;
  std::vector<Route> routes_;
  cuda::Owned<cuda::DeviceMemory> device_;
  cuda::Owned<cuda::PinnedMemory> staging_;
  std::size_t device_bytes_ = 0, staging_bytes_ = 0;
};

}  // namespace grpedge
