// Walks along K through a quantized panel, whose layout kernels.h gives.
#pragma once

#include "codes.h"

namespace plimsoll {
namespace {

// Consecutive inputs of one group.
struct KBlock {
  const char* scales;
  ScaleType scale_type;
  const char* zero_points;  // or null
  const char* lines;
  int k;
};

template <int Bits>
int64_t quantized_panel_bytes(const Weights& weights) {
  const int header = scale_bytes(weights.scale_type) + weights.has_zero_points;
  return int64_t{kPanel} * (weights.group_count * header + weights.k * Bits / 8);
}

// Cuts each group into blocks of at most MaxK inputs.
template <int Bits, int MaxK>
class KBlocks {
 public:
  INLINE KBlocks(const Weights& weights, int panel)
      : at_(static_cast<const char*>(weights.panels) +
            panel * quantized_panel_bytes<Bits>(weights)),
        group_size_(weights.group_sizes),
        scale_type_(weights.scale_type),
        has_zero_points_(weights.has_zero_points),
        header_bytes_(kPanel * (scale_bytes(scale_type_) + has_zero_points_)) {}

  // Of the next block.
  int first() const { return first_; }
  const char* address() const { return at_; }

  int header_bytes() const { return header_bytes_; }

  INLINE KBlock next() {
    if (left_ == 0) {
      header_ = at_;
      at_ += header_bytes_;
      left_ = *group_size_++;
    }
    const char* zero_points = has_zero_points_ ? header_ + header_bytes_ - kPanel : nullptr;
    const KBlock block{header_, scale_type_, zero_points, at_, min(MaxK, left_)};
    at_ += block.k * (kPanel * Bits / 8);
    first_ += block.k;
    left_ -= block.k;
    return block;
  }

 private:
  const char *at_, *header_ = nullptr;
  const int32_t* group_size_;
  ScaleType scale_type_;
  bool has_zero_points_;
  int header_bytes_, first_ = 0, left_ = 0;
};

}  // namespace
}  // namespace plimsoll
