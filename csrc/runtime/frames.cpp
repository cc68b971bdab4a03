#include "runtime/frames.hpp"

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace grpedge {
namespace {

constexpr long long kMaxPixels = 1ll << 32;
constexpr long long kMaxFrameSide = 1ll << 30, kMaxStride = 1ll << 30;
constexpr std::size_t kFrameAlignment = 256;
constexpr std::size_t kChunkBytes = 512 << 10;  // the GPU fetches one chunk while the CPU stages the next

// `bits` is 0 for the formats that are only known so that they can be refused by name.
struct Format {
  const char* name;
  std::uint32_t code;
  int bits = 0, step = 0, red = 0, green = 0, blue = 0;
};

constexpr Format kFormats[] = {
    {"Mono8", GRPEDGE_MONO8, 8, 1},
    {"Mono10", GRPEDGE_MONO10, 10, 2},
    {"Mono12", GRPEDGE_MONO12, 12, 2},
    {"Mono16", GRPEDGE_MONO16, 16, 2},
    {"RGB8", GRPEDGE_RGB8, 8, 3, 0, 1, 2},
    {"BGR8", GRPEDGE_BGR8, 8, 3, 2, 1, 0},
    {"BGRA8", GRPEDGE_BGRA8, 8, 4, 2, 1, 0},
    {"Mono10p", 0x010A0046},
    {"Mono12p", 0x010C0047},
    {"Mono10Packed", 0x010C0004},
    {"Mono12Packed", 0x010C0006},
    {"Mono14", 0x01100025},
    {"BayerGR8", 0x01080008},
    {"BayerRG8", 0x01080009},
    {"BayerGB8", 0x0108000A},
    {"BayerBG8", 0x0108000B},
    {"BayerGR12", 0x01100010},
    {"BayerRG12", 0x01100011},
    {"BayerGB12", 0x01100012},
    {"BayerBG12", 0x01100013},
    {"RGBA8", 0x02200016},
    {"YUV422_8", 0x02100032},
    {"YUV422_8_UYVY", 0x0210001F},
    {"YCbCr422_8", 0x0210003B},
};

[[noreturn]] void refuse_format(const std::string& name) {
  throw Error(
      ErrorCode::InvalidArgument,
      "pixel format " + name +
          " is not supported: have the camera or its SDK give Mono8, Mono10, Mono12, Mono16, RGB8, BGR8 or BGRA8");
}

[[noreturn]] void refuse_frame(const std::string& fault) {
  throw Error(ErrorCode::InvalidArgument, "the frame " + fault);
}

const Format& format_of(PixelFormat format) {
  const auto code = static_cast<std::uint32_t>(format);
  for (const Format& known : kFormats) {
    if (known.code != code) continue;
    if (!known.bits) refuse_format(known.name);
    return known;
  }
  char name[16];
  std::snprintf(name, sizeof name, "0x%08X", static_cast<unsigned>(code));
  refuse_format(name);
}

// The bytes that a row and the whole frame touch, as offsets from the record's address.
struct Extent {
  long long row_start, row_bytes, start, bytes;

  explicit Extent(const FrameRecord& record) {
    const long long across = (record.box.source_width - 1) * record.step;
    const long long down = (record.box.source_height - 1) * record.pitch;
    const auto [first, last] = std::minmax({record.red, record.green, record.blue});
    row_start = std::min(across, 0ll) + first;
    row_bytes = std::llabs(across) + last - first + sample_bytes(record.sample_type);
    start = std::min(down, 0ll) + row_start;
    bytes = std::llabs(down) + row_bytes;
  }
};

void check_shape(const FrameRecord& record) {
  const long long height = record.box.source_height, width = record.box.source_width;
  if (!record.address) refuse_frame("has a null address: the camera returned no picture");
  if (height < 1 || width < 1 || std::max(height, width) > kMaxFrameSide || height * width > kMaxPixels) {
    refuse_frame("is " + std::to_string(width) + " wide and " + std::to_string(height) +
                 " high: the limits are 1 to 2^30 a side, and 2^32 pixels");
  }
  for (const long long stride : {record.pitch, record.step}) {
    if (stride < -kMaxStride || stride > kMaxStride) refuse_frame("has a pitch above the limit of 1 GiB");
  }
  if (!(record.mean <= 1)) refuse_frame("has a mean of " + std::to_string(record.mean) + ", which is not on [0, 1]");
}

bool samples_aligned(const FrameRecord& record) {
  const long long strides = record.pitch | record.step | record.red | record.green | record.blue;
  return (record.address | static_cast<cuda::Address>(strides)) % sample_bytes(record.sample_type) == 0;
}

std::size_t padded(std::size_t bytes) { return (bytes + kFrameAlignment - 1) / kFrameAlignment * kFrameAlignment; }

}  // namespace

PixelFormat parse_pixel_format(const std::string& name) {
  const auto same_letter = [](unsigned char a, unsigned char b) { return std::tolower(a) == std::tolower(b); };
  for (const Format& known : kFormats) {
    const char* end = known.name + std::strlen(known.name);
    if (known.bits && std::equal(name.begin(), name.end(), known.name, end, same_letter)) {
      return static_cast<PixelFormat>(known.code);
    }
  }
  refuse_format(name);
}

int bytes_per_pixel(PixelFormat format) { return format_of(format).step; }

FrameRecord record_of(const Frame& frame) {
  const Format& format = format_of(frame.format);
  const long long row_bytes = 1ll * frame.width * format.step;
  if (frame.pitch && -row_bytes < frame.pitch && frame.pitch < row_bytes) {
    refuse_frame("has a pitch of " + std::to_string(frame.pitch) + " bytes, and a row of " +
                 std::to_string(frame.width) + " " + format.name + " pixels takes " + std::to_string(row_bytes));
  }
  return {cuda::address_of(frame.data),
          frame.pitch ? frame.pitch : row_bytes,
          format.step,
          format.red,
          format.green,
          format.blue,
          {frame.height, frame.width, 0, 0, 0, 0},
          format.bits == 8 ? kUint8 : kUint16,
          static_cast<float>((1 << format.bits) - 1),
          frame.mean,
          {}};
}

Uploader::Uploader(const cuda::Context& context, int max_batch) : context_(context), routes_(max_batch) {}

Uploader::Route Uploader::route_of(const FrameRecord& record) const {
  check_shape(record);
  CUctx_st* owner = nullptr;
  int type = 0, ordinal = 0;
  cuda::Address range_start = 0;
  std::size_t range_bytes = 0;
  int attributes[] = {cuda::kPointerContext, cuda::kPointerMemoryType, cuda::kPointerDeviceOrdinal,
                      cuda::kPointerRangeStart, cuda::kPointerRangeSize};
  void* values[] = {&owner, &type, &ordinal, &range_start, &range_bytes};
  // For memory that it does not know, the driver documents both success with zeros and this one error.
  const cuda::Result result = cuda::driver().cuPointerGetAttributes(5, attributes, values, record.address);
  if (result == cuda::kInvalidContext) return Route::Staged;
  cuda::check(result, "cuPointerGetAttributes");

  const Extent extent(record);
  const cuda::Address start = record.address + extent.start;
  const bool inside = start >= range_start && start + extent.bytes <= range_start + range_bytes;
  if (type != cuda::kMemoryDevice) {
    // A narrow window on a wide frame is quicker to pack than to copy with all that lies between its rows.
    const bool compact = extent.bytes <= 2 * extent.row_bytes * record.box.source_height;
    return type == cuda::kMemoryHost && inside && compact && samples_aligned(record) ? Route::Direct : Route::Staged;
  }
  // Each of these would be a fault on the GPU, after which the context is lost for the whole process.
  if (ordinal != context_.device()) {
    refuse_frame("is on GPU " + std::to_string(ordinal) + ", and the detector on GPU " +
                 std::to_string(context_.device()));
  }
  if (owner && owner != context_.handle()) {
    refuse_frame("belongs to another CUDA context: allocate it in the primary one (import pycuda.autoprimaryctx)");
  }
  if (range_bytes && !inside) refuse_frame("reaches outside its device allocation: check its size, pitch and format");
  if (!samples_aligned(record)) refuse_frame("has 16-bit samples in device memory at an odd address or pitch");
  return Route::InPlace;
}

void Uploader::grow(std::size_t device_bytes, std::size_t staging_bytes) {
  if (device_bytes > device_bytes_) {
    device_.reset();
    device_bytes_ = 0;
    device_ = context_.allocate(device_bytes);
    device_bytes_ = device_bytes;
  }
  if (staging_bytes > staging_bytes_) {
    staging_.reset();
    staging_bytes_ = 0;
    staging_ = context_.allocate_pinned(staging_bytes);
    staging_bytes_ = staging_bytes;
  }
}

void Uploader::reserve(std::size_t batch_bytes) {
  const std::size_t bytes = std::max(batch_bytes, batch_bytes + routes_.size() * kFrameAlignment);
  grow(bytes, bytes);
}

void Uploader::stage(const FrameRecord& record, std::size_t offset, CUstream_st* stream) {
  const Extent extent(record);
  char* const packed = reinterpret_cast<char*>(staging_.get()) + offset;
  const char* const rows = reinterpret_cast<const char*>(record.address) + extent.row_start;
  std::size_t filled = 0, sent = 0;
  for (long long row = 0; row < record.box.source_height; ++row) {
    std::memcpy(packed + filled, rows + row * record.pitch, extent.row_bytes);
    filled += extent.row_bytes;
    if (filled - sent < kChunkBytes && row + 1 < record.box.source_height) continue;
    GRPEDGE_CUDA(cuMemcpyHtoDAsync, cuda::address_of(device_.get()) + offset + sent, packed + sent, filled - sent,
                 stream);
    sent = filled;
  }
}

int Uploader::upload(FrameRecord* records, int count, CUstream_st* stream) {
  const auto room_for = [&](int index) -> std::size_t {
    const Extent extent(records[index]);
    if (routes_[index] == Route::InPlace) return 0;
    return padded(routes_[index] == Route::Direct ? extent.bytes : extent.row_bytes * records[index].box.source_height);
  };
  std::size_t device_bytes = 0, staging_bytes = 0;
  for (int index = 0; index < count; ++index) {
    routes_[index] = route_of(records[index]);
    device_bytes += room_for(index);
    if (routes_[index] == Route::Staged) staging_bytes = device_bytes;
  }
  grow(device_bytes, staging_bytes);

  int copied = 0;
  std::size_t offset = 0;
  for (int index = 0; index < count; ++index) {
    if (routes_[index] == Route::InPlace) continue;
    FrameRecord& record = records[index];
    const Extent extent(record);
    const std::size_t room = room_for(index);
    const cuda::Address place = cuda::address_of(device_.get()) + offset;
    if (routes_[index] == Route::Direct) {
      const auto* first = reinterpret_cast<const char*>(record.address) + extent.start;
      GRPEDGE_CUDA(cuMemcpyHtoDAsync, place, first, extent.bytes, stream);
      record.address = place - extent.start;
    } else {
      stage(record, offset, stream);
      record.address = place - extent.row_start;
      record.pitch = extent.row_bytes;
    }
    offset += room;
    ++copied;
  }
  return copied;
}

}  // namespace grpedge
