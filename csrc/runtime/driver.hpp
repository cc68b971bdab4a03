// The part of the CUDA driver API that the runtime uses, opened at run time.
//
// It is declared here so that the runtime builds with no CUDA toolkit. tests/csrc/driver_declarations.cpp compares
// every signature, layout and constant with NVIDIA's cuda.h.
#pragma once

#include <cstddef>
#include <string>

struct CUctx_st;
struct CUevent_st;
struct CUfunc_st;
struct CUgraph_st;
struct CUgraphExec_st;
struct CUmod_st;
struct CUstream_st;

namespace grpedge::cuda {

using Result = int;
using Address = unsigned long long;

// 1000 * major + 10 * minor. It is the first that captures overlapping launches into a graph.
constexpr int kOldestDriver = 12030;

// Our name, cuda.h's name, and the value.
#define GRPEDGE_DRIVER_CONSTANTS(X)                                        \
  X(kSuccess, CUDA_SUCCESS, 0)                                             \
  X(kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY, 2)                             \
  X(kInvalidContext, CUDA_ERROR_INVALID_CONTEXT, 201)                      \
  X(kCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)    \
  X(kCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)    \
  X(kMaxDynamicShared, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8) \
  X(kStreamNonBlocking, CU_STREAM_NON_BLOCKING, 1)                         \
  X(kEventDisableTiming, CU_EVENT_DISABLE_TIMING, 2)                       \
  X(kCaptureRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED, 2)                    \
  X(kNotCapturing, CU_STREAM_CAPTURE_STATUS_NONE, 0)                       \
  X(kHostAllocPortable, CU_MEMHOSTALLOC_PORTABLE, 1)                       \
  X(kHostAllocDeviceMap, CU_MEMHOSTALLOC_DEVICEMAP, 2)                     \
  X(kPointerContext, CU_POINTER_ATTRIBUTE_CONTEXT, 1)                      \
  X(kPointerMemoryType, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)               \
  X(kPointerDeviceOrdinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)         \
  X(kPointerRangeStart, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11)         \
  X(kPointerRangeSize, CU_POINTER_ATTRIBUTE_RANGE_SIZE, 12)                \
  X(kMemoryHost, CU_MEMORYTYPE_HOST, 1)                                    \
  X(kMemoryDevice, CU_MEMORYTYPE_DEVICE, 2)                                \
  X(kDependentLaunch, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6)

#define GRPEDGE_DECLARE(name, their_name, value) constexpr int name = value;
GRPEDGE_DRIVER_CONSTANTS(GRPEDGE_DECLARE)
#undef GRPEDGE_DECLARE

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  CUstream_st* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// The documented name, the symbol that cuda.h turns it into, and the parameters. Enumerations are passed as int.
#define GRPEDGE_DRIVER_FUNCTIONS(X)                                                                     \
  X(cuDriverGetVersion, cuDriverGetVersion, int*)                                                       \
  X(cuGetErrorString, cuGetErrorString, int, const char**)                                              \
  X(cuInit, cuInit, unsigned)                                                                           \
  X(cuDeviceGetCount, cuDeviceGetCount, int*)                                                           \
  X(cuDeviceGet, cuDeviceGet, int*, int)                                                                \
  X(cuDeviceGetName, cuDeviceGetName, char*, int, int)                                                  \
  X(cuDeviceGetAttribute, cuDeviceGetAttribute, int*, int, int)                                         \
  X(cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain, CUctx_st**, int)                                \
  X(cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease_v2, int)                                       \
  X(cuCtxGetCurrent, cuCtxGetCurrent, CUctx_st**)                                                       \
  X(cuCtxGetDevice, cuCtxGetDevice, int*)                                                               \
  X(cuCtxPushCurrent, cuCtxPushCurrent_v2, CUctx_st*)                                                   \
  X(cuCtxPopCurrent, cuCtxPopCurrent_v2, CUctx_st**)                                                    \
  X(cuModuleLoadData, cuModuleLoadData, CUmod_st**, const void*)                                        \
  X(cuModuleUnload, cuModuleUnload, CUmod_st*)                                                          \
  X(cuModuleGetFunction, cuModuleGetFunction, CUfunc_st**, CUmod_st*, const char*)                      \
  X(cuFuncSetAttribute, cuFuncSetAttribute, CUfunc_st*, int, int)                                       \
  X(cuLaunchKernelEx, cuLaunchKernelEx, const LaunchConfig*, CUfunc_st*, void**, void**)                \
  X(cuMemAlloc, cuMemAlloc_v2, Address*, std::size_t)                                                   \
  X(cuMemFree, cuMemFree_v2, Address)                                                                   \
  X(cuMemHostAlloc, cuMemHostAlloc, void**, std::size_t, unsigned)                                      \
  X(cuMemFreeHost, cuMemFreeHost, void*)                                                                \
  X(cuMemcpyHtoDAsync, cuMemcpyHtoDAsync_v2, Address, const void*, std::size_t, CUstream_st*)           \
  X(cuPointerGetAttributes, cuPointerGetAttributes, unsigned, int*, void**, Address)                    \
  X(cuStreamCreate, cuStreamCreate, CUstream_st**, unsigned)                                            \
  X(cuStreamDestroy, cuStreamDestroy_v2, CUstream_st*)                                                  \
  X(cuStreamSynchronize, cuStreamSynchronize, CUstream_st*)                                             \
  X(cuStreamWaitEvent, cuStreamWaitEvent, CUstream_st*, CUevent_st*, unsigned)                          \
  X(cuStreamIsCapturing, cuStreamIsCapturing, CUstream_st*, int*)                                       \
  X(cuStreamBeginCapture, cuStreamBeginCapture_v2, CUstream_st*, int)                                   \
  X(cuStreamEndCapture, cuStreamEndCapture, CUstream_st*, CUgraph_st**)                                 \
  X(cuThreadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode, int*)                         \
  X(cuEventCreate, cuEventCreate, CUevent_st**, unsigned)                                               \
  X(cuEventDestroy, cuEventDestroy_v2, CUevent_st*)                                                     \
  X(cuEventRecord, cuEventRecord, CUevent_st*, CUstream_st*)                                            \
  X(cuEventSynchronize, cuEventSynchronize, CUevent_st*)                                                \
  X(cuGraphInstantiate, cuGraphInstantiateWithFlags, CUgraphExec_st**, CUgraph_st*, unsigned long long) \
  X(cuGraphDestroy, cuGraphDestroy, CUgraph_st*)                                                        \
  X(cuGraphExecDestroy, cuGraphExecDestroy, CUgraphExec_st*)                                            \
  X(cuGraphLaunch, cuGraphLaunch, CUgraphExec_st*, CUstream_st*)

struct Driver {
#define GRPEDGE_DECLARE(name, symbol, ...) Result (*name)(__VA_ARGS__) = nullptr;
  GRPEDGE_DRIVER_FUNCTIONS(GRPEDGE_DECLARE)
#undef GRPEDGE_DECLARE
  int version = 0;
};

// Opens and initializes the driver on first use. Throws Error if it is absent, too old or has no GPU.
const Driver& driver();

// Throws Error, naming `call` and the driver's reason, unless `result` is success.
void check(Result result, const char* call);

// 12060 as "12.6".
std::string version_text(int version);

#define GRPEDGE_CUDA(name, ...) ::grpedge::cuda::check(::grpedge::cuda::driver().name(__VA_ARGS__), #name)

}  // namespace grpedge::cuda
