// The daemon's side of channels, without a socket.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <random>

#include "tests/cpp/open_store.h"
#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

using absl::StatusCode;
using server::RequestId;

class ChannelsTest : public testing::Test {
 protected:
  uint64_t OpenSession() {
    const uint64_t session = Must(store_.holds().OpenSession(1));
    const auto board = Must(HostMemory()->Allocate(sizeof(ring::Board)));
    channels_.SetBoard(session, Fd(dup(board->descriptor())));
    return session;
  }
  void EndSession(uint64_t session) {
    store_.holds().EndSession(session);
    channels_.EndSession(session);
  }

  absl::StatusOr<v1::Endpoint> OpenWriter(RequestId holder, Mode mode = Mode::kBroadcast,
                                          std::optional<bool> reset = {}) {
    auto writer = channels_.OpenWriter({holder, "c", 100, 3, mode, Device::Cpu(), reset});
    if (writer.ok()) channels_.Begin(holder);
    return writer;
  }
  absl::StatusOr<v1::Endpoint> OpenReader(RequestId holder) {
    absl::StatusOr<v1::Endpoint> answer;
    channels_.OpenReader(holder, "c", false, [&](const auto& given) { answer = given; });
    return answer;
  }

  // Null if the page is gone.
  std::unique_ptr<Region> Map(uint32_t page, int64_t& bytes) {
    const Fd descriptor = channels_.DescriptorOf(page);
    struct stat facts = {};
    if (fstat(descriptor.get(), &facts) != 0) return nullptr;
    return Must(MapHostMemory(descriptor, bytes = facts.st_size));
  }

  OpenStore store_{{}};
  server::Channels& channels_ = store_.channels();
};

TEST_F(ChannelsTest, GarbageInThePagesBreaksNoBooks) {
  for (int seed = 0; seed < Rounds(30); ++seed) {
    std::mt19937_64 random(seed);
    const auto mode = static_cast<Mode>(seed % 3);
    std::vector<RequestId> holders = {{OpenSession(), 1}};
    std::vector<uint32_t> pages;
    for (uint64_t step = 2; step < 300; ++step) {
      const RequestId old = holders[random() % holders.size()];
      const RequestId fresh = {random() % 2 == 0 ? old.session : OpenSession(), step};
      holders.push_back(fresh);
      switch (random() % 10) {
        case 0:
          if (const auto writer = OpenWriter(fresh, mode, random() % 4 == 0); writer.ok()) {
            pages.insert(pages.end(), {writer->page(), writer->ring().page()});
          }
          break;
        case 1:
          OpenReader(fresh).IgnoreError();
          break;
        case 2:
          channels_.Detach(old, static_cast<EndReason>(random() % 3));
          break;
        case 3:
          random() % 2 == 0 ? channels_.Release(old) : EndSession(old.session);
          break;
        case 4:
          channels_.NoteProgress(old, random() % 8);
          break;
        case 5:
          channels_.ReplaceSlot(old, static_cast<int>(random() % 5) - 1, 0).IgnoreError();
          channels_.SurveyFor(old).IgnoreError();
          break;
        case 6:
          for (const v1::Channel& facts : channels_.List("")) {
            EXPECT_LE(facts.depth(), 6 * facts.writers_size());
          }
          break;
        default:
          int64_t bytes = 0;
          const auto page = pages.empty() ? nullptr : Map(pages[random() % pages.size()], bytes);
          auto* const words = page ? reinterpret_cast<uint64_t*>(page->data()) : nullptr;
          for (int64_t word = 0; word < std::min<int64_t>(bytes, 8192) / 8; ++word) {
            words[word] = random() >> random() % 64;
          }
      }
    }
    for (const RequestId& holder : holders) EndSession(holder.session);
    channels_.Delete("c");
    ASSERT_TRUE(store_.allocator().empty()) << "seed " << seed;
    for (const uint32_t page : pages) ASSERT_FALSE(channels_.DescriptorOf(page).valid());
  }
}

TEST_F(ChannelsTest, AReaderThatCancelsItsOpenLeavesTheFramesForTheNext) {
  const uint64_t session = OpenSession();
  const v1::Endpoint writer = Must(OpenWriter({session, 1}));
  int64_t bytes = 0;
  const auto page = Map(writer.ring().page(), bytes);
  reinterpret_cast<ring::RingHeader*>(page->data())->head.Store(2);
  channels_.Detach({session, 1}, EndReason::kClosed);
  ASSERT_OK(OpenReader({session, 2}));
  channels_.Detach({session, 2}, EndReason::kOpenCancelled);
  ASSERT_OK(OpenReader({session, 3}));
  EXPECT_EQ(channels_.List("").at(0).readers(0).lag(), 2);
  EXPECT_EQ(Must(channels_.SurveyFor({session, 3})).writers_size(), 1);
}

