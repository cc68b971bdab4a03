// An engine's inputs to the records that a Program reads. TensorRT's `enqueue` may only launch kernels, and its inputs
// are in device memory, so the host cannot write these itself. One block does the whole batch.
#include "records.h"

namespace grpedge {

constexpr int kDescribeThreads = 32;

// A row of the `regions` input: where the picture lies in `pixels`, and how to read its levels.
struct Region {
  float top, left, height, width, mean, full_scale;
};

// A row of the `thresholds` input.
struct Limits {
  float conf, iou;
};

// False for a value that is not a number.
__device__ inline bool within(float value, float low, float high) { return low <= value && value <= high; }

// `pixels` is [batch, height, width, channels], in BGR order. A picture whose inputs are out of range is replaced by
// one pixel, so that no kernel reads outside the tensor, and its status says so.
extern "C" __global__ void __launch_bounds__(kDescribeThreads)
    grpedge_describe(const char* pixels, const Region* regions, const Limits* thresholds, FrameRecord* frames,
                     Selection* selections, Settings* settings, int batch, int height, int width, int channels,
                     int sample_type, int canvas_height, int canvas_width, int max_detections) {
  const long long sample = sample_bytes(sample_type), step = channels * sample, pitch = width * step;
  const long long colour = channels == 1 ? 0 : sample;
  for (int picture = threadIdx.x; picture < batch; picture += kDescribeThreads) {
    Region region = regions[picture];
    const Limits limits = thresholds[picture];
    const bool valid = within(region.top, 0, height) && within(region.height, 1, height - region.top) &&
                       within(region.left, 0, width) && within(region.width, 1, width - region.left) &&
                       region.mean <= 1 && within(region.full_scale, 1, 65535) && within(limits.conf, 0, 1) &&
                       within(limits.iou, 0, 1);
    if (!valid) region = {0, 0, 1, 1, -1, 65535};
    const int top = static_cast<int>(region.top), left = static_cast<int>(region.left);
    const char* corner = pixels + (static_cast<long long>(picture) * height + top) * pitch + left * step;
    frames[picture] = {
        reinterpret_cast<unsigned long long>(corner),
        pitch,
        step,
        2 * colour,
        colour,
        0,
        fit(static_cast<int>(region.height), static_cast<int>(region.width), canvas_height, canvas_width),
        sample_type,
        region.full_scale,
        region.mean,
        {}};
    selections[picture] = {limits.conf, limits.iou, max_detections, valid ? 0 : kBadRegion, top, left};
  }
  if (threadIdx.x == 0) {
    // Decoding has one threshold for the batch; NMS then applies each picture's own.
    float lowest = 1;
    for (int picture = 0; picture < batch; ++picture) {
      if (within(thresholds[picture].conf, 0, lowest)) lowest = thresholds[picture].conf;
    }
    *settings = {lowest, 0, 0};
  }
}

}  // namespace grpedge
