#include "headrace/checkpoint/checkpoint.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "headrace/base/error.h"
#include "headrace/checkpoint/detail/folder.h"
#include "headrace/checkpoint/detail/seal.h"
#include "headrace/checkpoint/detail/table_manifest.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// Neither the tables nor the features are in alphabetical order.
Embeddings declare() {
  return {{{.name = "user",
            .dim = 3,
            .optimizer = {.kind = OptimizerKind::kAdam, .lr = 0.1, .eps = 1e-8, .beta1 = 0.8},
            .initializer = {Distribution::kUniform, 0.5, 0.25},
            .admit_after = 2,
            .ttl_steps = 4},
           {.name = "item",
            .dim = 2,
            .optimizer = {.kind = OptimizerKind::kFtrl, .l2 = 0.01},
            .max_rows = 40,
            .eviction = Eviction::kLeastFrequent,
            .precision = Precision::kBFloat16}},
          {{.name = "viewer", .table = "user"},
           {.name = "clicked", .table = "item", .pooling = Pooling::kMean}},
          {.seed = UINT64_MAX}};
}

// Returns the vectors that the step looked up.
std::vector<float> step(Embeddings& embeddings, unsigned seed, Mode mode = Mode::kTraining) {
  std::mt19937 random(seed);
  std::vector<std::int64_t> ids(30);
  for (std::int64_t& id : ids) id = static_cast<std::int64_t>(random() % 100) - 50;
  const Lookup found = embeddings.lookup(std::vector<FeatureInput>{{ids}, {ids}}, mode);
  const Vectors packed = found.packed();
  std::vector<float> vectors(packed.data, packed.data + packed.count * packed.dim);
  if (mode == Mode::kTraining) {
    const std::vector<float> gradient(vectors.size(), static_cast<float>(seed % 5) - 1.5F);
    embeddings.backward(found, FeatureGradient{gradient.data(), packed.dim});
    embeddings.step();
  }
  return vectors;
}

Embeddings trained() {
  Embeddings embeddings = declare();
  for (unsigned seed = 0; seed < 10; ++seed) step(embeddings, seed);
  return embeddings;
}

// Settings, optimizer state, counts and ages show only in what happens next.
void expect_same_future(Embeddings& a, Embeddings& b) {
  EXPECT_EQ(a.steps(), b.steps());
  for (unsigned seed = 100; seed < 108; ++seed) EXPECT_EQ(step(a, seed), step(b, seed));
}

void expect_refusal(const std::function<void()>& call, const std::string& words) {
  try {
    call();
    ADD_FAILURE() << "no error about " << words;
  } catch (const CheckpointError& error) {
    EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what();
  }
}

class Checkpoint : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root); }

  const fs::path root = fs::path(testing::TempDir()) / random_name();
};

TEST_F(Checkpoint, LoadedAndOpenedTablesTrainOnBitForBit) {
  Embeddings original = trained();
  save(original, root);
  Embeddings loaded = declare();
  step(loaded, 77);
  load(loaded, root);
  expect_same_future(loaded, original);

  Embeddings opened = open_embeddings(root, {.writable = true});
  Embeddings again = trained();
  expect_same_future(opened, again);
}

TEST_F(Checkpoint, MappedTablesAnswerLikeTheOriginalAndRefuseChanges) {
  Embeddings original = trained();
  save(original, root);
  Embeddings mapped = open_embeddings(root);
  EXPECT_EQ(step(mapped, 9, Mode::kInference), step(original, 9, Mode::kInference));
  EXPECT_THROW(mapped.erase("item", original.ids("item")), ConfigError);
}

TEST_F(Checkpoint, DeltasReplayAndABrokenChainIsRefused) {
  Embeddings original = trained();
  save(original, root / "0");
  step(original, 20);
  save(original, root / "1/", {.parent = root / "0"});
  step(original, 21);
  save(original, root / "2", {.parent = root / "1"});
  EXPECT_EQ(read_table_manifest(root / "1").parent->path, "../0");
  expect_refusal([&] { save(original, root / "3", {.parent = root / "1"}); }, "last saved");
  expect_refusal([&] { save(original, root / "0/", {.parent = root / "2"}); }, "builds on");
  Embeddings mapped = open_embeddings(root / "2");
  EXPECT_EQ(step(mapped, 21, Mode::kInference), step(original, 21, Mode::kInference));
  EXPECT_EQ(mapped.ids("item"), original.ids("item"));

  Embeddings opened = open_embeddings(root / "2", {.writable = true});
  Embeddings listed = declare();
  fs::rename(root / "1", root / "moved");
  expect_refusal([&] { load(listed, root / "2"); }, "without its parent");
  load(listed, std::vector{root / "0", root / "moved", root / "2"});
  EXPECT_EQ(step(listed, 21, Mode::kInference), step(original, 21, Mode::kInference));
  expect_same_future(opened, original);
}

