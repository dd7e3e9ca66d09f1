#include "cpu.h"

#include <mutex>
#include <utility>

#include "spill.h"
#include "worker.h"

namespace jaxmem::cpu {
namespace {

// Waking a thread takes about as long as copying 256 KiB. A step makes smaller copies itself, and
// its streams never look out for work, since it needs the cores.
constexpr Worker::Habits kInSteps{{}, size_t{256} << 10};
// Arrays tend to come in bursts, and their caller must not be held up by a tree of small ones.
constexpr Worker::Habits kForArrays{std::chrono::microseconds{200}, 0};

std::mutex directory_mutex;
std::string& SpillDirectory() {
  static auto* directory = new std::string;
  return *directory;
}

class CpuPlatform final : public Platform {
 public:
  ArenaPtr Allocate(size_t bytes, Use use) override {
    std::lock_guard lock(directory_mutex);
    // A file for the stream's thread, and one for a caller who waits.
    return std::make_shared<Spill>(SpillDirectory(), bytes, use == Use::kBlocks ? 2 : 1);
  }
  CopyStream& stores() override { return stores_; }
  CopyStream& fetches() override { return fetches_; }
  std::unique_ptr<CopyStream> NewStream() override { return std::make_unique<Worker>(kForArrays); }

 private:
  Worker stores_{kInSteps};
  Worker fetches_{kInSteps};
};

}  // namespace

std::unique_ptr<Platform> MakePlatform() { return std::make_unique<CpuPlatform>(); }

void SetSpillDirectory(std::string path) {
  std::lock_guard lock(directory_mutex);
  SpillDirectory() = std::move(path);
}

bool IsReached(const Event& event) { return static_cast<const WorkerEvent&>(event).IsReached(); }

void CallStream::Then(std::function<void(const std::string&)> done) {
  if (!awaited_) return done("");
  static_cast<WorkerEvent&>(*awaited_).Then(std::move(done));
}

}  // namespace jaxmem::cpu
