// The conversions on which the planner is measured.
#ifndef BUFSRV_BENCH_LAYOUTS_H_
#define BUFSRV_BENCH_LAYOUTS_H_

#include <algorithm>
#include <random>
#include <vector>

#include "bench/workbench.h"

namespace bufsrv::kernels {

struct Case {
  std::string name;
  DType from;
  DType to;
  Dims shape;  // of the source, in C order
  Dims axes;
  std::vector<Subscript> crop = {};
};

// A few hundred MB, with sizes that are tiny, round, odd or long.
inline Case RandomCase(int seed) {
  using enum DType;
  std::mt19937 random(seed);
  const auto pick = [&]<typename T>(const std::vector<T>& choices) {
    return choices[random() % choices.size()];
  };
  const auto between = [&](int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random() % (high - low + 1));
  };
  const std::vector<DType> types = {kUint8, kFloat16, kBFloat16, kFloat32, kFloat32, kFloat64};
  Case c = {.name = "", .from = pick(types), .to = pick(types), .shape = {}, .axes = {}};
  if (random() % 2 == 0) c.to = c.from;
  int64_t room = Workbench::kBytes / 2 / std::max(ItemSize(c.from), ItemSize(c.to));
  for (int64_t rank = between(2, 4); rank > 1 && room > 1000; --rank) {
    c.shape.push_back(pick(std::vector{between(2, 8), int64_t{16} << between(0, 5), between(9, 130),
                                       between(131, 1000)}));
    room /= c.shape.back();
  }
  c.shape.push_back(room);
  std::shuffle(c.shape.begin(), c.shape.end(), random);
  for (const int64_t size : c.shape) {
    c.axes.push_back(std::ssize(c.axes));
    c.crop.emplace_back(size > 130 && seed % 5 == 0 ? Range{size / 50, -size / 70} : Range{});
  }
  std::shuffle(c.axes.begin(), c.axes.end(), random);
  c.name = absl::StrCat(DTypeName(c.from), FormatDims(c.shape), seed % 5 == 0 ? " cropped" : "",
                        " by ", FormatDims(c.axes), " to ", DTypeName(c.to));
  return c;
}

inline absl::StatusOr<Problem> MakeProblem(const Case& c, std::byte* src, std::byte* dst) {
  ASSIGN_OR_RETURN(Layout from, Layout::Contiguous(c.from, c.shape));
  ASSIGN_OR_RETURN(from, from.Index(c.crop));
  ASSIGN_OR_RETURN(from, from.Permute(c.axes));
  ASSIGN_OR_RETURN(const Layout to, Layout::Contiguous(c.to, from.shape()));
  ASSIGN_OR_RETURN(Problem problem, Problem::Make(from, to, {}));
  problem.src = src + from.offset();
  problem.dst = dst;
  return problem;
}

}  // namespace bufsrv::kernels

#endif  // BUFSRV_BENCH_LAYOUTS_H_
