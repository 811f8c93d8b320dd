#include "csrc/cpu/indexer/plan.h"

#include <algorithm>

namespace fulmen::cpu {
namespace {

constexpr int64_t kGroupRows = 192;  // queries × heads
// A block ends once it is worth its barriers and feeds every thread, and at kMaxBytes in any case.
// Ranks that share a teacher may differ in threads, so their blocks always run to kMaxBytes.
// Scores alone have fewer barriers, and gain from staying in each thread's L2 cache.
constexpr int64_t kEnoughBytes = 4 << 20, kEnoughScoreBytes = 256 << 10;
constexpr int64_t kMaxBytes = 128 << 20;
// Keeps the rows of a workspace out of each other's cache sets.
constexpr int64_t kRowPadding = 16;

}  // namespace

Plan::Plan(const IndexerParams& p)
    : queries_(p.queries),
      heads_(p.heads),
      unscored_keys_(p.unscored_keys),
      visible_{p.batch, p.queries},
      tiles_{p.batch} {
  const int64_t value_bytes = p.q.dtype == Dtype::kFloat64 ? 8 : 4;
  const bool sharded(p.teacher.group), gradients = p.dq || sharded;
  bytes_per_tile_ = kTileKeys * value_bytes * (p.teacher.q ? 2 * p.teacher.pool_size : 1) +
                    (gradients ? 8 * p.heads : 0);
  bytes_per_query_ = (kRowPadding + (gradients ? p.heads * p.dim : 0)) * value_bytes;
  group_queries = clamp(kGroupRows / std::max<int64_t>(p.heads, 1), 1, kBandQueries);

  for (int64_t b = 0; b < p.batch; ++b) {
    tiles_[b] = {};
    for (int64_t t = 0; t < p.queries; ++t) {
      const Span keys = visible_[b * p.queries + t] = p.visible(b, t);
      max_keys = std::max(max_keys, keys.size());
      tiles_[b] = tiles_[b].hull(tiles_needed(b, t));
    }
  }

  const int64_t threads = thread_count();
  const int64_t enough =
      p.teacher.q || gradients ? kEnoughBytes : std::min(kEnoughBytes, threads * kEnoughScoreBytes);
  int64_t bytes = 0;
  for (int64_t b = 0; b < p.batch; ++b) {
    for (int64_t t = 0; t < p.queries;) {
      const Queries band = take_band(b, t);
      const int64_t more = band.count * (band.tiles.size() * bytes_per_tile_ + bytes_per_query_);
      if (blocks.empty() || bytes + more > kMaxBytes ||
          (!sharded && bytes >= enough && blocks.back().bands.size() % threads == 0)) {
        blocks.emplace_back();
        bytes = 0;
      }
      add_band(band, blocks.back());
      bytes += more;
      t += band.count;
    }
  }

  for (const Block& block : blocks) {
    for (const Group& group : block.groups) tile_visits += group.tiles.size();
    max_rows = std::max(max_rows, block.rows);
    max_pairs = std::max(max_pairs, block.pairs);
    max_sign_words = std::max(max_sign_words, block.sign_words);
    max_groups = std::max<int64_t>(max_groups, block.groups.size());
    max_batches = std::max(max_batches, block.batches().size());
  }
  for (int64_t b = 0; b < p.batch; ++b) {
    tiles_in_use += tiles_[b].size();
    max_tiles = std::max(max_tiles, tiles_[b].size());
  }
}

Span Plan::tiles_needed(int64_t batch, int64_t query) const {
  const Span keys = visible(batch, query);
  if (keys.size() <= unscored_keys_) return {};
  return {keys.begin / kTileKeys, ceil_div(keys.end, kTileKeys)};
}

// The next band: shorter than kBandQueries where the rows end, where it would be too large, or
// where the next query's many keys are not its own, as in packed decoding.
Queries Plan::take_band(int64_t batch, int64_t first) const {
  Queries band{batch, first, 1, tiles_needed(batch, first)};
  for (; band.count < std::min(kBandQueries, queries_ - first); ++band.count) {
    const Span next = tiles_needed(batch, first + band.count), tiles = band.tiles.hull(next);
    if (!band.tiles.empty() && next.size() >= 4 && band.tiles.overlap(next).size() <= 1) break;
    if (tiles.size() * bytes_per_tile_ + bytes_per_query_ > kMaxBytes / (band.count + 1)) break;
    band.tiles = tiles;
  }
  return band;
}

void Plan::add_band(Queries band, Block& block) const {
  band.stride = band.tiles.size() * kTileKeys + kRowPadding;
  band.origin = block.pairs - band.tiles.begin * kTileKeys;
  block.pairs += band.count * band.stride;
  band.first_row = block.rows;
  block.rows += band.count;

  for (int64_t i = 0; i < band.count; i += group_queries) {
    Group group{band, block.sign_words};
    group.first += i;
    group.count = std::min(group_queries, band.count - i);
    group.origin += i * band.stride;
    group.tiles = {}, group.end = 0;
    for (int64_t t = group.first; t < group.first + group.count; ++t) {
      group.tiles = group.tiles.hull(tiles_needed(band.batch, t));
      group.end = std::max(group.end, visible(band.batch, t).end);
    }
    band.end = std::max(band.end, group.end);
    block.sign_words += group.tiles.size() * group.count * heads_;
    block.groups.push_back(group);
  }
  block.bands.push_back(band);
}

}  // namespace fulmen::cpu
