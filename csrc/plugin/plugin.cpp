// A TensorRT plugin that runs a Program, of a whole network or of a part, on TensorRT's stream and workspace.
// It links to no TensorRT or CUDA library, and registers nothing by itself: load it with IPluginRegistry::loadLibrary.
#include <atomic>
#include <cstdio>
#include <cstring>
#include <mutex>

#include "plugin/signature.hpp"
#include "runtime/session.hpp"

namespace grpedge::plugin {
namespace {

using namespace nvinfer1;

constexpr const char* kName = "GrpEdgeProgram";
constexpr const char* kVersion = "1";
constexpr const char* kNamespace = "";
constexpr const char* kProgramField = "program";
constexpr const char* kRowsField = "max_detections";
constexpr cuda::Address kScratchAlignment = 256, kTensorAlignment = 16;

std::atomic<ILoggerFinder*> logger_finder;

// TensorRT's calls must not throw: this logs the cause and gives the value that tells TensorRT of a failure.
template <typename Value, typename Call>
Value or_else(Value failure, Call call) noexcept {
  try {
    return call();
  } catch (const std::exception& error) {
    char message[1024];
    std::snprintf(message, sizeof message, "%s: %s", kName, error.what());
    ILoggerFinder* const finder = logger_finder;
    if (ILogger* const logger = finder ? finder->findLogger() : nullptr) {
      logger->log(ILogger::Severity::kERROR, message);
    } else {
      std::fprintf(stderr, "%s\n", message);
    }
    return failure;
  }
}

[[noreturn]] void refuse(const std::string& fault) { throw Error(ErrorCode::InvalidArgument, fault); }

// What all clones of a plugin have in common, so that an engine's execution contexts share one copy of the weights.
class Shared {
 public:
  Shared(std::string bytes, const std::string& name, std::int32_t max_detections)
      : program(parse_program(std::move(bytes), name)), rows(max_detections), signature(signature_of(*program, rows)) {}

  // Loads the Program into the current context, unless it is there already, and runs a whole network's self-test.
  std::shared_ptr<const Executor> executor() {
    const auto context = cuda::Context::current();
    const std::lock_guard lock(mutex_);
    auto executor = latest_.lock();
    if (executor && executor->context().handle() == context->handle()) return executor;
    executor = std::make_shared<Executor>(program, context);
    if (program->whole()) {
      Session session(executor);
      run_self_test(session);
    }
    latest_ = executor;
    return executor;
  }

  const std::shared_ptr<const Program> program;
  const std::int32_t rows;
  const Signature signature;

 private:
  std::mutex mutex_;
  std::weak_ptr<const Executor> latest_;
};

class Plugin final : public IPluginV3, public IPluginV3OneCore, public IPluginV3OneBuild, public IPluginV3OneRuntime {
 public:
  Plugin(std::shared_ptr<Shared> shared, std::shared_ptr<const Executor> executor)
      : shared_(std::move(shared)),
        program_(*shared_->program),
        signature_(shared_->signature),
        executor_(std::move(executor)),
        fields_{{kProgramField, program_.bytes.data(), PluginFieldType::kUNKNOWN,
                 static_cast<std::int32_t>(program_.bytes.size())},
                {kRowsField, &shared_->rows, PluginFieldType::kINT32, 1}},
        collection_{2, fields_} {}

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }

  IPluginV3* clone() noexcept override {
    return or_else<IPluginV3*>(nullptr, [&] { return new Plugin(shared_, executor_); });
  }

  const char* getPluginName() const noexcept override { return kName; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }
  std::int32_t getNbOutputs() const noexcept override { return signature_.outputs; }
  const PluginFieldCollection* getFieldsToSerialize() noexcept override { return &collection_; }

  std::int32_t getOutputDataTypes(DataType* types, std::int32_t outputs, const DataType*,
                                  std::int32_t inputs) const noexcept override {
    return or_else(1, [&] {
      check_counts(inputs, outputs);
      for (int index = 0; index < outputs; ++index) types[index] = signature_.tensors[inputs + index].type;
      return 0;
    });
  }

