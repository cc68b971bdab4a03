// Detects defects with a grpedge TensorRT engine. Raw 8-bit frames of the engine's size come on standard input, as a
// camera gives them: grey or BGR, row after row. The first line of output is the engine's card, with the class names.
#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <cstdio>
#include <fstream>
#include <iterator>
#include <map>
#include <memory>

#include "finish.hpp"

namespace {

constexpr float kConf = 0.25f, kIou = 0.45f;
constexpr const char* kInputs[] = {"pixels", "regions", "thresholds"};
constexpr const char* kOutputs[] = {"boxes", "scores", "class_ids", "count", "status", "card"};

void require(bool holds, const std::string& otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

void check(cudaError_t result) { require(result == cudaSuccess, std::string("CUDA: ") + cudaGetErrorString(result)); }

// Takes ownership of what a CUDA call makes.
template <typename Handle, typename Make>
auto own(Make make, cudaError_t (*release)(Handle)) {
  Handle handle{};
  check(make(&handle));
  return std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>(handle, release);
}

struct Logger : nvinfer1::ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) std::fprintf(stderr, "TensorRT: %s\n", message);
  }
} logger;

// One picture's share of a tensor, on the GPU and in page-locked memory.
struct Tensor {
  explicit Tensor(std::size_t size)
      : bytes(size),
        device(own([&](void** at) { return cudaMalloc(at, size); }, cudaFree)),
        host(own([&](void** at) { return cudaMallocHost(at, size); }, cudaFreeHost)) {}

  template <typename Element>
  Element* as() const { return static_cast<Element*>(host.get()); }

  std::size_t bytes;
  std::unique_ptr<void, cudaError_t (*)(void*)> device, host;
};

Tensor bind(const nvinfer1::ICudaEngine& engine, nvinfer1::IExecutionContext& context, const char* name) {
  nvinfer1::Dims shape = engine.getTensorShape(name);
  require(shape.nbDims > 0, std::string("this is not a grpedge engine: it has no tensor ") + name);
  shape.d[0] = 1;
  std::size_t bytes = engine.getTensorDataType(name) == nvinfer1::DataType::kUINT8 ? 1 : 4;
  for (int axis = 0; axis < shape.nbDims; ++axis) bytes *= shape.d[axis];
  Tensor tensor(bytes);
  const bool is_input = engine.getTensorIOMode(name) == nvinfer1::TensorIOMode::kINPUT;
  require((!is_input || context.setInputShape(name, shape)) && context.setTensorAddress(name, tensor.device.get()),
          std::string("TensorRT refused the tensor ") + name);
  return tensor;
}

void serve(const char* engine_path, const char* plugin_path) {
  std::ifstream file(engine_path, std::ios::binary);
  const std::vector<char> plan(std::istreambuf_iterator<char>(file), {});
  require(!plan.empty(), std::string(engine_path) + " is missing or empty");
  const auto stream = own([](auto* at) { return cudaStreamCreateWithFlags(at, cudaStreamNonBlocking); }, cudaStreamDestroy);

  const std::unique_ptr<nvinfer1::IRuntime> runtime(nvinfer1::createInferRuntime(logger));
  require(runtime != nullptr, "TensorRT did not start");
  require(!plugin_path || runtime->getPluginRegistry().loadLibrary(plugin_path), "the plugin did not load");
  const std::unique_ptr<nvinfer1::ICudaEngine> engine(runtime->deserializeCudaEngine(plan.data(), plan.size()));
  require(engine != nullptr, "the engine did not load: build it on this machine, and name its plugin if it has one");
  const std::unique_ptr<nvinfer1::IExecutionContext> context(engine->createExecutionContext());
  require(context != nullptr, "there is no room for the engine on the GPU");
  std::map<std::string, Tensor> tensors;
  for (const char* name : kInputs) tensors.emplace(name, bind(*engine, *context, name));
  for (const char* name : kOutputs) tensors.emplace(name, bind(*engine, *context, name));
  require(engine->getTensorDataType("pixels") == nvinfer1::DataType::kUINT8, "this program reads 8-bit frames only");

  const nvinfer1::Dims shape = engine->getTensorShape("pixels");
  const float height = shape.d[1], width = shape.d[2];
  const float region[] = {0, 0, height, width, /* measure the mean */ -1, /* full scale */ 255}, limits[] = {kConf, kIou};
  std::copy(std::begin(region), std::end(region), tensors.at("regions").as<float>());
  std::copy(std::begin(limits), std::end(limits), tensors.at("thresholds").as<float>());
  const auto enqueue = [&] {
    for (const char* name : kInputs) {
      const Tensor& each = tensors.at(name);
      check(cudaMemcpyAsync(each.device.get(), each.host.get(), each.bytes, cudaMemcpyHostToDevice, stream.get()));
    }
    require(context->enqueueV3(stream.get()), "the engine did not run");
    for (const char* name : kOutputs) {
      const Tensor& each = tensors.at(name);
      check(cudaMemcpyAsync(each.host.get(), each.device.get(), each.bytes, cudaMemcpyDeviceToHost, stream.get()));
    }
  };

  // One ordinary run finishes TensorRT's setup. After it, a frame is a single graph launch.
  const Tensor &pixels = tensors.at("pixels"), &card = tensors.at("card");
  std::fill_n(pixels.as<char>(), pixels.bytes, 0);
  enqueue();
  check(cudaStreamSynchronize(stream.get()));
  std::printf("%.*s\n", static_cast<int>(card.bytes), card.as<char>());
  check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal));
  enqueue();
  const auto graph = own([&](auto* at) { return cudaStreamEndCapture(stream.get(), at); }, cudaGraphDestroy);
  const auto launch = own([&](auto* at) { return cudaGraphInstantiateWithFlags(at, graph.get(), 0); }, cudaGraphExecDestroy);

  for (long frame = 0; const std::size_t read = std::fread(pixels.as<char>(), 1, pixels.bytes, stdin); ++frame) {
    require(read == pixels.bytes, "the last frame is cut short: a frame is " + std::to_string(pixels.bytes) + " bytes");
    check(cudaGraphLaunch(launch.get(), stream.get()));
    check(cudaStreamSynchronize(stream.get()));
    const auto found = finish(tensors.at("boxes").as<float>(), tensors.at("scores").as<float>(),
                              tensors.at("class_ids").as<std::int32_t>(), *tensors.at("count").as<std::int32_t>(),
                              *tensors.at("status").as<std::int32_t>(), kIou, height, width);
    std::printf("frame %ld: %zu defects\n", frame, found.size());
    for (const auto& [box, score, class_id] : found) {
      std::printf("  class %d, score %.3f, box %.1f %.1f %.1f %.1f\n", class_id, score, box[0], box[1], box[2], box[3]);
    }
    std::fflush(stdout);
  }
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 2 && count != 3) {
    std::fprintf(stderr, "usage: %s ENGINE [libgrpedge_plugin.so] < FRAMES\n", arguments[0]);
    return 2;
  }
  try {
    serve(arguments[1], count == 3 ? arguments[2] : nullptr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
