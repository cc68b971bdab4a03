// The NMS kernel with all of its threads, for ThreadSanitizer. Usage: nms_threads BLOCKS ARGUMENT... < memory > memory
// An argument that starts with @ is an offset into the memory.
#include <cstdio>
#include <cstdlib>

extern "C" void launch_grpedge_nms(unsigned blocks, const unsigned long long* values);

int main(int count, char** words) {
  alignas(16) static char memory[4 << 20];
  const std::size_t bytes = std::fread(memory, 1, sizeof memory, stdin);
  unsigned long long values[16] = {};
  for (int index = 2; index < count; ++index) {
    const bool pointer = words[index][0] == '@';
    values[index - 2] =
        std::atoll(words[index] + pointer) + (pointer ? reinterpret_cast<unsigned long long>(memory) : 0);
  }
  launch_grpedge_nms(std::atoi(words[1]), values);
  return std::fwrite(memory, 1, bytes, stdout) != bytes;
}
