#include "pool.h"

#include <algorithm>
#include <utility>

namespace jaxmem {

void Pool::Reserve(size_t bytes, size_t count) {
  size_t found = 0;
  for (size_t lent : lent_) found += lent >= bytes;
  for (const Lease& lease : idle_) found += lease.bytes >= bytes;
  for (; found < count; ++found) Grow(bytes);
}

Lease Pool::Take(size_t bytes) {
  auto fits = [&](const Lease& lease) { return lease.bytes >= bytes; };
  if (std::none_of(idle_.begin(), idle_.end(), fits)) Grow(bytes);
  auto found = std::find_if(idle_.begin(), idle_.end(), fits);
  Lease lease = std::move(*found);
  idle_.erase(found);
  lent_.push_back(lease.bytes);
  usage_.Take(lease.used_bytes = bytes);
  return lease;
}

void Pool::Give(Lease lease) {
  usage_.Give(lease.used_bytes);
  lent_.erase(std::find(lent_.begin(), lent_.end(), lease.bytes));
  idle_.push_back(std::move(lease));
}

void Pool::FreeBelow(size_t bytes) {
  auto first = std::partition(idle_.begin(), idle_.end(),
                              [&](const Lease& lease) { return lease.bytes >= bytes; });
  std::for_each(first, idle_.end(), [&](const Lease& lease) { usage_.Shrink(lease.bytes); });
  idle_.erase(first, idle_.end());
}

void Pool::Grow(size_t bytes) {
  // The new arena can serve whoever used the smaller ones, so the pool holds the largest need of
  // all steps and not their sum.
  FreeBelow(bytes);
  idle_.push_back(Lease{platform_.Allocate(bytes, Use::kSteps), bytes, 0, nullptr});
  usage_.Grow(bytes);
}

}  // namespace jaxmem
