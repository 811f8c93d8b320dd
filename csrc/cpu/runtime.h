// Threads and memory for the CPU kernels. runtime.cpp takes both from PyTorch.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstddef>

#include "csrc/buffer.h"
#include "csrc/cpu/interrupt.h"
#include "csrc/view.h"

namespace fulmen::cpu {

int thread_count();

// While it lives, a call of so few cycles stays on this thread: waking others would take longer.
class SerialIfSmall {
 public:
  explicit SerialIfSmall(double cycles);
  ~SerialIfSmall();

 private:
  bool before_;
};

// Runs body(task, thread) for each task, on whichever thread is free. A result must therefore
// never depend on `thread`, which only picks scratch memory. Ctrl-C is checked between tasks.
void run_tasks(int64_t tasks, c10::function_ref<void(int64_t, int)> body);

// The same for tasks that may be tiny. Neighbours go to one thread, as they are in memory too.
template <class Body>
void run_tasks_in_runs(int64_t tasks, Body body) {
  const int64_t run = clamp(tasks / (16 * thread_count()), 1, 64);
  run_tasks(ceil_div(tasks, run), [&](int64_t number, int thread) {
    for (int64_t task = number * run; task < tasks && task < (number + 1) * run; ++task) {
      if (task % 8 == 7) check_interrupt();
      body(task, thread);
    }
  });
}

// The same, for tasks that may wait for earlier ones: none starts before those have.
void run_tasks_in_order(int64_t tasks, c10::function_ref<void(int64_t, int)> body);

// Asks for huge pages under a large new buffer: faulting it in 4 KiB at a time costs more than
// filling it.
void advise_huge_pages(void* data, size_t bytes);

// Uninitialised memory, aligned to a cache line.
std::shared_ptr<void> allocate(int64_t bytes);

template <class T>
using Buffer = BasicBuffer<T, allocate>;

// rows × columns elements for each thread.
template <class T>
class Scratch {
 public:
  Scratch(int64_t rows, int64_t columns)
      : buffer_{thread_count(), rows, round_up(columns, kLine)},
        stride_(rows * round_up(columns, kLine)) {}
  T* of(int thread) const { return buffer_.data() + thread * stride_; }

 private:
  static constexpr int64_t kLine = 64 / sizeof(T);
  Buffer<T> buffer_;
  int64_t stride_;
};

}  // namespace fulmen::cpu
