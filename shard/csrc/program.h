// Kernel calls recorded from one step, to be made again for others without Python in between.
#pragma once

#include <functional>
#include <vector>

#include "kernels.h"

namespace plimsoll {

// All that differs from one step to the next. Weights and buffers stay where they are.
struct Step {
  int rows;
  Batch batch;
  bool is_crowded;
};

class Program {
 public:
  template <class Args>
  void append(void (*kernel)(const Args&), Args args) {
    calls_.push_back([kernel, args](const Step& step) mutable {
      args.rows = step.rows;
      adapt(args, step);
      kernel(args);
    });
  }

  void run(const Step& step) {
    for (auto& call : calls_) call(step);
  }

 private:
  static void adapt(LinearArgs&, const Step&) {}
  static void adapt(NormArgs&, const Step&) {}
  static void adapt(AttentionArgs& args, const Step& step) { args.batch = step.batch; }
  static void adapt(ExpertsArgs& args, const Step& step) { args.is_crowded = step.is_crowded; }

  std::vector<std::function<void(const Step&)>> calls_;
};

}  // namespace plimsoll
