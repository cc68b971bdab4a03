// The public C++ and C interfaces on the stand-in driver. Usage: runtime_checks PROGRAM.grpx CHECK (batch of two).
#include <cmath>
#include <cstring>
#include <functional>
#include <map>
#include <thread>

#include "checks.hpp"
#include "grpedge/grpedge.hpp"

using namespace grpedge;

namespace {

constexpr int kWidth = 75, kHeight = 50;
const char* program_path;
thread_local long heap_allocations;

// BGR blotches, with the channels of each pixel in `order` and `gap` spare bytes after each row.
std::string picture(int seed, const std::vector<int>& order = {0, 1, 2}, int gap = 0) {
  std::string bytes;
  for (int y = 0; y < kHeight; ++y) {
    for (int x = 0; x < kWidth; ++x) {
      for (const int channel : order)
        bytes += static_cast<char>((x / 5 * 7 + y / 4 * 131 + channel * 17 + seed) * 2654435761u >> 15);
    }
    bytes.append(gap, 'x');
  }
  return bytes;
}

Frame frame_at(const void* data, PixelFormat format = PixelFormat::BGR8, std::ptrdiff_t pitch = 0) {
  return {data, kWidth, kHeight, format, pitch};
}

bool same(const Detections& found, const Detections& expected) {
  CHECK(!expected.empty());
  return found.size() == expected.size() &&
         !std::memcmp(found.items.data(), expected.items.data(), found.size() * sizeof(Detection));
}

void expect_pair(Detector& detector, Frame first, Frame second, const Detections& expected) {
  const Frame frames[] = {first, second};
  detector.submit(frames, 2);
  CHECK(same(detector.collect(), expected));
  CHECK(same(detector.collect(), expected));
}

void expect_error(ErrorCode code, const char* words, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    if (error.code() == code && std::strstr(error.what(), words)) return;
    std::fprintf(stderr, "expected '%s', got '%s'\n", words, error.what());
  }
  CHECK(!words);
}

void formats_and_memory() {
  Detector detector(program_path);
  const std::string bgr = picture(1), rgb = picture(1, {2, 1, 0}), bgra = picture(1, {0, 1, 2, 9}, 7);
  const Detections expected = detector.detect(frame_at(bgr.data()));
  CHECK(!same(detector.detect(frame_at(rgb.data())), expected));
  expect_pair(detector, frame_at(rgb.data(), PixelFormat::RGB8),
              frame_at(bgra.data(), PixelFormat::BGRA8, 4 * kWidth + 7), expected);

  std::string bottom_up;
  for (int y = kHeight - 1; y >= 0; --y) bottom_up += bgr.substr(3 * kWidth * y, 3 * kWidth);
  const auto pinned = allocate_pinned(bottom_up.size());
  bottom_up.copy(static_cast<char*>(pinned.get()), bottom_up.size());
  const auto flipped = [](const void* start) {
    return frame_at(static_cast<const char*>(start) + 3 * kWidth * (kHeight - 1), PixelFormat::BGR8, -3 * kWidth);
  };
  expect_pair(detector, flipped(bottom_up.data()), flipped(pinned.get()), expected);

  // These arrive on the default stream, and nobody has waited for them.
  enter_primary_context();
  const char* odd = static_cast<char*>(to_device("x" + bgra, nullptr)) + 1;
  const Frame on_device = flipped(to_device(bottom_up, nullptr));
  const long copies = standin_calls("cuMemcpyHtoDAsync_v2");
  expect_pair(detector, frame_at(odd, PixelFormat::BGRA8, 4 * kWidth + 7), on_device, expected);
  CHECK(standin_calls("cuMemcpyHtoDAsync_v2") == copies);
}

