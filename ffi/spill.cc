#include "spill.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <stdexcept>
#include <system_error>

namespace jaxmem::cpu {
namespace {

std::runtime_error SystemError(const std::string& what, int code) {
  return std::runtime_error(what + ": " + std::generic_category().message(code));
}

int OpenNameless(const std::string& directory) {
#ifdef O_TMPFILE
  // The file never has a name, so no moment is left in which a kill could strand it.
  if (int fd = open(directory.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600); fd >= 0) {
    return fd;
  }
#endif
  std::string path = directory + "/jaxmem-XXXXXX";
  const int fd = mkostemp(path.data(), O_CLOEXEC);  // Mode 0600.
  if (fd >= 0) unlink(path.c_str());
  return fd;
}

int Grow(int fd, size_t bytes) {
#ifdef __linux__
  int code;
  while ((code = posix_fallocate(fd, 0, static_cast<off_t>(bytes))) == EINTR) {
  }
  return code;
#else
  return ftruncate(fd, static_cast<off_t>(bytes)) == 0 ? 0 : errno;
#endif
}

// Reading into fresh memory costs more in page faults than in copying. All of the range is about to
// be written, so large pages there take no more memory than small ones.
void PreferHugePages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = uintptr_t{2} << 20;
  const auto start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHuge - 1) / kHuge * kHuge,
                  end = (start + bytes) / kHuge * kHuge;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace

Spill::Spill(const std::string& directory, size_t bytes, size_t files)
    : files_(bytes > (files - 1) * kStripe ? files : 1) {
  try {
    for (size_t file = 0; file < files_; ++file) {
      const int fd = OpenNameless(directory);
      if (fd < 0) throw SystemError("cannot create a spill file in " + directory, errno);
      descriptors_.push_back(fd);
      if (int code = Grow(fd, Share(file, bytes))) {
        throw SystemError(
            "cannot reserve " + std::to_string(bytes) + " bytes for a spill file in " + directory,
            code);
      }
    }
  } catch (...) {
    Close();
    throw;
  }
}

void Spill::Close() {
  for (int fd : descriptors_) close(fd);
}

size_t Spill::Share(size_t file, size_t bytes) const {
  const size_t round = files_ * kStripe, start = file * kStripe;
  return bytes / round * kStripe + std::clamp(bytes % round, start, start + kStripe) - start;
}

size_t Spill::Parts(size_t offset, size_t bytes) const {
  return std::clamp<size_t>((offset % kStripe + bytes + kStripe - 1) / kStripe, 1, files_);
}

// `io` is preadv or pwritev, either of which may move fewer bytes than it was asked to.
template <typename Io>
void Spill::Move(Io io, char* data, size_t offset, size_t bytes, size_t part,
                 const char* failure) const {
  const size_t file = (offset / kStripe + part) % files_, end = Share(file, offset + bytes);
  for (size_t position = Share(file, offset); position < end;) {
    std::array<iovec, 64> stripes;
    size_t count = 0;
    for (size_t at = position; at < end && count < stripes.size();) {
      const size_t in_arena = (at / kStripe * files_ + file) * kStripe + at % kStripe;
      const size_t length = files_ == 1 ? end - at : std::min(end - at, kStripe - at % kStripe);
      stripes[count++] = {data + (in_arena - offset), length};
      at += length;
    }
    const ssize_t moved = io(descriptors_[file], stripes.data(), static_cast<int>(count),
                             static_cast<off_t>(position));
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) throw SystemError(failure, moved == 0 ? EIO : errno);
    position += static_cast<size_t>(moved);
  }
}

void Spill::ReadPart(void* target, size_t offset, size_t bytes, size_t part) const {
  PreferHugePages(target, bytes);
  Move(preadv, static_cast<char*>(target), offset, bytes, part, "cannot read the spill file");
}

void Spill::WritePart(const void* source, size_t offset, size_t bytes, size_t part) const {
  char* data = const_cast<char*>(static_cast<const char*>(source));  // As `iovec` has it.
  Move(pwritev, data, offset, bytes, part, "cannot write the spill file");
}

void Spill::Read(void* target, size_t offset, size_t bytes) const {
  for (size_t part = 0; part < Parts(offset, bytes); ++part) ReadPart(target, offset, bytes, part);
}

}  // namespace jaxmem::cpu
