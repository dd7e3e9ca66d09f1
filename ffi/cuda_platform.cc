#include "cuda_platform.h"

#include <dlfcn.h>

#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>

namespace jaxmem::cuda {
namespace {

void* Symbol(const char* name) {
  static void* const library = [] {
    void* handle = dlopen("libcuda.so.1", RTLD_NOW);
    if (!handle) throw std::runtime_error(std::string("cannot load the CUDA driver: ") + dlerror());
    return handle;
  }();
  void* symbol = dlsym(library, name);
  if (!symbol) throw std::runtime_error(std::string("the CUDA driver lacks ") + name);
  return symbol;
}

// cuda.h renames many functions to their current version (cuMemcpyDtoHAsync_v2), so the name must
// be expanded before it is quoted.
#define JAXMEM_QUOTE(name) #name
#define JAXMEM_DRIVER(name)                                                                     \
  ([] {                                                                                         \
    static const auto function = reinterpret_cast<decltype(&name)>(Symbol(JAXMEM_QUOTE(name))); \
    return function;                                                                            \
  }())
#define JAXMEM_CHECKED(name, ...) Check(JAXMEM_DRIVER(name)(__VA_ARGS__), #name " failed")

void Check(CUresult result, std::string_view what) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  JAXMEM_DRIVER(cuGetErrorString)(result, &reason);
  throw std::runtime_error(std::string(what) + ": " + (reason ? reason : "unknown CUDA error"));
}

// Streams, events and pinned memory belong to the context that is current when they are made.
class Current {
 public:
  explicit Current(CUcontext context) { JAXMEM_CHECKED(cuCtxPushCurrent, context); }
  Current(const Current&) = delete;
  ~Current() {
    CUcontext popped;
    JAXMEM_DRIVER(cuCtxPopCurrent)(&popped);
  }
};

// For destructors, which may run on any thread and have no one to tell of a failure.
template <typename Call>
void Quietly(CUcontext context, Call call) {
  if (JAXMEM_DRIVER(cuCtxPushCurrent)(context) != CUDA_SUCCESS) return;
  call();
  JAXMEM_DRIVER(cuCtxPopCurrent)(&context);
}

// Recorded once and never again, since a wait takes the state that the event has at that moment.
struct CudaEvent final : Event {
  // A thread that waits for it sleeps, where by default it would spin.
  explicit CudaEvent(CUcontext owner) : context(owner) {
    JAXMEM_CHECKED(cuEventCreate, &handle, CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC);
  }
  // The driver defers this until the event is reached.
  ~CudaEvent() override {
    Quietly(context, [&] { JAXMEM_DRIVER(cuEventDestroy)(handle); });
  }
  void Await() override {
    Current current(context);
    JAXMEM_CHECKED(cuEventSynchronize, handle);
  }
  CUcontext context;
  CUevent handle;
};

struct PinnedArena final : Arena {
  PinnedArena(CUcontext owner, CUstream store_stream, CUstream fetch_stream, size_t bytes)
      : context(owner), streams{store_stream, fetch_stream} {
    Current current(context);
    Check(JAXMEM_DRIVER(cuMemHostAlloc)(&data, bytes, 0),
          "cannot pin " + std::to_string(bytes) + " bytes of host memory");
  }
  ~PinnedArena() override {
    Quietly(context, [&] {
      for (CUstream stream : streams) JAXMEM_DRIVER(cuStreamSynchronize)(stream);  // Until unused.
      JAXMEM_DRIVER(cuMemFreeHost)(data);
    });
  }
  void Read(void* target, size_t offset, size_t bytes) const override {
    std::memcpy(target, static_cast<const char*>(data) + offset, bytes);
  }
  CUcontext context;
  CUstream streams[2];
  void* data = nullptr;
};

class CudaStream final : public CopyStream {
 public:
  CudaStream(CUcontext context, CUstream handle) : context_(context), handle_(handle) {}

