// What only the CPU side does: stripes, and callers who make a copy or help with it.
#include "../cpu.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "../spill.h"
#include "harness.h"

namespace jaxmem::test {
namespace {

using Words = std::vector<uint64_t>;
constexpr size_t kWord = sizeof(uint64_t), kStripeWords = cpu::Spill::kStripe / kWord;

Words Counting(size_t count, uint64_t first) {
  Words words(count);
  std::iota(words.begin(), words.end(), first);
  return words;
}

CPU_TEST(AnyRangeOfAStripedArenaHoldsWhatWasStoredLast) {
  const auto platform = cpu::MakePlatform();
  const auto stream = platform->NewStream();
  std::mt19937 random(1);
  for (size_t size : {kStripeWords, kStripeWords + 1, 5 * kStripeWords + 3}) {
    const ArenaPtr arena = platform->Allocate(size * kWord, Use::kBlocks);
    Words expected(size), found(size);
    for (uint64_t round = 1; round <= 6; ++round) {
      const size_t count = random() % size + 1, at = random() % (size - count + 1);
      const Words piece = Counting(count, round << 32);
      std::copy(piece.begin(), piece.end(), &expected[at]);
      stream->Store(piece.data(), arena, at * kWord, count * kWord);
      stream->Fetch(found.data(), arena, 0, size * kWord);
      stream->Record()->Await();
      EXPECT(found == expected);
    }
  }
}

CPU_TEST(HelpersKeepAStreamsOrder) {
  const auto platform = cpu::MakePlatform();
  const auto stream = platform->NewStream();
  const size_t size = 2 * kStripeWords;
  auto work = [&](uint64_t thread) {
    const ArenaPtr arena = platform->Allocate(size * kWord, Use::kBlocks);
    for (uint64_t round = 0; round < 6; ++round) {
      const Words stale = Counting(size, 0), fresh = Counting(size, (thread * 8 + round) << 32);
      Words found(size);
      stream->Store(stale.data(), arena, 0, size * kWord);
      stream->Store(fresh.data(), arena, 0, size * kWord);
      stream->Fetch(found.data(), arena, 0, size * kWord);
      const EventPtr end = stream->Record();
      end->Await();
      EXPECT(cpu::IsReached(*end) && found == fresh);
    }
  };
  std::thread second(work, 2), third(work, 3);
  work(1);
  second.join();
  third.join();
}

CPU_TEST(ASmallCopyOfAStepDoesNotOvertakeALargeOne) {
  const auto platform = cpu::MakePlatform();
  auto work = [&](uint64_t thread) {
    const size_t size = 4 * kStripeWords;
    const ArenaPtr arena = platform->Allocate(size * kWord, Use::kSteps);
    for (uint64_t round = 0; round < 6; ++round) {
      const Words large = Counting(size, 0), small = Counting(8, (thread * 8 + round) << 32);
      Words found(small.size());
      const size_t end = (size - small.size()) * kWord;
      if (round % 2) platform->stores().Store(large.data(), arena, 0, size * kWord);
      platform->stores().Store(small.data(), arena, end, small.size() * kWord);
      platform->fetches().Wait(platform->stores().Record());
      platform->fetches().Fetch(found.data(), arena, end, found.size() * kWord);
      platform->fetches().Record()->Await();
      EXPECT(found == small);
    }
  };
  std::thread second(work, 2);
  work(1);
  second.join();
}

}  // namespace
}  // namespace jaxmem::test
