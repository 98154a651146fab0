// The header parsers, on damaged copies of good files. scripts/fuzz goes much further.
#include <random>

#include "common/files/npy.h"
#include "common/files/safetensors.h"
#include "tests/cpp/support.h"
#include "tests/fuzz/header_checks.h"

namespace bufsrv::test {
namespace {

void CheckDamagedCopies(const std::string& good, bool (*check)(absl::string_view)) {
  ASSERT_TRUE(check(good));
  std::mt19937 random(good.size());
  int taken = 0;
  const int rounds = Rounds(20'000);
  for (int round = 0; round < rounds; ++round) {
    std::string bytes = good;
    for (int changes = 1 + round % 3; changes > 0; --changes) {
      const char other = good[random() % good.size()];
      bytes[random() % bytes.size()] = random() % 4 == 0 ? static_cast<char>(random()) : other;
    }
    if (round % 10 == 0) bytes.resize(random() % bytes.size());
    taken += check(bytes) ? 1 : 0;
  }
  EXPECT_GT(taken, 0);
  EXPECT_LT(taken, rounds);
}

TEST(HeaderTest, Safetensors) {
  files::Header header = {{{"a", Must(Layout::Contiguous(DType::kBool, {3})), 0},
                           {"b\"", Must(Layout::Contiguous(DType::kFloat32, {2, 1})), 0},
                           {"c", Must(Layout::Contiguous(DType::kInt8, {0})), 0}},
                          {{"k", "v"}}};
  CheckDamagedCopies(Must(files::WriteSafetensorsHeader(header)) + std::string(11, 'x'), CheckFile);
}

TEST(HeaderTest, Npy) {
  const Layout layout = Must(Layout::Contiguous(DType::kInt16, {2, 3}));
  CheckDamagedCopies(Must(files::WriteNpyHeader(layout)) + std::string(12, 'x'), CheckFile);
}

TEST(HeaderTest, EveryDTypeComesBackFromEachFormatThatHasIt) {
  for (int i = 0; i < kDTypeCount; ++i) {
    const auto dtype = static_cast<DType>(i);
    SCOPED_TRACE(DTypeName(dtype));
    EXPECT_EQ(Must(ParseDType(DTypeName(dtype))), dtype);
    const Layout layout = Must(Layout::Contiguous(dtype, {2, 3}));
    files::Header header = {{{"a", layout, 0}}};
    int formats = 0;
    for (const auto& written :
         {files::WriteNpyHeader(layout), files::WriteSafetensorsHeader(header)}) {
      if (!written.ok()) continue;
      const std::string file = *written + std::string(layout.nbytes(), 'x');
      const auto read = [&](int64_t position, int64_t bytes) {
        return file.substr(position, bytes);
      };
      const Layout back = Must(files::ReadHeader(std::ssize(file), read)).arrays.at(0).layout;
      EXPECT_EQ(back.dtype(), dtype);
      EXPECT_EQ(back.shape(), layout.shape());
      ++formats;
    }
    EXPECT_GT(formats, 0);
  }
}

TEST(HeaderTest, Index) {
  CheckDamagedCopies(R"({"metadata": {"n": [1]}, "weight_map": {"a": "x./y", "b": "z"}})",
                     CheckIndex);
}

}  // namespace
}  // namespace bufsrv::test