  EventPtr Record() override {
    Current current(context_);
    auto event = std::make_shared<CudaEvent>(context_);
    JAXMEM_CHECKED(cuEventRecord, event->handle, handle_);
    return event;
  }

  void Wait(const EventPtr& event) override {
    Current current(context_);
    JAXMEM_CHECKED(cuStreamWaitEvent, handle_, static_cast<CudaEvent&>(*event).handle, 0);
  }

  void Store(const void* source, const ArenaPtr& arena, size_t offset, size_t bytes) override {
    Current current(context_);
    JAXMEM_CHECKED(cuMemcpyDtoHAsync, At(arena, offset), reinterpret_cast<CUdeviceptr>(source),
                   bytes, handle_);
  }

  void Fetch(void* target, const ArenaPtr& arena, size_t offset, size_t bytes) override {
    Current current(context_);
    JAXMEM_CHECKED(cuMemcpyHtoDAsync, reinterpret_cast<CUdeviceptr>(target), At(arena, offset),
                   bytes, handle_);
  }

  void Drain() override {
    Current current(context_);
    JAXMEM_CHECKED(cuStreamSynchronize, handle_);
  }

  CUstream handle() const { return handle_; }

 private:
  static char* At(const ArenaPtr& arena, size_t offset) {
    return static_cast<char*>(static_cast<PinnedArena&>(*arena).data) + offset;
  }

  CUcontext context_;
  CUstream handle_;
};

CUcontext PrimaryContext(int ordinal) {  // The one that XLA uses.
  CUdevice device;
  CUcontext context;
  JAXMEM_CHECKED(cuInit, 0);
  JAXMEM_CHECKED(cuDeviceGet, &device, ordinal);
  JAXMEM_CHECKED(cuDevicePrimaryCtxRetain, &context, device);
  return context;
}

CudaStream CreateStream(CUcontext context) {
  Current current(context);
  CUstream handle;
  JAXMEM_CHECKED(cuStreamCreate, &handle, CU_STREAM_NON_BLOCKING);
  return CudaStream(context, handle);
}

// Lives as long as the process, so its streams and context are never given back.
class CudaPlatform final : public Platform {
 public:
  explicit CudaPlatform(CUcontext context)
      : context_(context), stores_(CreateStream(context)), fetches_(CreateStream(context)) {}

  ArenaPtr Allocate(size_t bytes, Use) override {
    return std::make_shared<PinnedArena>(context_, stores_.handle(), fetches_.handle(), bytes);
  }
  CopyStream& stores() override { return stores_; }
  CopyStream& fetches() override { return fetches_; }
  std::unique_ptr<CopyStream> NewStream() override {
    return std::make_unique<CudaStream>(CreateStream(context_));
  }

 private:
  CUcontext context_;
  CudaStream stores_;
  CudaStream fetches_;
};

}  // namespace

std::unique_ptr<Platform> MakePlatform(int ordinal) {
  return std::make_unique<CudaPlatform>(PrimaryContext(ordinal));
}

static CUcontext ContextOf(CUstream stream) {
  CUcontext context;
  JAXMEM_CHECKED(cuStreamGetCtx, stream, &context);
  return context;
}

std::unique_ptr<Stream> Borrow(CUstream stream) {
  return std::make_unique<CudaStream>(ContextOf(stream), stream);
}

void PutWord(CUstream stream, void* target, uint32_t word) {
  Current current(ContextOf(stream));
  JAXMEM_CHECKED(cuMemsetD32Async, reinterpret_cast<CUdeviceptr>(target), word, 1, stream);
}

uint32_t GetWord(CUstream stream, const void* source) {
  Current current(ContextOf(stream));
  uint32_t word = 0;
  JAXMEM_CHECKED(cuMemcpyDtoHAsync, &word, reinterpret_cast<CUdeviceptr>(source), sizeof(word),
                 stream);
  JAXMEM_CHECKED(cuStreamSynchronize, stream);
  return word;
}

}  // namespace jaxmem::cuda
