// The process's devices, each set up on first use.
#ifndef JAXMEM_FFI_REGISTRY_H_
#define JAXMEM_FFI_REGISTRY_H_

#include "device.h"

#define JAXMEM_EXPORT extern "C" __attribute__((visibility("default")))

namespace jaxmem {

enum class Backend { kCpu = 0, kCuda = 1 };

Device& DeviceFor(Backend backend, int ordinal);

// Whether any device is running `program` on after a failed copy.
bool HasPostponedAnywhere(int64_t program);

}  // namespace jaxmem

#endif  // JAXMEM_FFI_REGISTRY_H_
