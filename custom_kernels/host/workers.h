// Threads that help whoever runs a launch. They are never joined, so they cannot hold up the process's exit.
#pragma once

#include <pthread.h>

#include <functional>

namespace msl::detail {

class Workers {
 public:
  // Calls `work` at least once, and in up to `count` threads at a time. This one is the first of them, unless
  // its stack is too small for a kernel's arrays, as that of MLX's streams is on macOS.
  static void share(int count, const std::function<void()>& work) {
    static thread_local const bool takes_part = stack_bytes() >= STACK_BYTES / 4;
    if (takes_part && count == 1) return work();
    Job job{work, count - takes_part};
    const bool has_help = instance().post(job);
    const bool waits = has_help && !takes_part;
    if (!waits) work();
    instance().finish(job, waits);
  }

 private:
  struct Job {
    const std::function<void()>& work;
    int wanted, running = 0;
    bool done = false;
    Job* next = nullptr;
  };

  static constexpr size_t STACK_BYTES = 8 << 20;

  static size_t stack_bytes() {
#ifdef __APPLE__
    return pthread_get_stacksize_np(pthread_self());
#else
    pthread_attr_t attributes;
    size_t bytes = 0;
    if (pthread_getattr_np(pthread_self(), &attributes)) return bytes;
    pthread_attr_getstacksize(&attributes, &bytes);
    pthread_attr_destroy(&attributes);
    return bytes;
#endif
  }

  static Workers& instance() {
    static Workers workers;
    // A child of fork has none of the threads, and the mutex may have been held by one.
    static const int once = pthread_atfork(nullptr, nullptr, [] { workers = {}; });
    (void)once;
    return workers;
  }

  // Returns whether there is any thread to take the job.
  bool post(Job& job) {
    pthread_mutex_lock(&mutex);
    while (threads < job.wanted && start_thread()) ++threads;
    job.next = jobs;
    jobs = &job;
    for (int i = 0; i < job.wanted; ++i) pthread_cond_signal(&posted);
    const bool any = threads;
    pthread_mutex_unlock(&mutex);
    return any;
  }

  void finish(Job& job, bool waits) {
    pthread_mutex_lock(&mutex);
    while (waits && !job.done) pthread_cond_wait(&finished, &mutex);
    Job** link = &jobs;
    while (*link != &job) link = &(*link)->next;
    *link = job.next;
    while (job.running) pthread_cond_wait(&finished, &mutex);
    pthread_mutex_unlock(&mutex);
  }

  bool start_thread() {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_t thread;
    const int error = pthread_create(&thread, &attributes, serve, this);
    pthread_attr_destroy(&attributes);
    return !error;
  }

  static void* serve(void* pool) {
    Workers& self = *static_cast<Workers*>(pool);
    for (pthread_mutex_lock(&self.mutex);;) {
      Job* job = self.jobs;
      while (job && !job->wanted) job = job->next;
      if (!job) {
        pthread_cond_wait(&self.posted, &self.mutex);
        continue;
      }
      --job->wanted;
      ++job->running;
      pthread_mutex_unlock(&self.mutex);
      job->work();
      pthread_mutex_lock(&self.mutex);
      --job->running;
      job->done = true;
      pthread_cond_broadcast(&self.finished);
    }
  }

  // POSIX's types, since these have no destructors to run at exit while threads still wait on them.
  pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t posted = PTHREAD_COND_INITIALIZER, finished = PTHREAD_COND_INITIALIZER;
  Job* jobs = nullptr;
  int threads = 0;
};

}  // namespace msl::detail
