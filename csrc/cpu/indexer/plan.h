// Cuts the query rows into pieces of bounded workspace.
//
// A *tile* is 64 keys. A *group* is a few queries whose heads together fill one product. A *band*
// is a few groups that share one pass over the teacher's keys. A *block* is the bands whose
// workspace exists at once. Each piece covers only the tiles that its own queries see.
#pragma once

#include <vector>

#include "csrc/cpu/runtime.h"
#include "csrc/indexer.h"

namespace fulmen::cpu {

constexpr int64_t kTileKeys = 64;  // one uint64_t of sign bits
constexpr int64_t kBandQueries = 48;
constexpr int64_t kTilesPerCheck = 256;  // for Ctrl-C

struct Queries {
  int64_t batch = 0, first = 0, count = 0;
  Span tiles;
  // In the [query][key] workspaces, the i-th query's key s is at origin + i · stride + s.
  int64_t origin = 0, stride = 0;
  int64_t first_row = 0;  // counted in the block
  int64_t end = 0;        // of the keys that they see

  // The keys of a tile that the products cover, in whole vectors.
  int64_t keys_in(int64_t tile, int64_t pool_size = 1) const {
    return clamp(round_up(end * pool_size - tile * kTileKeys, 16), 16, kTileKeys);
  }

  int64_t offset(int64_t i, int64_t key) const { return origin + i * stride + key; }
};

struct Group : Queries {
  int64_t sign_origin = 0;  // of its sign words, [tile][query][head]
};

struct Block {
  std::vector<Queries> bands;
  std::vector<Group> groups;
  int64_t rows = 0, pairs = 0, sign_words = 0;

  Span batches() const { return {bands.front().batch, bands.back().batch + 1}; }
};

class Plan {
 public:
  explicit Plan(const IndexerParams& params);

  Span visible(int64_t batch, int64_t query) const { return visible_[batch * queries_ + query]; }
  // The tiles that the queries of a batch entry need.
  Span tiles(int64_t batch) const { return tiles_[batch]; }

  std::vector<Block> blocks;
  int64_t group_queries = 0;                  // in a full group
  int64_t tiles_in_use = 0, tile_visits = 0;  // a visit is by one group
  // The most that one row, or one block, holds.
  int64_t max_keys = 0, max_tiles = 0, max_rows = 0;
  int64_t max_pairs = 0, max_sign_words = 0, max_groups = 0, max_batches = 0;

 private:
  Span tiles_needed(int64_t batch, int64_t query) const;
  Queries take_band(int64_t batch, int64_t first) const;
  void add_band(Queries band, Block& block) const;

  int64_t queries_, heads_, unscored_keys_, bytes_per_tile_, bytes_per_query_;
  Buffer<Span> visible_, tiles_;
};

}  // namespace fulmen::cpu
