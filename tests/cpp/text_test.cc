#include "common/util/text.h"

#include <random>

#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

TEST(TextTest, SizesAreReadAsPeopleTypeThem) {
  for (const char* text : {"8G", "8g", "8GiB", "8 gb", " 8192 MiB ", "8589934592", "8589934592B"}) {
    EXPECT_EQ(Must(ParseBytes(text)), int64_t{8} << 30) << text;
  }
  EXPECT_EQ(Must(ParseBytes("1.5k")), 1536);
  for (const char* text : {"", "G", "-1G", "8X", "8iB", "nan", "inf", "1e30", "8 G B", "8,5G"}) {
    EXPECT_THAT(ParseBytes(text), Fails(absl::StatusCode::kInvalidArgument, "is not a size"))
        << text;
  }
}

TEST(TextTest, MalformedUtf8IsRefused) {
  EXPECT_TRUE(IsUtf8("a\xC3\xA9\xE2\x82\xAC\xF4\x8F\xBF\xBF"));
  for (const char* text :
       {"\x80", "\xC3", "\xC0\xAF", "\xE0\x80\xAF", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xFF"}) {
    EXPECT_FALSE(IsUtf8(text)) << Printable(text);
  }
}

TEST(TextTest, AnyBytesBecomePrintable) {
  EXPECT_EQ(Printable("é\x1b[0m\xFF"), "é\\u001b[0m\\xff");
  for (int seed = 0; seed < Rounds(2000); ++seed) {
    std::mt19937 random(seed);
    std::string bytes(random() % 400, '\0');
    for (char& byte : bytes) byte = static_cast<char>(random());
    ASSERT_OK(CheckName(Quote(bytes))) << "seed " << seed;
  }
}

}  // namespace
}  // namespace bufsrv::test
