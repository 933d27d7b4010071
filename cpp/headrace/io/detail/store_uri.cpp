#include "headrace/io/detail/store_uri.h"

#include <arrow/util/string.h>
#include <arrow/util/uri.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <initializer_list>
#include <vector>

#include "headrace/base/error.h"

namespace headrace {
namespace {

constexpr std::size_t kNone = std::string::npos;

// The options of Arrow's file systems that say where a store is and how to reach it.
constexpr auto kHarmlessOptions = std::to_array<std::string_view>(
    {"allow_bucket_creation", "allow_bucket_deletion", "allow_delayed_open", "buffer_size",
     "default_block_size", "endpoint_override", "location", "project_id", "region", "replication",
     "retry_limit_seconds", "scheme", "smart_defaults", "tls_ca_dir_path", "tls_ca_file_path",
     "tls_verify_certificates", "user"});

// A question mark is a wildcard unless "name=" follows it.
std::size_t query_start(const std::string& text) {
  for (std::size_t mark = text.find('?'); mark != kNone; mark = text.find('?', mark + 1)) {
    const std::size_t end =
        text.find_first_not_of("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_.-", mark + 1);
    if (end != kNone && text[end] == '=' && std::isalpha(text[mark + 1]) != 0) return mark;
  }
  return text.size();
}

std::string authority_of(const std::string& text) {
  return text.substr(0, std::min(text.find('/'), query_start(text)));
}

bool ends_in_port(const std::string& authority) {
  const std::size_t last = authority.find_last_not_of("0123456789");
  return last + 1 < authority.size() && last != kNone && authority[last] == ':';
}

struct QueryOption {
  std::string name;
  /// As written, with any percent-escapes.
  std::string value;
};

std::vector<QueryOption> options_of(const std::string& query) {
  std::vector<QueryOption> options;
  if (query.empty()) return options;
  for (const std::string_view option : arrow::internal::SplitString(query, '&')) {
    const std::size_t equals = option.find('=');
    options.push_back({std::string(option.substr(0, equals)),
                       std::string(equals == kNone ? "" : option.substr(equals + 1))});
  }
  return options;
}

bool has_option(const std::string& query, std::string_view name) {
  return std::ranges::count(options_of(query), name, &QueryOption::name) > 0;
}

void add_option(std::string& query, const std::string& name, const std::string& value) {
  query += (query.empty() ? "" : "&") + name + "=" + value;
}

void add_from_environment(std::string& query, const std::string& name,
                          std::initializer_list<const char*> variables) {
  if (has_option(query, name)) return;
  for (const char* variable : variables) {
    const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
    if (value == nullptr || *value == '\0') continue;
    add_option(query, name, arrow::util::UriEscape(value));
    return;
  }
}

// An endpoint can have a user and a password of its own.
std::string endpoint_without_credentials(const std::string& written) {
  const std::string endpoint = arrow::util::UriUnescape(written);
  const std::size_t at = endpoint.rfind('@');
  if (at == kNone) return written;
  const std::size_t scheme = endpoint.find("://");
  return (scheme < at ? endpoint.substr(0, scheme + 3) : "") + endpoint.substr(at + 1);
}

std::string harmless_options(const std::string& query) {
  std::string kept;
  for (const auto& [name, value] : options_of(query)) {
    if (std::ranges::count(kHarmlessOptions, name) == 0) continue;
    const std::string safe =
        name == "endpoint_override" ? endpoint_without_credentials(value) : value;
    // Further options may have been appended with a second question mark.
    add_option(kept, name, safe.substr(0, query_start(safe)));
  }
  return kept;
}

}  // namespace

bool is_remote(const std::string& source) {
  const std::size_t end = source.find("://");
  if (end == kNone || end == 0 || source.starts_with(kFileScheme)) return false;
  return std::ranges::all_of(source.substr(0, end),
                             [](unsigned char c) { return std::isalnum(c) != 0 || c == '+'; });
}

bool is_outage(std::string_view message) {
  constexpr auto kCodes = std::to_array<std::string_view>(
      {"AWS Error NETWORK_CONNECTION", "AWS Error REQUEST_TIMEOUT", "AWS Error SERVICE_UNAVAILABLE",
       "AWS Error INTERNAL_FAILURE", "AWS Error SLOW_DOWN", "AWS Error THROTTLING",
       "AWS Error UNKNOWN (HTTP status 5", "AWS Error UNKNOWN (HTTP status 429",
       "google::cloud::Status(UNAVAILABLE", "google::cloud::Status(DEADLINE_EXCEEDED",
       "google::cloud::Status(RESOURCE_EXHAUSTED", "google::cloud::Status(INTERNAL"});
  return std::ranges::any_of(kCodes,
                             [&](std::string_view code) { return message.find(code) != kNone; });
}

StoreUri::StoreUri(const std::string& source) : scheme_(source.substr(0, source.find("://") + 3)) {
  std::string rest = source.substr(scheme_.size());
  const std::string authority = authority_of(rest);
  std::size_t at = authority.rfind('@');
  // A colon that starts no port starts a secret, which a slash in it has cut short.
  malformed_ = at == kNone && authority.find(':') != kNone && !authority.starts_with('[') &&
               (is_s3() || !ends_in_port(authority));
  if (malformed_) at = rest.find('@');
  if (at != kNone) {
    credentials_ = rest.substr(0, at);
    rest.erase(0, at + 1);
  } else if (malformed_) {
    rest.clear();
  }
  host_ = authority_of(rest);
  const std::size_t query_at = query_start(rest);
  path_ = rest.substr(host_.size(), query_at - host_.size());
  query_ = rest.substr(std::min(query_at + 1, rest.size()));
}

// The last two are Hadoop's names for S3.
bool StoreUri::is_s3() const {
  return scheme_ == "s3://" || scheme_ == "s3a://" || scheme_ == "s3n://";
}

std::string StoreUri::root_for_arrow() const {
  if (malformed_ && is_s3()) {
    throw DataError(
        "an S3 URI starts with a bucket, or with KEY:SECRET@BUCKET. Write a / in the secret as "
        "%2F, and a host as ?endpoint_override=HOST:PORT.");
  }
  if (malformed_) {
    throw DataError("a URI starts with ", scheme_,
                    "HOST, HOST:PORT or USER:SECRET@HOST. Write a / ", "in the secret as %2F.");
  }
  std::string query = query_;
  if (is_s3()) {
    add_from_environment(query, "endpoint_override", {"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"});
    // Arrow would otherwise ask Amazon for the region, even that of a bucket in another store.
    if (has_option(query, "endpoint_override"))
      add_from_environment(query, "region", {"AWS_REGION", "AWS_DEFAULT_REGION"});
  }
  return (is_s3() ? "s3://" : scheme_) + (credentials_.empty() ? "" : credentials_ + "@") + host_ +
         (query.empty() ? "/" : "/?" + query);
}

std::string StoreUri::without_secrets() const {
  return root() + path_.substr(0, path_.find_last_not_of('/') + 1);
}

std::string StoreUri::for_storing() const {
  // In these stores, a name without a password is a user, such as "anonymous", or a container.
  constexpr auto kWithNames =
      std::to_array<std::string_view>({"gs://", "gcs://", "hdfs://", "abfs://", "abfss://"});
  const bool named = !credentials_.empty() && credentials_.find(':') == kNone &&
                     std::ranges::count(kWithNames, scheme_) > 0;
  const std::string query = harmless_options(query_);
  return scheme_ + (named ? credentials_ + "@" : "") + host_ + path_ +
         (query.empty() ? "" : "?" + query);
}

std::string StoreUri::safe_message(const std::string& message) const {
  const bool quotes_credentials =
      !credentials_.empty() && message.find(credentials_ + "@") != kNone;
  const bool quotes_options = harmless_options(query_) != query_ && message.find(query_) != kNone;
  return quotes_credentials || quotes_options ? "this is not a URI that Arrow can open." : message;
}

}  // namespace headrace
