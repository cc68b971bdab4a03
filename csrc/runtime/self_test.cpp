// The check at load that this GPU and driver compute what the reference computed at export.
#include <algorithm>
#include <cmath>

#include "runtime/session.hpp"

namespace grpedge {
namespace {

constexpr float kIou = 0.45f, kIouSlack = 0.05f;
constexpr int kBoxes = 32;

// A score is a product of two sigmoids, and a size a sigmoid squared. So when each logit is within the tolerance, the
// logarithm of either is within twice that.
bool scores_agree(const SelfTest& test, float found, float expected) {
  return std::fabs(std::log(found / expected)) <= 2 * test.logit_tolerance;
}

bool agree(const SelfTest& test, const Detection& found, const Detection& expected) {
  const float size = std::max(expected.x2 - expected.x1, expected.y2 - expected.y1);
  const float error = std::max({std::fabs(found.x1 - expected.x1), std::fabs(found.y1 - expected.y1),
                                std::fabs(found.x2 - expected.x2), std::fabs(found.y2 - expected.y2)});
  return (expected.class_id < 0 || found.class_id == expected.class_id) &&
         scores_agree(test, found.score, expected.score) &&
         error <= test.box_tolerance_px + 2 * test.logit_tolerance * size;
}

// NMS saw the boxes before they were clipped, so nothing is known about one at the picture's edge.
bool should_suppress(const SelfTest& test, const Detection& a, const Detection& b) {
  const auto inner = [&](const Detection& box) {
    return box.x1 > 0 && box.y1 > 0 && box.x2 < test.width && box.y2 < test.height;
  };
  const auto area = [](const Detection& box) { return (box.x2 - box.x1) * (box.y2 - box.y1); };
  const float shared = std::max(0.0f, std::min(a.x2, b.x2) - std::max(a.x1, b.x1)) *
                       std::max(0.0f, std::min(a.y2, b.y2) - std::max(a.y1, b.y1));
  return a.class_id == b.class_id && inner(a) && inner(b) && shared > (kIou + kIouSlack) * (area(a) + area(b) - shared);
}

std::string fault_of_logits(const Program& program, const std::vector<float>& logits) {
  const SelfTest& test = program.self_test;
  const std::size_t width = program.logits_per_anchor();
  for (std::size_t index = 0; index < test.logits.size(); ++index) {
    const float found = logits[test.anchor_ids[index / width] * width + index % width], expected = test.logits[index];
    if (!(std::fabs(found - expected) <= test.logit_tolerance)) {
      return "a logit is " + std::to_string(found) + " where the reference has " + std::to_string(expected);
    }
  }
  return {};
}

std::string fault_of_boxes(const SelfTest& test, const Detections& found) {
  if (found.empty() || !scores_agree(test, found.items.front().score, test.candidates.front().score)) {
    return "the reference's best box was not found";
  }
  for (auto box = found.begin(); box != found.end(); ++box) {
    const auto matches = [&](const Detection& expected) { return agree(test, *box, expected); };
    const auto beats = [&](const Detection& earlier) { return should_suppress(test, earlier, *box); };
    if (std::none_of(test.candidates.begin(), test.candidates.end(), matches)) return "a box is not in the reference";
    if (std::any_of(found.begin(), box, beats)) return "a box should have been suppressed";
  }
  return {};
}

// A batch has other grids, and its second picture other addresses.
std::string fault_of_pair(Session& session, const FrameRecord& frame) {
  const SelfTest& test = session.executor()->program().self_test;
  const FrameRecord pair[] = {frame, frame};
  session.submit(pair, 2, {test.conf, kIou, kBoxes}, nullptr);
  const std::string first = fault_of_boxes(test, session.collect());
  const std::string second = fault_of_boxes(test, session.collect());
  return first.empty() ? second : first;
}

}  // namespace

void run_self_test(Session& session) {
  const Program& program = session.executor()->program();
  const SelfTest& test = program.self_test;
  const Frame frame{test.pixels.data(), test.width, test.height,
                    test.channels == 1 ? PixelFormat::Mono8 : PixelFormat::BGR8};
  std::vector<float> logits(program.anchors * program.logits_per_anchor());
  std::string fault;
  try {
    const Detections& found = session.run_with_logits(record_of(frame), {test.conf, kIou, kBoxes}, logits.data());
    fault = fault_of_logits(program, logits);
    if (fault.empty()) fault = fault_of_boxes(test, found);
    if (fault.empty() && program.batch > 1) fault = fault_of_pair(session, record_of(frame));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::NotExamined) throw;
    fault = error.what();
  }
  if (fault.empty()) return;
  throw Error(ErrorCode::SelfTestFailed,
              program.name + " failed its self-test on " + session.executor()->context().name() + " (" + fault +
                  "), so it will not be used: export it again on this GPU, or use `--format tensorrt --plugin none`");
}

}  // namespace grpedge
