// An XLA FFI handler that replays tapes (see te_runtime/executors/tape.py).
//
// It links no CUDA library and knows no operation. When XLA instantiates a call site, the shim
// hands the site's text to Python, which installs a tape for each device that it expects. Executing
// writes the buffers' addresses into the tape's arena, and makes its calls. Python keeps the tapes
// until it learns that XLA has dropped the site.

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <tuple>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

// These three mirror the ctypes structures in te_runtime/xla/shim.py.
struct Call {
  const char* name;
  uint64_t function, first_word, word_count;
};

struct Patch {
  uint64_t word, slot, offset;
};

struct Tape {
  uint64_t* arena;
  const Call* calls;
  uint64_t call_count;
  const Patch* patches;
  uint64_t patch_count;
  uint64_t buffer_count;  // operands, results, and last the scratch
  uint64_t scratch_bytes;
  uint64_t alignment;  // what the tape assumes of every buffer
  const char* detail;  // where a call may leave the reason for its failure
  std::mutex* enqueuing;
  const char* range_name;          // null unless a profiler listens
  uint64_t push_range, pop_range;  // NVTX's functions
};

constexpr int32_t kMaxGpus = 64;

// One custom call of a compiled program.
struct CallSite {
  CallSite();
  ~CallSite();

  const uint64_t serial;  // its name in Python, which unlike its address is never reused
  std::array<std::atomic<const Tape*>, kMaxGpus> tapes = {};  // by GPU; the CPU's is the first
  std::array<std::atomic<uint64_t>, kMaxGpus> own_scratch = {};
};

// Installs the site's tape for `device`, or leaves the reason in `error` and returns nonzero.
using Prepare = int (*)(CallSite* site, uint64_t serial, const char* text, uint64_t length,
                        int32_t device, char* error, uint64_t error_capacity);

// The address of memory that lives as long as the site, or zero.
using Allocate = uint64_t (*)(uint64_t serial, int32_t device, uint64_t bytes);

namespace {

constexpr int32_t kCpu = -1;
constexpr int32_t kExpectedGpus = -2;  // XLA does not tell the instantiate stage its devices
constexpr size_t kMaxCallWords = 16;
constexpr size_t kMaxBuffers = 32;
constexpr uint64_t kScratchAlignment = 256;

Prepare prepare;
Allocate allocate;
std::atomic<uint64_t> last_serial;
std::atomic<bool> closed;
std::atomic<int> executing;

// XLA drops sites on any thread, and even after Python has ended, so they are only noted here.
// The list is never destroyed, because XLA's own static objects may outlive this file's.
struct Dropped {
  std::mutex mutex;
  std::vector<uint64_t> serials;
};
Dropped& dropped = *new Dropped;

// Counts a handler among those that te_close waits for.
struct InProgress {
  InProgress() { ++executing; }
  ~InProgress() { --executing; }
};

// XLA instantiates a GPU program from the persistent cache only if it could not store the state,
// so this type has no serializer. Each platform numbers its types, and so has its own.
template <bool kOnGpu>
struct SiteState : CallSite {
  static inline ffi::TypeId id;
  static inline ffi::TypeInfo info = ffi::MakeTypeInfo<SiteState>();
};

// The Linux ABIs for x86-64 and AArch64 let a callee ignore surplus integer arguments.
template <class... Words>
int Invoke(uint64_t function, Words... words) {
  return reinterpret_cast<int (*)(Words...)>(function)(words...);
}

// Returns the first nonzero status, and the call that gave it.
int Replay(const Tape& tape, const uint64_t* addresses, const Call** failed) {
  for (const Patch* patch = tape.patches; patch != tape.patches + tape.patch_count; ++patch) {
    tape.arena[patch->word] = addresses[patch->slot] + patch->offset;
  }
  for (const Call* call = tape.calls; call != tape.calls + tape.call_count; ++call) {
    std::array<uint64_t, kMaxCallWords> words = {};
    std::copy_n(tape.arena + call->first_word, call->word_count, words.begin());
    if (int status = std::apply([&](auto... w) { return Invoke(call->function, w...); }, words)) {
      *failed = call;
      return status;
    }
  }
  return 0;
}

ffi::Error Failure(const std::string& reason) {
  return ffi::Error::Internal("te_runtime: " + reason);
}

// For a program that another version, or another GPU, planned with less scratch.
uint64_t OwnScratch(CallSite& site, int32_t device, uint64_t bytes) {
  std::atomic<uint64_t>& address = site.own_scratch[std::max(device, 0)];
  if (!address) address = allocate(site.serial, device, bytes);
  return address;
}

// Fills `addresses` with those of the operands, the results and the aligned scratch.
ffi::Error Gather(CallSite& site, int32_t device, const Tape& tape, ffi::RemainingArgs args,
                  ffi::RemainingRets rets, uint64_t* addresses) {
  // A call that communicates has a token as its first operand and as its first result.
  const size_t token =
      args.size() && args.get<ffi::AnyBuffer>(0)->element_type() == ffi::DataType::TOKEN;
  const size_t operands = args.size() - token, count = operands + rets.size() - token;
  if (count != tape.buffer_count || count > kMaxBuffers) {
    return Failure("the call's buffers do not match its spec");
  }
  for (size_t i = 0; i < count; ++i) {
    const ffi::AnyBuffer buffer = i < operands ? *args.get<ffi::AnyBuffer>(i + token)
                                               : **rets.get<ffi::AnyBuffer>(i - operands + token);
    addresses[i] = reinterpret_cast<uint64_t>(buffer.untyped_data());
    if (i + 1 < count) {
      // An empty buffer may have any address.
      if (addresses[i] % tape.alignment && buffer.element_count()) {
        return Failure("XLA passed a misaligned buffer");
      }
    } else {
      if (const uint64_t needed = tape.scratch_bytes + kScratchAlignment;
          buffer.size_bytes() < needed && !(addresses[i] = OwnScratch(site, device, needed))) {
        return Failure("there is no memory for " + std::to_string(needed) + " bytes of scratch");
      }
      addresses[i] += -addresses[i] % kScratchAlignment;
    }
  }
  return ffi::Error::Success();
}

ffi::Error AskForTape(CallSite& site, int32_t device, std::string_view text) {
  char error[4096] = "";
  return prepare(&site, site.serial, text.data(), text.size(), device, error, sizeof error)
             ? Failure(error)
             : ffi::Error::Success();
}

ffi::Error Execute(CallSite* site, void* stream, int32_t device, ffi::RemainingArgs args,
                   ffi::RemainingRets rets, std::string_view text) {
  const InProgress in_progress;
  if (closed) return Failure("the process is exiting");
  if (device >= kMaxGpus) return Failure("the process has too many GPUs");
  const std::atomic<const Tape*>& installed = site->tapes[std::max(device, 0)];
  if (!installed.load()) {
    if (ffi::Error error = AskForTape(*site, device, text); error.failure()) return error;
  }
  const Tape& tape = *installed.load();
  std::array<uint64_t, kMaxBuffers + 1> addresses;
  if (ffi::Error error = Gather(*site, device, tape, args, rets, addresses.data()); error.failure())
    return error;
  addresses[tape.buffer_count] = reinterpret_cast<uint64_t>(stream);

  const std::lock_guard lock(*tape.enqueuing);
  const Call* failed = nullptr;
  if (tape.range_name) Invoke(tape.push_range, tape.range_name);
  const int status = Replay(tape, addresses.data(), &failed);
  if (tape.range_name) Invoke(tape.pop_range);
  if (status) {
    return Failure(failed->name + (" failed with status " + std::to_string(status)) + tape.detail);
  }
  return ffi::Error::Success();
}

ffi::Error ExecuteOnCpu(CallSite* site, ffi::RemainingArgs args, ffi::RemainingRets rets,
                        std::string_view text) {
  return Execute(site, nullptr, kCpu, args, rets, text);
}

template <bool kOnGpu>
ffi::ErrorOr<std::unique_ptr<SiteState<kOnGpu>>> Instantiate(ffi::RemainingArgs, ffi::RemainingRets,
                                                             std::string_view text) {
  auto site = std::make_unique<SiteState<kOnGpu>>();
  const ffi::Error error = AskForTape(*site, kOnGpu ? kExpectedGpus : kCpu, text);
  if (error.failure()) return ffi::Unexpected(error);
  return site;
}

template <class Binding>
auto WithCallSite(Binding binding) {
  return std::move(binding).RemainingArgs().RemainingRets().template Attr<std::string_view>("spec");
}

auto BindOnGpu() {
  return WithCallSite(ffi::Ffi::Bind()
                          .Ctx<ffi::State<SiteState<true>>>()
                          .Ctx<ffi::PlatformStream<void*>>()
                          .Ctx<ffi::DeviceOrdinal>());
}

}  // namespace

