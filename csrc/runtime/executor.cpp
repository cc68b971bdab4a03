#include "runtime/executor.hpp"

namespace grpedge {

using cuda::Address;

// Each value has eight bytes. The driver reads as many as the kernel declares, which for an int32 are the low four.
struct Executor::Arguments {
  Address values[kMaxParameters] = {};
  int count = 0;

  Arguments(std::initializer_list<Address> addresses, std::initializer_list<int> numbers) {
    for (const Address address : addresses) add(address);
    for (const int number : numbers) add(static_cast<unsigned>(number));
  }
  void add(Address value) { values[count++] = value; }
};

Executor::Executor(std::shared_ptr<const Program> program, std::shared_ptr<const cuda::Context> context)
    : program_(std::move(program)), context_(std::move(context)) {
  refuse_mismatch();
  const cuda::Context::Scope scope(*context_);
  for (const Kernel& kernel : program_->kernels) load(kernel);
  const std::string_view weights = program_->weights;
  weights_ = context_->allocate(weights.size());
  if (weights.empty()) return;
  const auto stream = context_->make_stream();
  GRPEDGE_CUDA(cuMemcpyHtoDAsync, cuda::address_of(weights_.get()), weights.data(), weights.size(), stream.get());
  GRPEDGE_CUDA(cuStreamSynchronize, stream.get());
}

void Executor::refuse_mismatch() const {
  const std::string wanted = "sm_" + std::to_string(context_->arch());
  if (context_->arch() != program_->arch) {
    const std::string way_out = context_->arch() < 80
                                    ? "a GPU before sm_80 needs `grpedge export --format tensorrt --plugin none`"
                                    : "export it again with --arch " + wanted;
    throw Error(ErrorCode::WrongArchitecture, program_->name + " was compiled for sm_" +
                                                  std::to_string(program_->arch) + ", and this GPU (" +
                                                  context_->name() + ") is " + wanted + ": " + way_out);
  }
  // Machine code loads on any driver of its major version or later.
  if (cuda::driver().version / 1000 < program_->cuda_version / 1000) {
    const std::string offered = cuda::version_text(cuda::driver().version);
    throw Error(ErrorCode::OldDriver, program_->name + " was compiled with CUDA " +
                                          cuda::version_text(program_->cuda_version) +
                                          ", and the NVIDIA driver supports CUDA " + offered +
                                          ": upgrade the driver, or export it again with --cuda " + offered);
  }
}

void Executor::load(const Kernel& kernel) {
  const std::vector<char> aligned(kernel.cubin.begin(), kernel.cubin.end());
  modules_.push_back(context_->load_module(aligned.data()));
  CUfunc_st* function = nullptr;
  GRPEDGE_CUDA(cuModuleGetFunction, &function, modules_.back().get(), kernel.entry.c_str());
  if (kernel.shared_bytes) GRPEDGE_CUDA(cuFuncSetAttribute, function, cuda::kMaxDynamicShared, kernel.shared_bytes);
  functions_.push_back(function);
}

void Executor::launch(int kernel, const unsigned (&grid)[3], Arguments& arguments, bool may_overlap,
                      CUstream_st* stream) const {
  const Kernel& code = program_->kernels[kernel];
  void* parameters[kMaxParameters + 1] = {};
  for (int index = 0; index < code.parameters; ++index) parameters[index] = &arguments.values[index];
  cuda::LaunchAttribute overlap{cuda::kDependentLaunch, {1}};
  const cuda::LaunchConfig config{{grid[0], grid[1], grid[2]},
                                  {static_cast<unsigned>(code.threads), 1, 1},
                                  static_cast<unsigned>(code.shared_bytes),
                                  stream,
                                  &overlap,
                                  may_overlap && code.dependent_launch ? 1u : 0u};
  GRPEDGE_CUDA(cuLaunchKernelEx, &config, functions_[kernel], parameters, nullptr);
}

void Executor::enqueue_describe(const EngineInputs& inputs, Address scratch, int batch, CUstream_st* stream) const {
  const Layout& layout = program_->layout;
  Arguments arguments({inputs.pixels, inputs.regions, inputs.thresholds, scratch + layout.frames,
                       scratch + layout.selections, scratch + layout.settings},
                      {batch, inputs.height, inputs.width, inputs.channels, inputs.sample_type, program_->canvas_height,
                       program_->canvas_width, inputs.max_detections});
  launch(program_->describe_kernel, {1, 1, 1}, arguments, false, stream);
}

void Executor::enqueue_network(Address scratch, const void* const* inputs, void* const* outputs, int batch,
                               CUstream_st* stream) const {
  const int input_count = static_cast<int>(program_->inputs.size());
  const auto address_of_base = [&](int base) {
    if (base < kFirstPort) return base == kWeights ? cuda::address_of(weights_.get()) : scratch;
    const int port = base - kFirstPort;
    return cuda::address_of(port < input_count ? inputs[port] : outputs[port - input_count]);
  };
  for (const Launch& step : program_->launches) {
    Arguments arguments({}, {});
    for (const Pointer& pointer : step.pointers) arguments.add(address_of_base(pointer.base) + pointer.offset);
    arguments.add(batch);
    const auto blocks = static_cast<unsigned>((1ll * batch * step.items - 1) / step.items_per_block + 1);
    const bool follows_own_kernel = &step != &program_->launches.front();
    launch(step.kernel, {blocks, static_cast<unsigned>(step.y), static_cast<unsigned>(step.z)}, arguments,
           follows_own_kernel, stream);
  }
}

void Executor::enqueue_nms(const Findings& findings, Address scratch, int batch, CUstream_st* stream) const {
  const Layout& layout = program_->layout;
  Arguments arguments(
      {scratch + layout.frames, scratch + layout.selections, scratch + layout.counts, scratch + layout.candidates,
       findings.boxes, findings.scores, findings.class_ids, findings.counts, findings.statuses},
      {program_->anchors, findings.rows, findings.clear});
  launch(program_->nms_kernel, {static_cast<unsigned>(batch), 1, 1}, arguments, false, stream);
}

}  // namespace grpedge
