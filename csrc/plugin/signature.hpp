// The tensors that the plugin takes and gives for a Program. docs/deployment.md lists them.
#pragma once

#include <NvInferRuntime.h>

#include "runtime/program.hpp"

namespace grpedge::plugin {

// A tensor's type and its dimensions after the batch, where kAny stands for any size.
struct Tensor {
  static constexpr std::int64_t kAny = -1;

  const char* name;
  nvinfer1::DataType type;
  nvinfer1::TensorFormat format;
  std::vector<std::int64_t> dimensions;
};

struct Signature {
  std::vector<Tensor> tensors;  // the inputs and then the outputs, as TensorRT numbers them
  int inputs = 0, outputs = 0;
};

inline Signature signature_of(const Program& program, int rows) {
  using nvinfer1::DataType;
  constexpr auto kLinear = nvinfer1::TensorFormat::kLINEAR;
  Signature signature;
  std::vector<Tensor>& tensors = signature.tensors;
  const auto add_ports = [&](const std::vector<Port>& ports) {
    for (const Port& port : ports) {
      tensors.push_back(
          {"features", DataType::kHALF, nvinfer1::TensorFormat::kHWC8, {port.channels, port.height, port.width}});
    }
  };
  if (program.takes_frames()) {
    tensors = {{"pixels", DataType::kHALF, kLinear, {Tensor::kAny, Tensor::kAny, Tensor::kAny}},
               {"regions", DataType::kFLOAT, kLinear, {6}},
               {"thresholds", DataType::kFLOAT, kLinear, {2}}};
  }
  add_ports(program.inputs);
  signature.inputs = static_cast<int>(tensors.size());
  if (program.whole()) {
    tensors.insert(tensors.end(), {{"boxes", DataType::kFLOAT, kLinear, {rows, 4}},
                                   {"scores", DataType::kFLOAT, kLinear, {rows}},
                                   {"class_ids", DataType::kINT32, kLinear, {rows}},
                                   {"count", DataType::kINT32, kLinear, {}},
                                   {"status", DataType::kINT32, kLinear, {}}});
  }
  add_ports(program.outputs);
  signature.outputs = static_cast<int>(tensors.size()) - signature.inputs;
  return signature;
}

}  // namespace grpedge::plugin
