// The XLA FFI handlers. Inside a step:
//
//   store_start(x, ticket) -> x            aliased, so that XLA can neither free nor recompute x
//   store_done(x)          -> ticket
//   fetch_start(ticket)    -> x            not yet filled
//   fetch_done(x)          -> x, ticket    aliased
//
// Nobody reads a ticket. It is the data dependence that orders the calls at one site.
//
// On a CPU, by which a step's devices fail together:
//
//   has_failed(xs...)    -> 0 or 1    whether a device of this process runs on after a failed copy
//   note_failures(count) -> count     unless that is 0, the step will end in an error here too
//
// For `jaxmem.checkpoint`, the first four with `parcel_` before their names. There the ticket is
// read (see parcels.h), and no other call takes or gives one.
//
// For `jaxmem.transfer`, where a ticket's address names the job (see copies.h):
//
//   offload(ticket, xs...) -> token, [xs...]    aliased if the job is detached
//   reload(ticket, [x])    -> token, xs...      aliased if it fills a part of x
//   join(ticket, xs...)    -> token, xs...      aliased
//   blank()                -> xs...             on a CPU: new arrays, not yet filled
//
// No handler declares itself compatible with command buffers: a replayed CUDA graph would not
// advance the engine's counters.
#include <string>
#include <vector>

#include "cpu.h"
#include "registry.h"
#include "require.h"
#include "xla/ffi/api/ffi.h"
#ifdef JAXMEM_CUDA
#include "cuda_platform.h"
#endif

namespace jaxmem {
namespace {

namespace ffi = xla::ffi;

enum class Call {
  kHasFailed,
  kNoteFailures,
  kStoreStart,
  kStoreDone,
  kFetchStart,
  kFetchDone,
  kParcelStoreStart,
  kParcelStoreDone,
  kParcelFetchStart,
  kParcelFetchDone,
  kOffload,
  kReload,
  kJoin,
};
constexpr char kFailedElsewhere[] = "the spill file of another device has failed";

using Layout = ffi::Span<const int64_t>;

constexpr bool InStep(Call call) { return call <= Call::kFetchDone; }

Span SpanOf(const ffi::AnyBuffer& buffer) { return {buffer.untyped_data(), buffer.size_bytes()}; }

// What XLA passes to one call.
struct Frame {
  Frame(ffi::RunId run, ffi::RemainingArgs args, ffi::RemainingRets rets, Layout layout) {
    for (size_t i = 0; i < args.size(); ++i) inputs.push_back(SpanOf(*args.get<ffi::AnyBuffer>(i)));
    for (size_t i = 0; i < rets.size(); ++i) {
      outputs.push_back(SpanOf(**rets.get<ffi::AnyBuffer>(i)));
    }
    Require(!inputs.empty() && !outputs.empty() && layout.size() == 6, "a call is malformed");
    auto field = [&](size_t index) { return static_cast<size_t>(layout[index]); };
    site = Site{{run.run_id, layout[0]}, field(1), field(2), field(3), field(4), field(5)};
  }