void depths() {
  Detector detector(program_path);
  detector.set_thresholds({0.01f, 0.45f, 1});
  const std::string grey = picture(2, {0});
  const Detection expected = detector.detect(frame_at(grey.data(), PixelFormat::Mono8)).items.at(0);
  std::vector<std::uint16_t> words(grey.size());
  for (const int bits : {10, 12, 16}) {
    for (std::size_t at = 0; at < grey.size(); ++at)
      words[at] = static_cast<unsigned char>(grey[at]) * ((1 << bits) - 1) / 255;
    const Detections& found =
        detector.detect(frame_at(words.data(), parse_pixel_format("mono" + std::to_string(bits))));
    CHECK(found.size() == 1 && found.capped);
    CHECK(std::fabs(found.items[0].score - expected.score) < 0.02 && std::fabs(found.items[0].x1 - expected.x1) < 1);
  }
  const Frame frames[] = {frame_at(words.data(), PixelFormat::Mono12), frame_at(words.data(), PixelFormat::Mono16)};
  detector.submit(frames, 2);
  expect_error(ErrorCode::NotExamined, "bit depth", [&] { detector.collect(); });
  CHECK(detector.collect().size() == 1);
}

void pipeline() {
  Detector detector(program_path);
  std::string pixels[] = {picture(3), picture(4)};
  const Detections expected[] = {detector.detect(frame_at(pixels[0].data())),
                                 detector.detect(frame_at(pixels[1].data()))};
  CHECK(!same(expected[0], expected[1]));

  detector.reserve(pixels[0].size());
  std::string reused = pixels[0];
  const Frame frame = frame_at(reused.data());
  const auto driver_work = [] {
    long calls = 0;
    for (const char* name :
         {"cuMemAlloc_v2", "cuMemHostAlloc", "cuLaunchKernelEx", "cuStreamCreate", "cuEventCreate"}) {
      calls += standin_calls(name);
    }
    return calls;
  };
  const long work = driver_work(), graphs = standin_calls("cuGraphLaunch"), allocations = heap_allocations;
  detector.submit(&frame);
  for (int index = 1; index <= 3; ++index) {
    pixels[index % 2].copy(reused.data(), reused.size());
    if (index < 3) detector.submit(&frame);
    CHECK(same(detector.collect(), expected[1 - index % 2]));
  }
  CHECK(heap_allocations == allocations && driver_work() == work && standin_calls("cuGraphLaunch") == graphs + 3);

  // Each frame is still on its way on its caller's stream, and the two batches share one scratch memory.
  enter_primary_context();
  const long waits = standin_calls("cuStreamWaitEvent");
  for (const std::string& bytes : pixels) {
    const CUstream stream = make_stream();
    const Frame on_device = frame_at(to_device(bytes, stream));
    detector.submit(&on_device, 1, stream);
  }
  CHECK(standin_calls("cuStreamWaitEvent") == waits + 1);
  expect_error(ErrorCode::InvalidArgument, "two batches", [&] { detector.submit(&frame); });
  expect_error(ErrorCode::InvalidArgument, "collect the submitted", [&] { detector.detect(frame); });
  for (const Detections& each : expected) CHECK(same(detector.collect(), each));
  expect_error(ErrorCode::InvalidArgument, "nothing to collect", [&] { detector.collect(); });

  // More than one chunk of staging, and a larger frame than any before.
  const std::string large = [&] {
    std::string bytes;
    for (int y = 0; y < 8 * kHeight; ++y) {
      for (int x = 0; x < 8 * kWidth; ++x) bytes += pixels[0].substr(3 * (y / 8 * kWidth + x / 8), 3);
    }
    return bytes;
  }();
  const Detection best = detector.detect({large.data(), 8 * kWidth, 8 * kHeight, PixelFormat::BGR8}).items.at(0);
  CHECK(std::fabs(best.score - expected[0].items[0].score) < 0.02 &&
        std::fabs(best.y2 / 8 - expected[0].items[0].y2) < 1);
}

