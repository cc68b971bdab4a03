// What the host and the kernels exchange. NVRTC compiles this too, so it includes nothing.
// FrameRecord, Settings, Count and Candidate are the layouts of grpedge/kernels/records.py.
#pragma once

#ifdef __CUDACC__
#define GRPEDGE_HOST_DEVICE __host__ __device__
#else
#define GRPEDGE_HOST_DEVICE
#endif

namespace grpedge {

constexpr int kMaxCandidates = 4096;

// Bits of a picture's status. With any of them but kCapped, the picture was not examined.
constexpr int kNotFinite = 1;
constexpr int kCapped = 2;
constexpr int kBadRegion = 4;
constexpr int kAboveFullScale = 16;

enum SampleType : int { kUint8, kUint16, kFloat16, kFloat32 };

GRPEDGE_HOST_DEVICE constexpr int sample_bytes(int type) { return type == kUint8 ? 1 : type == kFloat32 ? 4 : 2; }

// A source picture, resized to `height` x `width` and placed at (`top`, `left`) on a canvas.
struct Letterbox {
  int source_height, source_width, height, width, top, left;
};

// Sample (y, x) of the red channel is at `address + y * pitch + x * step + red`, all in bytes.
struct FrameRecord {
  unsigned long long address;
  long long pitch, step, red, green, blue;
  Letterbox box;
  int sample_type;
  float full_scale;
  float mean;  // on [0, 1]; negative to have it measured
  int reserved[3];
};

struct Settings {
  float conf;
  int reserved;
  unsigned long long logits;  // 0, or where the raw heads go
};

struct Count {
  int candidates;
  int status;
};

struct alignas(16) Candidate {
  float box_xyxy[4];
  float score;
  int class_id;
  int anchor_id;
  int reserved;
};

// What NMS keeps of one picture. `status` holds the faults that were known before the network ran.
struct Selection {
  float conf;
  float iou;
  int max_detections;
  int status;
  int top, left;  // added to every box: the picture's place in an engine's input
};

// `side * numerator / denominator` with halves rounded to even, and at least 1.
GRPEDGE_HOST_DEVICE inline long long scaled_side(long long side, long long numerator, long long denominator) {
  const long long whole = side * numerator / denominator, twice_rest = side * numerator % denominator * 2;
  const long long rounded = whole + (twice_rest > denominator || (twice_rest == denominator && whole % 2));
  return rounded < 1 ? 1 : rounded;
}

// Letterbox.fit of grpedge/geometry.py.
GRPEDGE_HOST_DEVICE inline Letterbox fit(int source_height, int source_width, int canvas_height, int canvas_width) {
  const long long height_at_full_width = scaled_side(source_height, canvas_width, source_width);
  const long long width_at_full_height = scaled_side(source_width, canvas_height, source_height);
  const int height = width_at_full_height <= canvas_width ? canvas_height : static_cast<int>(height_at_full_width);
  const int width = height_at_full_width <= canvas_height ? canvas_width : static_cast<int>(width_at_full_height);
  return {source_height, source_width, height, width, (canvas_height - height) / 2, (canvas_width - width) / 2};
}

}  // namespace grpedge
