// A CUDA context, and an owner for each kind of handle made in it.
#pragma once

#include <memory>
#include <string>

#include "runtime/driver.hpp"

namespace grpedge::cuda {

struct DeviceMemory;
struct PinnedMemory;

// Frees a handle with its context current. Failures are ignored: at exit the driver may have shut down already.
struct Release {
  CUctx_st* context = nullptr;
  void operator()(CUevent_st* event) const noexcept;
  void operator()(CUgraph_st* graph) const noexcept;
  void operator()(CUgraphExec_st* graph) const noexcept;
  void operator()(CUmod_st* module) const noexcept;
  void operator()(CUstream_st* stream) const noexcept;
  void operator()(DeviceMemory* memory) const noexcept;
  void operator()(PinnedMemory* memory) const noexcept;
};

template <typename Handle>
using Owned = std::unique_ptr<Handle, Release>;

// With unified addressing, which every supported platform has, pinned memory has one address on host and device.
inline Address address_of(const void* memory) { return reinterpret_cast<Address>(memory); }

// Must outlive what it makes. Making anything needs a Scope.
class Context {
 public:
  // Makes the context current, and lets this thread allocate and wait while another thread captures a graph.
  class Scope {
   public:
    explicit Scope(const Context& context);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    int capture_mode_ = kCaptureRelaxed;
  };

  // The context that the CUDA runtime, torch and CuPy use on that GPU.
  static std::shared_ptr<const Context> primary(int ordinal);
  // The calling thread's, which stays its owner's.
  static std::shared_ptr<const Context> current();

  Context(int device, CUctx_st* borrowed);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  Owned<CUevent_st> make_event() const;
  Owned<CUstream_st> make_stream() const;
  Owned<CUmod_st> load_module(const void* cubin) const;
  Owned<DeviceMemory> allocate(std::size_t bytes) const;
  Owned<PinnedMemory> allocate_pinned(std::size_t bytes) const;

  template <typename Handle>
  Owned<Handle> own(Handle* handle) const {
    return Owned<Handle>(handle, Release{handle_});
  }

  CUctx_st* handle() const { return handle_; }
  int device() const { return device_; }
  int arch() const { return arch_; }  // 87 for sm_87
  const std::string& name() const { return name_; }

 private:
  int device_;
  CUctx_st* handle_;
  bool retained_;
  int arch_ = 0;
  std::string name_;
};

}  // namespace grpedge::cuda