// Another thread of the application is capturing a graph in the default, global mode all the while.
void clones() {
  const std::string pixels = picture(5);
  auto original = std::make_unique<Detector>(program_path);
  original->set_thresholds({0.1f, 0.3f, 7});
  const Detections expected = original->detect(frame_at(pixels.data()));
  const Detector source = original->clone();
  original.reset();

  enter_primary_context();
  const CUstream capturing = make_stream();
  CUDA(cuStreamBeginCapture(capturing, CU_STREAM_CAPTURE_MODE_GLOBAL));
  const long modules = standin_calls("cuModuleLoadData");
  const auto work = [&] {
    Detector clone = source.clone();
    CHECK(same(clone.detect(frame_at(pixels.data())), expected));
    expect_error(ErrorCode::InvalidArgument, "being captured",
                 [&] { clone.detect(frame_at(pixels.data()), capturing); });
    CUcontext left = nullptr;
    CUDA(cuCtxGetCurrent(&left));
    CHECK(!left);
  };
  std::thread first(work), second(work);
  first.join();
  second.join();
  CUgraph graph = nullptr;
  CUDA(cuStreamEndCapture(capturing, &graph));
  CHECK(standin_calls("cuModuleLoadData") == modules);
}

void refusals() {
  Detector detector(program_path);
  const std::string pixels = picture(6);
  const char* data = pixels.data();
  const auto refused = [&](const char* words, Frame frame) {
    expect_error(ErrorCode::InvalidArgument, words, [&] { detector.detect(frame); });
  };
  refused("BayerRG8 is not supported", frame_at(data, static_cast<PixelFormat>(0x01080009)));
  refused("0x00000007 is not supported", frame_at(data, static_cast<PixelFormat>(7)));
  refused("null address", frame_at(nullptr));
  refused("pitch of 75 bytes", frame_at(data, PixelFormat::BGR8, kWidth));
  refused("pitch above the limit", frame_at(data, PixelFormat::BGR8, INT64_MIN));
  refused("0 high", {data, 5, 0});
  refused("-5 wide", {data, -5, 5});
  refused("2^32 pixels", {data, 70000, 70000});
  refused("mean", {data, 5, 5, PixelFormat::Mono8, 0, NAN});
  expect_error(ErrorCode::InvalidArgument, "Mono12p is not supported", [] { parse_pixel_format("Mono12p"); });
  expect_error(ErrorCode::InvalidArgument, "from 0 to 1", [&] { detector.set_thresholds({NAN}); });
  expect_error(ErrorCode::InvalidArgument, "max_detections", [&] { detector.set_thresholds({0.5f, 0.5f, 4097}); });
  const Frame three[] = {frame_at(data), frame_at(data), frame_at(data)};
  expect_error(ErrorCode::InvalidArgument, "from 1 to 2", [&] { detector.submit(three, 3); });
  expect_error(ErrorCode::OutOfMemory, "out of memory", [&] { detector.reserve(SIZE_MAX); });

  enter_primary_context();
  const char* device = static_cast<char*>(to_device(pixels, nullptr));
  refused("outside its device allocation", frame_at(device + 1));
  refused("odd address", frame_at(device + 1, PixelFormat::Mono16));
  enter_primary_context(1);
  refused("is on GPU 1", frame_at(to_device(pixels, nullptr)));
  CUcontext other = nullptr;
  CUDA(cuCtxCreate(&other, nullptr, 0, 0));
  refused("another CUDA context", frame_at(to_device(pixels, nullptr)));
  CHECK(!detector.detect(frame_at(device)).empty());
}

