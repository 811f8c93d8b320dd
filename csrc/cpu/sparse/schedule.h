// Shares tiles of queries among threads so that the keys' gradient needs no locks, atomics or
// copies.
//
// While there is a stream for each thread, a thread takes a whole one. The others go in blocks.
// The threads first share a block's tiles, and each tile leaves its terms in a *place*. Then they
// share the keys, and each *owner* adds the terms of its own. Either way a key's terms are added in
// the queries' order, so the bits do not depend on the number of threads.
#pragma once

#include "csrc/cpu/sparse/query_tile.h"

namespace fulmen::cpu::FULMEN_ISA {

struct Owner {
  int64_t number, of;

  // A hash, so that the keys near the diagonal, which most queries select, have many owners.
  bool owns(int64_t key) const {
    return static_cast<uint32_t>(key / 32) * 0x9e3779b9u * uint64_t(of) >> 32 == uint64_t(number);
  }
};

class QuerySchedule {
 public:
  // `query_bytes` is about what one query's terms take, or 0 if there is no gradient.
  QuerySchedule(int64_t streams, int64_t queries, int64_t tile, double query_bytes)
      : streams_(streams),
        queries_(queries),
        tile_(tile),
        tiles_(ceil_div(queries, tile)),
        has_gradient_(query_bytes > 0) {
    const int64_t threads = thread_count();
    places = threads, slots = 0;
    if (!has_gradient_) return;
    whole_ = streams >= 4 * threads ? streams : streams - streams % threads;
    const int64_t rest = streams - whole_;
    slots = whole_ > 0 ? threads : 0;
    if (rest == 0) return;
    // Every owner reads every place, so a stream has few owners where several streams can run.
    together_ = ceil_div(rest, ceil_div(rest, std::max<int64_t>(threads / 4, 1)));
    owners_ = threads / together_, slots = std::max(slots, together_);
    const double per_thread =
        std::clamp(0x1p21 / (query_bytes * tile), tile > 1 ? 1.0 : 2.0, 256.0);
    block_ = clamp(static_cast<int64_t>(per_thread) * owners_, 1, std::max<int64_t>(tiles_, 1));
    places = std::max(whole_ > 0 ? threads : 0, together_ * block_);
  }

  // Calls prepare(stream, queries, place, thread), later add(slot, place, owner), and at a stream's
  // end write(slot, stream). A slot is KeySums'.
  template <class Prepare, class Add, class Write>
  void run(Prepare prepare, Add add, Write write) const {
    if (!has_gradient_) return run_without_gradient(prepare);
    run_tasks_in_runs(whole_, [&](int64_t stream, int thread) {
      for (int64_t tile = 0; tile < tiles_; ++tile) {
        if (tile > 0) check_interrupt();
        prepare(stream, queries_of(tile), thread, thread);
        add(thread, thread, Owner{0, 1});
      }
      write(thread, stream);
    });
    run_in_blocks(prepare, add, write);
  }

  int64_t places, slots;

 private:
  Span queries_of(int64_t tile) const {
    return {tile * tile_, std::min(queries_, (tile + 1) * tile_)};
  }

  // Neighbouring queries tend to select the same keys, so they stay together. The last have the
  // most, and go first.
  template <class Prepare>
  void run_without_gradient(Prepare prepare) const {
    const int64_t all = streams_ * tiles_;
    const int64_t run = tile_ > 1 ? 1 : clamp(all / (16 * thread_count()), 1, 8);
    run_tasks(ceil_div(all, run), [&](int64_t task, int thread) {
      for (int64_t i = task * run; i < std::min(all, (task + 1) * run); ++i) {
        prepare(i / tiles_, queries_of(tiles_ - 1 - i % tiles_), thread, thread);
      }
    });
  }

  template <class Prepare, class Add, class Write>
  void run_in_blocks(Prepare prepare, Add add, Write write) const {
    for (int64_t stream = whole_; stream < streams_; stream += together_) {
      const int64_t streams = std::min(together_, streams_ - stream);
      for (int64_t first = 0; first < tiles_; first += block_) {
        const int64_t count = std::min(block_, tiles_ - first);
        run_tasks(streams * count, [&](int64_t place, int thread) {
          prepare(stream + place / count, queries_of(first + place % count), place, thread);
        });
        run_tasks(streams * owners_, [&](int64_t task, int) {
          const int64_t i = task / owners_;
          for (int64_t tile = 0; tile < count; ++tile) {
            add(i, i * count + tile, Owner{task % owners_, owners_});
          }
        });
      }
      for (int64_t i = 0; i < streams; ++i) write(i, stream + i);
    }
  }

  int64_t streams_, queries_, tile_, tiles_;
  bool has_gradient_;
  int64_t whole_ = 0, together_ = 1, owners_ = 1, block_ = 1;
};

}  // namespace fulmen::cpu::FULMEN_ISA
