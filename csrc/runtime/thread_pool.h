// Runs numbered tasks on all threads, the caller's included.
//
// Each thread starts on a run of neighbouring tasks, so that it streams through memory, and then steals from the ends
// of the others' runs. A job waits for tasks, never for threads: one that is asleep or preempted holds nobody up.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/memory.h"

namespace headrace {

// A counter that threads can wait on. They spin briefly and then sleep.
class alignas(64) Signal {
 public:
  int value() const { return value_.load(); }
  int add(int amount) { return value_.fetch_add(amount) + amount; }
  void wake_sleepers();
  template <typename Predicate>
  void wait_until(Predicate holds);

 private:
  std::atomic<int> value_ = 0, sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
};

// What a trace notes of one call of ThreadPool::run.
struct Job {
  int tasks;
  double seconds;  // of all its tasks, on one thread
};

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(threads_.size()); }

  // For what one job leaves to the next.
  Scratch& shared_scratch() { return shared_scratch_; }

  // Calls body(task, scratch) for each task below `tasks`, with the running thread's scratch. One caller at a time.
  template <typename Body>
  void run(int tasks, const Body& body) {
    if (!is_tracing_ && (tasks <= 1 || size() == 1)) {
      for (int task = 0; task < tasks; ++task) body(task, threads_[0].scratch);
      return;
    }
    body_ = &body;
    call_ = [](const void* erased, int task, Scratch& scratch) { (*static_cast<const Body*>(erased))(task, scratch); };
    is_tracing_ ? trace_job(tasks) : run_job(tasks);
  }

  // The same for each row, in tasks of `grain` rows.
  template <typename Body>
  void run_rows(int rows, int grain, const Body& body) {
    run(ceil_div(rows, grain), [&](int task, Scratch& scratch) {
      for (int row = task * grain; row < std::min(rows, (task + 1) * grain); ++row) body(row, scratch);
    });
  }

  // In a trace, work is cut up for all threads as usual, but the caller runs every task. So a machine with few cores
  // can show what one with many would have to share out.
  void set_tracing(bool is_on) { is_tracing_ = is_on; }
  std::vector<Job> take_trace() { return std::exchange(trace_, {}); }  // the jobs since the last call

 private:
  // Without this alignment Clang calls libatomic, which is not linked, and the module fails to load.
  struct alignas(8) Range {
    int32_t begin, end;
  };
  struct alignas(64) Thread {
    std::atomic<Range> unclaimed = Range{0, 0};
    alignas(64) Scratch scratch;
    std::thread handle;
  };

  void run_job(int tasks);
  void trace_job(int tasks);
  void work(int thread);
  int drain(int owner, int thread);
  void serve(int thread);
  void stop();

  std::vector<Thread> threads_;
  Scratch shared_scratch_;
  bool is_tracing_ = false;
  std::vector<Job> trace_;
  // Read only by a thread that holds a task, and so never while the next job is being set up.
  const void* body_ = nullptr;
  void (*call_)(const void*, int, Scratch&) = nullptr;
  std::atomic<bool> stopping_ = false;
  Signal jobs_started_, tasks_left_;
};

}  // namespace headrace
