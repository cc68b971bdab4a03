// What the C++ test programs share: an assertion, and a caller's own use of the driver.
#pragma once

#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#include "standin/controls.h"

#define CHECK(...)                                                                   \
  do {                                                                               \
    if (!(__VA_ARGS__)) {                                                            \
      std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #__VA_ARGS__); \
      std::_Exit(1);                                                                 \
    }                                                                                \
  } while (false)
#define CUDA(...) CHECK((__VA_ARGS__) == CUDA_SUCCESS)

inline void enter_primary_context(int device = 0) {
  CUcontext context = nullptr;
  CUDA(cuInit(0));
  CUDA(cuDevicePrimaryCtxRetain(&context, device));
  CUDA(cuCtxPushCurrent(context));
}

inline CUstream make_stream() {
  CUstream stream = nullptr;
  CUDA(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

// The copy is only queued on `stream`: whoever reads the memory must wait for it.
inline void* to_device(const std::string& bytes, CUstream stream) {
  CUdeviceptr address = 0;
  CUDA(cuMemAlloc(&address, bytes.size()));
  CUDA(cuMemcpyHtoDAsync(address, bytes.data(), bytes.size(), stream));
  return reinterpret_cast<void*>(address);
}

inline std::string read_file(const std::string& path) {
  std::string bytes;
  FILE* file = std::fopen(path.c_str(), "rb");
  CHECK(file);
  for (char block[65536]; const std::size_t count = std::fread(block, 1, sizeof block, file);)
    bytes.append(block, count);
  std::fclose(file);
  return bytes;
}
