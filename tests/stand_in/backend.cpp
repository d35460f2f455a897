// A backend that keeps NCCL's contract with the host, and moves CPU tensors over gloo.
//
// A thread stands for the communicator's stream. It starts an asynchronous call only after a lag,
// or once something waits for it, so whatever reads an output too early finds the old bytes.
//
// With `host_runs_ahead` it also fails as NCCL does. A wait only holds up later calls, no error
// reaches Python, and a watchdog aborts the process once a call is older than the timeout.

#include <ATen/ATen.h>
#include <ATen/ThreadLocalState.h>
#include <pybind11/chrono.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/utils/pybind.h>
#include <torch/version.h>

#include <condition_variable>
#include <csignal>
#include <deque>
#include <thread>

namespace {

using namespace c10d;
using at::Tensor;
using Tensors = std::vector<Tensor>;
using Handle = c10::intrusive_ptr<Work>;
using Job = std::function<void()>;
using Clock = std::chrono::steady_clock;

// Up to torch 2.7 most options cannot say that a call is synchronous.
template <typename Options>
bool is_async(const Options& options) {
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 8
  return true;
#else
  return options.asyncOp;
#endif
}

struct Behaviour {
  int lag_ms = 20;  // Until a call that nothing waits for starts, and until any Work says "done".
  bool always_returns_work = false;  // As torch 2.16 does, from a synchronous call too.
  bool host_runs_ahead = false;  // Waits return at once, so outputs hold nothing yet.
  std::atomic<int> waits{0};  // Each of these releases its call's inputs.
} behaviour;

struct Task {
  Job communicate;
  Job copy_out;  // A later synchronous call comes after `communicate`, but not after this.
  Clock::time_point due = Clock::now() + std::chrono::milliseconds(behaviour.lag_ms);
  bool is_done = false;
  std::exception_ptr error;
};
using TaskPtr = std::shared_ptr<Task>;

class Stream {
 public:
  // The thread shares the stream, since it may still be stuck in gloo when the backend goes.
  static std::shared_ptr<Stream> start() {
    auto stream = std::make_shared<Stream>();
    std::thread([stream] { stream->serve(); }).detach();
    return stream;
  }

  TaskPtr push(Job communicate, Job copy_out = nullptr) {
    auto task = std::make_shared<Task>(Task{std::move(communicate), std::move(copy_out)});
    std::lock_guard lock(mutex_);
    queue_.push_back(task);
    unjoined_.push_back(task);
    changed_.notify_all();
    return task;
  }

  void await(const TaskPtr& task) {
    std::unique_lock lock(mutex_);
    if (!task->is_done) {
      wanted_.push_back(task);
      changed_.notify_all();
      changed_.wait(lock, [&] { return task->is_done; });
    }
    if (task->error) std::rethrow_exception(task->error);
  }

  // Make the outputs of `task`, and of all before it, visible.
  void join(const TaskPtr& task) {
    await(task);
    at::NoGradGuard no_grad;
    std::lock_guard lock(mutex_);
    while (std::find(unjoined_.begin(), unjoined_.end(), task) != unjoined_.end()) {
      if (auto copy_out = std::exchange(unjoined_.front()->copy_out, nullptr)) copy_out();
      unjoined_.pop_front();
    }
  }

  bool is_complete(const TaskPtr& task) {
    {
      std::lock_guard lock(mutex_);
      if (!task->is_done || (task->due > Clock::now() && task->due > synchronised_)) return false;
    }
    if (!task->error) join(task);
    return true;
  }

  void synchronise() {
    auto marker = push([] {});
    join(marker);
    std::lock_guard lock(mutex_);
    synchronised_ = marker->due;
  }

  void stop() {
    std::lock_guard lock(mutex_);
    is_stopped_ = true;
    changed_.notify_all();
  }

