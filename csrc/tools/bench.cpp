// grpedge-bench: times a compiled Program on a station, from a frame in host memory to its boxes.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <thread>

#include "grpedge/grpedge.hpp"

namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr const char* kUsage = R"(usage: grpedge-bench MODEL.grpx [options]
  --size HxW       the frame's height and width (default: the Program's canvas)
  --format NAME    Mono8 (default), Mono10, Mono12, Mono16, RGB8, BGR8 or BGRA8
  --frames N       frames to time (default 1000)
  --rate HZ        pace the frames like a line (default: back to back)
  --memory KIND    pinned (default) or ordinary
  --device N       which GPU (default 0)
)";

struct Options {
  std::string model, format;
  int height = 0, width = 0, frames = 0, device = 0;
  double rate = 0;
  bool pinned = true;
};

[[noreturn]] void refuse(const std::string& fault) { throw grpedge::Error(grpedge::ErrorCode::InvalidArgument, fault); }

double number(const std::string& name, const std::string& text, double low, double high) {
  char* end = nullptr;
  const double value = std::strtod(text.c_str(), &end);
  if (text.empty() || *end || !(low <= value && value <= high)) refuse(name + " " + text + ": not a number in range");
  return value;
}

Options parse(int count, char** words) {
  std::map<std::string, std::string> given{{"--size", ""},  {"--format", "Mono8"},  {"--frames", "1000"},
                                           {"--rate", "0"}, {"--memory", "pinned"}, {"--device", "0"}};
  Options options;
  for (int index = 1; index < count; ++index) {
    const std::string word = words[index];
    if (given.count(word) && index + 1 < count) {
      given[word] = words[++index];
    } else if (options.model.empty() && word.rfind("--", 0) != 0) {
      options.model = word;
    } else {
      refuse(word + ": not an option, or it lacks its value");
    }
  }
  if (options.model.empty()) refuse("name a .grpx file");
  if (const std::string& size = given["--size"]; !size.empty()) {
    const std::size_t cross = size.find_first_of("xX");
    options.height = static_cast<int>(number("--size", size.substr(0, cross), 1, 1e6));
    options.width = static_cast<int>(number("--size", size.substr(cross + 1), 1, 1e6));
  }
  if (given["--memory"] != "pinned" && given["--memory"] != "ordinary") refuse("--memory is pinned or ordinary");
  options.pinned = given["--memory"] == "pinned";
  options.format = given["--format"];
  options.frames = static_cast<int>(number("--frames", given["--frames"], 1, 1e8));
  options.rate = number("--rate", given["--rate"], 0, 1e6);
  options.device = static_cast<int>(number("--device", given["--device"], 0, 1024));
  return options;
}

// Mid-grey with grain, in 8 bits of each sample, which suits every format. It gives NMS as little to do as a good part.
void paint(unsigned char* pixels, std::size_t bytes, bool deep) {
  for (std::size_t at = 0; at < bytes; ++at) pixels[at] = deep && at % 2 ? 1 : 112 + (at * 2654435761u >> 13) % 32;
}

std::vector<double> latencies_ms(grpedge::Detector& detector, const grpedge::Frame& frame, const Options& options) {
  std::vector<double> times(options.frames);
  const Clock::time_point start = Clock::now();
  for (int index = 0; index < options.frames; ++index) {
    if (options.rate > 0) std::this_thread::sleep_until(start + Seconds((index + 1) / options.rate));
    const Clock::time_point before = Clock::now();
    detector.detect(frame);
    times[index] = 1e3 * Seconds(Clock::now() - before).count();
  }
  std::sort(times.begin(), times.end());
  return times;
}

// Keeps two full batches under way.
double frames_per_second(grpedge::Detector& detector, const grpedge::Frame& frame, int frames) {
  const int batch = detector.max_batch(), batches = std::max(2, frames / batch);
  const std::vector<grpedge::Frame> many(batch, frame);
  detector.reserve(static_cast<std::size_t>(batch) * frame.height * frame.width *
                   grpedge::bytes_per_pixel(frame.format));
  const Clock::time_point start = Clock::now();
  detector.submit(many.data(), batch);
  for (int index = 1; index <= batches; ++index) {
    if (index < batches) detector.submit(many.data(), batch);
    for (int picture = 0; picture < batch; ++picture) detector.collect();
  }
  return batches * batch / Seconds(Clock::now() - start).count();
}

void run(const Options& options) {
  const grpedge::PixelFormat format = grpedge::parse_pixel_format(options.format);
  grpedge::Detector detector(options.model, options.device);
  const int height = options.height ? options.height : detector.canvas_height();
  const int width = options.width ? options.width : detector.canvas_width();
  const std::size_t bytes = static_cast<std::size_t>(height) * width * grpedge::bytes_per_pixel(format);
  const auto pixels = options.pinned ? grpedge::allocate_pinned(bytes, options.device)
                                     : std::shared_ptr<void>(new char[bytes], std::default_delete<char[]>());
  paint(static_cast<unsigned char*>(pixels.get()), bytes, grpedge::bytes_per_pixel(format) == 2);
  const grpedge::Frame frame{pixels.get(), width, height, format};

  detector.reserve(bytes);
  for (int warm = 0; warm < options.frames / 10; ++warm) detector.detect(frame);
  const std::vector<double> times = latencies_ms(detector, frame, options);
  std::printf(R"({"gpu": "%s", "height": %d, "width": %d, "format": "%s", "pinned": %s, "frames": %d, "rate_hz": %g, )"
              R"("p50_ms": %.4f, "p99_ms": %.4f, "max_ms": %.4f, "batch": %d, "frames_per_s": %.1f})"
              "\n",
              detector.device_name().c_str(), height, width, options.format.c_str(), options.pinned ? "true" : "false",
              options.frames, options.rate, times[times.size() / 2], times[times.size() * 99 / 100], times.back(),
              detector.max_batch(), frames_per_second(detector, frame, options.frames));
}

}  // namespace

int main(int count, char** words) {
  if (count == 2 && std::strcmp(words[1], "--help") == 0) return std::fputs(kUsage, stdout) < 0;
  try {
    run(parse(count, words));
    return 0;
  } catch (const std::exception& failure) {
    const auto* error = dynamic_cast<const grpedge::Error*>(&failure);
    const bool usage = error && error->code() == grpedge::ErrorCode::InvalidArgument;
    std::fprintf(stderr, "grpedge-bench: %s\n%s", failure.what(), usage ? kUsage : "");
    return usage ? 2 : 1;
  }
}
