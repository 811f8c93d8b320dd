// A thread's copy of one chunk of keys or values. Each class counts keys from the chunk's first.
#pragma once

#include "csrc/cpu/attention/row_run.h"

namespace fulmen::cpu::FULMEN_ISA {

// One key head of one batch entry, in a [B,Sk,Hkv,dim] tensor.
struct KeyStream {
  Row first;
  int64_t step, keys, dim;    // `step` counts bytes
  const int32_t* renumbered;  // optional: a KeyTable's band

  KeyStream(const AttentionParams& p, const View& x, int64_t dim, int64_t stream,
            const std::vector<int32_t>* band = nullptr)
      : first(x.row(stream / p.kv_heads, 0, stream % p.kv_heads)),
        step(x.leading[1] * size_of(x.dtype)),
        keys(band ? std::ssize(*band) : p.keys),
        dim(dim),
        renumbered(band ? band->data() : nullptr) {}

  // A prefetch may ask for a key past the last.
  Row operator()(int64_t key) const {
    if (renumbered) key = renumbered[std::min(key, keys - 1)];
    return {first.data + key * step, first.dtype, first.stride};
  }

  // Asks for the `part`-th of `parts` of the chunk after this one. Its rows lie far apart, and
  // would otherwise be waited for one by one.
  void prefetch_after(Span chunk, int64_t part, int64_t parts) const {
    const int64_t count = std::min(kChunkKeys, keys - chunk.end);
    if (count <= 0) return;
    for (int64_t i = count * part / parts; i < count * (part + 1) / parts; ++i) {
      prefetch_row((*this)(chunk.end + i), dim);
    }
  }
};

// A short sequence's rows of one head lie far apart, and each would be waited for. So when a stream
// is the first of some neighbours, it asks for all of theirs, in the order of memory.
inline void prefetch_neighbours(const AttentionParams& p, int64_t stream) {
  constexpr int64_t kBytes = 256 << 10;
  const int64_t per_position = (p.dim + p.value_dim) * size_of(p.q.dtype);
  const int64_t bytes = (p.queries * p.group() + p.keys) * per_position;
  const int64_t together = std::min(p.kv_heads, kBytes / std::max<int64_t>(bytes, 1));
  const int64_t b = stream / p.kv_heads, head = stream % p.kv_heads;
  if (together < 2 || head % together != 0) return;
  const auto ask = [&](const View& x, int64_t length, int64_t group, int64_t dim) {
    const int64_t heads = std::min(together, p.kv_heads - head) * group;
    for (int64_t i = 0; i < length && x && x.leading[2] == dim; ++i) {
      prefetch_row(x.row(b, i, head * group), heads * dim);
    }
  };
  ask(p.q, p.queries, p.group(), p.dim), ask(p.k, p.keys, 1, p.dim),
      ask(p.v, p.keys, 1, p.value_dim);
  ask(p.grad_out, p.queries, p.group(), p.value_dim);
}

// As the left operand of a product with a run's PackedRows.
template <class Word>
class KeyRows {
 public:
  explicit KeyRows(int64_t dim) : stride_(padded_words<Word>(dim)), rows_(kChunkKeys, stride_) {}

  void copy(const KeyStream& source, Span chunk, int thread) const {
    const Matrix<Word> to = from(0, thread);
    if constexpr (kPerWord<Word> == 1) {
      return with_elements(source(chunk.begin), [&, own = source](const auto* data) {
        for (int64_t i = 0; i < chunk.size(); ++i) {
          data = reinterpret_cast<decltype(data)>(own(chunk.begin + i).data);
          convert(data, own.first.stride, to[i], 1, own.dim);
        }
      });
    }
    for (int64_t i = 0; i < chunk.size(); ++i)
      read_words(source(chunk.begin + i), source.dim, to[i]);
  }

  Matrix<Word> from(int64_t key, int thread) const {
    return {rows_.of(thread) + key * stride_, stride_};
  }

 private:
  int64_t stride_;
  Scratch<Word> rows_;
};

// As the right operand of a product with weights. NaN and inf are 0 here, or 0 · NaN would spoil
// the rows that do not see them.
template <class Word>
class FiniteKeys {
  using T = Accumulator<Word>;
  static constexpr int64_t kChunkWords = kChunkKeys / kPerWord<Word>;

 public:
  explicit FiniteKeys(int64_t dim)
      : strips_(kChunkWords, round_up(dim, kStrip<Word>)), is_finite_(1, kChunkKeys) {}

  // Returns whether all were finite. If not, is_finite() says which.
  bool copy(const KeyStream& source, Span chunk, int thread) const {
    const Strips<Word> to = from(0, thread);
    const int64_t words = words_for<Word>(chunk.size());
    pack_down([&](int64_t i) { return source(chunk.begin + i); }, chunk.size(), source.dim, to);
    Vec<uint32_t> nans{};  // 0 · x has an exponent only if it is NaN
    for (int64_t column = 0; column < source.dim; column += kLanes<Word>) {
      const Word* values = to.at(0, column);
      for (int64_t word = 0; word < words; ++word, values += kStrip<Word>) {
        nans |= Vec<uint32_t>(multiply_add(load(values), Vec<Word>{}, -Vec<T>{}));
      }
    }
    if (sum_lanes(Vec<T>(nans)) == 0) return true;
    for (int64_t key = 0; key < chunk.size(); ++key) make_finite(key, source.dim, thread);
    return false;
  }

  // From that even key on.
  Strips<Word> from(int64_t key, int thread) const {
    return {strips_.of(thread) + key / kPerWord<Word> * kStrip<Word>, kChunkWords * kStrip<Word>};
  }

  bool is_finite(int64_t key, int thread) const { return is_finite_.of(thread)[key]; }

 private:
  void make_finite(int64_t key, int64_t dim, int thread) const {
    bool& was_finite = is_finite_.of(thread)[key] = true;
    for (int64_t d = 0; d < dim; ++d) {
      Element<Word> parts[kPerWord<Word>];
      Word* word = from(0, thread).at(key / kPerWord<Word>, d);
      std::memcpy(static_cast<void*>(parts), word, sizeof parts);
      if (std::isfinite(static_cast<T>(parts[key % kPerWord<Word>]))) continue;
      parts[key % kPerWord<Word>] = 0, was_finite = false;
      std::memcpy(word, parts, sizeof parts);
    }
  }

  Scratch<Word> strips_;
  Scratch<bool> is_finite_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
