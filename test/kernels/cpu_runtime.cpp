// A twin of csrc/cpu/runtime.cpp: guarded memory, and more threads than a small problem has tasks.
#include "csrc/cpu/runtime.h"
#include "test/emulator/guarded_memory.h"

namespace fulmen::cpu {

int thread_count() { return 7; }

SerialIfSmall::SerialIfSmall(double) : before_(false) {}
SerialIfSmall::~SerialIfSmall() = default;

void check_interrupt() {}

// Backwards, so that a task which needs an earlier one's result fails.
void run_tasks(int64_t tasks, c10::function_ref<void(int64_t, int)> body) {
  for (int64_t task = tasks - 1; task >= 0; --task) body(task, 6 - task % 7);
}

void run_tasks_in_order(int64_t tasks, c10::function_ref<void(int64_t, int)> body) {
  for (int64_t task = 0; task < tasks; ++task) body(task, task % 7);
}

std::shared_ptr<void> allocate(int64_t bytes) { return emulator::allocate_guarded(bytes); }

}  // namespace fulmen::cpu
