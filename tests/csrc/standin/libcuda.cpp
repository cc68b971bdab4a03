// A stand-in for libcuda.so.1, for tests only. It is compiled against NVIDIA's cuda.h and is as strict as the driver.
// It shows two GPUs. STANDIN_ARCH, STANDIN_VERSION, STANDIN_GPUS and STANDIN_LARGEST_ALLOCATION change the machine.
#include <mutex>

#include "controls.h"
#include "machine.hpp"

using namespace standin;

struct CUctx_st {
  int device, retained;
  CUresult fault;
};
struct CUfunc_st {
  CUcontext context;
  long long id, required_threads, max_threads, static_shared;
  std::vector<long long> parameter_bytes;
  long long max_dynamic_shared;
};
struct CUmod_st {
  CUcontext context;
  long long id;
  std::deque<CUfunc_st> functions;
};
struct CUgraph_st {
  CUcontext context;
  std::vector<Work> work;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUevent_st {
  CUcontext context;
  std::shared_ptr<Queue> queue;
  std::size_t position;
  bool timed;
};
struct CUstream_st {
  CUcontext context;
  std::shared_ptr<Queue> queue;
  CUstreamCaptureStatus status;
  CUstreamCaptureMode mode;
  const void* capturing_thread;
  std::vector<Work> captured;
};

namespace {

struct State {
  std::recursive_mutex mutex;
  bool initialized = false;
  Memory memory;
  Server server;
  CUctx_st primaries[2] = {{0, 0, CUDA_SUCCESS}, {1, 0, CUDA_SUCCESS}};
  std::map<const void*, std::shared_ptr<void>> handles;
  std::map<CUcontext, CUstream_st> default_streams;
  std::vector<CUstream> capturing;
  std::vector<std::shared_ptr<Queue>> queues;
  std::map<std::string, long> calls;
  long fail_in = -1;
  CUresult failure = CUDA_SUCCESS;
  const char* failed = "";
};

State& gpu = *new State;  // outlives every static destructor of its callers
thread_local CUcontext context_stack[16];
thread_local int context_depth, inside;
thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

int arch() { return setting("STANDIN_ARCH", 87); }

int most_shared_bytes() {
  return 1024 * (arch() == 80 || arch() == 87 ? 163 : arch() / 10 == 8 || arch() >= 120 ? 99 : 227);
}

int device_attribute(CUdevice_attribute attribute) {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return arch() / 10;
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return arch() % 10;
  if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return 8;
  require(attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, CUDA_ERROR_INVALID_VALUE, "unknown");
  return most_shared_bytes();
}

CUresult call(const char* name, const std::function<void()>& body) {
  const std::lock_guard lock(gpu.mutex);
  ++inside;
  CUresult result = CUDA_SUCCESS;
  ++gpu.calls[name];
  ++gpu.calls[""];
  try {
    if (gpu.fail_in >= 0 && gpu.fail_in-- == 0) {
      gpu.failed = name;
      throw Refusal{gpu.failure, ""};
    }
    require(gpu.initialized || !std::strcmp(name, "cuInit"), CUDA_ERROR_NOT_INITIALIZED, "cuInit was not called");
    body();
  } catch (const Refusal& refusal) {
    if (!refusal.why.empty()) std::fprintf(stderr, "stand-in: %s: %s\n", name, refusal.why.c_str());
    result = refusal.result;
  }
  --inside;
  return result;
}
// The body is passed by reference, so that no call allocates outside the driver.
#define DRIVER(...)                       \
  const auto body = [&] { __VA_ARGS__; }; \
  return call(__func__, std::ref(body))

CUcontext current() {
  require(context_depth && context_stack[context_depth - 1]->retained, CUDA_ERROR_INVALID_CONTEXT,
          "no current context");
  CUcontext context = context_stack[context_depth - 1];
  require(!context->fault, context->fault, "");
  return context;
}

template <typename Handle>
Handle* make(Handle value) {
  const auto handle = std::make_shared<Handle>(std::move(value));
  gpu.handles[handle.get()] = handle;
  return handle.get();
}

template <typename Handle>
Handle& live(Handle* handle) {
  require(gpu.handles.count(handle), CUDA_ERROR_INVALID_HANDLE, "the handle is not live");
  require(handle->context == current(), CUDA_ERROR_INVALID_HANDLE, "the handle belongs to another context");
  return *handle;
}

template <typename Handle>
void destroy(Handle* handle) {
  gpu.handles.erase(&live(handle));
}

CUstream_st new_stream() {
  return {current(), gpu.queues.emplace_back(std::make_shared<Queue>()), CU_STREAM_CAPTURE_STATUS_NONE, {}, nullptr,
          {}};
}

CUstream_st& stream_of(CUstream stream) {
  if (stream && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD) return live(stream);
  if (!gpu.default_streams.count(current())) gpu.default_streams[current()] = new_stream();
  return gpu.default_streams[current()];
}

void forbid_in_capture(CUstream_st& stream) {
  if (!stream.status) return;
  stream.status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
  throw Refusal{CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "not allowed during a capture"};
}

// The rules of cuThreadExchangeStreamCaptureMode for a "potentially unsafe" call.
void unsafe_call() {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (CUstream stream : gpu.capturing) {
    const bool ours = stream->capturing_thread == &inside;
    if (ours ? stream->mode != CU_STREAM_CAPTURE_MODE_RELAXED
             : stream->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL) {
      forbid_in_capture(*stream);
    }
  }
}

void stop_capturing(CUstream stream) {
  for (auto each = gpu.capturing.begin(); each != gpu.capturing.end(); ++each) {
    if (*each == stream) return void(gpu.capturing.erase(each));
  }
}

void issue(CUstream handle, Work work) {
  CUstream_st& stream = stream_of(handle);
  require(stream.status != CU_STREAM_CAPTURE_STATUS_INVALIDATED, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "");
  stream.status ? stream.captured.push_back(std::move(work)) : stream.queue->pending.push_back(std::move(work));
}

// A fault in a kernel or a copy is sticky: the context is lost.
void wait(Queue& queue, std::size_t position) {
  CUcontext context = current();
  unsafe_call();
  try {
    queue.run_until(position);
  } catch (const Refusal& refusal) {
    context->fault = refusal.result;
    throw;
  }
}

void wait_for_all() {
  for (const auto& queue : gpu.queues) wait(*queue, queue->issued());
}

void release(CUdeviceptr start, bool pinned) {
  wait_for_all();
  gpu.memory.free(start, pinned);
}

CUdeviceptr allocate(std::size_t bytes, bool pinned) {
  unsafe_call();
  return gpu.memory.allocate(bytes, current(), pinned);
}

bool is_pinned(const void* host, std::size_t bytes) {
  const auto address = reinterpret_cast<CUdeviceptr>(host);
  const Allocation* found = gpu.memory.find(address);
  require(!found || found->pinned, CUDA_ERROR_INVALID_VALUE, "a device address was given as a host one");
  return found && gpu.memory.view(address, bytes);
}

// The driver is given no length: it takes it from the ELF header.
std::string hex_of_elf(const void* image) {
  const auto field = [&](int offset, int bytes) {
    unsigned long long value = 0;
    std::memcpy(&value, static_cast<const char*>(image) + offset, bytes);
    return value;
  };
  require(field(0, 4) == 0x464c457f, CUDA_ERROR_INVALID_IMAGE, "not an ELF file");
  const auto bytes = std::max(field(40, 8) + field(58, 2) * field(60, 2), field(32, 8) + field(54, 2) * field(56, 2));
  std::string hex(2 * bytes, 0);
  char* out = hex.data();
  for (auto *at = static_cast<const unsigned char*>(image), *end = at + bytes; at < end; ++at) {
    *out++ = "0123456789abcdef"[*at >> 4];
    *out++ = "0123456789abcdef"[*at & 15];
  }
  return hex;
}

void launch(const CUlaunchConfig& config, CUfunc_st& function, void** parameters) {
  require(function.context == current(), CUDA_ERROR_INVALID_HANDLE, "the function belongs to another context");
  const long long threads = config.blockDimX;
  require(config.blockDimY == 1 && config.blockDimZ == 1 && threads >= 1 && threads <= function.max_threads &&
              (!function.required_threads || threads == function.required_threads),
          CUDA_ERROR_INVALID_VALUE, "the block's size is not the kernel's");
  require(config.gridDimX - 1 < 0x7fffffff && config.gridDimY - 1 < 65535 && config.gridDimZ - 1 < 65535,
          CUDA_ERROR_INVALID_VALUE, "the grid is out of range");
  require(config.sharedMemBytes <= function.max_dynamic_shared, CUDA_ERROR_INVALID_VALUE,
          "more shared memory than the function has opted in to");
  for (unsigned index = 0; index < config.numAttrs; ++index) {
    require(config.attrs[index].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION && arch() >= 90,
            CUDA_ERROR_NOT_SUPPORTED, "the launch attribute");
    gpu.calls["dependent launches"] += config.attrs[index].value.programmaticStreamSerializationAllowed;
  }
  std::string request = "launch";
  for (const long long number : {function.id, 1ll * config.gridDimX, 1ll * config.gridDimY, 1ll * config.gridDimZ,
                                 1ll * config.sharedMemBytes}) {
    request += " " + std::to_string(number);
  }
  // The values are read now, so a graph keeps them. Our callers end their list with a null, which shows its length.
  for (const long long bytes : function.parameter_bytes) {
    require(*parameters, CUDA_ERROR_INVALID_VALUE, "fewer parameters than the cubin has");
    unsigned long long value = 0;
    std::memcpy(&value, *parameters++, bytes);
    request += " " + std::to_string(value);
  }
  require(!*parameters, CUDA_ERROR_INVALID_VALUE, "more parameters than the cubin has");
  issue(config.hStream, [request, context = function.context] {
    std::string reachable = " /";
    for (const auto& [start, allocation] : gpu.memory.live) {
      if (!allocation.pinned && allocation.context != context) continue;
      reachable += " " + std::to_string(start) + " " + std::to_string(allocation.bytes);
    }
    gpu.server.ask(gpu.memory, request + reachable, CUDA_ERROR_LAUNCH_FAILED);
  });
}

void pointer_attribute(CUpointer_attribute attribute, void* value, const Allocation* found) {
  const Allocation allocation = found ? *found : Allocation{};
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return void(*static_cast<CUcontext*>(value) = allocation.context);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return void(*static_cast<int*>(value) = !found ? 0 : found->pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return void(*static_cast<int*>(value) = found ? found->context->device : CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return void(*static_cast<CUdeviceptr*>(value) = allocation.start);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return void(*static_cast<std::size_t*>(value) = allocation.bytes);
    default:
      throw Refusal{CUDA_ERROR_INVALID_VALUE, "the stand-in lacks this attribute"};
  }
}

}  // namespace

// clang-format off
void standin_fail(long calls_ahead, int result) {
  gpu.fail_in = calls_ahead, gpu.failure = static_cast<CUresult>(result), gpu.failed = "";
}
const char* standin_failed_call() { return gpu.failed; }
long standin_calls(const char* name) { return gpu.calls[name]; }
long standin_live() { return gpu.handles.size() + gpu.memory.live.size() + gpu.primaries[0].retained; }
bool standin_inside() { return inside; }

CUresult cuDriverGetVersion(int* version) { return *version = setting("STANDIN_VERSION", 13000), CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult result, const char** text) {
  *text = result == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory"
        : result == CUDA_ERROR_NO_DEVICE     ? "no CUDA-capable device is detected" : "refused by the stand-in";
  return CUDA_SUCCESS;
}
CUresult cuGetErrorName(CUresult result, const char** text) { return cuGetErrorString(result, text); }
// NVRTC asks for the driver's private cache, if there is a driver.
CUresult cuGetExportTable(const void** table, const CUuuid*) { return *table = nullptr, CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuInit(unsigned) { DRIVER(require(setting("STANDIN_GPUS", 2), CUDA_ERROR_NO_DEVICE, ""); gpu.initialized = true); }
CUresult cuDeviceGetCount(int* count) { DRIVER(*count = setting("STANDIN_GPUS", 2)); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  DRIVER(require(0 <= ordinal && ordinal < setting("STANDIN_GPUS", 2), CUDA_ERROR_INVALID_DEVICE, ""); *device = ordinal);
}
CUresult cuDeviceGetName(char* name, int length, CUdevice) { DRIVER(std::snprintf(name, length, "Stand-in GPU")); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  DRIVER(*value = device_attribute(attribute));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { DRIVER(++(*context = &gpu.primaries[device])->retained); }
CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  DRIVER(require(gpu.primaries[device].retained, CUDA_ERROR_INVALID_CONTEXT, "not retained"); --gpu.primaries[device].retained);
}
CUresult cuCtxCreate(CUcontext* context, CUctxCreateParams*, unsigned, CUdevice device) {
  DRIVER(context_stack[context_depth++] = *context = make(CUctx_st{device, 1, CUDA_SUCCESS}));
}
CUresult cuCtxPushCurrent(CUcontext context) {
  DRIVER(require(context && context->retained && context_depth < 16, CUDA_ERROR_INVALID_CONTEXT, "not a live context");
         context_stack[context_depth++] = context);
}
CUresult cuCtxPopCurrent(CUcontext* context) {
  DRIVER(require(context_depth, CUDA_ERROR_INVALID_CONTEXT, "nothing to pop"); --context_depth;
         if (context) *context = context_stack[context_depth]);
}
CUresult cuCtxGetCurrent(CUcontext* context) { DRIVER(*context = context_depth ? context_stack[context_depth - 1] : nullptr); }
CUresult cuCtxGetDevice(CUdevice* device) { DRIVER(*device = current()->device); }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  DRIVER(unsafe_call(); CUcontext context = current();
         const auto answer = gpu.server.ask(gpu.memory, "module " + hex_of_elf(image), CUDA_ERROR_INVALID_IMAGE);
         require(answer[1] == arch(), CUDA_ERROR_NO_BINARY_FOR_GPU, "a cubin of another architecture");
         *module = make(CUmod_st{context, answer[0], {}}));
}
CUresult cuModuleUnload(CUmodule module) { DRIVER(wait_for_all(); destroy(module)); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  DRIVER(const auto answer = gpu.server.ask(gpu.memory, "function " + std::to_string(live(module).id) + " " + name, CUDA_ERROR_NOT_FOUND);
         *function = &module->functions.emplace_back(CUfunc_st{
             current(), answer[0], answer[1], answer[2], answer[3], {answer.begin() + 4, answer.end()}, 49152 - answer[3]}));
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  DRIVER(require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value + function->static_shared <= most_shared_bytes(),
                 CUDA_ERROR_INVALID_VALUE, "more shared memory than the GPU has");
         function->max_dynamic_shared = value);
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void**) {
  DRIVER(launch(*config, *function, parameters));
}
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) { DRIVER(issue(stream, [=] { function(data); })); }

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) { DRIVER(*address = allocate(bytes, false)); }
CUresult cuMemHostAlloc(void** host, size_t bytes, unsigned) { DRIVER(*host = reinterpret_cast<void*>(allocate(bytes, true))); }
CUresult cuMemFree(CUdeviceptr address) { DRIVER(release(address, false)); }
CUresult cuMemFreeHost(void* host) { DRIVER(release(reinterpret_cast<CUdeviceptr>(host), true)); }
// Pinned memory is read when the copy runs. Ordinary memory is read at once.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  DRIVER(gpu.memory.view(to, bytes);
         if (is_pinned(from, bytes)) return issue(stream, [=] { std::memcpy(gpu.memory.view(to, bytes), from, bytes); });
         forbid_in_capture(stream_of(stream));
         const std::string staged(static_cast<const char*>(from), bytes);
         issue(stream, [=] { staged.copy(gpu.memory.view(to, bytes), bytes); }));
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  DRIVER(gpu.memory.view(from, bytes);
         if (!is_pinned(to, bytes)) forbid_in_capture(stream_of(stream));
         issue(stream, [=] { std::memcpy(to, gpu.memory.view(from, bytes), bytes); }));
}
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values, CUdeviceptr address) {
  DRIVER(for (unsigned index = 0; index < count; ++index) pointer_attribute(attributes[index], values[index], gpu.memory.find(address)));
}

