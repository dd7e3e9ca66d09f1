// Usage: engine_test SEED SPILL_DIRECTORY
#include "harness.h"

#include <cstdio>
#include <cstdlib>
#include <future>
#include <stdexcept>
#include <vector>

#include "../cpu.h"
#include "../cuda_platform.h"
#include "fake_cuda.h"

namespace jaxmem::test {
namespace {

struct Test {
  const char* name;
  std::function<void(Backend)> run;
  std::optional<Backend> only;
};

std::vector<Test>& Tests() {
  static std::vector<Test> tests;
  return tests;
}

std::string running;

class CudaCompute final : public Compute {
 public:
  explicit CudaCompute(int ordinal) {
    EXPECT(!cuDevicePrimaryCtxRetain(&context_, ordinal) && !cuCtxPushCurrent(context_));
    EXPECT(!cuStreamCreate(&handle_, 0) && !cuCtxPopCurrent(&context_));
  }
  // As in a handler, the stream is borrowed for each call.
  EventPtr Record() override { return cuda::Borrow(handle_)->Record(); }
  void Wait(const EventPtr& event) override { cuda::Borrow(handle_)->Wait(event); }
  void Synchronize() override { Record()->Await(); }
  void Kernel(std::function<void()> kernel) override {
    using Function = std::function<void()>;
    auto run = [](void* data) { (*std::unique_ptr<Function>(static_cast<Function*>(data)))(); };
    EXPECT(!cuLaunchHostFunc(handle_, run, new Function(std::move(kernel))));
  }

 private:
  CUcontext context_;
  CUstream handle_;
};

// XLA's CPU runtime starts a kernel only when the handlers before it have finished.
class CpuCompute final : public Compute {
 public:
  EventPtr Record() override {
    Synchronize();
    return cpu::CallStream().Record();
  }
  void Wait(const EventPtr& event) override {
    auto promise = std::make_shared<std::promise<std::string>>();
    awaited_.push_back(promise->get_future());
    cpu::CallStream call;
    call.Wait(event);
    call.Then([promise](const std::string& error) { promise->set_value(error); });
  }
  void Synchronize() override {
    for (auto& error : std::exchange(awaited_, {})) EXPECT(error.get().empty());
  }
  void Kernel(std::function<void()> kernel) override {
    Synchronize();
    kernel();
  }

 private:
  std::vector<std::future<std::string>> awaited_;
};

}  // namespace

void Fail(const std::string& what, const char* file, int line) {
  std::fprintf(stderr, "FAILED %s: %s:%d: %s\n", running.c_str(), file, line, what.c_str());
  std::_Exit(1);
}

bool Throws(const std::string& part, const std::function<void()>& call) {
  try {
    call();
  } catch (const std::runtime_error& error) {
    return std::string(error.what()).find(part) != std::string::npos;
  }
  return false;
}

bool Register(const char* name, std::function<void(Backend)> test, std::optional<Backend> only) {
  Tests().push_back({name, std::move(test), only});
  return true;
}

std::unique_ptr<Device> NewDevice(Backend backend, int ordinal) {
  return std::make_unique<Device>(backend == Backend::kCpu ? cpu::MakePlatform()
                                                           : cuda::MakePlatform(ordinal));
}

std::unique_ptr<Compute> NewCompute(Backend backend, int ordinal) {
  if (backend == Backend::kCpu) return std::make_unique<CpuCompute>();
  return std::make_unique<CudaCompute>(ordinal);
}

void Compute::Fill(Buffer& buffer, int value) {
  Kernel([&buffer, value]() mutable {
    for (int& word : buffer.words) word = value++;
  });
}

void Compute::Check(Buffer& buffer, int value) {
  Kernel([&buffer, value]() mutable {
    for (int word : buffer.words) EXPECT(word == value++);
  });
}

void Compute::Reuse(Buffer& buffer) {
  Fill(buffer, -1000);
  Check(buffer, -1000);
}

}  // namespace jaxmem::test

int main(int argc, char** argv) {
  using namespace jaxmem;
  using namespace jaxmem::test;
  EXPECT(argc == 3);
  fake_cuda::Seed(static_cast<unsigned>(std::atoi(argv[1])));
  cpu::SetSpillDirectory(argv[2]);
  for (Backend backend : {Backend::kCuda, Backend::kCpu}) {
    for (const Test& test : Tests()) {
      if (test.only && backend != test.only) continue;
      running = std::string(test.name) + (backend == Backend::kCpu ? " on CPU" : " on CUDA");
      const int broken = fake_cuda::BrokenRules();
      test.run(backend);
      EXPECT(fake_cuda::BrokenRules() == broken || running.rfind("TheStandIn", 0) == 0);
      EXPECT(fake_cuda::LiveEvents() == 0 && fake_cuda::PinnedBytes() == 0);
    }
  }
}