 private:
  void serve() {
    at::NoGradGuard no_grad;
    std::unique_lock lock(mutex_);
    while (!is_stopped_) {
      if (queue_.empty()) {
        changed_.wait(lock);
      } else if (wanted_.empty() && Clock::now() < queue_.front()->due) {
        changed_.wait_until(lock, queue_.front()->due);
      } else {
        auto task = queue_.front();
        lock.unlock();
        try {
          std::exchange(task->communicate, nullptr)();
        } catch (...) {
          task->error = std::current_exception();
        }
        lock.lock();
        task->is_done = true;
        queue_.pop_front();
        wanted_.erase(std::remove(wanted_.begin(), wanted_.end(), task), wanted_.end());
        changed_.notify_all();
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<TaskPtr> queue_, unjoined_, wanted_;
  Clock::time_point synchronised_;
  bool is_stopped_ = false;
};

// The program's own stream, when the host runs ahead: what it has been made to wait for.
struct {
  std::mutex mutex;
  std::vector<Job> waits;
  std::shared_ptr<Stream> kernels;

  void wait_for(std::shared_ptr<Stream> stream, TaskPtr task) {
    std::lock_guard lock(mutex);
    waits.push_back([=] { stream->await(task); });
  }

  // Queue a kernel behind all that. Whatever is queued later waits for it.
  void launch(Job kernel) {
    std::lock_guard lock(mutex);
    if (!kernels) kernels = Stream::start();
    auto task = kernels->push([=, earlier = waits] {
      for (auto& wait : earlier) wait();
      kernel();
    });
    waits = {[stream = kernels, task] { stream->await(task); }};
  }

  // `job` as it runs behind all that, under a watchdog.
  Job enqueue(Job job, std::chrono::milliseconds timeout) {
    auto is_done = std::make_shared<std::atomic<bool>>(false);
    std::thread([=] {
      std::this_thread::sleep_for(timeout);
      if (*is_done) return;
      fputs("Watchdog caught collective operation timeout\n", stderr);
      signal(SIGABRT, SIG_DFL);
      abort();
    }).detach();
    std::lock_guard lock(mutex);
    return [=, earlier = waits] {
      for (auto& wait : earlier) wait();
      try {
        job();
      } catch (...) {
        for (;;) std::this_thread::sleep_for(timeout);
      }
      *is_done = true;
    };
  }
} current_stream;

// It takes the time at which the program's own stream gets to it.
struct TimedEvent {
  std::shared_ptr<std::atomic<double>> ms;

  void record() {
    current_stream.launch([at = ms = std::make_shared<std::atomic<double>>(0)] {
      *at = std::chrono::duration<double, std::milli>(Clock::now().time_since_epoch()).count();
    });
  }
};

Tensor as_it_lies(const Tensor& tensor) {
  bool is_raw = tensor.is_non_overlapping_and_dense();
  return is_raw ? tensor.as_strided({tensor.numel()}, {1}) : tensor.reshape(-1);
}

class StreamWork : public Work {
 public:
  StreamWork(std::shared_ptr<Stream> stream, TaskPtr task, Tensors outputs, bool has_future)
      : stream_(stream), task_(task), outputs_(outputs), has_future_(has_future) {}

  bool isCompleted() override { return stream_->is_complete(task_); }

  bool wait(std::chrono::milliseconds) override {
    ++behaviour.waits;
    behaviour.host_runs_ahead ? current_stream.wait_for(stream_, task_) : stream_->join(task_);
    return true;
  }

  // A real one is complete at once, and joins the stream in its `wait`, which cannot be overridden.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    if (!has_future_) return {};
    if (!behaviour.host_runs_ahead) {
      std::optional<pybind11::gil_scoped_release> release;
      if (PyGILState_Check()) release.emplace();
      stream_->join(task_);
    } else {
      current_stream.wait_for(stream_, task_);
    }
    auto type = c10::ListType::create(c10::TensorType::get());
    auto future = c10::make_intrusive<c10::ivalue::Future>(type);
    future->markCompleted(c10::IValue(outputs_));
    return future;
  }

  Tensors result() override { return outputs_; }

 private:
  std::shared_ptr<Stream> stream_;
  TaskPtr task_;
  Tensors outputs_;  // As with NCCL, whoever holds the Work holds these.
  bool has_future_;
};

bool is_ragged(const Tensors& tensors) {
  return std::any_of(tensors.begin(), tensors.end(), [&](const Tensor& tensor) {
    return !tensor.is_same_size(tensors[0]);
  });
}

class StandIn : public Backend {
 public:
  StandIn(c10::intrusive_ptr<Backend> gloo, std::string name, std::chrono::milliseconds timeout)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(gloo), name_(name), timeout_(timeout) {}

  ~StandIn() override { stream_->stop(); }

  const std::string getBackendName() const override { return name_; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return launched_; }
  c10::intrusive_ptr<Backend> gloo() { return gloo_; }

  void synchronise() {
    stream_->synchronise();
    for (auto& stream : message_streams_) stream->synchronise();
  }

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 7
  bool supportsCoalescing() const override { return true; }
#endif

  void startCoalescing() override { window_.emplace(); }

  Handle endCoalescing() override {
    auto window = *std::exchange(window_, std::nullopt);
    auto task = stream_->push(enqueued([window, messages = std::exchange(window_messages_, {})] {
      std::vector<Handle> posted;
      for (auto& post : messages) posted.push_back(post());
      for (auto& job : window) job();
      for (auto& message : posted) message->wait();
    }));
    return c10::make_intrusive<StreamWork>(stream_, task, Tensors{}, false);
  }

#define ON_GLOO(call) [=, gloo = gloo_]() mutable { gloo->call->wait(); }

  Handle broadcast(Tensors& data, const BroadcastOptions& options) override {
    return launch(options, data, ON_GLOO(broadcast(data, options)));
  }

  Handle allreduce(Tensors& data, const AllreduceOptions& options) override {
    return launch(options, data, ON_GLOO(allreduce(data, options)));
  }

  Handle allreduce_coalesced(Tensors& data, const AllreduceCoalescedOptions& options) override {
    return launch(options, data, [=, gloo = gloo_] {
      for (Tensor tensor : data) {
        Tensors one{tensor};
        gloo->allreduce(one, options)->wait();
      }
    });
  }

  Handle reduce(Tensors& data, const ReduceOptions& options) override {
    return launch(options, data, ON_GLOO(reduce(data, options)));
  }

  Handle barrier(const BarrierOptions& options) override {
    Tensors zero{at::zeros({1}, at::kFloat)};
    auto work = launch(options, {}, ON_GLOO(allreduce(zero)));
    if (!is_async(options)) stream_->await(stream_->push([] {}));  // It blocks inside its launch.
    return work;
  }

  Handle allgather(std::vector<Tensors>& out, Tensors& in, const AllgatherOptions& options) override {
    Tensors slots = out.at(0);
    if (is_ragged(slots)) {  // Up to torch 2.9, its Work has no future.
      return launch(options, slots, gathering_ragged(slots, in.at(0)), nullptr, false);
    }
    std::vector<Tensors> staged(1);
    for (auto& slot : slots) staged[0].push_back(at::zeros_like(in[0]));
    return launch(options, slots, ON_GLOO(allgather(staged, in, options)), [=] {
      for (size_t at = 0; at < slots.size(); ++at) slots[at].copy_(staged[0][at]);
    });
  }

  // As in torch 2.16, `out` is indexed [tensor][rank].
  Handle allgather_coalesced(
      std::vector<Tensors>& out, Tensors& in, const AllgatherOptions& options) override {
    TORCH_CHECK(out.size() == in.size(), "one list of outputs is needed for each input");
    return launch(options, out.at(0), [=, gloo = gloo_] {
      for (size_t at = 0; at < in.size(); ++at) {
        std::vector<Tensors> slots{out[at]};
        Tensors piece{in[at]};
        gloo->allgather(slots, piece)->wait();
      }
    });
  }

  Handle _allgather_base(Tensor& out, Tensor& in, const AllgatherOptions& options) override {
    Tensors outs{out}, ins{in};
    return allgather_into_tensor_coalesced(outs, ins, options);
  }

  Handle allgather_into_tensor_coalesced(
      Tensors& out, Tensors& in, const AllgatherOptions& options) override {
    return launch(options, out, [=, gloo = gloo_] {
      for (size_t at = 0; at < in.size(); ++at) {
        Tensor flat = as_it_lies(out[at]), piece = as_it_lies(in[at]).clone();
        gloo->_allgather_base(flat, piece)->wait();
      }
    });
  }

  Handle gather(std::vector<Tensors>& out, Tensors& in, const GatherOptions& options) override {
    return launch(options, out.empty() ? Tensors{} : out[0], ON_GLOO(gather(out, in, options)));
  }

  Handle scatter(Tensors& out, std::vector<Tensors>& in, const ScatterOptions& options) override {
    return launch(options, out, ON_GLOO(scatter(out, in, options)));
  }

  Handle reduce_scatter(
      Tensors& out, std::vector<Tensors>& in, const ReduceScatterOptions& options) override {
    auto job = [=, reduce = reducing(options)] { reduce(out.at(0), in.at(0)); };
    return launch(options, out, job, nullptr, !is_ragged(in.at(0)));
  }

  Handle _reduce_scatter_base(Tensor& out, Tensor& in, const ReduceScatterOptions& options) override {
    Tensors outs{out}, ins{in};
    return reduce_scatter_tensor_coalesced(outs, ins, options);
  }

  Handle reduce_scatter_tensor_coalesced(
      Tensors& out, Tensors& in, const ReduceScatterOptions& options) override {
    return launch(options, out, [=, size = getSize(), reduce = reducing(options)] {
      for (size_t at = 0; at < in.size(); ++at) reduce(out[at], in[at].reshape({size, -1}).unbind());
    });
  }

  Handle alltoall_base(
      Tensor& out,
      Tensor& in,
      std::vector<int64_t>& out_rows,
      std::vector<int64_t>& in_rows,
      const AllToAllOptions& options) override {
    bool is_even = out_rows.empty() && in_rows.empty();  // Then it divides elements, not rows.
    Tensor to = is_even ? as_it_lies(out) : out, from = is_even ? as_it_lies(in) : in;
    return launch(options, {out}, ON_GLOO(alltoall_base(to, from, out_rows, in_rows, options)));
  }

  Handle alltoall(Tensors& out, Tensors& in, const AllToAllOptions& options) override {
    return launch(options, out, ON_GLOO(alltoall(out, in, options)));
  }

  // NCCL ignores tags.
  Handle send(Tensors& data, int peer, int) override {
    return post([=, gloo = gloo_]() mutable { return gloo->send(data, peer, 0); });
  }

  Handle recv(Tensors& data, int peer, int) override {
    return post([=, gloo = gloo_]() mutable { return gloo->recv(data, peer, 0); });
  }

 private:
  template <typename Options>
  Handle launch(
      const Options& options,
      Tensors outputs,
      Job communicate,
      Job copy_out = nullptr,
      bool has_future = true) {
    ++launched_;
    if (window_) {
      window_->push_back(communicate);
      if (copy_out) window_->push_back(copy_out);
      return nullptr;
    }
    communicate = enqueued(communicate);
    if (is_async(options)) {
      auto task = stream_->push(communicate, copy_out);
      return c10::make_intrusive<StreamWork>(stream_, task, outputs, has_future);
    }
    // It runs on the caller's stream, which is not joined with the communicator's.
    auto task = stream_->push(communicate);
    if (!behaviour.host_runs_ahead) {
      stream_->await(task);
      at::NoGradGuard no_grad;
      if (copy_out) copy_out();
    } else {
      current_stream.wait_for(stream_, task);
    }
    if (!behaviour.always_returns_work) return nullptr;
    auto done = std::make_shared<Task>();
    done->is_done = true;
    return c10::make_intrusive<StreamWork>(stream_, done, outputs, has_future);
  }

  Handle post(std::function<Handle()> message) {
    if (window_) {
      window_messages_.push_back(message);
      return nullptr;
    }
    if (!behaviour.host_runs_ahead) return message();
    auto stream = message_streams_.emplace_back(Stream::start());
    auto task = stream->push(enqueued([=] { message()->wait(); }));
    return c10::make_intrusive<StreamWork>(stream, task, Tensors{}, true);
  }

  Job enqueued(Job job) {
    return behaviour.host_runs_ahead ? current_stream.enqueue(job, timeout_) : job;
  }

  Job gathering_ragged(Tensors slots, Tensor mine) {
    return [=, gloo = gloo_] {
      slots.at(gloo->getRank()).copy_(mine);
      BroadcastOptions options;
      for (options.rootRank = 0; options.rootRank < gloo->getSize(); ++options.rootRank) {
        Tensors slot{slots[options.rootRank]};
        gloo->broadcast(slot, options)->wait();
      }
    };
  }

  std::function<void(const Tensor&, const Tensors&)> reducing(const ReduceScatterOptions& given) {
    bool averages = given.reduceOp == ReduceOp::AVG;
    AllreduceOptions options;
    if (!averages) options.reduceOp = given.reduceOp;
    return [=, gloo = gloo_](const Tensor& out, const Tensors& chunks) {
      Tensors flat, sums(1);
      for (auto& chunk : chunks) flat.push_back(chunk.reshape(-1));
      sums[0] = at::cat(flat);
      gloo->allreduce(sums, options)->wait();
      int64_t start = 0;
      for (int rank = 0; rank < gloo->getRank(); ++rank) start += flat[rank].numel();
      out.copy_(sums[0].narrow(0, start, out.numel()).view(out.sizes()));
      if (averages) out.div_(gloo->getSize());
    };
  }

  c10::intrusive_ptr<Backend> gloo_;
  std::string name_;
  std::chrono::milliseconds timeout_;
  std::shared_ptr<Stream> stream_ = Stream::start();
  std::vector<std::shared_ptr<Stream>> message_streams_;
  uint64_t launched_ = 0;
  std::optional<std::vector<Job>> window_;
  std::vector<std::function<Handle()>> window_messages_;
};

// Runs backward passes as autograd runs a GPU's: on a thread that Python did not start, with the
// caller's torch state and none of its Python frames or context.
struct DeviceEngine {
  pybind11::object engine;
  std::shared_ptr<Stream> thread = Stream::start();
  std::thread::id thread_id;

  pybind11::object run_backward(pybind11::args args, pybind11::kwargs kwargs) {
    if (std::this_thread::get_id() == thread_id) return engine.attr("run_backward")(*args, **kwargs);
    pybind11::object result;
    at::ThreadLocalState state;
    {
      pybind11::gil_scoped_release release;
      thread->join(thread->push([&] {
        thread_id = std::this_thread::get_id();
        pybind11::gil_scoped_acquire acquire;
        at::ThreadLocalStateGuard guard(state);
        result = engine.attr("run_backward")(*args, **kwargs);
      }));
    }
    return result;
  }
};

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  namespace py = pybind11;
  py::class_<StandIn, Backend, c10::intrusive_ptr<StandIn>>(module, "StandIn")
      .def(py::init([](c10::intrusive_ptr<Backend> gloo, std::string name) {
        py::object timeout = py::cast(gloo).attr("options").attr("_timeout");
        return c10::make_intrusive<StandIn>(gloo, name, timeout.cast<std::chrono::milliseconds>());
      }))
      .def_property_readonly(
          "options", [](StandIn& self) -> py::object { return py::cast(self.gloo()).attr("options"); })
      .def("synchronise", &StandIn::synchronise, py::call_guard<py::gil_scoped_release>());
  py::class_<Behaviour>(module, "Behaviour")
      .def_readwrite("lag_ms", &Behaviour::lag_ms)
      .def_readwrite("always_returns_work", &Behaviour::always_returns_work)
      .def_readwrite("host_runs_ahead", &Behaviour::host_runs_ahead)
      .def_property_readonly("waits", [](Behaviour& self) { return self.waits.load(); });
  module.attr("behaviour") = py::cast(&behaviour, py::return_value_policy::reference);
  py::class_<TimedEvent>(module, "Event")
      .def(py::init([](bool) { return TimedEvent{}; }), py::arg("enable_timing") = false)
      .def("record", [](TimedEvent& self, py::args) { self.record(); })
      .def("query", [](TimedEvent& self) { return *self.ms > 0; })
      .def("elapsed_time", [](TimedEvent& self, TimedEvent& end) {
        TORCH_CHECK(*self.ms > 0 && *end.ms > 0, "both events must be complete");
        return *end.ms - *self.ms;
      });
  module.def("kernel", [](double seconds) {
    current_stream.launch([=] { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); });
  });
  module.def("set_behind", [](Tensor word, Tensor) {
    current_stream.launch([at = word.data_ptr<int64_t>()] { *at = 1; });
  });
  module.def(
      "await_kernels",
      [] {
        if (auto kernels = current_stream.kernels) kernels->synchronise();
      },
      py::call_guard<py::gil_scoped_release>());
  py::class_<DeviceEngine>(module, "DeviceEngine")
      .def(py::init([](py::object engine) { return DeviceEngine{engine}; }))
      .def("run_backward", &DeviceEngine::run_backward)
      .def("__getattr__", [](DeviceEngine& self, py::str name) { return self.engine.attr(name); });
}
