#include "heap.h"

#include <algorithm>
#include <iterator>
#include <stdexcept>

namespace jaxmem {
namespace {

constexpr size_t kPage = 4096;  // A write to part of a file's page may have to read it first.
constexpr size_t kSmallestChunk = size_t{1} << 20;
constexpr size_t kLargestSharedChunk = size_t{256} << 20;

}  // namespace

BlockPtr Heap::Allocate(size_t bytes) {
  const size_t length = std::max(kPage, (bytes + kPage - 1) / kPage * kPage);
  std::lock_guard lock(mutex_);
  for (Chunk& chunk : chunks_) {
    for (auto [offset, gap] : chunk.gaps) {
      if (gap >= length) return Cut(chunk, offset, length, bytes);
    }
  }
  return Cut(Grow(length), 0, length, bytes);
}

void Heap::Trim() {
  std::lock_guard lock(mutex_);
  FreeEmptyChunks();
}

Heap::Chunk& Heap::Grow(size_t bytes) {
  FreeEmptyChunks();  // They have proved too small.
  size_t total = 0;
  for (const Chunk& chunk : chunks_) total += chunk.bytes;
  // Whole multiples, since a model's arrays come in few sizes.
  const size_t wanted = std::clamp(total, kSmallestChunk, kLargestSharedChunk);
  size_t size = std::max(bytes, wanted / bytes * bytes);
  ArenaPtr arena;
  try {
    arena = platform_.Allocate(size, Use::kBlocks);
  } catch (const std::runtime_error&) {
    if (size == bytes) throw;
    arena = platform_.Allocate(size = bytes, Use::kBlocks);
  }
  usage_.Grow(size);
  return chunks_.emplace_back(Chunk{std::move(arena), size, {{0, size}}});
}

BlockPtr Heap::Cut(Chunk& chunk, size_t offset, size_t length, size_t bytes) {
  const size_t rest = chunk.gaps.extract(offset).mapped() - length;
  if (rest != 0) chunk.gaps[offset + length] = rest;
  usage_.Take(bytes);
  return BlockPtr(new Block{chunk.arena, offset, bytes, nullptr},
                  [this, &chunk, length](Block* block) {
                    std::lock_guard lock(mutex_);
                    Mend(chunk, block->offset, length);
                    usage_.Give(block->bytes);
                    delete block;
                  });
}

void Heap::Mend(Chunk& chunk, size_t offset, size_t length) {
  if (auto next = chunk.gaps.extract(offset + length)) length += next.mapped();
  auto after = chunk.gaps.lower_bound(offset);
  if (after != chunk.gaps.begin()) {
    auto& [start, gap] = *std::prev(after);
    if (start + gap == offset) {
      gap += length;
      return;
    }
  }
  chunk.gaps[offset] = length;
}

void Heap::FreeEmptyChunks() {
  chunks_.remove_if([&](const Chunk& chunk) {
    const bool empty = !chunk.gaps.empty() && chunk.gaps.begin()->second == chunk.bytes;
    if (empty) usage_.Shrink(chunk.bytes);
    return empty;
  });
}

}  // namespace jaxmem