void c_interface() {
  grpedge_detector *detector = nullptr, *clone = nullptr;
  CHECK(grpedge_open("absent.grpx", 0, &detector) == GRPEDGE_BAD_FILE &&
        std::strstr(grpedge_last_error(), "absent.grpx"));
  CHECK(grpedge_open(program_path, 2, &detector) == GRPEDGE_NO_DEVICE && !detector);
  CHECK(grpedge_open(program_path, 0, &detector) == GRPEDGE_OK && grpedge_clone(detector, &clone) == GRPEDGE_OK);
  CHECK(std::string(grpedge_class_name(clone, 1)) == "划痕" && !grpedge_class_name(clone, 2) &&
        !grpedge_class_name(clone, -1));
  const std::string pixels = picture(7);
  grpedge_detection all[300], two[2];
  int32_t count = 0, capped = 0;
  CHECK(grpedge_detect(detector, pixels.data(), kWidth, kHeight, GRPEDGE_BGR8, 0, all, 300, &count, &capped) ==
        GRPEDGE_OK);
  CHECK(count > 2 && !capped);
  CHECK(grpedge_submit(clone, pixels.data(), kWidth, kHeight, GRPEDGE_BGR8, 0, nullptr) == GRPEDGE_OK);
  CHECK(grpedge_collect(clone, two, 2, &count, &capped) == GRPEDGE_OK && count == 2 && capped);
  CHECK(!std::memcmp(all, two, sizeof two));
  CHECK(grpedge_detect(detector, nullptr, kWidth, kHeight, GRPEDGE_BGR8, 0, all, 300, &count, nullptr) != GRPEDGE_OK &&
        count == -1);
  CHECK(grpedge_set_thresholds(nullptr, 0.5f, 0.5f, 1) == GRPEDGE_INVALID_ARGUMENT);
  for (grpedge_detector* each : {detector, clone, static_cast<grpedge_detector*>(nullptr)}) grpedge_close(each);
  CHECK(standin_live() == 0);
}

// Runs `work` once for each driver call that it makes, with that call failing. It must throw or be right, leak nothing
// unless the call was one that frees, and leave `afterwards` working.
void fail_each_call(const std::function<void()>& work, const std::function<void()>& afterwards) {
  std::map<std::string, int> seen;
  for (long index = 0;; ++index) {
    const long live = standin_live();
    // On its own thread, because a failure to pop the context leaves it current.
    std::thread([&] {
      standin_fail(index, index % 2 ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_UNKNOWN);
      try {
        work();
      } catch (const Error& error) {
        CHECK(error.code() == (index % 2 ? ErrorCode::OutOfMemory : ErrorCode::Driver));
        CHECK(std::strstr(error.what(), "failed"));
      }
    }).join();
    const std::string failed = standin_failed_call();
    standin_fail(-1, 0);
    if (failed.empty()) break;
    bool frees = false;
    for (const char* word : {"Destroy", "Free", "Unload", "Release", "Push"}) frees |= failed.find(word) != failed.npos;
    CHECK(frees || standin_live() == live);
    if (++seen[failed] <= 2) afterwards();
  }
  for (const auto& [name, count] : seen) std::printf("%s %d\n", name.c_str(), count);
}

void failures_at_load() {
  const Detector keeps_the_driver_open(program_path);
  fail_each_call([] { Detector detector(program_path); }, [] {});
}

void failures_at_run() {
  Detector detector(program_path);
  const std::string first = picture(8), second = picture(9);
  const Frame frames[] = {frame_at(first.data()), frame_at(second.data())};
  const Detections expected[] = {detector.detect(frames[0]), detector.detect(frames[1])};
  detector.reserve(first.size());
  const auto overlapped = [&] {
    detector.submit(&frames[0]);
    std::exception_ptr thrown;
    int submitted = 1;
    for (int step = 0; step <= submitted; ++step) {
      try {
        if (step == 0) detector.submit(&frames[1]), ++submitted;
        if (step > 0) CHECK(same(detector.collect(), expected[step - 1]));
      } catch (const Error&) {
        thrown = std::current_exception();
      }
    }
    if (thrown) std::rethrow_exception(thrown);
  };
  fail_each_call(overlapped, [&] { CHECK(same(detector.detect(frames[1]), expected[1])); });
}

}  // namespace

void* operator new(std::size_t bytes) {
  heap_allocations += !standin_inside();
  return std::malloc(bytes);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }

int main(int, char** words) {
  program_path = words[1];
#define NAMED(check) \
  { #check, check }
  const std::map<std::string, void (*)()> checks{
      NAMED(formats_and_memory), NAMED(depths),      NAMED(pipeline),         NAMED(clones),
      NAMED(refusals),           NAMED(c_interface), NAMED(failures_at_load), NAMED(failures_at_run)};
  checks.at(words[2])();
}
