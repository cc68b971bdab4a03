// Candidates to detections: order by (score, anchor), cap, suppress within each class, cap again, and map to the
// picture's pixels. It equals `finish` of grpedge/detections.py. One block does one picture.
#include "records.h"

#ifndef GRPEDGE_NMS_THREADS
#define GRPEDGE_NMS_THREADS 512
#endif

namespace grpedge {
namespace {

using Key = unsigned long long;

constexpr int kThreads = GRPEDGE_NMS_THREADS;
constexpr int kPerThread = kMaxCandidates / kThreads;

struct Shared {
  Key entries[kMaxCandidates];  // a score's bits above the index of its candidate; 0 is padding
  unsigned alive[kMaxCandidates / 32];
  int histogram[256];
  int digit, skip, size;
};

// The bits of a positive float order as it does, so a larger key is a better candidate. No two are equal.
__device__ Key key_of(const Candidate& candidate) {
  return static_cast<Key>(__float_as_uint(candidate.score)) << 32 | ~static_cast<unsigned>(candidate.anchor_id);
}

// The key that has exactly `skip` larger ones, found a byte at a time.
__device__ Key select_key(Shared& shared, const Candidate* candidates, int count, int skip) {
  Key prefix = 0;
  for (int shift = 56; shift >= 0; shift -= 8) {
    for (int bin = threadIdx.x; bin < 256; bin += kThreads) shared.histogram[bin] = 0;
    __syncthreads();
    for (int index = threadIdx.x; index < count; index += kThreads) {
      const Key top = key_of(candidates[index]) >> shift;
      if (top >> 8 == prefix) atomicAdd(&shared.histogram[top & 255], 1);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      int digit = 255;
      while (digit > 0 && skip >= shared.histogram[digit]) skip -= shared.histogram[digit--];
      shared.digit = digit;
      shared.skip = skip;
    }
    __syncthreads();
    prefix = prefix << 8 | shared.digit;
    skip = shared.skip;
  }
  return prefix;
}

// Fills the entries with the candidates whose key is at least `floor`, in any order. Returns how many.
__device__ int gather(Shared& shared, const Candidate* candidates, int count, Key floor) {
  if (threadIdx.x == 0) shared.size = 0;
  __syncthreads();
  for (int index = threadIdx.x; index < count; index += kThreads) {
    const Key key = key_of(candidates[index]);
    if (key < floor) continue;
    const int place = atomicAdd(&shared.size, 1);
    if (place < kMaxCandidates) shared.entries[place] = key >> 32 << 32 | static_cast<unsigned>(index);
  }
  __syncthreads();
  return shared.size < kMaxCandidates ? shared.size : kMaxCandidates;
}

__device__ const Candidate& candidate_of(const Candidate* candidates, Key entry) {
  return candidates[static_cast<unsigned>(entry)];
}

__device__ bool precedes(const Candidate* candidates, Key first, Key second) {
  if (first >> 32 != second >> 32) return first > second;
  return candidate_of(candidates, first).anchor_id < candidate_of(candidates, second).anchor_id;
}

// A bitonic sort, best first, over the next power of two: a frame with few candidates takes few steps.
__device__ void sort(Shared& shared, const Candidate* candidates, int size) {
  int padded = 1;
  while (padded < size) padded *= 2;
  for (int index = size + threadIdx.x; index < padded; index += kThreads) shared.entries[index] = 0;
  __syncthreads();
  for (int run = 2; run <= padded; run *= 2) {
    for (int gap = run / 2; gap > 0; gap /= 2) {
      for (int pair = threadIdx.x; pair < padded / 2; pair += kThreads) {
        const int low = 2 * pair - (pair & (gap - 1)), high = low + gap;
        const Key first = shared.entries[low], second = shared.entries[high];
        if (precedes(candidates, second, first) == ((low & run) == 0)) {
          shared.entries[low] = second;
          shared.entries[high] = first;
        }
      }
      __syncthreads();
    }
  }
}

template <typename Real>
__device__ Real iou_of(const float* first, const float* second) {
  const Real width = Real(fminf(first[2], second[2])) - Real(fmaxf(first[0], second[0]));
  const Real height = Real(fminf(first[3], second[3])) - Real(fmaxf(first[1], second[1]));
  const Real areas = (Real(first[2]) - first[0]) * (Real(first[3]) - first[1]) +
                     (Real(second[2]) - second[0]) * (Real(second[3]) - second[1]);
  if (areas <= Real(2.220446049250313e-16)) return 1;  // OpenCV takes two empty boxes for equal
  return width > 0 && height > 0 ? width * height / (areas - width * height) : 0;
}

// Doubles are slow on a Jetson, so they only settle the close calls, rounded as OpenCV rounds them on the host.
__device__ bool overlaps(const float* first, const float* second, float threshold) {
  const float iou = iou_of<float>(first, second);
  if (iou == 0 || fabsf(iou - threshold) > 1e-4f) return iou > threshold;
  return 1.0f - static_cast<float>(1.0 - iou_of<double>(first, second)) > threshold;
}

__device__ int next_alive(const Shared& shared, int from, int size) {
  for (int word = from / 32; word * 32 < size; ++word) {
    const unsigned bits = shared.alive[word] & (word == from / 32 ? ~0u << from % 32 : ~0u);
    if (bits) return word * 32 + __ffs(bits) - 1;
  }
  return size;
}

// Greedy suppression. Moves the survivors to the front of the entries and returns how many there are, counting no
// further than one past `limit`. Its time grows with the survivors, not with the pairs of candidates.
__device__ int suppress(Shared& shared, const Candidate* candidates, int size, float iou, int limit) {
  float boxes[kPerThread][4];
  int classes[kPerThread];
#pragma unroll
  for (int own = 0; own < kPerThread; ++own) {
    const int rank = own * kThreads + threadIdx.x;
    const Candidate candidate =
        rank < size ? candidate_of(candidates, shared.entries[rank]) : Candidate{{}, 0, -1, 0, 0};
    classes[own] = candidate.class_id;
    for (int side = 0; side < 4; ++side) boxes[own][side] = candidate.box_xyxy[side];
  }
  for (int word = threadIdx.x; word < kMaxCandidates / 32; word += kThreads) shared.alive[word] = ~0u;
  __syncthreads();

  int kept = 0;
  for (int best = 0; best < size; best = next_alive(shared, best + 1, size)) {
    if (kept == limit) return kept + 1;
    const Key entry = shared.entries[best];
    const Candidate winner = candidate_of(candidates, entry);
    __syncthreads();
    if (threadIdx.x == 0) shared.entries[kept] = entry;
    ++kept;
#pragma unroll
    for (int own = 0; own < kPerThread; ++own) {
      const int rank = own * kThreads + threadIdx.x;
      if (rank > best && classes[own] == winner.class_id && overlaps(boxes[own], winner.box_xyxy, iou)) {
        classes[own] = -1;
        atomicAnd(&shared.alive[rank / 32], ~(1u << rank % 32));
      }
    }
    __syncthreads();
  }
  return kept;
}

__device__ float to_source(float coordinate, int offset, int side, int source_side) {
  const float scale = static_cast<float>(side) / static_cast<float>(source_side);
  return fminf(fmaxf((coordinate - offset) / scale, 0.0f), static_cast<float>(source_side));
}

}  // namespace

// `candidates` is [batch, anchors]; `boxes`, `scores` and `class_ids` have `rows` rows a picture, and with `clear`
// those past the last detection are zeroed.
extern "C" __global__ void __launch_bounds__(kThreads)
    grpedge_nms(const FrameRecord* frames, const Selection* selections, const Count* counts,
                const Candidate* candidates, float* boxes, float* scores, int* class_ids, int* found, int* statuses,
                int anchors, int rows, int clear) {
  __shared__ Shared shared;
  const int picture = blockIdx.x;
  const Selection selection = selections[picture];
  const Count decoded = counts[picture];
  candidates += static_cast<long long>(picture) * anchors;
  int status = selection.status | decoded.status;
  const int count = status ? 0 : decoded.candidates < anchors ? decoded.candidates : anchors;

  Key floor = static_cast<Key>(__float_as_uint(fabsf(selection.conf)) + 1) << 32;
  if (count > kMaxCandidates) {
    const Key best_dropped = select_key(shared, candidates, count, kMaxCandidates);
    if (best_dropped >= floor) {
      floor = best_dropped + 1;
      status |= kCapped;
    }
  }
  const int size = gather(shared, candidates, count, floor);
  sort(shared, candidates, size);
  const int limit = selection.max_detections < rows ? selection.max_detections : rows;
  int kept = selection.iou < 1 ? suppress(shared, candidates, size, selection.iou, limit) : size;
  if (kept > limit) {
    kept = limit;
    status |= kCapped;
  }

  const Letterbox box = frames[picture].box;
  for (int row = threadIdx.x; row < (clear ? rows : kept); row += kThreads) {
    const long long at = static_cast<long long>(picture) * rows + row;
    const Candidate candidate = row < kept ? candidate_of(candidates, shared.entries[row]) : Candidate{};
    for (int corner = 0; corner < 4; corner += 2) {
      const float x = to_source(candidate.box_xyxy[corner], box.left, box.width, box.source_width);
      const float y = to_source(candidate.box_xyxy[corner + 1], box.top, box.height, box.source_height);
      boxes[4 * at + corner] = row < kept ? x + selection.left : 0;
      boxes[4 * at + corner + 1] = row < kept ? y + selection.top : 0;
    }
    scores[at] = candidate.score;
    class_ids[at] = candidate.class_id;
  }
  if (threadIdx.x == 0) {
    found[picture] = kept;
    statuses[picture] = status;
  }
}

}  // namespace grpedge