CUresult cuStreamCreate(CUstream* stream, unsigned) { DRIVER(*stream = make(new_stream())); }
CUresult cuStreamDestroy(CUstream stream) { DRIVER(stop_capturing(stream); destroy(stream)); }
CUresult cuStreamSynchronize(CUstream handle) {
  DRIVER(CUstream_st& stream = stream_of(handle); forbid_in_capture(stream); wait(*stream.queue, stream.queue->issued()));
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  DRIVER(forbid_in_capture(stream_of(stream));
         if (live(event).queue) issue(stream, [recorded = *event] { recorded.queue->run_until(recorded.position); }));
}
CUresult cuEventCreate(CUevent* event, unsigned flags) { DRIVER(*event = make(CUevent_st{current(), nullptr, 0, !(flags & CU_EVENT_DISABLE_TIMING)})); }
CUresult cuEventDestroy(CUevent event) { DRIVER(destroy(event)); }
CUresult cuEventRecord(CUevent event, CUstream handle) {
  DRIVER(CUstream_st& stream = stream_of(handle); forbid_in_capture(stream);
         live(event) = {current(), stream.queue, stream.queue->issued(), event->timed});
}
CUresult cuEventSynchronize(CUevent event) { DRIVER(if (live(event).queue) wait(*event->queue, event->position)); }
// Each piece of work takes a microsecond. The driver keeps this first version of the function beside the second.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  DRIVER(require(live(start).timed && live(end).timed && start->queue && end->queue, CUDA_ERROR_INVALID_HANDLE, "not timed");
         require(start->queue->done >= start->position && end->queue->done >= end->position, CUDA_ERROR_NOT_READY, "");
         *milliseconds = 1e-3f * (end->position - start->position));
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) { DRIVER(std::swap(*mode, thread_mode)); }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) { DRIVER(*status = stream_of(stream).status); }
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  DRIVER(require(!live(stream).status, CUDA_ERROR_ILLEGAL_STATE, "already capturing");
         *stream = {current(), stream->queue, CU_STREAM_CAPTURE_STATUS_ACTIVE, mode, &inside, {}};
         gpu.capturing.push_back(stream));
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  DRIVER(const CUstreamCaptureStatus status = live(stream).status;
         require(status, CUDA_ERROR_ILLEGAL_STATE, "not capturing");
         stop_capturing(stream); stream->status = CU_STREAM_CAPTURE_STATUS_NONE; *graph = nullptr;
         require(status == CU_STREAM_CAPTURE_STATUS_ACTIVE, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "the capture was ruined");
         *graph = make(CUgraph_st{current(), std::move(stream->captured)}));
}
CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long) { DRIVER(*executable = make(CUgraphExec_st{live(graph)})); }
CUresult cuGraphDestroy(CUgraph graph) { DRIVER(destroy(graph)); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { DRIVER(destroy(executable)); }
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  DRIVER(forbid_in_capture(stream_of(stream)); for (const Work& work : live(executable).work) issue(stream, work));
}
// clang-format on
