#include "headrace/device/detail/lowest_rows.h"

#include <algorithm>
#include <iterator>
#include <tuple>
#include <utility>

namespace headrace::device {
namespace {

constexpr std::size_t kSampled = 4096;
// Beyond what is asked for, a scan lists this share of the store, which pays for the scan, and the
// rows of this many batches, which makes its waits rare.
constexpr std::size_t kShareListed = 16;
constexpr std::size_t kBatchesListed = 16;

// Ties go to the lower id, as on the host. The count tells apart two uses in one step.
struct Rank {
  bool by_count;

  auto operator()(const Use& use) const {
    return std::tuple(Selection{.by_count = by_count}.score_of(use), use.id, use.count);
  }
};

std::vector<Use> uses_of(const std::vector<Record>& records) {
  std::vector<Use> uses(records.size());
  std::ranges::transform(records, uses.begin(), &Record::use);
  return uses;
}

}  // namespace

void LowestRows::push(std::vector<Use>& heap, const Use& use) {
  if (!bound_ || !bound_->includes(use)) return;
  heap.push_back(use);
  std::ranges::push_heap(heap, std::greater{}, Rank{by_count_});
}

void LowestRows::compact() {
  if (listed_.size() <= 2 * usual_size_) return;
  const Rank rank{by_count_};
  std::ranges::sort(listed_, {}, rank);
  std::ranges::sort(outdated_, {}, rank);
  std::vector<Use> current;
  std::ranges::set_difference(listed_, outdated_, std::back_inserter(current), {}, rank, rank);
  if (current.size() > usual_size_) {
    current.resize(usual_size_);
    bound_ = up_to(current.back());
  }
  // In ascending order, it is a heap.
  listed_ = std::move(current);
  outdated_.clear();
}

// A sample tells how far to select, so that little more than the result crosses the bus.
void LowestRows::cover(const Store& store, std::size_t count, std::optional<std::uint64_t> score,
                       std::size_t batch) {
  if (bound_ && bound_->score == UINT64_MAX) return;
  if (bound_ && listed_.size() - outdated_.size() >= count && (!score || *score < bound_->score))
    return;
  reset();
  const Rank rank{by_count_};
  const Selection all{.by_count = by_count_};
  const std::size_t stride = store.capacity() / kSampled + 1;
  const std::size_t wanted =
      count + store.capacity() / kShareListed + kBatchesListed * std::max(batch, count) + 1;
  std::vector<Use> sample;
  if (wanted < store.capacity()) sample = uses_of(store.select(all, stride));
  std::ranges::sort(sample, {}, rank);
  const auto due = static_cast<std::size_t>(std::ranges::count_if(
      sample, [&](const Use& use) { return score && score_of(use) <= *score; }));
  Selection bound = all;
  for (std::size_t index = due + wanted / stride + 4;; index *= 2) {
    const bool is_last = index >= sample.size();
    bound = is_last ? all : up_to(sample[index]);
    listed_ = uses_of(store.select(bound, 1, std::max(index * stride, wanted) * 5 / 4));
    if (is_last || listed_.size() >= count) break;
  }
  std::ranges::make_heap(listed_, std::greater{}, rank);
  usual_size_ = wanted;
  bound_ = bound;
}

std::vector<Use> LowestRows::take_while(const std::function<bool(const Use&)>& wanted) {
  const Rank rank{by_count_};
  const auto pop = [rank](std::vector<Use>& heap) {
    std::ranges::pop_heap(heap, std::greater{}, rank);
    heap.pop_back();
  };
  std::vector<Use> taken;
  for (; !listed_.empty(); pop(listed_)) {
    if (!outdated_.empty() && rank(outdated_.front()) == rank(listed_.front())) {
      pop(outdated_);
    } else if (wanted(listed_.front())) {
      taken.push_back(listed_.front());
    } else {
      break;
    }
  }
  return taken;
}

}  // namespace headrace::device
