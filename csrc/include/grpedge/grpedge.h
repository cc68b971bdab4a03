/* The C interface of GRP-Edge's runtime, for C#, LabVIEW and other callers. grpedge.hpp describes the behaviour.
 * Every parameter is a number or a pointer, text is UTF-8, and no function throws. */
#ifndef GRPEDGE_GRPEDGE_H
#define GRPEDGE_GRPEDGE_H

#include <stdint.h>

#if !defined(_WIN32)
#define GRPEDGE_API __attribute__((visibility("default")))
#elif defined(grpedge_EXPORTS)
#define GRPEDGE_API __declspec(dllexport)
#else
#define GRPEDGE_API __declspec(dllimport)
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* What the functions return. After any but GRPEDGE_OK, grpedge_last_error() gives the cause. */
enum {
  GRPEDGE_OK = 0,
  GRPEDGE_INVALID_ARGUMENT = 1,
  GRPEDGE_BAD_FILE = 2,           /* missing, cut short, damaged, or of a newer format */
  GRPEDGE_NO_DEVICE = 3,          /* no driver, or no such GPU */
  GRPEDGE_OLD_DRIVER = 4,         /* too old for the runtime or for the file's kernels */
  GRPEDGE_WRONG_ARCHITECTURE = 5, /* the file was compiled for another kind of GPU */
  GRPEDGE_OUT_OF_MEMORY = 6,
  GRPEDGE_SELF_TEST_FAILED = 7,
  GRPEDGE_NOT_EXAMINED = 8, /* this frame gave no trustworthy result; the next may */
  GRPEDGE_DRIVER_ERROR = 9
};

/* GenICam's (PFNC) codes. Mono10 and Mono12 are unpacked: the low bits of a 16-bit word. */
enum {
  GRPEDGE_MONO8 = 0x01080001,
  GRPEDGE_MONO10 = 0x01100003,
  GRPEDGE_MONO12 = 0x01100005,
  GRPEDGE_MONO16 = 0x01100007,
  GRPEDGE_RGB8 = 0x02180014,
  GRPEDGE_BGR8 = 0x02180015,
  GRPEDGE_BGRA8 = 0x02200017
};

typedef struct grpedge_detector grpedge_detector;

typedef struct grpedge_detection {
  float x1, y1, x2, y2;
  float score;
  int32_t class_id;
} grpedge_detection;

GRPEDGE_API int32_t grpedge_open(const char* path, int32_t device, grpedge_detector** detector);
GRPEDGE_API int32_t grpedge_clone(const grpedge_detector* original, grpedge_detector** detector);
GRPEDGE_API void grpedge_close(grpedge_detector* detector);

GRPEDGE_API int32_t grpedge_set_thresholds(grpedge_detector* detector, float conf, float iou, int32_t max_detections);

/* Starts one frame. `pitch` may be 0 for rows without gaps, and `stream` null. Two frames may be under way. */
GRPEDGE_API int32_t grpedge_submit(grpedge_detector* detector, const void* data, int32_t width, int32_t height,
                                   uint32_t format, int64_t pitch, void* stream);

/* Waits for the oldest frame and writes its best `capacity` detections. `*count` is -1 after an error. `*capped` is 1
 * if any were dropped, here or by the caps; `capped` may be null. */
GRPEDGE_API int32_t grpedge_collect(grpedge_detector* detector, grpedge_detection* detections, int32_t capacity,
                                    int32_t* count, int32_t* capped);

/* Examines one frame and waits. */
GRPEDGE_API int32_t grpedge_detect(grpedge_detector* detector, const void* data, int32_t width, int32_t height,
                                   uint32_t format, int64_t pitch, grpedge_detection* detections, int32_t capacity,
                                   int32_t* count, int32_t* capped);

/* Null past the last class. The text lives as long as the detector. */
GRPEDGE_API const char* grpedge_class_name(const grpedge_detector* detector, int32_t class_id);

/* The cause of this thread's last failure. The text lives until its next one. */
GRPEDGE_API const char* grpedge_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
