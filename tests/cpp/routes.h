// Every way that a conversion can run, behind one call, and a check of it against the reference.
#ifndef BUFSRV_TESTS_CPP_ROUTES_H_
#define BUFSRV_TESTS_CPP_ROUTES_H_

#include <optional>
#include <vector>

#include "bufsrv/conversion.h"
#include "bufsrv/layout.h"
#include "kernels/gpu/plan.h"
#include "tests/cpp/support.h"

namespace bufsrv::test {

using Bytes = std::vector<std::byte>;

enum class Route : uint8_t { kCpu, kEmulatedGpu, kGpu, kHostToGpu, kGpuToHost, kGpuToGpu };

struct Case {
  Layout from;
  Layout to;
  Conversion how = {};
  bool stacked = false;  // go through the stack's code, with the first axis as its items
  // Tells the planner what to pick. Only for the emulator and for one GPU.
  std::optional<kernels::Tuning> tuning = {};
};

// `src` and `dst` are the starts of the buffers that the case's layouts describe.
kernels::Problem MakeProblem(const Case& c, const std::byte* src, std::byte* dst);

// Memory on the GPU, exactly as large as asked, so that compute-sanitizer sees any overrun.
class GpuBytes {
 public:
  explicit GpuBytes(size_t size);
  explicit GpuBytes(const Bytes& bytes);
  GpuBytes(const GpuBytes&) = delete;
  GpuBytes& operator=(const GpuBytes&) = delete;
  ~GpuBytes();

  std::byte* data() const { return data_; }
  Bytes Download() const;

 private:
  std::byte* data_ = nullptr;
  size_t size_;
};

class RouteTest : public testing::TestWithParam<Route> {
 public:
  static auto AllRoutes() {
    return testing::Values(Route::kCpu, Route::kEmulatedGpu, Route::kGpu, Route::kHostToGpu,
                           Route::kGpuToHost, Route::kGpuToGpu);
  }
  static std::string Name(const testing::TestParamInfo<Route>& info);

 protected:
  void SetUp() override;

  // Whether the route gives the reference's bits, and leaves every other byte around them alone.
  static testing::AssertionResult Matches(const Case& c, const Bytes& src);
};

}  // namespace bufsrv::test

#endif  // BUFSRV_TESTS_CPP_ROUTES_H_