TEST_F(Checkpoint, ADamagedFileIsNamedAndNothingIsLoaded) {
  Embeddings saved = declare();
  for (unsigned seed = 50; seed < 55; ++seed) step(saved, seed);
  save(saved, root / "good");
  Embeddings victim = trained();
  for (const auto& entry : fs::directory_iterator(root / "good")) {
    const fs::path name = entry.path().filename();
    fs::copy(root / "good", root / "bad");
    std::fstream(root / "bad" / name, std::ios::in | std::ios::out).seekp(-4, std::ios::end)
        << "oops";
    expect_refusal([&] { load(victim, root / "bad"); }, name);
    expect_refusal([&] { open_embeddings(root / "bad"); }, name);
    fs::remove_all(root / "bad");
  }
  Embeddings untouched = trained();
  expect_same_future(victim, untouched);
}

TEST_F(Checkpoint, ASealedManifestWithWrongValuesIsRefused) {
  Embeddings embeddings = trained();
  save(embeddings, root);
  const std::string good = to_text(read_table_manifest(root));
  const auto parse_with = [&](const std::string& before, const std::string& after) {
    return [&, text = std::string(good).replace(good.find(before), before.size(), after)] {
      parse_table_manifest(root, seal_json(text));
    };
  };
  expect_refusal(parse_with(R"("version": 2)", R"("version": 3)"), "Upgrade Headrace");
  expect_refusal(parse_with(R"("file": ")", R"("file": "../)"), "no part is named");
  expect_refusal(parse_with(R"("dim": 3)", R"("dim": 4294967299)"), "dim must be");
  expect_refusal(parse_with(R"("steps": 10)", R"("steps": -1)"), "not a count");
  expect_refusal(parse_with("bfloat16", "float64"), "float64");
  expect_refusal(parse_with("has_state", "other"), "not a valid manifest");
}

TEST_F(Checkpoint, PartialLoadsMatchTablesByName) {
  Embeddings original = trained();
  save(original, root);
  Embeddings other({{.name = "new", .dim = 1}, {.name = "item", .dim = 4}}, {});
  expect_refusal([&] { load(other, root); }, "was not saved");
  load(other, root, {.optimizer_state = false, .partial = true});
  EXPECT_EQ(other.ids("item"), original.ids("item"));
  EXPECT_TRUE(other.ids("new").empty());
}

TEST_F(Checkpoint, SaversAndReadersOfOneFolderTakeTurns) {
  Embeddings first = trained();
  Embeddings second = trained();
  save(first, root);
  std::ofstream(root / "notes.txt") << "not ours";
  const auto keep_saving = [&](Embeddings& embeddings) {
    for (int round = 0; round < 10; ++round) save(embeddings, root);
  };
  {
    const std::jthread a(keep_saving, std::ref(first));
    const std::jthread b(keep_saving, std::ref(second));
    for (int round = 0; round < 20; ++round) EXPECT_EQ(open_embeddings(root).steps(), 10);
  }
  // The manifest, a part for each table, and the notes.
  EXPECT_EQ(std::distance(fs::directory_iterator(root), {}), 4);
}

TEST_F(Checkpoint, ASaveOfPythonsKeepsItsDeclarations) {
  const fs::path stored = fs::path(HEADRACE_STORED_SAMPLES) / "1/delta";
  Embeddings opened = open_embeddings(stored, {.writable = true});
  EXPECT_EQ(opened.steps(), 2);
  save(opened, root);
  TableManifest manifest = read_table_manifest(root);
  const TableManifest original = read_table_manifest(stored);
  EXPECT_EQ(manifest.table_settings, original.table_settings);

  // The declarations that C++ writes by itself are the same as Python's.
  manifest.table_settings = manifest.feature_settings = "";
  manifest = parse_table_manifest(root, to_text(manifest));
  EXPECT_EQ(manifest.table_settings, original.table_settings);
  EXPECT_EQ(manifest.feature_settings, original.feature_settings);
}

}  // namespace
}  // namespace headrace
