// A station in one page: raw frames in on standard input, one verdict a frame out.
// To use a camera SDK instead, give it `pixels` as its buffer and replace the fread.
#include <cstdio>
#include <grpedge/grpedge.hpp>
#include <string>

namespace {

void print_verdict(long number, const grpedge::Detections& found, const std::vector<std::string>& class_names) {
  std::printf("%ld\t%s", number, found.empty() ? "pass" : "fail");
  for (const grpedge::Detection& defect : found) {
    std::printf("\t%s %.4f %.2f %.2f %.2f %.2f", class_names[defect.class_id].c_str(), defect.score, defect.x1,
                defect.y1, defect.x2, defect.y2);
  }
  std::printf("\n");
}

int run(const std::string& model, int width, int height, const std::string& format_name, float conf) {
  const grpedge::PixelFormat format = grpedge::parse_pixel_format(format_name);
  grpedge::Detector detector(model);
  detector.set_thresholds({conf});
  const std::size_t bytes = static_cast<std::size_t>(width) * height * grpedge::bytes_per_pixel(format);
  const std::shared_ptr<void> pixels = grpedge::allocate_pinned(bytes);

  int status = 0;
  for (long number = 0; const std::size_t received = std::fread(pixels.get(), 1, bytes, stdin); ++number) {
    try {
      if (received < bytes) throw std::runtime_error("the frame is cut short");
      print_verdict(number, detector.detect({pixels.get(), width, height, format}), detector.class_names());
    } catch (const std::exception& error) {
      // A part that was not examined is never a good part.
      std::printf("%ld\terror\t%s\n", number, error.what());
      status = 1;
    }
    std::fflush(stdout);
  }
  return status;
}

}  // namespace

int main(int count, char** words) {
  int width = 0, height = 0;
  float conf = grpedge::Thresholds().conf;
  if (count < 5 || count > 6 || std::sscanf(words[2], "%6d", &width) != 1 ||
      std::sscanf(words[3], "%6d", &height) != 1 || width < 1 || height < 1 ||
      (count == 6 && std::sscanf(words[5], "%f", &conf) != 1)) {
    std::fprintf(stderr, "usage: station MODEL.grpx WIDTH HEIGHT FORMAT [CONF] < raw frames\n");
    return 2;
  }
  try {
    return run(words[1], width, height, words[4], conf);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "station: %s\n", error.what());
    return 1;
  }
}
