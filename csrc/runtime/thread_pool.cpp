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

void ThreadPool::work(int thread) {
  int done = 0;
  for (int distance = 0; distance < size(); ++distance) {
    std::atomic<Range>& unclaimed = threads_[(thread + distance) % size()].unclaimed;
    const bool own = distance == 0;
    for (Range range = unclaimed.load(); range.begin < range.end;) {
      const Range rest = own ? Range{range.begin + 1, range.end} : Range{range.begin, range.end - 1};
      if (!unclaimed.compare_exchange_weak(range, rest)) continue;
      call_(body_, own ? range.begin : rest.end, threads_[thread].scratch);
      ++done;
      range = rest;
    }
  }
  if (done > 0 && tasks_left_.add(-done) == 0) tasks_left_.wake_sleepers();
}

void ThreadPool::serve(int thread) {
  for (uint32_t seen = 0; !stopping_;) {
    jobs_started_.wait_until([&](uint32_t started) { return started != seen; });
    seen = jobs_started_.value();
    work(thread);
  }
}

}  // namespace headrace
