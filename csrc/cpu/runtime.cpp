#include "csrc/cpu/runtime.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_cpu_dispatch.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace fulmen::cpu {

namespace {

thread_local bool is_serial = false;

// Small workspaces take turns in one block, which stays in the cache from call to call.
struct Arena {
  static constexpr int64_t kBytes = 8 << 20, kLargestPart = 2 << 20;

  alignas(64) char bytes[kBytes];
  int64_t used = 0;

  Arena() {}  // leaves the bytes, and so their pages, untouched
};

// at::parallel_for is inlined, so under clang it would mix LLVM's OpenMP with PyTorch's GNU one.
// The C entry point runs PyTorch's own copy. It drops an exception's type, so body must not throw.
void on_threads(int64_t threads, c10::function_ref<void(int64_t)> body) {
  const auto call = [](int64_t thread, int64_t, void* context) noexcept {
    (*static_cast<decltype(body)*>(context))(thread);
  };
  TORCH_CHECK(torch_parallel_for(0, threads, 1, call, &body) == AOTI_TORCH_SUCCESS,
              "fulmen: PyTorch could not run its threads");
}

}  // namespace

int thread_count() { return is_serial || at::in_parallel_region() ? 1 : at::get_num_threads(); }

SerialIfSmall::SerialIfSmall(double cycles) : before_(is_serial) { is_serial |= cycles < 20'000; }
SerialIfSmall::~SerialIfSmall() { is_serial = before_; }

void run_tasks(int64_t tasks, c10::function_ref<void(int64_t, int)> body) {
  run_tasks_in_order(tasks, body);
}

void run_tasks_in_order(int64_t tasks, c10::function_ref<void(int64_t, int)> body) {
  const int64_t threads = tasks > 1 ? std::min<int64_t>(tasks, thread_count()) : 1;
  if (threads == 1) {
    for (int64_t task = 0; task < tasks; ++task) {
      if (!is_serial) check_interrupt();
      body(task, 0);
    }
    return;
  }
  std::atomic<int64_t> next{0}, done{0};
  std::atomic<bool> stop{false};
  std::exception_ptr cause;
  on_threads(threads, [&](int64_t thread) {
    const StopWith stop_with(stop);
    try {
      for (int64_t task = next++; task < tasks; task = next++, ++done) {
        check_interrupt();
        body(task, static_cast<int>(thread));
      }
      // The caller's thread alone sees signals, so it keeps watch while the others finish.
      for (int64_t turn = 0; thread == 0 && done < tasks; ++turn) {
        check_interrupt();
        if (turn > 100) std::this_thread::yield();
      }
    } catch (const StopWith::Stopped&) {  // another thread holds the cause
    } catch (...) {
      if (!stop.exchange(true)) cause = std::current_exception();
    }
  });
  if (cause) std::rethrow_exception(cause);
}

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (address + bytes) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

std::shared_ptr<void> allocate(int64_t bytes) {
  alignas(64) static char nothing;
  if (bytes == 0) return {std::shared_ptr<void>(), &nothing};
  if (bytes <= Arena::kLargestPart && !at::globalContext().deterministicAlgorithms()) {
    thread_local const auto arena = std::make_shared<Arena>();
    if (arena.use_count() == 1) arena->used = 0;
    if (const int64_t first = arena->used; first + bytes <= Arena::kBytes) {
      arena->used += round_up(bytes, 64);
      return {arena, arena->bytes + first};
    }
  }
  // A tensor, so that the profiler sees it and deterministic mode fills it with NaN.
  auto owner = std::make_shared<at::Tensor>(at::cpu::empty({bytes}, at::kByte));
  advise_huge_pages(owner->data_ptr(), bytes);
  return {owner, owner->data_ptr()};
}

}  // namespace fulmen::cpu