  std::int32_t getOutputShapes(const DimsExprs* in, std::int32_t inputs, const DimsExprs*, std::int32_t, DimsExprs* out,
                               std::int32_t outputs, IExprBuilder& builder) noexcept override {
    return or_else(1, [&] {
      check_counts(inputs, outputs);
      for (int index = 0; index < outputs; ++index) {
        DimsExprs& shape = out[index];
        shape.nbDims = 1;
        shape.d[0] = in[0].d[0];
        for (const auto size : signature_.tensors[inputs + index].dimensions) {
          shape.d[shape.nbDims++] = builder.constant(size);
        }
      }
      return 0;
    });
  }

  bool supportsFormatCombination(std::int32_t position, const DynamicPluginTensorDesc* tensors, std::int32_t inputs,
                                 std::int32_t outputs) noexcept override {
    if (inputs != signature_.inputs || outputs != signature_.outputs) return false;
    const PluginTensorDesc& offered = tensors[position].desc;
    const Tensor& wanted = signature_.tensors[position];
    const bool deep_pixels = position == 0 && program_.takes_frames() && offered.type == DataType::kFLOAT;
    return offered.format == wanted.format && (offered.type == wanted.type || deep_pixels);
  }

  std::int32_t configurePlugin(const DynamicPluginTensorDesc* in, std::int32_t inputs, const DynamicPluginTensorDesc*,
                               std::int32_t outputs) noexcept override {
    return or_else(1, [&] {
      check_counts(inputs, outputs);
      for (int index = 0; index < inputs; ++index) check_shape(index, in[index].max, in[0].max.d[0]);
      return 0;
    });
  }

  std::size_t getWorkspaceSize(const DynamicPluginTensorDesc*, std::int32_t, const DynamicPluginTensorDesc*,
                               std::int32_t) const noexcept override {
    return program_.layout.scratch_bytes + kScratchAlignment;
  }

  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override {
    return or_else<IPluginV3*>(nullptr, [&] { return new Plugin(shared_, shared_->executor()); });
  }

  std::int32_t onShapeChange(const PluginTensorDesc* in, std::int32_t inputs, const PluginTensorDesc*,
                             std::int32_t outputs) noexcept override {
    return or_else(1, [&] {
      check_counts(inputs, outputs);
      check_inputs(in);
      // The builder calls this before it times a plugin, and does not promise to have attached it to a context.
      if (!executor_) executor_ = shared_->executor();
      return 0;
    });
  }

  // Callers capture this into graphs of their own, so it launches kernels and does nothing else.
  std::int32_t enqueue(const PluginTensorDesc* in, const PluginTensorDesc*, const void* const* inputs,
                       void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
    return or_else(1, [&] {
      if (!executor_) refuse("enqueue was called before attachToContext or onShapeChange");
      check_inputs(in);
      const int batch = static_cast<int>(in[0].dims.d[0]);
      if (batch == 0) return 0;
      if (!workspace) refuse("enqueue was given no workspace");
      for (std::size_t port = 0; port < program_.inputs.size(); ++port) check_alignment(inputs[port]);
      for (std::size_t port = 0; port < program_.outputs.size(); ++port) check_alignment(outputs[port]);

      using cuda::address_of;
      const cuda::Address scratch = (address_of(workspace) + kScratchAlignment - 1) & ~(kScratchAlignment - 1);
      const cuda::Context::Scope scope(executor_->context());
      if (program_.takes_frames()) {
        const auto side = [&](int axis) { return static_cast<int>(in[0].dims.d[axis]); };
        executor_->enqueue_describe(
            {address_of(inputs[0]), address_of(inputs[1]), address_of(inputs[2]), side(1), side(2), side(3),
             in[0].type == DataType::kHALF ? kFloat16 : kFloat32, shared_->rows},
            scratch, batch, stream);
      }
      executor_->enqueue_network(scratch, inputs, outputs, batch, stream);
      if (program_.whole()) {
        executor_->enqueue_nms({address_of(outputs[0]), address_of(outputs[1]), address_of(outputs[2]),
                                address_of(outputs[3]), address_of(outputs[4]), shared_->rows, true},
                               scratch, batch, stream);
      }
      return 0;
    });
  }

 private:
  void check_counts(int inputs, int outputs) const {
    if (inputs == signature_.inputs && outputs == signature_.outputs) return;
    refuse(program_.name + " takes " + std::to_string(signature_.inputs) + " inputs and gives " +
           std::to_string(signature_.outputs) + " outputs");
  }

