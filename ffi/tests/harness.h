// Plays XLA's part for the engine's tests, on either platform.
#ifndef JAXMEM_FFI_TESTS_HARNESS_H_
#define JAXMEM_FFI_TESTS_HARNESS_H_

#include <array>
#include <functional>
#include <optional>
#include <string>

#include "../registry.h"

namespace jaxmem::test {

[[noreturn]] void Fail(const std::string& what, const char* file, int line);
#define EXPECT(condition) ((condition) ? void() : Fail(#condition, __FILE__, __LINE__))

// Whether `call` throws an error whose text has `part` in it.
bool Throws(const std::string& part, const std::function<void()>& call);

bool Register(const char* name, std::function<void(Backend)> test, std::optional<Backend> only);
#define JAXMEM_TEST(name, only)                         \
  void name(Backend);                                   \
  const bool name##Known = Register(#name, name, only); \
  void name([[maybe_unused]] Backend backend)
#define TEST(name) JAXMEM_TEST(name, std::nullopt)
#define CUDA_TEST(name) JAXMEM_TEST(name, Backend::kCuda)
#define CPU_TEST(name) JAXMEM_TEST(name, Backend::kCpu)

// A device with nothing in its pool.
std::unique_ptr<Device> NewDevice(Backend backend, int ordinal = 0);

struct Buffer {
  Span span() { return {words.data(), sizeof(words)}; }
  std::array<int, 256> words{};
};
inline constexpr size_t kBytes = sizeof(Buffer);

// The stream on which a step runs. With CUDA its kernels run long after they are queued.
class Compute : public Stream {
 public:
  virtual void Kernel(std::function<void()> kernel) = 0;
  virtual void Synchronize() = 0;

  void Fill(Buffer& buffer, int value);
  void Check(Buffer& buffer, int value);
  // Uses the buffer for something else, as XLA does as soon as it thinks that it is free.
  void Reuse(Buffer& buffer);
};
std::unique_ptr<Compute> NewCompute(Backend backend, int ordinal = 0);

}  // namespace jaxmem::test

#endif  // JAXMEM_FFI_TESTS_HARNESS_H_
