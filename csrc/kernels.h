// The entry points that every back end provides.
#pragma once

#include "csrc/attention.h"
#include "csrc/indexer.h"
#include "csrc/key_tables.h"
#include "csrc/matmul.h"
#include "csrc/merge.h"
#include "csrc/projection.h"
#include "csrc/quantize.h"
#include "csrc/repeat.h"

namespace fulmen {

// Only the indexer and attention are ever given an empty output.
struct Kernels {
  const char* name;
  void (*indexer)(const IndexerParams&, const IndexerJob&);
  void (*scale)(const ScaleParams&);
  void (*attention)(const AttentionParams&);
  void (*product)(const Product&);
  void (*repeat)(const RepeatParams&);
  void (*repeat_backward)(const RepeatParams&);
  void (*quantize)(const QuantizeParams&);
  void (*merge)(const MergeParams&);
  void (*finish_projection)(const ProjectionParams&);
  void (*key_ranges)(const KeyRangeParams&);
  void (*block_keys)(const BlockKeyParams&);
  void (*tail_keys)(const TailKeyParams&);
};

}  // namespace fulmen
