// The copies of `jaxmem.transfer`: between whole arrays and blocks, outside any step.
//
// One compiled program serves every copy of the same shapes, so its attributes cannot say which
// blocks are meant, and on a GPU its handler cannot read an operand. But it can see where an
// operand lies. So Python files the job under the address of a small array, the ticket, and passes
// that array to the program.
//
// On a CPU, Python may also start a detached job itself, on arrays that are ready.
#ifndef JAXMEM_FFI_COPIES_H_
#define JAXMEM_FFI_COPIES_H_

#include <map>
#include <mutex>
#include <vector>

#include "heap.h"
#include "stream.h"

namespace jaxmem {

struct Piece {
  BlockPtr block;
  size_t block_offset;
  size_t buffer_offset;
  size_t bytes;
};

struct Job {
  size_t lane;  // Jobs in one lane run in the order in which they start.
  // Whether `compute` goes on at once. If so the caller keeps the buffers until the copy has ended.
  bool detached;
  std::vector<Piece> pieces;  // One for each buffer.
};

enum class Direction { kStore, kFetch };

// Thread-safe.
class Copies {
 public:
  explicit Copies(Platform& platform) : platform_(platform) {}

  void Submit(const void* ticket, Job job);
  void Start(const void* ticket, Direction direction, Stream& compute, std::vector<Span> buffers);
  // Makes `compute` wait for a detached job. `buffers` are the job's, or none.
  void Join(const void* ticket, Stream& compute, const std::vector<Span>& buffers);
  // The end of the job, or null if it has not started.
  EventPtr End(const void* ticket);
  // Blocks until the job has ended, if it has started, and throws its error.
  void Await(const void* ticket);
  // Lets go of a job that has ended, or that will never start.
  void Forget(const void* ticket);

 private:
  struct Entry {
    Job job;
    std::vector<Span> buffers;
    EventPtr copied;
  };

  Entry& Find(const void* ticket);

  std::mutex mutex_;
  Platform& platform_;
  std::map<size_t, std::unique_ptr<CopyStream>> lanes_;
  std::map<const void*, Entry> entries_;
};

}  // namespace jaxmem

#endif  // JAXMEM_FFI_COPIES_H_
