#include "server/rpc/metrics.h"

#include <netinet/in.h>
#include <poll.h>
#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>

#include <array>
#include <map>
#include <thread>

#include "absl/strings/match.h"
#include "common/util/status.h"
#include "server/rpc/call.h"
#include "server/rpc/listener.h"

namespace bufsrv::server {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;

// Returns the text of one scrape. It reads the store each time, so that nothing is counted twice
// and nothing goes stale.
std::string Scrape(Store& store) {
  std::map<std::string, prometheus::MetricFamily> families;
  // A name that ends in _total is a counter.
  const auto add = [&](const std::string& name, const char* help, auto value, Labels labels = {}) {
    const bool counts = name.ends_with("_total");
    prometheus::MetricFamily& family = families[name];
    family.name = "bufsrv_" + name;
    family.help = help;
    family.type = counts ? prometheus::MetricType::Counter : prometheus::MetricType::Gauge;
    prometheus::ClientMetric& metric = family.metric.emplace_back();
    metric.label = std::move(labels);
    (counts ? metric.counter.value : metric.gauge.value) = static_cast<double>(value);
  };
  const v1::StatsResponse stats = store.GetStats(/*largest=*/0);
  add("clients", "Open connections", stats.clients());
  add("names", "Names of buffers and channels", stats.names());
  add("references", "References that have yet to be opened", stats.references());
  add("uptime_seconds", "Since the serving process last started", stats.uptime_seconds());
  for (const v1::StatsResponse::Device& usage : stats.devices()) {
    const Device device = *DeviceFromWire(usage.device());
    const Evictions::Totals evictions = store.evictions().TotalsOf(device);
    const Labels on = {{"device", device.ToString()}};
    add("buffers", "Live buffers", usage.buffers(), on);
    add("used_bytes", "In live buffers", usage.used_bytes(), on);
    add("retired_bytes", "Freed, but dead clients held them", usage.retired_bytes(), on);
    add("reserved_bytes", "Used, retired and pooled", usage.reserved_bytes(), on);
    add("limit_bytes", "The most that may be reserved", usage.limit_bytes(), on);
    add("evicted_bytes", "In buffers that are only in host memory now", evictions.evicted_bytes,
        on);
    add("evictions_total", "Buffers moved to host memory", evictions.evictions, on);
    add("returns_total", "Buffers brought back from host memory", evictions.returns, on);
  }
  for (const v1::Channel& channel : store.channels().List("")) {
    const Labels of = {{"channel", channel.name()}};
    add("channel_frames_total", "Frames sent", channel.frames(), of);
    add("channel_depth", "Frames that some reader has yet to take", channel.depth(), of);
    add("channel_bytes", "In its slots", channel.bytes(), of);
  }
  for (const v1::Service& service : store.services().List("")) {
    const Labels of = {{"service", service.name()}};
    add("service_replicas", "That serve the name", service.replicas_size(), of);
    add("service_stubs", "That have called the name", service.stubs(), of);
    add("service_waiting_calls", "Calls that no replica has taken", service.waiting(), of);
    add("service_calls_total", "Calls that were given a reply or an error", service.calls(), of);
    add("service_failures_total", "Calls that were given an error", service.failures(), of);
    add("service_batches_total", "Runs of the function", service.batches(), of);
    add("service_batched_calls_total", "The sum of the batches' sizes", service.batched_calls(),
        of);
  }
  for (size_t code = 0; code < Call::outcomes.size(); ++code) {
    if (const uint64_t count = Call::outcomes[code]; count > 0 || code == 0) {
      add("requests_total", "Requests other than get, by outcome", count,
          {{"code", absl::StatusCodeToString(static_cast<absl::StatusCode>(code))}});
    }
  }
  std::string text;
  for (const auto& [name, family] : families) {
    text += prometheus::TextSerializer().Serialize({family});
  }
  return text;
}

// Answers one HTTP request at a time. prometheus-cpp's own server spins, and never answers, while
// the process has no descriptor left.
class MetricsServer {
 public:
  MetricsServer(Fd listener, Store& store) : listener_(std::move(listener)), store_(store) {}
  ~MetricsServer() { shutdown(listener_.get(), SHUT_RDWR); }

 private:
  void Run() const {
    for (pollfd ready = {listener_.get(), POLLIN, 0};
         poll(&ready, 1, -1) < 0 || (ready.revents & POLLHUP) == 0;) {
      Fd peer;
      UsingReserve([&] { peer = Fd(accept4(ready.fd, nullptr, nullptr, SOCK_CLOEXEC)); });
      peer.valid() ? Answer(peer.get()) : absl::SleepFor(absl::Milliseconds(50));
    }
  }

  void Answer(int peer) const {
    const timeval timeout = {.tv_sec = 1, .tv_usec = 0};  // for each read, and for the reply
    for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
      setsockopt(peer, SOL_SOCKET, option, &timeout, sizeof timeout);
    }
    std::string request;
    for (int reads = 0; !absl::StrContains(request, "\r\n\r\n"); ++reads) {
      std::array<char, 4096> bytes;
      const ssize_t size = reads < 16 ? read(peer, bytes.data(), bytes.size()) : 0;
      if (size <= 0) return;
      request.append(bytes.data(), size);
    }
    const bool found = request.starts_with("GET /metrics ") || request.starts_with("GET /metrics?");
    const std::string body = found ? Scrape(store_) : "";
    const std::string reply = absl::StrCat(
        "HTTP/1.0 ", found ? "200 OK" : "404 Not Found", "\r\nContent-Length: ", body.size(),
        "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\r\n", body);
    send(peer, reply.data(), reply.size(), MSG_NOSIGNAL);
  }

  const Fd listener_;
  Store& store_;
  const std::jthread thread_{[this] { Run(); }};
};

}  // namespace

absl::StatusOr<std::shared_ptr<void>> ServeMetrics(int port, Store& store) {
  Fd listener(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const int yes = 1;
  setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
  auto* const name = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  if (bind(listener.get(), name, size) != 0 || listen(listener.get(), SOMAXCONN) != 0 ||
      getsockname(listener.get(), name, &size) != 0) {
    return Unavailable("cannot serve metrics on port ", port,
                       ", which may be in use; choose another --metrics-port");
  }
  spdlog::info("metrics are at http://127.0.0.1:{}/metrics", ntohs(address.sin_port));
  return std::make_shared<MetricsServer>(std::move(listener), store);
}

}  // namespace bufsrv::server
