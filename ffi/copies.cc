#include "copies.h"

#include <utility>

#include "require.h"

namespace jaxmem {
namespace {

bool Within(size_t offset, size_t bytes, size_t size) {
  return offset <= size && bytes <= size - offset;
}

}  // namespace

void Copies::Submit(const void* ticket, Job job) {
  for (const Piece& piece : job.pieces) {
    Require(Within(piece.block_offset, piece.bytes, piece.block->bytes), "a copy overruns a block");
  }
  std::lock_guard lock(mutex_);
  Require(entries_.count(ticket) == 0, "a ticket is in use");
  if (lanes_.count(job.lane) == 0) lanes_.emplace(job.lane, platform_.NewStream());
  entries_[ticket].job = std::move(job);
}

void Copies::Start(const void* ticket, Direction direction, Stream& compute,
                   std::vector<Span> buffers) {
  std::lock_guard lock(mutex_);
  Entry& entry = Find(ticket);
  const std::vector<Piece>& pieces = entry.job.pieces;
  Require(!entry.copied && pieces.size() == buffers.size(), "a copy does not match its program");
  for (size_t i = 0; i < pieces.size(); ++i) {
    Require(Within(pieces[i].buffer_offset, pieces[i].bytes, buffers[i].bytes),
            "a copy overruns an array");
  }
  CopyStream& lane = *lanes_.at(entry.job.lane);
  try {
    lane.Wait(compute.Record());  // Until the arrays are computed, or their memory is free.
    for (size_t i = 0; i < pieces.size(); ++i) {
      const Piece& piece = pieces[i];
      const Block& block = *piece.block;
      if (piece.bytes == 0) continue;
      if (block.last_copy) lane.Wait(block.last_copy);  // Until another lane is through with it.
      char* data = static_cast<char*>(buffers[i].data) + piece.buffer_offset;
      if (direction == Direction::kStore) {
        lane.Store(data, block.arena, block.offset + piece.block_offset, piece.bytes);
      } else {
        lane.Fetch(data, block.arena, block.offset + piece.block_offset, piece.bytes);
      }
    }
    entry.copied = lane.Record();
    if (!entry.job.detached) compute.Wait(entry.copied);  // Until XLA may have the arrays back.
  } catch (...) {
    lane.Drain();  // XLA is about to free the arrays.
    throw;
  }
  for (const Piece& piece : pieces) {
    if (piece.bytes != 0) piece.block->last_copy = entry.copied;
  }
  entry.buffers = std::move(buffers);
}

void Copies::Join(const void* ticket, Stream& compute, const std::vector<Span>& buffers) {
  std::lock_guard lock(mutex_);
  Entry& entry = Find(ticket);
  Require(entry.copied && (buffers.empty() || buffers.size() == entry.buffers.size()),
          "a join has no start");
  try {
    for (size_t i = 0; i < buffers.size(); ++i) {
      Require(buffers[i].bytes == 0 || buffers[i].data == entry.buffers[i].data, kMoved);
    }
    compute.Wait(entry.copied);  // Until the detached copy has arrived.
  } catch (...) {
    lanes_.at(entry.job.lane)->Drain();
    throw;
  }
}

EventPtr Copies::End(const void* ticket) {
  std::lock_guard lock(mutex_);
  return Find(ticket).copied;
}

void Copies::Await(const void* ticket) {
  const EventPtr copied = End(ticket);
  if (copied) copied->Await();
}

void Copies::Forget(const void* ticket) {
  std::unique_lock lock(mutex_);
  const auto entry = entries_.extract(ticket);
  lock.unlock();  // Freeing a block waits for the heap, which may be pinning memory.
}

Copies::Entry& Copies::Find(const void* ticket) {
  auto found = entries_.find(ticket);
  Require(found != entries_.end(), "XLA moved a copy's ticket");
  return found->second;
}

}  // namespace jaxmem
