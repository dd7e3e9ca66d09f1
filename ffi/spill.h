// The CPU's arenas: files with no name. Their pages belong to the kernel's cache, which can write
// them out, and not to the process.
#ifndef JAXMEM_FFI_SPILL_H_
#define JAXMEM_FFI_SPILL_H_

#include <string>
#include <vector>

#include "stream.h"

namespace jaxmem::cpu {

// The bytes are dealt out to its files in stripes. A file admits one writer at a time, so a copy
// can use as many threads as it touches files.
class Spill final : public Arena {
 public:
  static constexpr size_t kStripe = size_t{256} << 10;

  Spill(const std::string& directory, size_t bytes, size_t files);
  ~Spill() override { Close(); }

  void Read(void* target, size_t offset, size_t bytes) const override;

  // How many files a range touches. Each is a part of its copy, and they may run at once.
  size_t Parts(size_t offset, size_t bytes) const;
  void ReadPart(void* target, size_t offset, size_t bytes, size_t part) const;
  void WritePart(const void* source, size_t offset, size_t bytes, size_t part) const;

 private:
  // How many of the first `bytes` lie in `file`.
  size_t Share(size_t file, size_t bytes) const;
  template <typename Io>
  void Move(Io io, char* data, size_t offset, size_t bytes, size_t part, const char* failure) const;
  void Close();

  const size_t files_;
  std::vector<int> descriptors_;
};

}  // namespace jaxmem::cpu

#endif  // JAXMEM_FFI_SPILL_H_
