// What Python calls through ctypes, outside a step. Where a function can fail, it returns the
// reason, valid until the thread's next call, or null.
#include <string>

#include "cpu.h"
#include "registry.h"
#include "require.h"

namespace jaxmem {
namespace {

template <typename Call>
const char* OnDevice(int backend, int ordinal, Call call) {
  thread_local std::string reason;
  try {
    call(DeviceFor(static_cast<Backend>(backend), ordinal));
    return nullptr;
  } catch (const std::exception& error) {
    reason = error.what();
    return reason.c_str();
  }
}

}  // namespace

struct PieceRecord {
  const BlockPtr* block;
  size_t block_offset;
  size_t buffer_offset;
  size_t bytes;

  Piece piece() const { return {*block, block_offset, buffer_offset, bytes}; }
};

// Followed in memory by `count` transfers. ctypes takes longer over each argument than Python takes
// to pack them all.
struct DirectJob {
  struct Transfer {
    PieceRecord record;
    Span buffer;
  };

  const void* ticket;
  size_t lane;
  size_t is_fetch;
  size_t count;
};

JAXMEM_EXPORT const char* jaxmem_built_for_jaxlib() { return JAXMEM_JAXLIB_VERSION; }

// Raised whenever a signature here or in the handlers changes. `native.py` has the same number.
JAXMEM_EXPORT int jaxmem_interface_version() { return 4; }

JAXMEM_EXPORT void jaxmem_set_spill_directory(const char* path) { cpu::SetSpillDirectory(path); }

JAXMEM_EXPORT const char* jaxmem_reserve(int backend, int ordinal, size_t bytes, size_t count) {
  return OnDevice(backend, ordinal, [&](Device& device) { device.engine.Reserve(bytes, count); });
}

JAXMEM_EXPORT const char* jaxmem_abandon(int backend, int ordinal, int64_t program) {
  return OnDevice(backend, ordinal, [&](Device& device) {
    device.engine.AbandonProgram(program);
    device.engine.Drain();
  });
}

JAXMEM_EXPORT const char* jaxmem_begin_postponing(int backend, int ordinal, int64_t program) {
  return OnDevice(backend, ordinal,
                  [&](Device& device) { device.engine.BeginPostponing(program); });
}

JAXMEM_EXPORT const char* jaxmem_end_postponing(int backend, int ordinal, int64_t program) {
  return OnDevice(backend, ordinal, [&](Device& device) { device.engine.EndPostponing(program); });
}

JAXMEM_EXPORT const char* jaxmem_trim(int backend, int ordinal) {
  return OnDevice(backend, ordinal, [](Device& device) {
    device.engine.Trim();
    device.parcels.Collect();
    device.heap.Trim();
  });
}

JAXMEM_EXPORT const char* jaxmem_pool_stats(int backend, int ordinal, PoolStats* stats) {
  return OnDevice(backend, ordinal, [&](Device& device) { *stats = device.usage.stats(); });
}

JAXMEM_EXPORT const char* jaxmem_allocate(int backend, int ordinal, size_t bytes,
                                          BlockPtr** block) {
  return OnDevice(backend, ordinal,
                  [&](Device& device) { *block = new BlockPtr(device.heap.Allocate(bytes)); });
}

JAXMEM_EXPORT void jaxmem_free(BlockPtr* block) { delete block; }

JAXMEM_EXPORT const char* jaxmem_read(int backend, int ordinal, const BlockPtr* block, void* target,
                                      size_t bytes) {
  return OnDevice(backend, ordinal, [&](Device&) {
    Require(bytes == (*block)->bytes, "a read does not match its block");
    (*block)->arena->Read(target, (*block)->offset, bytes);
  });
}

JAXMEM_EXPORT const char* jaxmem_submit(int backend, int ordinal, const void* ticket, size_t lane,
                                        bool detached, const PieceRecord* pieces, size_t count) {
  return OnDevice(backend, ordinal, [&](Device& device) {
    Job job{lane, detached, {}};
    for (size_t i = 0; i < count; ++i) job.pieces.push_back(pieces[i].piece());
    device.copies.Submit(ticket, std::move(job));
  });
}

// On a CPU, submits and starts a job whose buffers are ready.
JAXMEM_EXPORT const char* jaxmem_start(int backend, int ordinal, const DirectJob* given) {
  return OnDevice(backend, ordinal, [&](Device& device) {
    const auto* transfers = reinterpret_cast<const DirectJob::Transfer*>(given + 1);
    Job job{given->lane, /*detached=*/true, {}};
    std::vector<Span> buffers;
    for (size_t i = 0; i < given->count; ++i) {
      job.pieces.push_back(transfers[i].record.piece());
      buffers.push_back(transfers[i].buffer);
    }
    device.copies.Submit(given->ticket, std::move(job));
    cpu::CallStream caller;
    const Direction direction = given->is_fetch ? Direction::kFetch : Direction::kStore;
    device.copies.Start(given->ticket, direction, caller, std::move(buffers));
  });
}

// On a CPU.
JAXMEM_EXPORT const char* jaxmem_is_running(int backend, int ordinal, const void* ticket,
                                            bool* answer) {
  return OnDevice(backend, ordinal, [&](Device& device) {
    const EventPtr end = device.copies.End(ticket);
    *answer = end && !cpu::IsReached(*end);
  });
}

JAXMEM_EXPORT const char* jaxmem_await(int backend, int ordinal, const void* ticket) {
  return OnDevice(backend, ordinal, [&](Device& device) { device.copies.Await(ticket); });
}

JAXMEM_EXPORT const char* jaxmem_forget(int backend, int ordinal, const void* ticket) {
  return OnDevice(backend, ordinal, [&](Device& device) { device.copies.Forget(ticket); });
}

}  // namespace jaxmem
