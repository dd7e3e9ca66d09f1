#include "registry.h"

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "cpu.h"
#ifdef JAXMEM_CUDA
#include "cuda_platform.h"
#endif

namespace jaxmem {
namespace {

std::unique_ptr<Platform> MakePlatform(Backend backend, [[maybe_unused]] int ordinal) {
  if (backend == Backend::kCpu) return cpu::MakePlatform();
#ifdef JAXMEM_CUDA
  return cuda::MakePlatform(ordinal);
#else
  throw std::runtime_error("jaxmem was built without CUDA");
#endif
}

struct Registry {
  std::mutex mutex;
  std::map<std::pair<Backend, int>, std::unique_ptr<Device>> devices;
};

Registry& TheRegistry() {
  // Never destroyed: XLA may still be running a step while the process exits.
  static auto* registry = new Registry;
  return *registry;
}

}  // namespace

Device& DeviceFor(Backend backend, int ordinal) {
  Registry& registry = TheRegistry();
  std::lock_guard lock(registry.mutex);
  std::unique_ptr<Device>& device = registry.devices[{backend, ordinal}];
  if (!device) device = std::make_unique<Device>(MakePlatform(backend, ordinal));
  return *device;
}

bool HasPostponedAnywhere(int64_t program) {
  std::vector<Device*> devices;
  {
    // An engine can be busy for long, and every handler needs this lock.
    Registry& registry = TheRegistry();
    std::lock_guard lock(registry.mutex);
    for (auto& [place, device] : registry.devices) {
      if (device) devices.push_back(device.get());
    }
  }
  return std::any_of(devices.begin(), devices.end(),
                     [&](Device* device) { return device->engine.HasPostponed(program); });
}

}  // namespace jaxmem
