// Kernel calls recorded in one step, to be replayed in others without Python in between.
#pragma once

#include <functional>
#include <vector>

#include "kernels.h"

namespace plimsoll {

// All that differs from one step to the next. Weights, buffers and the pool stay where they are.
struct Step {
  int rows;
  const Span* spans;
  int span_count;
  const int32_t* token_ids;
  const int32_t* positions;
};

class Program {
 public:
  template <class Args>
  void append(void (*kernel)(const Args&), Args args) {
    calls_.push_back([kernel, args](const Step& step) mutable {
      args.rows = step.rows;
      update(args, step);
      kernel(args);
    });
  }

  size_t size() const { return calls_.size(); }

  void replay(size_t first, size_t end, const Step& step) {
    for (size_t i = first; i < end; ++i) calls_.at(i)(step);
  }

 private:
  template <class Args>
  static void update(Args&, const Step&) {}
  static void update(EmbeddingArgs& args, const Step& step) {
    args.ids = step.token_ids;
    args.id_stride = 1;
  }
  static void update(RotaryArgs& args, const Step& step) {
    args.positions = step.positions;
    args.position_stride = 1;
  }
  static void update(AttentionArgs& args, const Step& step) { update_spans(args, step); }
  static void update(ConvolutionArgs& args, const Step& step) { update_spans(args, step); }
  static void update(RecurrenceArgs& args, const Step& step) { update_spans(args, step); }
  template <class Args>
  static void update_spans(Args& args, const Step& step) {
    args.spans = step.spans;
    args.span_count = step.span_count;
  }

  std::vector<std::function<void(const Step&)>> calls_;
};

}  // namespace plimsoll
