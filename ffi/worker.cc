#include "worker.h"

#include <future>
#include <utility>

#include "spill.h"

namespace jaxmem::cpu {
namespace {

// A caller may be waiting for such a store in XLA, where it cannot help.
constexpr size_t kWorthAThread = size_t{32} << 20;

// Whether `condition` came true in time. Between looks, any other thread may have the core.
template <typename Condition>
bool LookOut(std::chrono::microseconds patience, Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (std::chrono::steady_clock::now() < deadline) {
    if (condition()) return true;
    std::this_thread::yield();
  }
  return false;
}

}  // namespace

void WorkerEvent::Await() {
  if (!reached_) worker_->Help(*this);
  Block();
  if (!error_.empty()) throw std::runtime_error(error_);
}

void WorkerEvent::Then(Callback callback) {
  std::unique_lock lock(mutex_);
  if (!reached_) return callbacks_.push_back(std::move(callback));
  lock.unlock();
  callback(error_);
}

void WorkerEvent::Reach(std::string error) {
  std::vector<Callback> callbacks;
  {
    std::lock_guard lock(mutex_);
    error_ = std::move(error);
    reached_ = true;
    callbacks.swap(callbacks_);
  }
  changed_.notify_all();
  for (Callback& callback : callbacks) callback(error_);
}

void WorkerEvent::Block() {
  if (reached_) return;
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return IsReached(); });
}

Worker::Worker(Habits habits) : habits_(habits), thread_([this] { Work(); }) {}

Worker::~Worker() {
  Queue({[this](size_t) { is_closing_ = true; }});
  thread_.join();
}

void Worker::Wait(const EventPtr& event) {
  auto other = std::static_pointer_cast<WorkerEvent>(event);
  if (other && !other->IsReached()) Queue({[other](size_t) { other->Block(); }});
}

void Worker::Store(const void* source, const ArenaPtr& arena, size_t offset, size_t bytes) {
  auto spill = std::static_pointer_cast<Spill>(arena);
  auto write = [=](size_t part) { spill->WritePart(source, offset, bytes, part); };
  const size_t parts = spill->Parts(offset, bytes);
  if (bytes < kWorthAThread) {
    Queue({write, /*is_copy=*/true, parts}, bytes < habits_.worth_waking);
    return;
  }
  Queue({[=](size_t) {
    std::vector<std::future<void>> others;  // Each is waited for, even if a part throws.
    for (size_t part = 1; part < parts; ++part) {
      others.push_back(std::async(std::launch::async | std::launch::deferred, write, part));
    }
    write(0);
    for (auto& other : others) other.get();
  }});
}

void Worker::Fetch(void* target, const ArenaPtr& arena, size_t offset, size_t bytes) {
  auto spill = std::static_pointer_cast<Spill>(arena);
  auto read = [=](size_t part) { spill->ReadPart(target, offset, bytes, part); };
  Queue({read, /*is_copy=*/true, spill->Parts(offset, bytes)}, bytes < habits_.worth_waking);
}

std::shared_ptr<WorkerEvent> Worker::Mark(bool takes_error) {
  auto event = std::make_shared<WorkerEvent>();
  event->worker_ = this;
  auto reach = [this, event, takes_error](size_t) {
    event->Reach(takes_error ? std::exchange(error_, "") : "");
  };
  event->jobs_before_ = Queue({reach}, /*is_short=*/true);  // It has no callbacks yet.
  return event;
}

size_t Worker::Queue(Job job, bool is_short) {
  std::lock_guard lock(mutex_);
  if (is_short && jobs_.empty()) {
    try {
      for (size_t part = 0; part < job.parts; ++part) job.run(part);
    } catch (const std::exception& failure) {
      error_ = failure.what();
    }
    return jobs_ended_;
  }
  jobs_.push_back(std::move(job));
  if (jobs_.size() == 1) Changed();
  return jobs_ended_ + jobs_.size() - 1;
}

void Worker::Work() {
  Lock lock(mutex_);
  while (!is_closing_) Advance(lock, /*is_helper=*/false);
}

void Worker::Help(const WorkerEvent& event) {
  Lock lock(mutex_);
  while (jobs_ended_ < event.jobs_before_) Advance(lock, /*is_helper=*/true);
  lock.unlock();
  LookOut(habits_.patience, [&] { return event.IsReached(); });
}

void Worker::Advance(Lock& lock, bool is_helper) {
  Job* job = jobs_.empty() ? nullptr : &jobs_.front();
  if (!job || job->taken_first + job->taken_last == job->parts || (is_helper && !job->is_copy)) {
    auto has_changed = [&, seen = changes_.load()] { return changes_ != seen; };
    lock.unlock();
    if (!LookOut(habits_.patience, [&] { return has_changed() && lock.try_lock(); })) lock.lock();
    return changed_.wait(lock, has_changed);
  }
  // From opposite ends, so that each tends to meet the bytes that its core's cache holds.
  const size_t part = is_helper ? job->parts - ++job->taken_last : job->taken_first++;
  lock.unlock();
  std::string error;
  try {
    job->run(part);
  } catch (const std::exception& failure) {
    error = failure.what();
  }
  if (!LookOut(habits_.patience, [&] { return lock.try_lock(); })) lock.lock();
  if (!error.empty()) error_ = std::move(error);
  if (++job->ended < job->parts) return;
  jobs_.pop_front();
  ++jobs_ended_;
  Changed();
}

void Worker::Changed() {
  ++changes_;
  changed_.notify_all();
}

}  // namespace jaxmem::cpu
