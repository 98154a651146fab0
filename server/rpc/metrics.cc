#include "server/rpc/metrics.h"

#include <prometheus/collectable.h>
#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>
#include <spdlog/spdlog.h>

#include <map>

#include "common/util/status.h"
#include "server/rpc/call.h"

namespace bufsrv::server {
namespace {

using prometheus::MetricFamily;
using Labels = std::vector<prometheus::ClientMetric::Label>;

// One scrape. A name that ends in _total is a counter.
class Scrape {
 public:
  template <typename Number>
  void Add(const std::string& name, const char* help, Number value, Labels labels = {}) {
    const bool counts = name.ends_with("_total");
    MetricFamily& family = families_[name];
    family.name = "bufsrv_" + name;
    family.help = help;
    family.type = counts ? prometheus::MetricType::Counter : prometheus::MetricType::Gauge;
    prometheus::ClientMetric& metric = family.metric.emplace_back();
    metric.label = std::move(labels);
    (counts ? metric.counter.value : metric.gauge.value) = static_cast<double>(value);
  }

  std::vector<MetricFamily> Finish() && {
    std::vector<MetricFamily> all;
    all.reserve(families_.size());
    for (auto& [name, family] : families_) all.push_back(std::move(family));
    return all;
  }

 private:
  std::map<std::string, MetricFamily> families_;
};

// Reads the store at each scrape, so that nothing is counted twice and nothing goes stale.
class Collector final : public prometheus::Collectable {
 public:
  explicit Collector(Store& store) : store_(store) {}

  std::vector<MetricFamily> Collect() const override {
    Scrape out;
    const Stats stats = store_.GetStats(/*largest=*/0);
    out.Add("clients", "Open connections", stats.clients);
    out.Add("names", "Names of buffers and channels", stats.names);
    out.Add("references", "References that have yet to be opened", stats.references);
    out.Add("uptime_seconds", "Since the serving process last started",
            absl::ToDoubleSeconds(stats.uptime));
    for (const auto& [device, usage, clients, evictions] : stats.devices) {
      const Labels on = {{"device", device.ToString()}};
      out.Add("buffers", "Live buffers", usage.buffers, on);
      out.Add("used_bytes", "In live buffers", usage.used_bytes, on);
      out.Add("retired_bytes", "Freed, but dead clients held them", usage.retired_bytes, on);
      out.Add("reserved_bytes", "Used, retired and pooled", usage.reserved_bytes, on);
      out.Add("limit_bytes", "The most that may be reserved", usage.limit_bytes, on);
      out.Add("evicted_bytes", "In buffers that are only in host memory now",
              evictions.evicted_bytes, on);
      out.Add("evictions_total", "Buffers moved to host memory", evictions.evictions, on);
      out.Add("returns_total", "Buffers brought back from host memory", evictions.returns, on);
    }
    for (const ChannelFacts& channel : store_.channels().List("")) {
      const Labels of = {{"channel", channel.name}};
      out.Add("channel_frames_total", "Frames sent", channel.frames, of);
      out.Add("channel_depth", "Frames that some reader has yet to take", channel.depth, of);
      out.Add("channel_bytes", "In its slots", channel.bytes, of);
    }
    for (size_t code = 0; code < Call::outcomes().size(); ++code) {
      if (const uint64_t count = Call::outcomes()[code]; count > 0 || code == 0) {
        out.Add("requests_total", "Requests other than get, by outcome", count,
                {{"code", absl::StatusCodeToString(static_cast<absl::StatusCode>(code))}});
      }
    }
    return std::move(out).Finish();
  }

 private:
  Store& store_;
};

struct MetricsServer {
  MetricsServer(int port, Store& store)
      : collector(std::make_shared<Collector>(store)), exposer(absl::StrCat("127.0.0.1:", port)) {
    exposer.RegisterCollectable(collector);
  }

  std::shared_ptr<Collector> collector;
  prometheus::Exposer exposer;
};

}  // namespace

absl::StatusOr<std::shared_ptr<void>> ServeMetrics(int port, Store& store) {
  try {
    auto server = std::make_shared<MetricsServer>(port, store);
    spdlog::info("metrics are at http://127.0.0.1:{}/metrics",
                 server->exposer.GetListeningPorts().front());
    return std::shared_ptr<void>(std::move(server));
  } catch (const std::exception&) {  // the library's only way to fail
    return Unavailable("cannot serve metrics on port ", port,
                       ", which may be in use; choose another --metrics-port");
  }
}

}  // namespace bufsrv::server
