#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <random>
#include <thread>
#include <tuple>
#include <vector>

#include "headrace/embedding/detail/id_index.h"
#include "headrace/shard/embeddings.h"

namespace headrace {
namespace {

using Ids = std::vector<std::int64_t>;

std::int64_t random_id(std::mt19937& random, std::uint64_t kinds) {
  const auto id = static_cast<std::int64_t>(random() % kinds) - 2;
  if (id == 1 || id == 2) return id == 1 ? INT64_MIN : INT64_MAX;
  return id;
}

TEST(IdIndex, EqualsAMapUnderRandomOperations) {
  std::mt19937 random(0);
  IdIndex index;
  std::map<std::int64_t, std::uint32_t> model;
  for (std::uint32_t round = 0; round < 300'000; ++round) {
    const std::int64_t id = random_id(random, 10 + round / 4);
    const auto known = model.find(id);
    const std::uint32_t value = known == model.end() ? kNoRow : known->second;
    ASSERT_EQ(index.find(id), value);
    // Spells of growth and of shrinking take turns.
    if (random() % 10 < (round / 50'000 % 2 == 0 ? 2U : 7U)) {
      ASSERT_EQ(index.erase(id), value);
      model.erase(id);
    } else {
      ASSERT_EQ(index.find_or_insert(id, round), model.emplace(id, round).first->second);
    }
    ASSERT_EQ(index.size(), model.size());
  }
  std::map<std::int64_t, std::uint32_t> listed;
  index.for_each([&](std::int64_t id, std::uint32_t value) { listed[id] = value; });
  EXPECT_EQ(listed, model);
}

// A table of one weight that starts at 0, and falls by one for each occurrence of its id.
class ModelTable {
 public:
  explicit ModelTable(TableConfig config) : config_(std::move(config)) {}

  void train(const Ids& ids) {
    for (const std::int64_t id : ids) {
      if (!rows_.contains(id) && ++candidates_[id] >= config_.admit_after) {
        rows_[id] = {};
        candidates_.erase(id);
      }
    }
    for (const std::int64_t id : ids) {
      if (const auto row = rows_.find(id); row != rows_.end())
        row->second = {row->second.uses + 1, step_};
    }
    std::erase_if(rows_, [this](const auto& row) {
      return step_ - row.second.last_step >= config_.ttl_steps.value_or(INT64_MAX);
    });
    const auto rank = [this](const auto& row) {
      return std::tuple(config_.eviction == Eviction::kLeastFrequent ? row.second.uses : 0,
                        row.second.last_step, row.first);
    };
    while (std::ssize(rows_) > config_.max_rows.value_or(INT64_MAX))
      rows_.erase(std::ranges::min_element(rows_, {}, rank));
    ++step_;
  }

  void erase(std::int64_t id) {
    rows_.erase(id);
    candidates_.erase(id);
  }

  std::map<std::int64_t, float> weights() const {
    std::map<std::int64_t, float> weights;
    for (const auto& [id, row] : rows_) weights[id] = static_cast<float>(-row.uses);
    return weights;
  }

 private:
  struct Row {
    std::int64_t uses = 0;
    std::int64_t last_step = 0;
  };

  TableConfig config_;
  std::map<std::int64_t, Row> rows_;
  std::map<std::int64_t, std::int64_t> candidates_;
  std::int64_t step_ = 0;
};

// HEADRACE_TEST_TABLES puts it on a GPU ("cuda"), or some of its rows ("hot").
TableConfig counting_table() {
  const char* named = std::getenv("HEADRACE_TEST_TABLES");  // NOLINT(concurrency-mt-unsafe)
  const std::string_view placement = named == nullptr ? "" : named;
  return {.name = "t",
          .dim = 1,
          .optimizer = {.kind = OptimizerKind::kSgd, .lr = 1},
          .initializer = {.spread = 0},
          .on_device = placement == "cuda" || placement == "hot",
          .device_memory = placement == "hot" ? std::optional(2000) : std::nullopt};
}

void train(Embeddings& embeddings, const Ids& ids) {
  const FeatureInput input{.ids = ids};
  const std::vector<float> ones(ids.size(), 1);
  embeddings.backward(embeddings.lookup({&input, 1}), FeatureGradient{ones.data(), 1});
  embeddings.step();
}

std::map<std::int64_t, float> weights_of(const Embeddings& embeddings) {
  const Ids ids = embeddings.ids("t");
  std::vector<float> rows(ids.size());
  embeddings.read("t", ids, rows);
  std::map<std::int64_t, float> weights;
  for (std::size_t i = 0; i < ids.size(); ++i) weights[ids[i]] = rows[i];
  return weights;
}

TEST(Table, AdmitsAndEvictsAsAMapDoes) {
  std::mt19937 random(0);
  for (int round = 0; round < 24; ++round) {
    TableConfig config = counting_table();
    config.admit_after = round % 2 == 0 ? 1 : 3;
    if (round % 3 != 0) config.max_rows = 1 + random() % 300;
    if (round % 3 != 1) config.ttl_steps = 1 + random() % 20;
    if (config.max_rows && round % 4 < 2) config.eviction = Eviction::kLeastFrequent;
    Embeddings embeddings({config}, {{.name = "x", .table = "t"}});
    ModelTable model(config);
    for (int step = 0; step < 100; ++step) {
      Ids ids(random() % 80);
      for (std::int64_t& id : ids) id = random_id(random, 1 + random() % 900);
      train(embeddings, ids);
      model.train(ids);
      const std::int64_t erased = random_id(random, 50);
      embeddings.erase("t", {&erased, 1});
      model.erase(erased);
      ASSERT_EQ(weights_of(embeddings), model.weights()) << "round " << round << ", step " << step;
    }
  }
}

TEST(Table, ReadersSeeWholeStepsWhileItGrows) {
  Embeddings embeddings({counting_table()}, {{.name = "x", .table = "t"}}, {.threads = 4});
  const auto watch = [&](const std::stop_token& stop) {
    const Ids pair{0, 9999};
    const FeatureInput input{.ids = pair};
    while (!stop.stop_requested()) {
      const Lookup found = embeddings.lookup({&input, 1}, Mode::kInference);
      EXPECT_EQ(found.packed().data[0], found.packed().data[found.packed().stride]);
      std::this_thread::yield();
    }
  };
  const std::jthread one(watch);
  const std::jthread two(watch);
  Ids ids;
  for (int step = 1; step <= 8; ++step) {
    while (std::ssize(ids) < std::int64_t{10'000} * step) ids.push_back(std::ssize(ids));
    train(embeddings, ids);
  }
  EXPECT_EQ(weights_of(embeddings).at(0), -8);
}

// Large enough for every phase to be split by ids, so that the thread sanitizer sees them all.
TEST(SplitStep, GivesTheRowsOfOneThread) {
  constexpr std::size_t kRows = 20'000;
  const auto train = [](int threads) {
    const auto table = [](const char* name, std::int64_t dim) {
      return TableConfig{.name = name,
                         .dim = dim,
                         .admit_after = 2,
                         .max_rows = 6000,
                         .eviction = Eviction::kLeastFrequent};
    };
    Embeddings embeddings({table("vector", 3), table("wide", 1)},
                          {{"vector", "vector"}, {"wide", "wide"}}, {.threads = threads});
    std::mt19937 random(0);
    Ids ids(kRows);
    std::vector<float> gradients(4 * kRows);
    for (int step = 0; step < 3; ++step) {
      for (std::int64_t& id : ids) id = random_id(random, 30'000);
      for (float& value : gradients) value = static_cast<float>(random() % 1000) / 999;
      const std::vector<FeatureInput> inputs(2, FeatureInput{ids});
      embeddings.backward(embeddings.lookup(inputs), FeatureGradient{gradients.data(), 4});
      EXPECT_TRUE(embeddings.step());
    }
    const Ids kept = embeddings.ids("vector");
    EXPECT_EQ(kept.size(), 6000U);
    EXPECT_EQ(embeddings.ids("wide"), kept);
    std::vector<float> rows(4 * kept.size());
    embeddings.read("vector", kept, std::span(rows).first(3 * kept.size()));
    embeddings.read("wide", kept, std::span(rows).last(kept.size()));
    return std::pair(kept, rows);
  };
  EXPECT_EQ(train(16), train(1));
}

}  // namespace
}  // namespace headrace
