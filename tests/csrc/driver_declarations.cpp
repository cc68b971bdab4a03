// Compiles only if the runtime's own declarations of the driver API are those of NVIDIA's cuda.h.
#include "runtime/driver.hpp"
// This order keeps cuda.h's renaming macros out of the runtime's header.
#include <cuda.h>

#include <string_view>
#include <type_traits>

namespace grpedge::cuda {

// Their type as the runtime spells it.
template <typename Theirs, typename = void>
struct Ours {
  using type = Theirs;
};
template <typename Theirs>
struct Ours<Theirs, std::enable_if_t<std::is_enum_v<Theirs> && sizeof(Theirs) == sizeof(int)>> {
  using type = int;
};
template <typename Theirs>
struct Ours<Theirs*> {
  using type = typename Ours<Theirs>::type*;
};
template <>
struct Ours<const CUlaunchConfig> {
  using type = const LaunchConfig;
};
template <typename... Parameters>
struct Ours<CUresult(Parameters...)> {
  using type = Result(typename Ours<Parameters>::type...);
};

#define TEXT(expanded) std::string_view(#expanded)
#define CHECK_FUNCTION(name, symbol, ...)                                   \
  static_assert(TEXT(name) == #symbol, #name " stands for another symbol"); \
  static_assert(std::is_same_v<Ours<decltype(::name)>::type, Result(__VA_ARGS__)>, #name);
GRPEDGE_DRIVER_FUNCTIONS(CHECK_FUNCTION)

#define CHECK_CONSTANT(name, their_name, value) static_assert(name == their_name, #their_name);
GRPEDGE_DRIVER_CONSTANTS(CHECK_CONSTANT)

static_assert(sizeof(LaunchAttribute) == sizeof(CUlaunchAttribute));
static_assert(offsetof(LaunchAttribute, value) == offsetof(CUlaunchAttribute, value));
static_assert(sizeof(LaunchConfig) == sizeof(CUlaunchConfig));
static_assert(offsetof(LaunchConfig, block) == offsetof(CUlaunchConfig, blockDimX));
static_assert(offsetof(LaunchConfig, shared_bytes) == offsetof(CUlaunchConfig, sharedMemBytes));
static_assert(offsetof(LaunchConfig, stream) == offsetof(CUlaunchConfig, hStream));
static_assert(offsetof(LaunchConfig, attributes) == offsetof(CUlaunchConfig, attrs));
static_assert(offsetof(LaunchConfig, attribute_count) == offsetof(CUlaunchConfig, numAttrs));

}  // namespace grpedge::cuda
