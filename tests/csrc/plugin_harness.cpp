// Takes the plugin through TensorRT's calls, in TensorRT's order: build, serialize, deserialize, attach, and enqueue
// under capture. Usage: plugin_harness PLUGIN PROGRAM ROWS FOLDER TYPE:N,C,H,W...
// It reads FOLDER/inputN, writes FOLDER/outputN, and prints each tensor's formats and each output's shape.
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <deque>
#include <memory>
#include <vector>

#include "checks.hpp"

using namespace nvinfer1;

namespace {

struct Dimension final : IDimensionExpr, apiv::VDimensionExpr {
  explicit Dimension(std::int64_t size) : size(size) { mImpl = this; }
  bool isConstant() const noexcept override { return size >= 0; }
  std::int64_t getConstantValue() const noexcept override { return size; }
  bool isSizeTensor() const noexcept override { return false; }
  const std::int64_t size;
};

struct Expressions final : IExprBuilder, apiv::VExprBuilder {
  Expressions() { mImpl = this; }
  const IDimensionExpr* constant(std::int64_t size) noexcept override { return &made.emplace_back(size); }
  const IDimensionExpr* operation(DimensionOperation, const IDimensionExpr&, const IDimensionExpr&) noexcept override {
    std::abort();
  }
  // A shape that depends on the data would keep callers from capturing the engine.
  const IDimensionExpr* declareSizeTensor(std::int32_t, const IDimensionExpr&, const IDimensionExpr&) override {
    std::abort();
  }
  std::deque<Dimension> made;
};

struct Log final : ILogger, ILoggerFinder {
  void log(Severity, const char* message) noexcept override { std::fprintf(stderr, "logged: %s\n", message); }
  ILogger* findLogger() override { return this; }
};

long calls_of(const char* name) { return standin_calls ? standin_calls(name) : 0; }
long live_handles() { return standin_live ? standin_live() : 0; }

template <typename Capability>
Capability& capability(IPluginV3& plugin, PluginCapabilityType type, const std::string& kind) {
  IPluginCapability* found = plugin.getCapabilityInterface(type);
  CHECK(found && found->getInterfaceInfo().kind == kind);
  return *static_cast<Capability*>(found);
}

IPluginV3OneRuntime& runtime_of(IPluginV3& plugin) {
  return capability<IPluginV3OneRuntime>(plugin, PluginCapabilityType::kRUNTIME, "PLUGIN_V3ONE_RUNTIME");
}

PluginTensorDesc parse_tensor(const char* text) {
  char* at = nullptr;
  PluginTensorDesc tensor{{}, static_cast<DataType>(std::strtol(text, &at, 10)), TensorFormat::kLINEAR, -1};
  while (*at) tensor.dims.d[tensor.dims.nbDims++] = std::strtol(at + 1, &at, 10);
  return tensor;
}

// Adds the outputs to `tensors`, and settles every format.
void negotiate(IPluginV3OneBuild& build, std::vector<PluginTensorDesc>& tensors) {
  const int inputs = tensors.size(), outputs = build.getNbOutputs();
  Expressions expressions;
  std::vector<DataType> types(inputs + outputs);
  std::vector<DimsExprs> shapes(inputs + outputs);
  for (int index = 0; index < inputs; ++index) {
    types[index] = tensors[index].type;
    shapes[index].nbDims = tensors[index].dims.nbDims;
    for (int axis = 0; axis < shapes[index].nbDims; ++axis) {
      shapes[index].d[axis] = expressions.constant(axis ? tensors[index].dims.d[axis] : -1);
    }
  }
  CHECK(!build.getOutputDataTypes(&types[inputs], outputs, &types[0], inputs));
  CHECK(!build.getOutputShapes(&shapes[0], inputs, nullptr, 0, &shapes[inputs], outputs, expressions));
  for (int index = inputs; index < inputs + outputs; ++index) {
    PluginTensorDesc& tensor = tensors.emplace_back(PluginTensorDesc{{shapes[index].nbDims, {}}, types[index], {}, -1});
    std::printf("output %d", static_cast<int>(tensor.type));
    for (int axis = 0; axis < tensor.dims.nbDims; ++axis) {
      const IDimensionExpr& size = *shapes[index].d[axis];
      tensor.dims.d[axis] = size.isConstant() ? size.getConstantValue() : tensors[0].dims.d[0];
      std::printf(" %ld", size.getConstantValue());
    }
    std::printf("\n");
  }
  std::vector<DynamicPluginTensorDesc> offers(tensors.size());
  for (int index = 0; index < inputs + outputs; ++index) {
    PluginTensorDesc& tensor = tensors[index];
    std::printf("formats");
    for (int pair = 0; pair < 6 * 13; ++pair) {
      offers[index].desc = {tensor.dims, static_cast<DataType>(pair / 13), static_cast<TensorFormat>(pair % 13), -1};
      if (!build.supportsFormatCombination(index, offers.data(), inputs, outputs)) continue;
      std::printf(" %d:%d", pair / 13, pair % 13);
      if (offers[index].desc.type == tensor.type) tensor.format = offers[index].desc.format;
    }
    std::printf("\n");
    offers[index] = {tensor, tensor.dims, tensor.dims, tensor.dims};
    offers[index].desc.dims.d[0] = -1;
    offers[index].min.d[0] = 1;
  }
  CHECK(!build.configurePlugin(&offers[0], inputs, &offers[inputs], outputs));
}

// The fields are copied, and the plugin that gave them is gone, before they are read.
std::unique_ptr<IPluginV3> round_trip(IPluginCreatorV3One& creator, std::unique_ptr<IPluginV3> plugin) {
  const PluginFieldCollection& given = *runtime_of(*plugin).getFieldsToSerialize();
  std::deque<std::string> kept;
  std::vector<PluginField> fields(given.fields, given.fields + given.nbFields);
  for (PluginField& field : fields) {
    CHECK(field.type == PluginFieldType::kUNKNOWN || field.type == PluginFieldType::kINT32);
    const std::size_t bytes = field.length * (field.type == PluginFieldType::kINT32 ? 4 : 1);
    field.name = kept.emplace_back(field.name).c_str();
    field.data = kept.emplace_back(static_cast<const char*>(field.data), bytes).data();
  }
  plugin.reset();
  const PluginFieldCollection collection{static_cast<int>(fields.size()), fields.data()};
  return std::unique_ptr<IPluginV3>(creator.createPlugin("layer", &collection, TensorRTPhase::kRUNTIME));
}

std::size_t bytes_of(const PluginTensorDesc& tensor) {
  std::size_t bytes = tensor.type == DataType::kHALF ? 2 : 4;
  for (int axis = 0; axis < tensor.dims.nbDims; ++axis) {
    const std::int64_t size = tensor.dims.d[axis];
    bytes *= axis == 1 && tensor.format == TensorFormat::kHWC8 ? (size + 7) / 8 * 8 : size;
  }
  return bytes;
}

void execute(IPluginV3OneRuntime& runtime, const std::vector<PluginTensorDesc>& tensors, int inputs,
             std::size_t workspace, const std::string& folder) {
  const int count = tensors.size();
  const CUstream stream = make_stream();
  std::vector<void*> addresses;
  for (int index = 0; index < count; ++index) {
    const std::size_t bytes = bytes_of(tensors[index]);
    const std::string content =
        index < inputs ? read_file(folder + "/input" + std::to_string(index)) : std::string(bytes, -1);
    CHECK(content.size() == bytes);
    addresses.push_back(to_device(content, stream));
  }
  void* garbage = to_device(std::string(workspace, 0x7b), stream);

  const auto other_calls = [] {
    long calls = calls_of("");
    for (const char* name :
         {"cuLaunchKernelEx", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuThreadExchangeStreamCaptureMode"}) {
      calls -= calls_of(name);
    }
    return calls;
  };
  CUDA(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  const long before = other_calls();
  CHECK(!runtime.onShapeChange(&tensors[0], inputs, &tensors[inputs], count - inputs));
  CHECK(!runtime.enqueue(&tensors[0], &tensors[inputs], &addresses[0], &addresses[inputs], garbage, stream));
  CHECK(other_calls() == before);
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  CUDA(cuStreamEndCapture(stream, &graph));
  CUDA(cuGraphInstantiate(&executable, graph, 0));
  CUDA(cuGraphLaunch(executable, stream));

  for (int index = inputs; index < count; ++index) {
    std::string content(bytes_of(tensors[index]), 0);
    CUDA(cuMemcpyDtoHAsync(content.data(), reinterpret_cast<CUdeviceptr>(addresses[index]), content.size(), stream));
    CUDA(cuStreamSynchronize(stream));
    FILE* file = std::fopen((folder + "/output" + std::to_string(index - inputs)).c_str(), "wb");
    CHECK(file && std::fwrite(content.data(), 1, content.size(), file) == content.size() && !std::fclose(file));
  }
}

}  // namespace

int main(int count, char** words) {
  void* library = dlopen(words[1], RTLD_NOW);
  CHECK(library);
  static Log log;
  reinterpret_cast<void (*)(ILoggerFinder*)>(dlsym(library, "setLoggerFinder"))(&log);
  std::int32_t creators = 0;
  const auto get_creators =
      reinterpret_cast<IPluginCreatorInterface* const* (*)(std::int32_t&)>(dlsym(library, "getCreators"));
  auto& creator = *static_cast<IPluginCreatorV3One*>(get_creators(creators)[0]);
  CHECK(creators == 1 && creator.getInterfaceInfo().kind == std::string("PLUGIN CREATOR_V3ONE"));

  const std::string program = read_file(words[2]);
  const std::int64_t rows = std::atoi(words[3]);
  const PluginField fields[] = {{"program", program.data(), PluginFieldType::kINT8, static_cast<int>(program.size())},
                                {"max_detections", &rows, PluginFieldType::kINT64, 1}};
  const PluginFieldCollection collection{2, fields};
  std::unique_ptr<IPluginV3> plugin(creator.createPlugin("layer", &collection, TensorRTPhase::kBUILD));
  CHECK(plugin);
  plugin.reset(plugin->clone());
  const auto& core = capability<IPluginV3OneCore>(*plugin, PluginCapabilityType::kCORE, "PLUGIN_V3ONE_CORE");
  CHECK(std::string(core.getPluginName()) == creator.getPluginName());
  CHECK(std::string(core.getPluginVersion()) == creator.getPluginVersion());

  std::vector<PluginTensorDesc> tensors;
  for (int index = 5; index < count; ++index) tensors.push_back(parse_tensor(words[index]));
  const int inputs = tensors.size();
  auto& build = capability<IPluginV3OneBuild>(*plugin, PluginCapabilityType::kBUILD, "PLUGIN_V3ONE_BUILD");
  negotiate(build, tensors);
  const std::size_t workspace = build.getWorkspaceSize(nullptr, inputs, nullptr, build.getNbOutputs());
  plugin = round_trip(creator, std::move(plugin));
  CHECK(plugin && calls_of("") == 0);  // parsing an ONNX file needs no GPU

  enter_primary_context();
  std::unique_ptr<IPluginV3> first(runtime_of(*plugin).attachToContext(nullptr));
  CHECK(first);
  const long live = live_handles();
  const std::unique_ptr<IPluginV3> second(runtime_of(*plugin).attachToContext(nullptr));
  CHECK(second && live_handles() == live);  // execution contexts share the weights
  plugin.reset();
  first.reset();
  execute(runtime_of(*second), tensors, inputs, workspace, words[4]);
}
