// The stream-and-event interface between the engine and a platform.
// Failures are thrown as std::runtime_error.
#ifndef JAXMEM_FFI_STREAM_H_
#define JAXMEM_FFI_STREAM_H_

#include <cstddef>
#include <memory>

namespace jaxmem {

// A buffer on the device.
struct Span {
  void* data;
  size_t bytes;
};

// A point in a stream: reached when all the work queued before it has finished.
class Event {
 public:
  virtual ~Event() = default;
  // Blocks the caller until the event is reached, and throws if the work before it failed.
  virtual void Await() = 0;
};
using EventPtr = std::shared_ptr<Event>;

// A queue of work that runs in order.
class Stream {
 public:
  virtual ~Stream() = default;
  virtual EventPtr Record() = 0;
  // Holds back the work that is queued next until `event`. Does not block the caller.
  virtual void Wait(const EventPtr& event) = 0;
};

// Space off the device. It may be destroyed while `stores()` and `fetches()` still use it.
class Arena {
 public:
  virtual ~Arena() = default;
  // Copies to ordinary host memory, at once.
  virtual void Read(void* target, size_t offset, size_t bytes) const = 0;
};
using ArenaPtr = std::shared_ptr<Arena>;

class CopyStream : public Stream {
 public:
  virtual void Store(const void* source, const ArenaPtr& arena, size_t offset, size_t bytes) = 0;
  virtual void Fetch(void* target, const ArenaPtr& arena, size_t offset, size_t bytes) = 0;
  // Blocks the caller until the stream is empty.
  virtual void Drain() = 0;
};

// What an arena is for: a step's slots, or the heap's blocks.
enum class Use { kSteps, kBlocks };

// What one device offers. Steps have a stream for each direction, so that the two overlap.
class Platform {
 public:
  virtual ~Platform() = default;
  virtual ArenaPtr Allocate(size_t bytes, Use use) = 0;
  virtual CopyStream& stores() = 0;
  virtual CopyStream& fetches() = 0;
  virtual std::unique_ptr<CopyStream> NewStream() = 0;
};

}  // namespace jaxmem

#endif  // JAXMEM_FFI_STREAM_H_