TEST_F(ChannelsTest, AWriterThatCancelsItsOpenNeitherEndsTheStreamNorHidesItsEnd) {
  const uint64_t session = OpenSession();
  uint64_t hold = 0;
  for (const EndReason reason : {EndReason::kClosed, EndReason::kLost, EndReason::kOpenCancelled}) {
    const RequestId first = {session, ++hold};
    const RequestId second = {session, ++hold};
    const RequestId reader = {session, ++hold};
    ASSERT_OK(OpenWriter(first));
    ASSERT_OK(OpenWriter(second));
    ASSERT_OK(OpenReader(reader));
    const uint64_t epoch = Must(channels_.SurveyFor(reader)).epoch();
    channels_.Detach(first, reason);
    channels_.Detach(second, EndReason::kOpenCancelled);
    EXPECT_EQ(Must(channels_.SurveyFor(reader)).epoch() - epoch,
              reason == EndReason::kClosed ? 1 : 0);
  }
}

TEST_F(ChannelsTest, AWriterIsNoPartOfTheStreamUntilItBegins) {
  const uint64_t session = OpenSession();
  ASSERT_OK(OpenWriter({session, 1}));
  ASSERT_OK(OpenReader({session, 2}));
  for (const uint64_t attaching : {3, 4}) {
    ASSERT_OK(channels_.OpenWriter(
        {{session, attaching}, "c", 100, 3, Mode::kBroadcast, Device::Cpu(), false}));
  }
  channels_.Detach({session, 1}, EndReason::kClosed);
  ASSERT_OK(OpenWriter({session, 5}));
  channels_.Release({session, 3});
  channels_.Begin({session, 4});
  std::vector<uint64_t> epochs;
  const v1::SurveyResponse survey = Must(channels_.SurveyFor({session, 2}));
  epochs.reserve(survey.writers_size());
  for (const auto& writer : survey.writers()) epochs.push_back(writer.epoch());
  EXPECT_THAT(epochs, testing::ElementsAre(0, 1, 1));
}

TEST_F(ChannelsTest, AWriterThatCancelsItsOpenAfterItHasJoinedTwoEpochsIsLost) {
  const uint64_t session = OpenSession();
  ASSERT_OK(OpenWriter({session, 1}));
  ASSERT_OK(OpenReader({session, 2}));
  ASSERT_OK(OpenWriter({session, 3}));
  channels_.Detach({session, 1}, EndReason::kClosed);
  ASSERT_OK(OpenWriter({session, 4}));
  channels_.Detach({session, 3}, EndReason::kOpenCancelled);
  EXPECT_EQ(Must(channels_.SurveyFor({session, 2})).writers(1).state(), v1::Writer::STATE_LOST);
}

TEST_F(ChannelsTest, ALateRequestToReplaceASlotLeavesItsNewMemoryAlone) {
  const RequestId writer = {OpenSession(), 1};
  int64_t bytes = 0;
  const auto page = Map(Must(OpenWriter(writer)).ring().page(), bytes);
  const ring::Word& buffer =
      reinterpret_cast<ring::Slot*>(page->data() + sizeof(ring::RingHeader))->buffer;
  const uint64_t first = buffer.Load();
  ASSERT_OK(channels_.ReplaceSlot(writer, 0, first));
  const uint64_t second = buffer.Load();
  EXPECT_NE(second, first);
  for (const uint64_t seen : {first, uint64_t{0}}) {
    ASSERT_OK(channels_.ReplaceSlot(writer, 0, seen));
  }
  EXPECT_EQ(buffer.Load(), second);
}

TEST_F(ChannelsTest, ASessionThatHasEndedAttachesNothing) {
  const uint64_t session = OpenSession();
  EndSession(session);
  EXPECT_THAT(OpenWriter({session, 2}), Fails(StatusCode::kUnavailable, "has ended"));
  EXPECT_TRUE(channels_.List("").empty());
}

TEST_F(ChannelsTest, ABoardThatCouldShrinkIsRefused) {
  const uint64_t session = Must(store_.holds().OpenSession(1));
  Fd unsealed(memfd_create("board", MFD_CLOEXEC));
  ASSERT_EQ(ftruncate(unsealed.get(), sizeof(ring::Board)), 0);
  channels_.SetBoard(session, std::move(unsealed));
  EXPECT_THAT(OpenWriter({session, 1}), Fails(StatusCode::kResourceExhausted, "descriptors"));
}

TEST_F(ChannelsTest, AStalledReaderBoundsTheWritersThatAreRemembered) {
  const uint64_t session = OpenSession();
  for (uint64_t hold = 1; hold <= server::kMaxRememberedWriters; ++hold) {
    ASSERT_OK(OpenWriter({session, hold}));
    if (hold == 1) {
      ASSERT_OK(OpenReader({session, 0}));
    }
    channels_.Release({session, hold});
  }
  EXPECT_TRUE(store_.allocator().empty());
  EXPECT_THAT(OpenWriter({session, 1}), Fails(StatusCode::kInvalidArgument, "writers behind"));
  channels_.NoteProgress({session, 0}, 1);
  EXPECT_OK(OpenWriter({session, 1}));
}

}  // namespace
}  // namespace bufsrv::test
