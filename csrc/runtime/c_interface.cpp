// The public C interface: the C++ one, with errors as codes.
#include <algorithm>
#include <cstdio>
#include <new>

#include "grpedge/grpedge.hpp"

struct grpedge_detector {
  grpedge::Detector detector;
};

namespace {

thread_local char last_error[2048];

int32_t fail(int32_t code, const char* message) noexcept {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return code;
}

template <typename Call>
int32_t guarded(bool has_pointers, Call call) noexcept {
  if (!has_pointers) return fail(GRPEDGE_INVALID_ARGUMENT, "a pointer is null, or the capacity is below 1");
  try {
    call();
    return GRPEDGE_OK;
  } catch (const grpedge::Error& error) {
    return fail(static_cast<int32_t>(error.code()), error.what());
  } catch (const std::bad_alloc&) {
    return fail(GRPEDGE_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::exception& error) {
    return fail(GRPEDGE_INVALID_ARGUMENT, error.what());
  }
}

grpedge::Frame frame_of(const void* data, int32_t width, int32_t height, uint32_t format, int64_t pitch) {
  return {data, width, height, static_cast<grpedge::PixelFormat>(format), static_cast<std::ptrdiff_t>(pitch)};
}

template <typename Find>
int32_t deliver(grpedge_detector* detector, grpedge_detection* detections, int32_t capacity, int32_t* count,
                int32_t* capped, Find find) noexcept {
  if (count) *count = -1;  // a caller who ignores the code still cannot take a failure for a good part
  return guarded(detector && detections && capacity > 0 && count, [&] {
    const grpedge::Detections& found = find();
    const auto size = static_cast<int32_t>(found.size());
    *count = std::min(size, capacity);
    std::copy_n(found.begin(), *count, detections);
    if (capped) *capped = found.capped || size > capacity;
  });
}

}  // namespace

int32_t grpedge_open(const char* path, int32_t device, grpedge_detector** detector) {
  if (detector) *detector = nullptr;
  return guarded(path && detector, [&] { *detector = new grpedge_detector{grpedge::Detector(path, device)}; });
}

int32_t grpedge_clone(const grpedge_detector* original, grpedge_detector** detector) {
  if (detector) *detector = nullptr;
  return guarded(original && detector, [&] { *detector = new grpedge_detector{original->detector.clone()}; });
}

void grpedge_close(grpedge_detector* detector) { delete detector; }

int32_t grpedge_set_thresholds(grpedge_detector* detector, float conf, float iou, int32_t max_detections) {
  return guarded(detector, [&] { detector->detector.set_thresholds({conf, iou, max_detections}); });
}

int32_t grpedge_submit(grpedge_detector* detector, const void* data, int32_t width, int32_t height, uint32_t format,
                       int64_t pitch, void* stream) {
  const grpedge::Frame frame = frame_of(data, width, height, format, pitch);
  return guarded(detector, [&] { detector->detector.submit(&frame, 1, stream); });
}

int32_t grpedge_collect(grpedge_detector* detector, grpedge_detection* detections, int32_t capacity, int32_t* count,
                        int32_t* capped) {
  return deliver(
      detector, detections, capacity, count, capped, [&]() -> auto& { return detector->detector.collect(); });
}

int32_t grpedge_detect(grpedge_detector* detector, const void* data, int32_t width, int32_t height, uint32_t format,
                       int64_t pitch, grpedge_detection* detections, int32_t capacity, int32_t* count,
                       int32_t* capped) {
  return deliver(
      detector, detections, capacity, count,
      capped, [&]() -> auto& { return detector->detector.detect(frame_of(data, width, height, format, pitch)); });
}

const char* grpedge_class_name(const grpedge_detector* detector, int32_t class_id) {
  if (!detector || static_cast<std::size_t>(class_id) >= detector->detector.class_names().size()) return nullptr;
  return detector->detector.class_names()[class_id].c_str();
}

const char* grpedge_last_error(void) { return last_error; }
