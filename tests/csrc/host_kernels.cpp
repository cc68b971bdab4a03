// The CUDA C++ kernels, unchanged, on host threads: one for each thread of a block, and one block after another.
#include <pthread.h>

#include <cmath>
#include <cstdlib>
#include <utility>
#include <vector>

namespace {

struct Index {
  unsigned x;
};
thread_local Index threadIdx;
Index blockIdx;
// Two take turns. With one, ThreadSanitizer takes a thread that wakes late to have waited for the others' next stretch
// as well, and misses the races in it.
pthread_barrier_t barriers[2];
thread_local int barriers_reached, barriers_passed;
const char* const skipped_barrier = std::getenv("SKIPPED_BARRIER");  // for showing that a race is seen

void __syncthreads() {
  if (skipped_barrier && barriers_reached++ == std::atoi(skipped_barrier)) return;
  pthread_barrier_wait(&barriers[barriers_passed++ % 2]);
}
int __ffs(unsigned bits) { return __builtin_ffs(bits); }
int atomicAdd(int* to, int value) { return __atomic_fetch_add(to, value, __ATOMIC_RELAXED); }
unsigned atomicAnd(unsigned* to, unsigned value) { return __atomic_fetch_and(to, value, __ATOMIC_RELAXED); }
unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

}  // namespace

#define __device__
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static
#include "kernels/describe.cu"
#include "kernels/nms.cu"

namespace {

using Value = unsigned long long;

template <typename... Parameters, std::size_t... kIndex>
void invoke(void (*kernel)(Parameters...), const Value* values, std::index_sequence<kIndex...>) {
  kernel((Parameters)values[kIndex]...);
}

template <typename... Parameters>
void launch(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, const Value* values) {
  struct Thread {
    void (*kernel)(Parameters...);
    const Value* values;
    unsigned index;
    pthread_t handle;
  };
  const auto run = [](void* argument) -> void* {
    const Thread& thread = *static_cast<Thread*>(argument);
    threadIdx.x = thread.index;
    invoke(thread.kernel, thread.values, std::index_sequence_for<Parameters...>());
    return nullptr;
  };
  for (pthread_barrier_t& barrier : barriers) pthread_barrier_init(&barrier, nullptr, threads);
  std::vector<Thread> block(threads);
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (unsigned index = 0; index < threads; ++index) {
      block[index] = {kernel, values, index, {}};
      pthread_create(&block[index].handle, nullptr, run, &block[index]);
    }
    for (const Thread& thread : block) pthread_join(thread.handle, nullptr);
  }
  for (pthread_barrier_t& barrier : barriers) pthread_barrier_destroy(&barrier);
}

}  // namespace

extern "C" void launch_grpedge_nms(unsigned blocks, const Value* values) {
  launch(grpedge::grpedge_nms, blocks, GRPEDGE_NMS_THREADS, values);
}

extern "C" void launch_grpedge_describe(unsigned blocks, const Value* values) {
  launch(grpedge::grpedge_describe, blocks, grpedge::kDescribeThreads, values);
}

extern "C" void fit_letterbox(int source_height, int source_width, int height, int width, grpedge::Letterbox* box) {
  *box = grpedge::fit(source_height, source_width, height, width);
}
