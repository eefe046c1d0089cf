#include "runtime/thread_pool.h"

#include <chrono>

namespace headrace {
namespace {

// Longer than the gap between two steps: waking a halted core is slow, above all in a virtual machine.
constexpr auto kSpinTime = std::chrono::milliseconds(1);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

void Signal::wake_sleepers() {
  if (sleepers_.load() == 0) return;
  {
    std::lock_guard lock(mutex_);
  }  // a sleeper has now either not yet checked, or begun to wait
  changed_.notify_all();
}

template <typename Predicate>
void Signal::wait_until(Predicate holds) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < 32; ++spin) {
      if (holds(value())) return;
      relax();
    }
    std::this_thread::yield();  // to the HTTP process, or to a preempted thread that holds a task
  } while (std::chrono::steady_clock::now() < deadline);

  std::unique_lock lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, [&] { return holds(value()); });
  --sleepers_;
}

ThreadPool::ThreadPool(int threads) : threads_(std::max(threads, 0)) {
  require(threads >= 1, "a pool needs at least one thread");
  try {
    for (int thread = 1; thread < threads; ++thread)
      threads_[thread].handle = std::thread([=, this] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  jobs_started_.add(1);
  jobs_started_.wake_sleepers();
  for (Thread& thread : threads_) {
    if (thread.handle.joinable()) thread.handle.join();
  }
}

void ThreadPool::run_job(int tasks) {
  tasks_left_.add(tasks);
  const auto boundary = [&](int thread) { return static_cast<int32_t>(ceil_div(int64_t{tasks} * thread, size())); };
  for (int thread = 0; thread < size(); ++thread) {
    threads_[thread].unclaimed.store({boundary(thread), boundary(thread + 1)}, std::memory_order_release);
  }
  jobs_started_.add(1);
  jobs_started_.wake_sleepers();
  work(0);
  tasks_left_.wait_until([](int left) { return left == 0; });
}

void ThreadPool::trace_job(int tasks) {
  if (tasks == 0) return;
  const auto began = std::chrono::steady_clock::now();
  for (int task = 0; task < tasks; ++task) call_(body_, task, threads_[0].scratch);
  trace_.push_back({tasks, std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count()});
}

// Each look at another thread's run is a cache miss. So a thread reports what it has done before it looks on, and stops
// looking once the job is over: the end of a job then never waits for a walk over all threads.
void ThreadPool::work(int thread) {
  for (int distance = 0; distance < size() && tasks_left_.value() > 0; ++distance) {
    const int done = drain((thread + distance) % size(), thread);
    if (done > 0 && tasks_left_.add(-done) == 0) tasks_left_.wake_sleepers();
  }
}

// Runs the tasks that are left in the owner's run, and returns how many. The owner takes the first, a thief the last.
int ThreadPool::drain(int owner, int thread) {
  std::atomic<Range>& unclaimed = threads_[owner].unclaimed;
  const bool is_own = owner == thread;
  int done = 0;
  for (Range range = unclaimed.load(); range.begin < range.end;) {
    const Range rest = is_own ? Range{range.begin + 1, range.end} : Range{range.begin, range.end - 1};
    if (!unclaimed.compare_exchange_weak(range, rest)) continue;
    call_(body_, is_own ? range.begin : rest.end, threads_[thread].scratch);
    ++done;
    range = rest;
  }
  return done;
}

void ThreadPool::serve(int thread) {
  for (uint32_t seen = 0; !stopping_;) {
    jobs_started_.wait_until([&](uint32_t started) { return started != seen; });
    seen = jobs_started_.value();
    work(thread);
  }
}

}  // namespace headrace
