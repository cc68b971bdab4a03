// From one picture's rows of an engine's outputs to its detections.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

struct Detection {
  std::array<float, 4> box;  // x1 y1 x2 y2 in the frame's pixels
  float score;
  int class_id;
};

constexpr std::int32_t kCapped = 2, kNeedsNms = 8;  // any other bit of `status` means "not examined"

inline float overlap(const std::array<float, 4>& a, const std::array<float, 4>& b) {
  const float width = std::min(a[2], b[2]) - std::max(a[0], b[0]), height = std::min(a[3], b[3]) - std::max(a[1], b[1]);
  if (width <= 0 || height <= 0) return 0;
  return width * height / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - width * height);
}

inline std::vector<Detection> finish(const float* boxes, const float* scores, const std::int32_t* class_ids, int count,
                                     std::int32_t status, float iou, float height, float width) {
  if (status & ~(kCapped | kNeedsNms)) {
    throw std::runtime_error("the frame was not examined: status " + std::to_string(status));
  }
  std::vector<Detection> kept;
  for (int row = 0; row < count; ++row, boxes += 4) {  // best first
    const Detection next{{boxes[0], boxes[1], boxes[2], boxes[3]}, scores[row], class_ids[row]};
    const auto suppresses = [&](const Detection& better) {
      return better.class_id == next.class_id && overlap(better.box, next.box) > iou;
    };
    if (!(status & kNeedsNms) || std::none_of(kept.begin(), kept.end(), suppresses)) kept.push_back(next);
  }
  for (Detection& each : kept) {
    for (int side = 0; side < 4; ++side) each.box[side] = std::clamp(each.box[side], 0.0f, side % 2 ? height : width);
  }
  return kept;
}
