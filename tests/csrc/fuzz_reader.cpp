// Mutates a Program file and reads it, under ASan and UBSan. Usage: fuzz_reader SEED.grpx ROUNDS
// The checksum is mended after each mutation, so that the mutations reach the fields behind it.
#include <cstring>
#include <random>

#include "checks.hpp"
#include "kernels/records.h"
#include "runtime/program.hpp"

namespace {

constexpr std::size_t kHeaderBytes = 24;

// What the executor, the session and the self-test take for granted.
void check_promises(const grpedge::Program& program) {
  const std::size_t bases = grpedge::kFirstPort + program.inputs.size() + program.outputs.size();
  for (const grpedge::Launch& launch : program.launches) {
    const grpedge::Kernel& kernel = program.kernels.at(launch.kernel);
    CHECK(launch.items_per_block > 0 && launch.pointers.size() < std::size_t(kernel.parameters));
    CHECK(kernel.parameters <= grpedge::kMaxParameters &&
          kernel.cubin.end() <= program.bytes.data() + program.bytes.size());
    for (const grpedge::Pointer& pointer : launch.pointers) CHECK(std::size_t(pointer.base) < bases);
  }
  if (!program.whole()) return;
  const grpedge::Layout& layout = program.layout;
  const grpedge::SelfTest& test = program.self_test;
  CHECK(layout.frames + program.batch * sizeof(grpedge::FrameRecord) <= layout.control_bytes);
  CHECK(layout.control_bytes <= layout.scratch_bytes && layout.candidates < layout.scratch_bytes);
  CHECK(program.kernels.at(program.nms_kernel).parameters == grpedge::kNmsParameters);
  CHECK(test.pixels.size() == std::size_t(test.height) * test.width * test.channels && !test.candidates.empty());
  for (std::size_t index = 0; index < test.logits.size(); ++index) {
    CHECK(test.anchor_ids.at(index / program.logits_per_anchor()) < std::uint32_t(program.anchors));
  }
}

void mutate(std::string& bytes, std::mt19937_64& random) {
  static constexpr std::uint64_t kEdges[] = {0,          1,          2,          127,   129,   0x7fffffff,
                                             0x80000000, 0xffffffff, 1ull << 63, ~0ull, ~15ull};
  const std::size_t at = kHeaderBytes + random() % (bytes.size() - kHeaderBytes), left = bytes.size() - at;
  const std::uint64_t edge = kEdges[random() % std::size(kEdges)];
  switch (random() % 8) {
    case 0:
      return void(bytes.erase(at + 1, random() % 16));
    case 1:
      return void(bytes.insert(at, random() % 16, static_cast<char>(random())));
    case 2:
    case 3:
    case 4:
      return void(std::memcpy(&bytes[at], &edge, std::min<std::size_t>(left, random() % 2 ? 4 : 8)));
    default:
      bytes[at] ^= 1 << random() % 8;
  }
}

bool accepts(const std::string& bytes) {
  try {
    check_promises(*grpedge::parse_program(bytes, "seed"));
    return true;
  } catch (const grpedge::Error& error) {
    CHECK(error.code() == grpedge::ErrorCode::BadFile);
    return false;
  }
}

}  // namespace

int main(int, char** words) {
  const std::string seed = read_file(words[1]);
  CHECK(accepts(seed));
  for (std::size_t at = 0; at < seed.size(); ++at) {
    std::string flipped = seed;
    flipped[at] ^= 1 << at % 8;
    CHECK(!accepts(flipped) && !accepts(seed.substr(0, at)));
  }
  std::mt19937_64 random(0);
  int accepted = 0;
  for (int round = std::atoi(words[2]); round > 0; --round) {
    std::string bytes = seed;
    for (int count = 1 + random() % 3; count > 0; --count) mutate(bytes, random);
    const std::uint64_t length = bytes.size() - kHeaderBytes;
    const std::uint32_t checksum = grpedge::crc32(std::string_view(bytes).substr(kHeaderBytes));
    std::memcpy(&bytes[12], &checksum, 4);
    std::memcpy(&bytes[16], &length, 8);
    accepted += accepts(bytes);
  }
  std::printf("%d\n", accepted);
}
