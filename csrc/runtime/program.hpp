// A Program file (.grpx) in host memory. grpedge/compiler/grpx.py writes it; docs/deployment.md gives the layout.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "grpedge/grpedge.hpp"

namespace grpedge {

constexpr std::uint32_t kFormatVersion = 1;
constexpr int kMaxParameters = 128;
constexpr int kNmsParameters = 12;
constexpr int kDescribeParameters = 14;

// What a pointer is relative to. The inputs and then the outputs follow.
enum Base : int { kWeights, kScratch, kFirstPort };

struct Kernel {
  std::string entry;
  std::string_view cubin;
  int threads, shared_bytes, parameters;
  bool dependent_launch;
};

struct Pointer {
  int base;
  std::uint64_t offset;
};

// The grid is (ceil(batch * items / items_per_block), y, z). The arguments are the pointers, the batch, and then nulls.
struct Launch {
  int kernel, items, items_per_block, y, z;
  std::vector<Pointer> pointers;
};

// A tensor that enters or leaves a part of a network: float16 [batch, height, width, channels], with the channels
// padded to a multiple of 8. That is TensorRT's kHWC8.
struct Port {
  int height, width, channels;
};

// Where the records lie in the scratch memory. The first three are within `control_bytes` of its start.
struct Layout {
  std::uint64_t settings, frames, selections, control_bytes, counts, candidates, scratch_bytes;
};

// A grey or BGR picture, and what the reference computes from it.
struct SelfTest {
  int height, width, channels;
  std::string_view pixels;
  float conf;
  float logit_tolerance, box_tolerance_px;
  std::vector<std::uint32_t> anchor_ids;
  std::vector<float> logits;          // [anchor_ids, 5 + classes]
  std::vector<Detection> candidates;  // before NMS, best first; class_id is -1 where two classes nearly tie
};

// The views point into `bytes`. A whole network has `anchors`, classes and a self-test; a part has outputs instead.
struct Program {
  std::string bytes;
  std::string name;  // for messages
  int arch, cuda_version, canvas_height, canvas_width, batch, anchors;
  bool grey;
  Layout layout;
  std::string_view card;
  std::vector<std::string> class_names;
  std::vector<Port> inputs, outputs;
  std::vector<Kernel> kernels;
  int nms_kernel, describe_kernel;  // unused where there are no anchors, and no frames
  std::vector<Launch> launches;
  std::string_view weights;
  SelfTest self_test;

  bool whole() const { return anchors > 0; }
  bool takes_frames() const { return inputs.empty(); }
  std::size_t logits_per_anchor() const { return 5 + class_names.size(); }
};

// Both throw Error unless every count, index and offset is in range.
std::shared_ptr<const Program> parse_program(std::string bytes, const std::string& name);
std::shared_ptr<const Program> read_program(const std::string& path);

std::uint32_t crc32(std::string_view bytes);

}  // namespace grpedge
