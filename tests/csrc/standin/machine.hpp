// The stand-in GPU: its memory, its streams, and the line to the process that runs its kernels (server.py).
#pragma once

#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace standin {

struct Refusal {
  CUresult result;
  std::string why;
};

inline void require(bool holds, CUresult result, const char* why) {
  if (!holds) throw Refusal{result, why};
}

inline long long setting(const char* name, long long usual) {
  const char* text = std::getenv(name);
  return text ? std::atoll(text) : usual;
}

struct Allocation {
  CUdeviceptr start;
  std::size_t bytes;
  CUcontext context;
  bool pinned;
};

// One file, mapped here and in the server at the same address. The host faults on device memory, as on a real GPU, and
// a kernel faults past an allocation's end. New memory holds garbage.
class Memory {
 public:
  static constexpr std::size_t kBytes = 1ull << 31, kPage = 4096;

  Memory() : file(memfd_create("standin", 0)) {
    if (ftruncate(file, kBytes)) std::abort();
    base = reinterpret_cast<CUdeviceptr>(
        mmap(reinterpret_cast<void*>(1ull << 45), kBytes, PROT_NONE, MAP_SHARED, file, 0));
    alias_ = static_cast<char*>(mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  }

  CUdeviceptr allocate(std::size_t bytes, CUcontext context, bool pinned) {
    require(bytes > 0, CUDA_ERROR_INVALID_VALUE, "an allocation of 0 bytes");
    const auto limit = static_cast<std::size_t>(setting("STANDIN_LARGEST_ALLOCATION", 1 << 30));
    require(bytes <= limit && used_ + bytes + 2 * kPage < kBytes, CUDA_ERROR_OUT_OF_MEMORY, "");
    const std::size_t pages = (bytes + kPage - 1) / kPage * kPage;
    const CUdeviceptr start = base + used_ + (pages - bytes) / 256 * 256;
    std::memset(alias_ + used_, 0xff, pages);
    if (pinned) mprotect(reinterpret_cast<void*>(base + used_), pages, PROT_READ | PROT_WRITE);
    used_ += pages + kPage;
    live[start] = {start, bytes, context, pinned};
    return start;
  }

  void free(CUdeviceptr start, bool pinned) {
    require(live.count(start) && live[start].pinned == pinned, CUDA_ERROR_INVALID_VALUE, "not such an allocation");
    const CUdeviceptr first = start / kPage * kPage;
    const std::size_t pages = (start + live[start].bytes - first + kPage - 1) / kPage * kPage;
    mprotect(reinterpret_cast<void*>(first), pages, PROT_NONE);
    fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, first - base, pages);
    live.erase(start);
    const CUdeviceptr top = live.empty() ? base : live.rbegin()->first + live.rbegin()->second.bytes;
    used_ = (top - base + kPage - 1) / kPage * kPage + kPage;
  }

  const Allocation* find(CUdeviceptr address) const {
    auto after = live.upper_bound(address);
    if (after == live.begin()) return nullptr;
    const Allocation& found = (--after)->second;
    return address < found.start + found.bytes ? &found : nullptr;
  }

  char* view(CUdeviceptr address, std::size_t bytes) const {
    const Allocation* found = find(address);
    require(found && address + bytes <= found->start + found->bytes, CUDA_ERROR_INVALID_VALUE,
            "a copy reaches outside its allocation");
    return alias_ + (address - base);
  }

  const int file;
  CUdeviceptr base;
  std::map<CUdeviceptr, Allocation> live;

 private:
  char* alias_;
  std::size_t used_ = kPage;
};

// A request is a line of words. The answer is a line of numbers, or "!" and a reason.
class Server {
 public:
  std::vector<long long> ask(const Memory& memory, const std::string& request, CUresult refusal) {
    if (!answers_) connect_to(memory);
    const std::string line = request + "\n";
    char answer[4096];
    const bool sent =
        send(fileno(answers_), line.data(), line.size(), MSG_NOSIGNAL) == static_cast<ssize_t>(line.size());
    require(sent && std::fgets(answer, sizeof answer, answers_), CUDA_ERROR_ILLEGAL_ADDRESS, "a kernel faulted");
    require(answer[0] != '!', refusal, answer + 1);
    std::vector<long long> numbers;
    for (char* at = answer; *at != '\n';) numbers.push_back(std::strtoll(at, &at, 10));
    return numbers;
  }

 private:
  void connect_to(const Memory& memory) {
    sockaddr_un address{AF_UNIX, {}};
    const char* path = std::getenv("STANDIN_SERVER");
    std::snprintf(address.sun_path, sizeof address.sun_path, "%s", path ? path : "");
    const int line = socket(AF_UNIX, SOCK_STREAM, 0);
    require(!connect(line, reinterpret_cast<sockaddr*>(&address), sizeof address), CUDA_ERROR_UNKNOWN, "no server");
    answers_ = fdopen(line, "r");
    ask(memory,
        "attach /proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(memory.file) + " " +
            std::to_string(memory.base) + " " + std::to_string(Memory::kBytes),
        CUDA_ERROR_UNKNOWN);
  }

  FILE* answers_ = nullptr;
};

using Work = std::function<void()>;

// Work runs only when something waits for it, and no more of it than that needs. So a missing wait shows.
struct Queue {
  void run_until(std::size_t count) {
    while (done < count) {
      const Work work = std::move(pending.front());
      pending.pop_front();
      ++done;
      work();
    }
  }
  std::size_t issued() const { return done + pending.size(); }

  std::deque<Work> pending;
  std::size_t done = 0;
};

}  // namespace standin