  std::vector<Span> inputs;
  std::vector<Span> outputs;
  Site site;  // Zeros outside a step.
};

// The failure may surface long after the call, where Python can add nothing to it.
ffi::Error Failure(Call call, const std::string& reason) {
  return ffi::Error::Internal(
      "jaxmem's copy engine: " + reason +
      (InStep(call) ? ". The step has failed, and any arguments that were donated to it are gone: "
                      "restore them before the next step."
                    : "."));
}

// How a handler reaches a word of device memory.
struct HostWords {
  void Put(Span target, uint32_t word) const { *static_cast<uint32_t*>(target.data) = word; }
  uint32_t Get(Span source) const { return *static_cast<const uint32_t*>(source.data); }
};

#ifdef JAXMEM_CUDA
struct CudaWords {
  void Put(Span target, uint32_t word) const { cuda::PutWord(stream, target.data, word); }
  uint32_t Get(Span source) const { return cuda::GetWord(stream, source.data); }
  CUstream stream;
};
#endif

// Returns the end of the copy if the call started a step's fetch.
template <typename Words>
EventPtr Dispatch(Call call, Device& device, const Frame& frame, Stream& compute, Words words) {
  const Span input = frame.inputs[0], output = frame.outputs[0];
  auto rest = [](const std::vector<Span>& all) { return std::vector(all.begin() + 1, all.end()); };
  switch (call) {
    case Call::kHasFailed:
      words.Put(output, HasPostponedAnywhere(frame.site.run.second));
      break;
    case Call::kNoteFailures:
      if (words.Get(input) != 0) {
        device.engine.Postpone(frame.site.run.second, kFailedElsewhere);
      }
      words.Put(output, words.Get(input));
      break;
    case Call::kStoreStart:
      device.engine.StoreStart(frame.site, compute, input, output);
      break;
    case Call::kStoreDone:
      device.engine.StoreDone(frame.site, compute, input);
      break;
    case Call::kFetchStart:
      return device.engine.FetchStart(frame.site, compute, output);
    case Call::kFetchDone:
      device.engine.FetchDone(frame.site, compute, input, output);
      break;
    case Call::kParcelStoreStart:
      device.parcels.StoreStart(compute, input, output);
      break;
    case Call::kParcelStoreDone:
      words.Put(output, device.parcels.StoreDone(compute, input));
      break;
    case Call::kParcelFetchStart: {
      const uint32_t ticket = words.Get(input);
      device.parcels.Collect();  // Reading the ticket has waited for the earlier fetches anyway.
      return device.parcels.FetchStart(compute, ticket, output);
    }
    case Call::kParcelFetchDone:
      device.parcels.FetchDone(compute, input, output);
      break;
    case Call::kOffload:
      device.copies.Start(input.data, Direction::kStore, compute,
                          rest(frame.outputs.size() > 1 ? frame.outputs : frame.inputs));
      break;
    case Call::kReload:
      device.copies.Start(input.data, Direction::kFetch, compute, rest(frame.outputs));
      break;
    case Call::kJoin:
      device.copies.Join(input.data, compute, rest(frame.outputs));
      break;
  }
  return nullptr;
}

template <Call call>
ffi::Future OnCpu(ffi::RunId run, int32_t ordinal, ffi::RemainingArgs args, ffi::RemainingRets rets,
                  Layout layout) {
  ffi::Promise promise;
  ffi::Future future(promise);
  try {
    Device& device = DeviceFor(Backend::kCpu, ordinal);
    const Frame frame(run, args, rets, layout);
    cpu::CallStream compute;
    // The runtime goes on with other work while a future is pending, and frees no memory until it
    // resolves. So even a step that fails elsewhere leaves no fetch writing into freed memory.
    if (EventPtr fetched = Dispatch(call, device, frame, compute, HostWords{})) {
      compute.Wait(fetched);
    }
    if (call == Call::kParcelFetchDone) device.parcels.Collect();  // Its copy has ended.
    compute.Then([promise, &device, key = frame.site.run](const std::string& error) mutable {
      if (error.empty() || (InStep(call) && device.engine.Postpone(key.second, error))) {
        return promise.SetAvailable();
      }
      if (InStep(call)) device.engine.Abandon(key, error);
      promise.SetError(Failure(call, error));
    });
  } catch (const std::exception& error) {
    promise.SetError(Failure(call, error.what()));
  }
  return future;
}

#ifdef JAXMEM_CUDA
template <Call call>
ffi::Error OnCuda(CUstream stream, ffi::RunId run, int32_t ordinal, ffi::RemainingArgs args,
                  ffi::RemainingRets rets, Layout layout) {
  try {
    Device& device = DeviceFor(Backend::kCuda, ordinal);
    try {
      Dispatch(call, device, Frame(run, args, rets, layout), *cuda::Borrow(stream),
               CudaWords{stream});
    } catch (...) {
      device.engine.Drain();  // XLA is about to free the buffers that other copies are using.
      throw;
    }
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return Failure(call, error.what());
  }
}
#endif

template <typename Binding>
auto WithSignature(Binding binding) {
  return std::move(binding)
      .template Ctx<ffi::RunId>()
      .template Ctx<ffi::DeviceOrdinal>()
      .RemainingArgs()
      .RemainingRets()
      .template Attr<Layout>("site");
}

}  // namespace

#define JAXMEM_HANDLER(name, function, binding)                           \
  JAXMEM_EXPORT XLA_FFI_Error* name(XLA_FFI_CallFrame* frame) {           \
    static auto* handler = WithSignature(binding).To(function).release(); \
    return handler->Call(frame);                                          \
  }

#ifdef JAXMEM_CUDA
#define JAXMEM_HANDLERS(name, call)                                \
  JAXMEM_HANDLER(jaxmem_cpu_##name, OnCpu<call>, ffi::Ffi::Bind()) \
  JAXMEM_HANDLER(jaxmem_cuda_##name, OnCuda<call>,                 \
                 ffi::Ffi::Bind().Ctx<ffi::PlatformStream<CUstream>>())
#else
#define JAXMEM_HANDLERS(name, call) JAXMEM_HANDLER(jaxmem_cpu_##name, OnCpu<call>, ffi::Ffi::Bind())
#endif

JAXMEM_HANDLER(jaxmem_cpu_has_failed, OnCpu<Call::kHasFailed>, ffi::Ffi::Bind())
JAXMEM_HANDLER(jaxmem_cpu_note_failures, OnCpu<Call::kNoteFailures>, ffi::Ffi::Bind())
JAXMEM_EXPORT XLA_FFI_Error* jaxmem_cpu_blank(XLA_FFI_CallFrame* frame) {
  auto leave = [](ffi::RemainingRets) { return ffi::Error::Success(); };
  static auto* handler = ffi::Ffi::Bind().RemainingRets().To(leave).release();
  return handler->Call(frame);
}

JAXMEM_HANDLERS(store_start, Call::kStoreStart)
JAXMEM_HANDLERS(store_done, Call::kStoreDone)
JAXMEM_HANDLERS(fetch_start, Call::kFetchStart)
JAXMEM_HANDLERS(fetch_done, Call::kFetchDone)
JAXMEM_HANDLERS(parcel_store_start, Call::kParcelStoreStart)
JAXMEM_HANDLERS(parcel_store_done, Call::kParcelStoreDone)
JAXMEM_HANDLERS(parcel_fetch_start, Call::kParcelFetchStart)
JAXMEM_HANDLERS(parcel_fetch_done, Call::kParcelFetchDone)
JAXMEM_HANDLERS(offload, Call::kOffload)
JAXMEM_HANDLERS(reload, Call::kReload)
JAXMEM_HANDLERS(join, Call::kJoin)

}  // namespace jaxmem
