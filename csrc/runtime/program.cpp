#include "runtime/program.hpp"

#include <array>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "kernels/records.h"

namespace grpedge {
namespace {

constexpr std::string_view kMagic = "GRPEDGEX";
constexpr std::size_t kHeaderBytes = 24;
constexpr std::uint64_t kMaxFileBytes = 0x7fffffff;  // TensorRT counts a plugin's field in an int32
constexpr std::uint64_t kMaxScratchBytes = 1ull << 40;
constexpr int kMaxSide = 8192, kMaxBatch = 1024, kMaxInt = 0x7fffffff;

[[noreturn]] void refuse(const std::string& name, const std::string& fault) {
  throw Error(ErrorCode::BadFile, name + " " + fault);
}

// Little-endian values, as on every host that CUDA supports.
class Reader {
 public:
  Reader(std::string_view bytes, const std::string& name) : rest_(bytes), name_(name) {}

  void expect(bool holds, const char* what) const {
    if (!holds) refuse(name_, std::string("is damaged (") + what + "): export it again");
  }

  std::string_view take(std::uint64_t count) {
    expect(count <= rest_.size(), "a field runs past its end");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <typename Value>
  Value value() {
    Value result;
    std::memcpy(&result, take(sizeof result).data(), sizeof result);
    return result;
  }

  int number(int low, int high, const char* what) {
    const auto result = value<std::int32_t>();
    expect(low <= result && result <= high, what);
    return result;
  }

  std::string_view blob() { return take(value<std::uint64_t>()); }

  template <typename Value>
  std::vector<Value> array() {
    const std::string_view bytes = blob();
    expect(bytes.size() % sizeof(Value) == 0, "an array's length");
    std::vector<Value> values(bytes.size() / sizeof(Value));
    if (!values.empty()) std::memcpy(values.data(), bytes.data(), bytes.size());
    return values;
  }

  // Grows as items are read, so a false count runs into the end of the file and not out of memory.
  template <typename ReadItem>
  auto list(int most, ReadItem read_item) {
    std::vector<decltype(read_item())> items;
    for (int left = number(0, most, "a list's length"); left > 0; --left) items.push_back(read_item());
    return items;
  }

  bool done() const { return rest_.empty(); }

 private:
  std::string_view rest_;
  const std::string& name_;
};

// Anything after the body is ignored: ONNX parsers may add a terminator to a string attribute.
std::string_view checked_body(std::string_view bytes, const std::string& name) {
  if (bytes.empty() || bytes.substr(0, kMagic.size()) != kMagic.substr(0, bytes.size())) {
    refuse(name, "is not a compiled Program: make one with `grpedge export --format program`");
  }
  if (bytes.size() < kHeaderBytes) refuse(name, "is cut short within its header: copy it again");
  Reader header(bytes.substr(kMagic.size()), name);
  const auto version = header.value<std::uint32_t>(), checksum = header.value<std::uint32_t>();
  const auto length = header.value<std::uint64_t>();
  if (version != kFormatVersion) {
    refuse(name, "has Program format " + std::to_string(version) + ", and this runtime reads format " +
                     std::to_string(kFormatVersion) + ": use the same grpedge version for the export and the runtime");
  }
  if (length > bytes.size() - kHeaderBytes) {
    refuse(name, "is cut short (" + std::to_string(bytes.size()) + " of " + std::to_string(kHeaderBytes + length) +
                     " bytes): copy it again");
  }
  const std::string_view body = header.take(length);
  if (crc32(body) != checksum) refuse(name, "is damaged (its checksum does not match): copy it again");
  return body;
}

void check_layout(const Reader& reader, const Program& program) {
  const Layout& layout = program.layout;
  const auto holds = [&](std::uint64_t offset, std::uint64_t bytes, std::uint64_t end) {
    reader.expect(offset % 16 == 0 && offset <= end && bytes <= end - offset, "a record's place");
  };
  const std::uint64_t batch = program.batch;
  reader.expect(layout.scratch_bytes <= kMaxScratchBytes, "the scratch size");
  holds(0, layout.control_bytes, layout.scratch_bytes);
  if (program.takes_frames()) {
    holds(layout.settings, sizeof(Settings), layout.control_bytes);
    holds(layout.frames, batch * sizeof(FrameRecord), layout.control_bytes);
    holds(layout.selections, batch * sizeof(Selection), layout.control_bytes);
  }
  if (program.whole()) {
    holds(layout.counts, batch * sizeof(Count), layout.scratch_bytes);
    holds(layout.candidates, batch * program.anchors * sizeof(Candidate), layout.scratch_bytes);
  }
}

Port read_port(Reader& reader) {
  return {reader.number(1, kMaxSide, "a tensor's height"), reader.number(1, kMaxSide, "a tensor's width"),
          reader.number(1, 65536, "a tensor's channels")};
}

Kernel read_kernel(Reader& reader) {
  Kernel kernel{std::string(reader.blob()),
                reader.blob(),
                reader.number(1, 1024, "a block's size"),
                reader.number(0, 1 << 20, "a kernel's shared memory"),
                reader.number(1, kMaxParameters, "a kernel's parameters"),
                reader.number(0, 1, "a kernel's flag") == 1};
  reader.expect(kernel.cubin.size() > 64 && kernel.cubin.substr(0, 4) == "\177ELF", "a kernel's code");
  return kernel;
}

int read_own_kernel(Reader& reader, const Program& program, bool needed, int parameters) {
  const int index = reader.number(needed ? 0 : -1, static_cast<int>(program.kernels.size()) - 1, "a kernel's index");
  reader.expect(!needed || program.kernels[index].parameters == parameters, "a kernel's parameters");
  return index;
}

std::uint64_t bytes_of(const Program& program, std::size_t base) {
  if (base == kWeights) return program.weights.size();
  if (base == kScratch) return program.layout.scratch_bytes;
  const std::size_t index = base - kFirstPort, inputs = program.inputs.size();
  const Port& port = index < inputs ? program.inputs[index] : program.outputs[index - inputs];
  return 2ull * port.height * port.width * ((port.channels + 7) / 8 * 8);
}

Launch read_launch(Reader& reader, const Program& program) {
  const int bases = kFirstPort + static_cast<int>(program.inputs.size() + program.outputs.size());
  Launch launch{reader.number(0, static_cast<int>(program.kernels.size()) - 1, "a kernel's index"),
                reader.number(1, kMaxInt, "a grid"),
                reader.number(1, kMaxInt, "a grid"),
                reader.number(1, 65535, "a grid"),
                reader.number(1, 65535, "a grid"),
                {}};
  reader.expect(1ll * launch.items * program.batch / launch.items_per_block < kMaxInt, "a grid");
  launch.pointers = reader.list(program.kernels[launch.kernel].parameters - 1, [&] {
    const Pointer pointer{reader.number(0, bases - 1, "a pointer's base"), reader.value<std::uint64_t>()};
    reader.expect(pointer.offset <= bytes_of(program, pointer.base), "a pointer's offset");
    return pointer;
  });
  return launch;
}

SelfTest read_self_test(Reader& reader, const Program& program) {
  SelfTest test{reader.number(1, kMaxSide, "the self-test's height"),
                reader.number(1, kMaxSide, "the self-test's width"),
                reader.number(1, 3, "the self-test's channels"),
                reader.blob(),
                reader.value<float>(),
                reader.value<float>(),
                reader.value<float>(),
                reader.array<std::uint32_t>(),
                reader.array<float>(),
                reader.array<Detection>()};
  reader.expect(test.channels != 2 && test.pixels.size() == 1ull * test.height * test.width * test.channels &&
                    !test.anchor_ids.empty() && !test.candidates.empty() &&
                    test.logits.size() == test.anchor_ids.size() * program.logits_per_anchor(),
                "the self-test");
  for (const std::uint32_t id : test.anchor_ids) {
    reader.expect(id < static_cast<std::uint32_t>(program.anchors), "the self-test's anchors");
  }
  return test;
}

}  // namespace

std::uint32_t crc32(std::string_view bytes) {
  static constexpr auto kTable = [] {
    std::array<std::uint32_t, 256> table{};
    for (std::uint32_t byte = 0; byte < 256; ++byte) {
      table[byte] = byte;
      for (int bit = 0; bit < 8; ++bit) table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xedb88320u : 0);
    }
    return table;
  }();
  const std::uint32_t* table = kTable.data();
  std::uint32_t crc = ~0u;
  for (const char byte : bytes) crc = table[(crc ^ static_cast<unsigned char>(byte)) & 255] ^ crc >> 8;
  return ~crc;
}

std::shared_ptr<const Program> parse_program(std::string bytes, const std::string& name) {
  const auto result = std::make_shared<Program>();
  Program& program = *result;
  program.bytes = std::move(bytes);
  program.name = name;
  Reader reader(checked_body(program.bytes, name), name);
  program.arch = reader.number(10, 9999, "the architecture");
  program.cuda_version = reader.number(1000, 999999, "the CUDA version");
  program.canvas_height = reader.number(1, kMaxSide, "the canvas");
  program.canvas_width = reader.number(1, kMaxSide, "the canvas");
  program.batch = reader.number(1, kMaxBatch, "the batch");
  program.anchors = reader.number(0, 1 << 27, "the anchors");
  program.grey = reader.number(0, 1, "the grey flag") == 1;
  program.layout = reader.value<Layout>();
  program.card = reader.blob();
  program.class_names = reader.list(65536, [&] { return std::string(reader.blob()); });
  program.inputs = reader.list(32, [&] { return read_port(reader); });
  program.outputs = reader.list(32, [&] { return read_port(reader); });
  reader.expect(program.whole() ? program.inputs.empty() && program.outputs.empty() && !program.class_names.empty()
                                : !program.outputs.empty(),
                "its inputs and outputs");
  check_layout(reader, program);
  program.weights = reader.blob();
  program.kernels = reader.list(65536, [&] { return read_kernel(reader); });
  program.nms_kernel = read_own_kernel(reader, program, program.whole(), kNmsParameters);
  program.describe_kernel = read_own_kernel(reader, program, program.takes_frames(), kDescribeParameters);
  program.launches = reader.list(65536, [&] { return read_launch(reader, program); });
  reader.expect(!program.launches.empty(), "it has no launches");
  if (program.whole()) program.self_test = read_self_test(reader, program);
  reader.expect(reader.done(), "bytes are left over");
  return result;
}

std::shared_ptr<const Program> read_program(const std::string& path) {
  const auto native = std::filesystem::u8path(path);
  std::error_code failure;
  const std::uintmax_t size = std::filesystem::file_size(native, failure);
  if (failure) refuse(path, "cannot be read: " + failure.message());
  if (size > kMaxFileBytes) refuse(path, "is larger than a Program may be (2 GiB)");
  std::string bytes(size, '\0');
  if (!std::ifstream(native, std::ios::binary).read(bytes.data(), static_cast<std::streamsize>(size))) {
    refuse(path, "cannot be read: check its permissions");
  }
  return parse_program(std::move(bytes), path);
}

}  // namespace grpedge
