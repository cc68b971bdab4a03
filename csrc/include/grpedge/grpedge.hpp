// GRP-Edge's runtime: runs a compiled Program (.grpx) on an NVIDIA GPU. It needs the driver and nothing else.
//
//   grpedge::Detector detector("steel.grpx");
//   for (const grpedge::Detection& found : detector.detect({pixels, 2448, 2048, grpedge::PixelFormat::Mono8}))
//     std::cout << detector.class_names()[found.class_id] << ' ' << found.score << '\n';
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "grpedge/grpedge.h"

namespace grpedge {

// grpedge.h explains each.
enum class ErrorCode {
  InvalidArgument = GRPEDGE_INVALID_ARGUMENT,
  BadFile = GRPEDGE_BAD_FILE,
  NoDevice = GRPEDGE_NO_DEVICE,
  OldDriver = GRPEDGE_OLD_DRIVER,
  WrongArchitecture = GRPEDGE_WRONG_ARCHITECTURE,
  OutOfMemory = GRPEDGE_OUT_OF_MEMORY,
  SelfTestFailed = GRPEDGE_SELF_TEST_FAILED,
  NotExamined = GRPEDGE_NOT_EXAMINED,
  Driver = GRPEDGE_DRIVER_ERROR,
};

// A picture that was not examined is always an Error, never an empty result.
class GRPEDGE_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

// The values are GenICam's (PFNC), so a camera SDK's code can be cast to this type. Any other is refused.
enum class PixelFormat : std::uint32_t {
  Mono8 = GRPEDGE_MONO8,
  Mono10 = GRPEDGE_MONO10,
  Mono12 = GRPEDGE_MONO12,
  Mono16 = GRPEDGE_MONO16,
  RGB8 = GRPEDGE_RGB8,
  BGR8 = GRPEDGE_BGR8,
  BGRA8 = GRPEDGE_BGRA8,
};

// "Mono12" or "BGR8", in any letter case.
GRPEDGE_API PixelFormat parse_pixel_format(const std::string& name);
GRPEDGE_API int bytes_per_pixel(PixelFormat format);

// A picture of any size. `data` may be in ordinary, pinned or device memory: the runtime asks the driver which.
struct Frame {
  const void* data = nullptr;  // the first pixel of the top row
  int width = 0;
  int height = 0;
  PixelFormat format = PixelFormat::Mono8;
  std::ptrdiff_t pitch = 0;  // bytes from one row to the next; 0 for rows without gaps, negative for bottom-up
  float mean = -1;           // for a tile, the mean of its whole frame on [0, 1]; negative to have it measured
};

// x1, y1, x2, y2 in the frame's own pixels, score and class_id.
using Detection = grpedge_detection;

// One picture's defects, best first.
struct Detections {
  std::vector<Detection> items;
  bool capped = false;  // there were more than the caps allow, and the lowest scores were dropped

  auto begin() const { return items.begin(); }
  auto end() const { return items.end(); }
  std::size_t size() const { return items.size(); }
  bool empty() const { return items.empty(); }
};

// Keep scores above `conf`; within a class, drop a box that overlaps a better one by more than `iou`.
struct Thresholds {
  float conf = 0.25f;
  float iou = 0.45f;
  int max_detections = 300;
};

// A cudaStream_t or CUstream of the device's primary context. With null the Detector uses a stream of its own, which
// for frames in device memory first waits for the default stream.
using Stream = void*;

// One thread at a time may use a Detector: give each thread a clone().
class GRPEDGE_API Detector {
 public:
  // Loads the file (the path is UTF-8) onto a GPU and runs its stored self-test.
  explicit Detector(const std::string& path, int device = 0);
  Detector(Detector&&) noexcept;
  Detector& operator=(Detector&&) noexcept;
  ~Detector();

  // Shares the kernels and weights, and has its own streams and buffers, so the two run in parallel.
  Detector clone() const;

  void set_thresholds(const Thresholds& thresholds);

  // Examines one frame and waits. The result is valid until the next detect() or collect().
  const Detections& detect(const Frame& frame, Stream stream = nullptr);

  // Starts a batch of up to max_batch() frames and returns. Two batches may be under way, so that one uploads while the
  // other computes. Ordinary memory is copied before it returns; pinned and device memory must stay unchanged until its
  // frame is collected.
  void submit(const Frame* frames, int count = 1, Stream stream = nullptr);

  // Waits for the next submitted frame, in order. If it throws, that frame is spent and the next call goes on.
  const Detections& collect();

  // Buffers grow when a larger batch of host frames than any before arrives. This grows them now instead.
  void reserve(std::size_t batch_bytes);

  const std::vector<std::string>& class_names() const;
  int max_batch() const;
  int canvas_width() const;
  int canvas_height() const;
  const std::string& device_name() const;

 private:
  struct State;
  explicit Detector(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

// Page-locked host memory for a camera to write into. Frames in it go to the GPU with no copy on the CPU.
GRPEDGE_API std::shared_ptr<void> allocate_pinned(std::size_t bytes, int device = 0);

}  // namespace grpedge
