// The GPU's kernels on several threads, against the CPU. `make test-races` runs this.
//
// Only the kernels are instrumented. The engine thus gets one thread, since ThreadSanitizer would
// not see how its pool orders work.

#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "headrace/checkpoint/checkpoint.h"
#include "headrace/device/detail/device.h"
#include "headrace/shard/detail/exchange.h"
#include "headrace/shard/embeddings.h"

namespace headrace {
namespace {

using Ids = std::vector<std::int64_t>;
using Floats = std::vector<float>;

enum class Placement : std::uint8_t { kHost, kDevice, kHot, kMixed };

constexpr std::size_t kWidest = 35;

std::vector<TableConfig> tables_on(Placement placement) {
  using enum OptimizerKind;
  std::vector<TableConfig> tables{
      {.name = "sgd", .dim = 1, .optimizer = {.kind = kSgd}, .ttl_steps = 2},
      {.name = "adagrad", .dim = kWidest, .admit_after = 3, .max_candidates = 60},
      {.name = "row_wise",
       .dim = 5,
       .optimizer = {.kind = kRowWiseAdagrad},
       .max_rows = 100,
       .precision = Precision::kFloat16},
      {.name = "adam",
       .dim = 3,
       .optimizer = {.kind = kAdam},
       .admit_after = 2,
       .max_rows = 50,
       .eviction = Eviction::kLeastFrequent,
       .precision = Precision::kBFloat16},
      {.name = "proximal", .dim = 9, .optimizer = {.kind = kProximal, .l2 = 0.05}, .max_rows = 90},
      {.name = "ftrl", .dim = 2, .optimizer = {.kind = kFtrl, .l1 = 0.01}, .fixed_rows = 200}};
  for (std::size_t i = 0; i < tables.size(); ++i) {
    const auto own = placement == Placement::kMixed ? static_cast<Placement>(i % 3) : placement;
    tables[i].on_device = own != Placement::kHost;
    if (own == Placement::kHot) tables[i].device_memory = 4000;
  }
  return tables;
}

// Each table has a feature of single ids, and one of bags.
Embeddings embeddings_of(const std::vector<TableConfig>& tables, int workers = 1) {
  std::vector<FeatureConfig> features;
  for (const TableConfig& table : tables) {
    features.push_back({.name = table.name, .table = table.name});
    features.push_back({.name = table.name + " bags", .table = table.name});
  }
  return {tables, features, {.threads = 1, .workers = workers}};
}

// A third of the ids are one hot id. Gradients are whole numbers, whose sums have no rounding.
struct Batch {
  Batch(std::mt19937& random, std::size_t rows) : ids(3 * rows), gradient(rows * kWidest) {
    for (std::int64_t& id : ids)
      id = random() % 3 == 0 ? 7 : static_cast<std::int64_t>(random() % (1 + random() % 900));
    for (float& value : gradient) value = static_cast<float>(random() % 5) - 2;
    for (std::size_t row = 0; row <= rows; ++row)
      offsets.push_back(static_cast<std::int64_t>(3 * row));
  }

  std::vector<FeatureInput> inputs(std::size_t tables) const {
    std::vector<FeatureInput> inputs;
    for (std::size_t table = 0; table < tables; ++table) {
      inputs.push_back({.ids = std::span(ids).first(offsets.size() - 1)});
      inputs.push_back({.ids = ids, .offsets = {offsets}});
    }
    return inputs;
  }
  std::vector<FeatureGradient> gradients(std::size_t tables) const {
    return {2 * tables, {gradient.data(), kWidest}};
  }

