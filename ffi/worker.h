// The CPU's streams and events.
#ifndef JAXMEM_FFI_WORKER_H_
#define JAXMEM_FFI_WORKER_H_

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "stream.h"

namespace jaxmem::cpu {

class Worker;

class WorkerEvent final : public Event {
 public:
  using Callback = std::function<void(const std::string&)>;

  // The caller takes a share of the copies that it waits for.
  void Await() override;
  bool IsReached() const { return reached_; }
  // Calls `callback` when the event is reached, with the error of its copies or with "".
  void Then(Callback callback);

 private:
  friend class Worker;

  void Reach(std::string error);
  void Block();

  Worker* worker_ = nullptr;  // It outlives the work before this event.
  size_t jobs_before_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> reached_ = false;
  std::string error_;
  std::vector<Callback> callbacks_;
};

// A thread that copies to and from a `Spill`.
class Worker final : public CopyStream {
 public:
  struct Habits {
    // With nothing to do, its thread or a helper looks out for work this long before it sleeps.
    std::chrono::microseconds patience;
    // While it is idle, whoever queues a copy of fewer bytes than this makes it on the spot.
    size_t worth_waking;
  };

  explicit Worker(Habits habits);
  ~Worker() override;

  // An event carries the error of the copies since the event before it.
  EventPtr Record() override { return Mark(/*takes_error=*/true); }
  void Wait(const EventPtr& event) override;
  void Store(const void* source, const ArenaPtr& arena, size_t offset, size_t bytes) override;
  void Fetch(void* target, const ArenaPtr& arena, size_t offset, size_t bytes) override;
  void Drain() override { Mark(/*takes_error=*/false)->Block(); }

 private:
  friend class WorkerEvent;

  // Jobs run one after another, and the parts of a job in any order or at once.
  struct Job {
    std::function<void(size_t part)> run;
    // Only copies are shared. An event's callbacks run XLA's code, which a helper must not.
    bool is_copy = false;
    size_t parts = 1;
    size_t taken_first = 0, taken_last = 0, ended = 0;
  };
  using Lock = std::unique_lock<std::mutex>;

  std::shared_ptr<WorkerEvent> Mark(bool takes_error);
  // Returns how many jobs were queued before it. If none waits, a short job is run on the spot.
  size_t Queue(Job job, bool is_short = false);
  void Work();
  void Help(const WorkerEvent& event);
  // Runs a part of the first job, or else waits until the queue has changed.
  void Advance(Lock& lock, bool is_helper);
  void Changed();

  const Habits habits_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<size_t> changes_ = 0;
  std::deque<Job> jobs_;
  size_t jobs_ended_ = 0;
  bool is_closing_ = false;
  std::string error_;
  std::thread thread_;
};

}  // namespace jaxmem::cpu

#endif  // JAXMEM_FFI_WORKER_H_
