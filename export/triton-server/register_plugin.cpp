// Triton Inference Server only opens a plugin library, and expects it to register itself. Ours waits to be asked by
// TensorRT, so the server opens this library, which does the asking.
#include <NvInferRuntime.h>

#include <cstdio>
#include <cstdlib>

namespace {

struct Registration {
  Registration() {
    const char* path = std::getenv("GRPEDGE_PLUGIN");
    if (!path || !getPluginRegistry()->loadLibrary(path)) {
      std::fputs("grpedge: GRPEDGE_PLUGIN does not name a libgrpedge_plugin.so that TensorRT can load\n", stderr);
    }
  }
} const registration;

}  // namespace