  void check_shape(int input, const Dims& shape, std::int64_t batch) const {
    const Tensor& wanted = signature_.tensors[input];
    bool fits = shape.nbDims == static_cast<int>(wanted.dimensions.size()) + 1 && shape.d[0] == batch;
    for (int axis = 1; fits && axis < shape.nbDims; ++axis) {
      const std::int64_t size = wanted.dimensions[axis - 1];
      fits = size == Tensor::kAny ? shape.d[axis] >= 1 : shape.d[axis] == size;
    }
    if (fits && input == 0 && program_.takes_frames()) fits = shape.d[3] == 1 || (shape.d[3] == 3 && !program_.grey);
    if (!fits)
      refuse("input " + std::to_string(input) + " (" + wanted.name + ") of " + program_.name + " has the wrong shape");
    if (batch > program_.batch) {
      refuse("a batch of " + std::to_string(batch) + ", and " + program_.name + " was exported with --batch " +
             std::to_string(program_.batch));
    }
  }

  void check_inputs(const PluginTensorDesc* in) const {
    for (int index = 0; index < signature_.inputs; ++index) check_shape(index, in[index].dims, in[0].dims.d[0]);
  }

  static void check_alignment(const void* tensor) {
    if (cuda::address_of(tensor) % kTensorAlignment) refuse("a tensor's address is no multiple of 16");
  }

  const std::shared_ptr<Shared> shared_;
  const Program& program_;
  const Signature& signature_;
  std::shared_ptr<const Executor> executor_;
  const PluginField fields_[2];
  const PluginFieldCollection collection_;
};

class Creator final : public IPluginCreatorV3One {
 public:
  const char* getPluginName() const noexcept override { return kName; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }
  const PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }

  IPluginV3* createPlugin(const char* name, const PluginFieldCollection* given, TensorRTPhase) noexcept override {
    return or_else<IPluginV3*>(nullptr, [&] {
      std::string bytes;
      Thresholds thresholds;
      for (int index = 0; given && index < given->nbFields; ++index) {
        const PluginField& field = given->fields[index];
        // The ONNX parser passes an attribute that the node lacks as a field without data.
        if (!field.name || !field.data || field.length < 1) continue;
        if (std::strcmp(field.name, kProgramField) == 0) bytes = bytes_of(field);
        if (std::strcmp(field.name, kRowsField) == 0) thresholds.max_detections = integer_of(field);
      }
      if (bytes.empty()) refuse("the field `program` is missing");
      check_thresholds(thresholds);
      const std::string label = std::string("the Program of layer '") + (name ? name : "") + "'";
      return new Plugin(std::make_shared<Shared>(std::move(bytes), label, thresholds.max_detections), nullptr);
    });
  }

 private:
  static std::string bytes_of(const PluginField& field) {
    if (field.type != PluginFieldType::kINT8 && field.type != PluginFieldType::kCHAR &&
        field.type != PluginFieldType::kUNKNOWN) {
      refuse("the field `program` must hold bytes");
    }
    return {static_cast<const char*>(field.data), static_cast<std::size_t>(field.length)};
  }

  // An ONNX integer attribute has 64 bits, and which type it arrives as depends on the parser's version.
  static int integer_of(const PluginField& field) {
    const bool wide = field.type == PluginFieldType::kINT64;
    if (!wide && field.type != PluginFieldType::kINT32) refuse("the field `max_detections` must be an integer");
    std::uint64_t value = 0;
    std::memcpy(&value, field.data, wide ? 8 : 4);
    return value <= kMaxCandidates ? static_cast<int>(value) : 0;
  }

  const PluginField fields_[2] = {{kProgramField, nullptr, PluginFieldType::kINT8, 0},
                                  {kRowsField, nullptr, PluginFieldType::kINT32, 1}};
  const PluginFieldCollection collection_{2, fields_};
};

}  // namespace
}  // namespace grpedge::plugin

#ifdef _WIN32
#define GRPEDGE_ENTRY extern "C" __declspec(dllexport)
#else
#define GRPEDGE_ENTRY extern "C" __attribute__((visibility("default")))
#endif

GRPEDGE_ENTRY void setLoggerFinder(nvinfer1::ILoggerFinder* finder) { grpedge::plugin::logger_finder = finder; }

GRPEDGE_ENTRY nvinfer1::IPluginCreatorInterface* const* getCreators(std::int32_t& count) {
  static grpedge::plugin::Creator creator;
  static nvinfer1::IPluginCreatorInterface* const creators[] = {&creator};
  count = 1;
  return creators;
}
