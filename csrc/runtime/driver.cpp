#include "runtime/driver.hpp"

#include "grpedge/grpedge.hpp"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace grpedge::cuda {
namespace {

// The library is never closed: its threads and exit handlers outlive any Detector.
#ifdef _WIN32
void* open_library() { return LoadLibraryExA("nvcuda.dll", nullptr, LOAD_LIBRARY_SEARCH_SYSTEM32); }
std::string open_failure() { return "nvcuda.dll was not found"; }
void* find_symbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}
#else
void* open_library() { return dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL); }
std::string open_failure() { return dlerror(); }
void* find_symbol(void* library, const char* name) { return dlsym(library, name); }
#endif

std::string reason(const Driver& api, Result result) {
  const char* text = nullptr;
  const bool known = api.cuGetErrorString && api.cuGetErrorString(result, &text) == kSuccess;
  return std::string(known ? text : "unknown error") + " (CUDA error " + std::to_string(result) + ")";
}

Driver open_driver() {
  void* library = open_library();
  if (!library) {
    throw Error(ErrorCode::NoDevice, "there is no NVIDIA driver here (" + open_failure() +
                                         "): install one, or start the container with access to the GPU");
  }
  Driver api;
  const char* missing = nullptr;
#define GRPEDGE_RESOLVE(name, symbol, ...)                                        \
  api.name = reinterpret_cast<decltype(api.name)>(find_symbol(library, #symbol)); \
  if (!api.name) missing = #symbol;
  GRPEDGE_DRIVER_FUNCTIONS(GRPEDGE_RESOLVE)
#undef GRPEDGE_RESOLVE

  if (api.cuDriverGetVersion && api.cuDriverGetVersion(&api.version) == kSuccess && api.version < kOldestDriver) {
    throw Error(ErrorCode::OldDriver, "the NVIDIA driver supports CUDA " + version_text(api.version) +
                                          ", and the runtime needs " + version_text(kOldestDriver) +
                                          " or later: upgrade the driver (on a Jetson, to JetPack 6.1 or later)");
  }
  if (missing) throw Error(ErrorCode::OldDriver, std::string("the NVIDIA driver lacks ") + missing + ": upgrade it");
  if (const Result result = api.cuInit(0); result != kSuccess) {
    throw Error(ErrorCode::NoDevice, "the NVIDIA driver did not start: " + reason(api, result));
  }
  return api;
}

}  // namespace

const Driver& driver() {
  static const Driver api = open_driver();
  return api;
}

void check(Result result, const char* call) {
  if (result == kSuccess) return;
  const std::string failure = std::string(call) + " failed: " + reason(driver(), result);
  if (result != kOutOfMemory) throw Error(ErrorCode::Driver, failure);
  throw Error(ErrorCode::OutOfMemory, failure + ". Free some GPU memory, or export with a smaller --batch or --size");
}

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace grpedge::cuda