  Ids ids;
  Ids offsets;
  Floats gradient;
};

void note(const Lookup& found, Floats& seen) {
  const Vectors packed = found.packed();
  for (std::size_t row = 0; row < packed.count; ++row) {
    const float* first = packed.data + row * packed.stride;
    seen.insert(seen.end(), first, first + packed.dim);
  }
}

void note_rows(const Embeddings& embeddings, std::span<const TableConfig> tables, Floats& seen) {
  for (const TableConfig& table : tables) {
    const Ids ids = embeddings.ids(table.name);
    Floats rows(ids.size() * static_cast<std::size_t>(table.dim));
    embeddings.read(table.name, ids, rows);
    for (const std::int64_t id : ids) seen.push_back(static_cast<float>(id));
    seen.insert(seen.end(), rows.begin(), rows.end());
    const TableStats stats = embeddings.stats(table.name);
    for (const std::int64_t count : {stats.candidates, stats.admissions, stats.ids_unknown})
      seen.push_back(static_cast<float>(count));
  }
}

// Everything that tables give while they train, change, and are saved and loaded.
Floats life_of(Placement placement) {
  const std::vector<TableConfig> tables = tables_on(placement);
  Embeddings embeddings = embeddings_of(tables);
  std::mt19937 random(0);
  Floats seen;
  const auto train = [&](int steps) {
    for (int step = 0; step < steps; ++step) {
      for (int part = 0; part <= step % 2; ++part) {
        const Batch batch(random, step == 2 ? 900 : 60);
        const Lookup found = embeddings.lookup(batch.inputs(tables.size()));
        std::vector<FeatureGradient> gradients = batch.gradients(tables.size());
        if (step % 3 == 1) gradients[2] = gradients[5] = {};
        embeddings.backward(found, gradients);
        note(found, seen);
      }
      EXPECT_TRUE(std::isfinite(embeddings.merge({.clipvalue = 3})));
      embeddings.apply();
    }
  };
  train(9);

  Batch spoiled(random, 60);
  note(embeddings.lookup(spoiled.inputs(tables.size()), Mode::kInference), seen);
  spoiled.gradient.assign(spoiled.gradient.size(), NAN);
  embeddings.backward(embeddings.lookup(spoiled.inputs(tables.size())),
                      spoiled.gradients(tables.size()));
  EXPECT_FALSE(embeddings.gradients_are_finite());
  EXPECT_FALSE(embeddings.step());

  const std::filesystem::path folder =
      testing::TempDir() + "headrace-races-" + std::to_string(getpid());
  save(embeddings, folder / "base");
  embeddings.write("adagrad", spoiled.offsets, Floats(spoiled.offsets.size() * kWidest, 0.5));
  embeddings.erase("adagrad", spoiled.ids);
  train(2);
  save(embeddings, folder / "delta", {.parent = folder / "base"});
  load(embeddings, folder / "delta");
  std::filesystem::remove_all(folder);
  train(2);
  note_rows(embeddings, tables, seen);
  return seen;
}

TEST(Kernels, GiveWhatTheCpuGives) {
  const Floats expected = life_of(Placement::kHost);
  EXPECT_EQ(life_of(Placement::kDevice), expected);
  EXPECT_EQ(life_of(Placement::kHot), expected);
  EXPECT_EQ(life_of(Placement::kMixed), expected);
}

// The first of two workers gets all of its own messages back, and so holds every row.
TEST(Kernels, CarryRowsAndGradientsInMessages) {
  const std::vector<TableConfig> tables{
      {.name = "host", .dim = 3},
      {.name = "device", .dim = kWidest, .on_device = true},
      {.name = "narrow", .dim = 1, .on_device = true},
      {.name = "hot", .dim = 4, .on_device = true, .device_memory = 4000}};
  std::vector<TableConfig> on_host;
  on_host.reserve(tables.size());
  for (const TableConfig& table : tables) on_host.push_back({.name = table.name, .dim = table.dim});
  Embeddings ours = embeddings_of(tables, 2);
  Embeddings reference = embeddings_of(on_host);
  Exchange exchange(ours.detail(), Precision::kFloat32);
  std::mt19937 random(0);
  Floats seen;
  Floats expected;
  for (int step = 0; step < 3; ++step) {
    const Batch batch(random, 100);
    Prepared prepared = ours.prepare(batch.inputs(tables.size()));
    const SendBuffers asked = exchange.request(prepared, Mode::kTraining);
    const DeviceSendBuffers rows = exchange.serve(
        {{asked.bytes.data(), asked.bytes.size()}, asked.sizes}, Mode::kTraining, Stream{});
    const Lookup found =
        exchange.pool(std::move(prepared), {rows.bytes.get(), rows.sizes}, Stream{}, false);
    ours.backward(found, batch.gradients(tables.size()));
    const DeviceSendBuffers sums = exchange.send_gradients(1, Stream{});
    exchange.receive_gradients({sums.bytes.get(), sums.sizes}, Stream{});
    EXPECT_TRUE(ours.step());
    note(found, seen);

    const Lookup plain = reference.lookup(batch.inputs(tables.size()));
    reference.backward(plain, batch.gradients(tables.size()));
    EXPECT_TRUE(reference.step());
    note(plain, expected);
  }
  EXPECT_EQ(seen, expected);
}

enum class Fault : std::uint8_t { kNone, kRace, kMissingWait };

// All keys are of group 0, so group 1 starts after the last.
void find_groups(Fault fault) {
  using device::as;
  using device::U32;
  constexpr U32 kKeys = 64;
  const auto gpu = std::make_shared<device::Device>(device::DeviceOptions{});
  const device::Block keys = gpu->zeros<device::Key>(kKeys);
  const device::Block starts = fault == Fault::kRace ? keys : gpu->scratch<U32>(2);
  gpu->run(device::FindGroups{{as<device::Key>(keys), nullptr, kKeys}, as<U32>(starts)},
           fault == Fault::kRace ? kKeys * sizeof(device::Key) / sizeof(U32) : 2);
  const device::Block result = gpu->pinned(2 * sizeof(U32));
  gpu->copy(result.get(), starts.get(), 2 * sizeof(U32));
  if (fault != Fault::kMissingWait) gpu->synchronize();
  EXPECT_EQ(as<U32>(result)[1], kKeys) << "the result has not arrived";
}

TEST(Kernels, PassWithoutAPlantedFault) { find_groups(Fault::kNone); }

// CTest runs these two by themselves, and requires each to be reported.
TEST(DISABLED_Planted, Race) { find_groups(Fault::kRace); }
TEST(DISABLED_Planted, MissingWait) { find_groups(Fault::kMissingWait); }

}  // namespace
}  // namespace headrace
