// The CPU side: its streams are threads (worker.h), and its arenas are files (spill.h).
#ifndef JAXMEM_FFI_CPU_H_
#define JAXMEM_FFI_CPU_H_

#include <functional>
#include <string>

#include "stream.h"

namespace jaxmem::cpu {

std::unique_ptr<Platform> MakePlatform();

// Where the next arenas are made.
void SetSpillDirectory(std::string path);

bool IsReached(const Event& event);

// XLA's CPU runtime has no stream: a handler's operands are ready when it is called, and it makes
// its consumers wait by finishing late. This stands in for the stream during one call.
class CallStream final : public Stream {
 public:
  EventPtr Record() override { return nullptr; }
  void Wait(const EventPtr& event) override { awaited_ = event; }
  // Calls `done` after the awaited event, with the copy's error or with "".
  void Then(std::function<void(const std::string&)> done);

 private:
  EventPtr awaited_;
};

}  // namespace jaxmem::cpu

#endif  // JAXMEM_FFI_CPU_H_
