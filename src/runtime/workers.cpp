#include "runtime/workers.hpp"

#include <fmt/format.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "backend/denormals.hpp"
#include "deepnorm/error.hpp"
#include "runtime/engine.hpp"

namespace deepnorm {
namespace {

class JobQueue {
 public:
  using DoJob = std::function<void(std::size_t, const Worker&)>;

  JobQueue(const Engine& engine, const WorkerPlan& plan, std::size_t jobs, const DoJob& job)
      : engine_(engine), plan_(plan), jobs_(jobs), job_(job) {
    // Helpers spin, so more of them than cores would only take turns from the threads that work.
    const bool shares_kernels = engine.used.kind == BackendKind::simd;
    threads_ =
        std::max(plan.count, shares_kernels ? std::min(engine.used.threads, usable_cores()) : 0);
    may_help_ = shares_kernels && threads_ <= usable_cores();
    for (int i = 0; i < plan.count; ++i) pools_.emplace_back(may_help_ ? threads_ - 1 : 0);
  }

  bool run(const Progress& progress) {
    std::vector<std::jthread> threads;
    try {
      for (int i = 0; i < threads_; ++i) threads.emplace_back([this, i] { serve(i); });
      while (!wait_a_moment()) {
        if (progress && !progress(std::min(1.0, monitor_.share_done.load()))) {
          monitor_.stopping = true;
        }
      }
    } catch (const std::system_error& error) {
      abandon(std::make_exception_ptr(InputError(
          fmt::format("cannot start {} threads: {}. Lower --threads.", threads_, error.what()))));
    } catch (...) {
      abandon(std::current_exception());
    }
    threads.clear();
    if (error_) std::rethrow_exception(error_);
    return jobs_done_ == jobs_;
  }

 private:
  /// Returns whether all workers have finished.
  bool wait_a_moment() {
    std::unique_lock lock(mutex_);
    return finished_.wait_for(lock, std::chrono::milliseconds(100),
                              [this] { return workers_done_ == plan_.count; });
  }

  void abandon(std::exception_ptr error) {
    const std::lock_guard lock(mutex_);
    if (!error_) error_ = std::move(error);
    monitor_.stopping = true;
    for (ThreadPool& pool : pools_) pool.close();
  }

  void serve(int thread) {
    if (thread < plan_.count) {
      work(pools_[thread]);
      pools_[thread].close();
      const std::lock_guard lock(mutex_);
      ++workers_done_;
      finished_.notify_one();
    }
    // Each thread starts at another pool, which spreads the helpers.
    for (int i = 0; may_help_ && i < plan_.count; ++i) {
      ThreadPool& pool = pools_[(thread + i) % plan_.count];
      if (!pool.closed()) pool.help();
    }
  }

  void work(ThreadPool& pool) {
    try {
      const FlushDenormals flush;
      const std::unique_ptr<Backend> backend = engine_.make(pool);
      const Memory memory = backend->allocate(static_cast<Index>(plan_.elements));
      const Worker worker{*backend, memory.get(), monitor_};
      for (std::size_t next = next_job_++; next < jobs_; next = next_job_++) {
        job_(next, worker);
        ++jobs_done_;
      }
    } catch (const Worker::Stopped&) {
      return;
    } catch (...) {
      abandon(std::current_exception());
    }
  }

  const Engine& engine_;
  WorkerPlan plan_;
  std::size_t jobs_;
  const DoJob& job_;
  int threads_;
  bool may_help_;
  std::deque<ThreadPool> pools_;
  Worker::Monitor monitor_;
  std::atomic<std::size_t> next_job_{0};
  std::atomic<std::size_t> jobs_done_{0};
  std::mutex mutex_;
  std::condition_variable finished_;
  int workers_done_ = 0;
  std::exception_ptr error_;
};

}  // namespace

bool run_jobs(const Engine& engine, const WorkerPlan& plan, std::size_t jobs,
              const std::function<void(std::size_t, const Worker&)>& job,
              const Progress& progress) {
  return jobs == 0 || JobQueue(engine, plan, jobs, job).run(progress);
}

}  // namespace deepnorm