CallSite::CallSite() : serial(++last_serial) {}

CallSite::~CallSite() {
  const std::lock_guard lock(dropped.mutex);
  dropped.serials.push_back(serial);
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(te_instantiate_cpu, Instantiate<false>,
                              WithCallSite(ffi::Ffi::BindInstantiate()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(te_execute_cpu, ExecuteOnCpu,
                              WithCallSite(ffi::Ffi::Bind().Ctx<ffi::State<SiteState<false>>>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(te_instantiate_cuda, Instantiate<true>,
                              WithCallSite(ffi::Ffi::BindInstantiate()),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(te_execute_cuda, Execute, BindOnGpu(),
                              {ffi::Traits::kCmdBufferCompatible});

// The same handlers without the trait, which keeps NCCL's calls out of XLA's command buffers.
XLA_FFI_DEFINE_HANDLER_SYMBOL(te_instantiate_nccl, Instantiate<true>,
                              WithCallSite(ffi::Ffi::BindInstantiate()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(te_execute_nccl, Execute, BindOnGpu());

extern "C" {

void* te_state_type_id(bool on_gpu) {
  return on_gpu ? &SiteState<true>::id : &SiteState<false>::id;
}
void* te_state_type_info(bool on_gpu) {
  return on_gpu ? &SiteState<true>::info : &SiteState<false>::info;
}

std::mutex* te_new_mutex() { return new std::mutex; }
void te_delete_mutex(std::mutex* mutex) { delete mutex; }

void te_open(Prepare preparer, Allocate allocator) { prepare = preparer, allocate = allocator; }

// The caller keeps `tape` alive until te_take_dropped has given the site's serial.
void te_install(CallSite* site, int32_t device, const Tape* tape) {
  if (device < kMaxGpus) site->tapes[std::max(device, 0)] = tape;
}

// The serial of a site that XLA has dropped, each once, or else zero.
uint64_t te_take_dropped() {
  const std::lock_guard lock(dropped.mutex);
  if (dropped.serials.empty()) return 0;
  const uint64_t serial = dropped.serials.back();
  dropped.serials.pop_back();
  return serial;
}

// Waits for the replays in progress and refuses new ones, so that Python can shut down.
void te_close() {
  closed = true;
  while (executing) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

// Replays outside XLA, which lets tests compare this file with Python's replay.
int te_replay(const Tape* tape, const uint64_t* addresses) {
  const Call* failed = nullptr;
  return Replay(*tape, addresses, &failed);
}

}  // extern "C"
