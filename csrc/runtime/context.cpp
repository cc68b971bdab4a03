#include "runtime/context.hpp"

#include "grpedge/grpedge.hpp"

namespace grpedge::cuda {
namespace {

template <typename Handle>
void release_in(CUctx_st* context, Result (*release)(Handle), Handle handle) noexcept {
  const Driver& api = driver();
  int capture_mode = kCaptureRelaxed;
  const bool pushed = api.cuCtxPushCurrent(context) == kSuccess;
  const bool relaxed = api.cuThreadExchangeStreamCaptureMode(&capture_mode) == kSuccess;
  release(handle);
  if (relaxed) api.cuThreadExchangeStreamCaptureMode(&capture_mode);
  if (pushed) api.cuCtxPopCurrent(&context);
}

void pop_context() noexcept {
  CUctx_st* popped = nullptr;
  driver().cuCtxPopCurrent(&popped);
}

}  // namespace

void Release::operator()(CUevent_st* event) const noexcept { release_in(context, driver().cuEventDestroy, event); }
void Release::operator()(CUgraph_st* graph) const noexcept { release_in(context, driver().cuGraphDestroy, graph); }
void Release::operator()(CUmod_st* module) const noexcept { release_in(context, driver().cuModuleUnload, module); }
void Release::operator()(CUstream_st* stream) const noexcept { release_in(context, driver().cuStreamDestroy, stream); }
void Release::operator()(CUgraphExec_st* graph) const noexcept {
  release_in(context, driver().cuGraphExecDestroy, graph);
}
void Release::operator()(DeviceMemory* memory) const noexcept {
  release_in(context, driver().cuMemFree, address_of(memory));
}
void Release::operator()(PinnedMemory* memory) const noexcept {
  release_in<void*>(context, driver().cuMemFreeHost, memory);
}

Context::Scope::Scope(const Context& context) {
  GRPEDGE_CUDA(cuCtxPushCurrent, context.handle());
  const Result result = driver().cuThreadExchangeStreamCaptureMode(&capture_mode_);
  if (result != kSuccess) pop_context();
  check(result, "cuThreadExchangeStreamCaptureMode");
}

Context::Scope::~Scope() {
  driver().cuThreadExchangeStreamCaptureMode(&capture_mode_);
  pop_context();
}

std::shared_ptr<const Context> Context::primary(int ordinal) {
  int count = 0, device = 0;
  GRPEDGE_CUDA(cuDeviceGetCount, &count);
  if (ordinal < 0 || ordinal >= count) {
    throw Error(ErrorCode::NoDevice, "there is no GPU " + std::to_string(ordinal) + ": the driver shows " +
                                         std::to_string(count) + ", numbered from 0");
  }
  GRPEDGE_CUDA(cuDeviceGet, &device, ordinal);
  return std::make_shared<Context>(device, nullptr);
}

std::shared_ptr<const Context> Context::current() {
  CUctx_st* handle = nullptr;
  int device = 0;
  GRPEDGE_CUDA(cuCtxGetCurrent, &handle);
  if (!handle) throw Error(ErrorCode::NoDevice, "this thread has no CUDA context: call cudaSetDevice first");
  GRPEDGE_CUDA(cuCtxGetDevice, &device);
  return std::make_shared<Context>(device, handle);
}

Context::Context(int device, CUctx_st* borrowed) : device_(device), handle_(borrowed), retained_(!borrowed) {
  char name[256] = {};
  int major = 0, minor = 0;
  GRPEDGE_CUDA(cuDeviceGetName, name, static_cast<int>(sizeof name) - 1, device);
  GRPEDGE_CUDA(cuDeviceGetAttribute, &major, kCapabilityMajor, device);
  GRPEDGE_CUDA(cuDeviceGetAttribute, &minor, kCapabilityMinor, device);
  name_ = name;
  arch_ = 10 * major + minor;
  if (retained_) GRPEDGE_CUDA(cuDevicePrimaryCtxRetain, &handle_, device);
}

Context::~Context() {
  if (retained_) driver().cuDevicePrimaryCtxRelease(device_);
}

Owned<CUevent_st> Context::make_event() const {
  CUevent_st* event = nullptr;
  GRPEDGE_CUDA(cuEventCreate, &event, kEventDisableTiming);
  return own(event);
}

Owned<CUstream_st> Context::make_stream() const {
  CUstream_st* stream = nullptr;
  GRPEDGE_CUDA(cuStreamCreate, &stream, kStreamNonBlocking);
  return own(stream);
}

Owned<CUmod_st> Context::load_module(const void* cubin) const {
  CUmod_st* module = nullptr;
  GRPEDGE_CUDA(cuModuleLoadData, &module, cubin);
  return own(module);
}

Owned<DeviceMemory> Context::allocate(std::size_t bytes) const {
  Address address = 0;
  if (bytes) GRPEDGE_CUDA(cuMemAlloc, &address, bytes);
  return own(reinterpret_cast<DeviceMemory*>(address));
}

Owned<PinnedMemory> Context::allocate_pinned(std::size_t bytes) const {
  void* memory = nullptr;
  if (bytes) GRPEDGE_CUDA(cuMemHostAlloc, &memory, bytes, kHostAllocPortable | kHostAllocDeviceMap);
  return own(static_cast<PinnedMemory*>(memory));
}

}  // namespace grpedge::cuda
