// With HEADRACE_LIBFUZZER, the entry points for libFuzzer: see run.sh. Without, a test that runs
// every target on its seeds and on seeded mutations of them.

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <random>

#include "targets.h"

namespace headrace::fuzz {
namespace {

namespace fs = std::filesystem;
using Random = std::minstd_rand;

std::vector<Target> all_targets() {
  std::vector<Target> all;
  for (const auto& some : {decoder_targets(), data_targets(), saved_targets()})
    all.insert(all.end(), some.begin(), some.end());
  return all;
}

// What follows some colon of `text`, up to the end of a value that is no list or object.
std::string_view some_value(std::string_view text, Random& random) {
  const std::size_t colon = text.find("\": ", random() % (text.size() + 1));
  if (colon == std::string_view::npos) return text.substr(text.size());
  text.remove_prefix(std::min(text.find_first_not_of('[', colon + 3), text.size()));
  return text.substr(0, text.find_first_of(",]}\n"));
}

// Puts an extreme value, or another value of the same text, in the place of one.
void replace_json_value(std::string& text, Random& random) {
  constexpr auto kValues = std::to_array<std::string_view>(
      {"0", "1", "2", "-1", "65536", "2147483647", "4294967295", "4294967296",
       "9223372036854775807", "0.5", "1e300", "true", "false", "null", R"("")", "[]", "{}"});
  const std::string_view old = some_value(text, random);
  const std::string value(random() % 2 == 0 ? kValues[random() % kValues.size()]
                                            : some_value(text, random));
  text.replace(static_cast<std::size_t>(old.data() - text.data()), old.size(), value);
}

}  // namespace

void require(bool holds, std::source_location where) {
  if (holds) return;
  std::fprintf(stderr, "%s:%u: an invariant does not hold\n", where.file_name(), where.line());
  std::abort();
}

unsigned take_byte(std::string_view& input) {
  if (input.empty()) return 0;
  const auto byte = static_cast<unsigned char>(input.front());
  input.remove_prefix(1);
  return byte;
}

std::string_view take_until(std::string_view& input, std::string_view mark) {
  const std::string_view start = input.substr(0, input.find(mark));
  input.remove_prefix(std::min(input.size(), start.size() + mark.size()));
  return start;
}

const fs::path& scratch_folder() {
  static const struct Folder {
    Folder() { fs::create_directories(path); }
    ~Folder() { fs::remove_all(path); }
    fs::path path = fs::temp_directory_path() / ("headrace-fuzz-" + std::to_string(getpid()));
  } folder;
  return folder.path;
}

std::string read_sample(const fs::path& path) {
  std::ifstream file(HEADRACE_TESTS / path, std::ios::binary);
  require(file.is_open());
  return {std::istreambuf_iterator<char>(file), {}};
}

void write_file(const fs::path& path, std::string_view content) {
  fs::create_directories(path.parent_path());
  // Some file systems flush a file that is overwritten.
  fs::remove(path);
  require((std::ofstream(path, std::ios::binary) << content).flush().good());
}

}  // namespace headrace::fuzz

namespace fuzz = headrace::fuzz;

#ifdef HEADRACE_LIBFUZZER

namespace {
fuzz::Target target;
}

extern "C" std::size_t LLVMFuzzerMutate(char* data, std::size_t size, std::size_t max_size);

// The first argument is the folder of the corpus, which has the name of its target and gets the
// seeds. Without one, this lists the targets.
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  const std::filesystem::path corpus = *argc > 1 ? (*argv)[1] : "";
  for (const fuzz::Target& each : fuzz::all_targets()) {
    if (corpus.empty()) std::puts(std::string(each.name).c_str());
    if (corpus.filename() == each.name || corpus.parent_path().filename() == each.name)
      target = each;
  }
  if (target.run == nullptr) std::exit(corpus.empty() ? 0 : 2);
  if (std::filesystem::is_regular_file(corpus)) return 0;
  int number = 0;
  for (const std::string& seed : target.seeds()) {
    target.run(seed);
    fuzz::write_file(corpus / ("seed-" + std::to_string(number++)), seed);
  }
  return 0;
}

extern "C" std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t max_size,
                                               unsigned seed) {
  fuzz::Random random(seed);
  if (!target.is_json || random() % 3 == 0) return LLVMFuzzerMutate(data, size, max_size);
  std::string text(data, size);
  fuzz::replace_json_value(text, random);
  return text.copy(data, max_size);
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  fuzz::succeeds([=] { target.run({data, size}); });
  return 0;
}

#else

int main() try {
  constexpr std::size_t kMutations = 500;
  for (const fuzz::Target& target : fuzz::all_targets()) {
    std::fprintf(stderr, "%s\n", std::string(target.name).c_str());
    const fuzz::Seeds seeds = target.seeds();
    for (const std::string& seed : seeds) target.run(seed);
    for (const std::string& input : target.refused())
      fuzz::require(!fuzz::succeeds([&] { target.run(input); }));
    fuzz::Random random(1);
    for (std::size_t round = 0; round < std::max(kMutations, seeds.size()); ++round) {
      std::string input = seeds[round % seeds.size()];
      if (target.is_json && random() % 3 != 0) {
        fuzz::replace_json_value(input, random);
      } else {
        const std::size_t place = random() % input.size();
        input[place] = static_cast<char>(random());
      }
      fuzz::succeeds([&] { target.run(input); });
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

#endif
