// Runs a grid on the CPU. Each thread of a block has its own stack, and yields at a barrier or a
// shuffle. A warp runs as far as it can before the next, so a missing barrier shows.
#undef _FORTIFY_SOURCE  // It forbids jumps between stacks.
#include <setjmp.h>
#include <ucontext.h>

#include "cuda.h"

constexpr unsigned MAX_THREAD_COUNT = 256;
Index threadIdx, blockIdx, gridDim;

namespace {
enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE, STATE_COUNT };
struct Thread { jmp_buf context; State state; float sent, received; int offset; char stack[1 << 16]; };
using Kernel = void (*)(void*, void*, void*, void*, unsigned, unsigned);

Thread threads[MAX_THREAD_COUNT];
jmp_buf scheduler;
Kernel kernel;
void** arguments;
const char* fault;

void yield(State state) {
  threads[threadIdx.x].state = state;
  if (!_setjmp(threads[threadIdx.x].context)) _longjmp(scheduler, 1);
}

void run_thread() {
  for (;;) {
    yield(DONE);
    void** a = arguments;
    kernel(a[0], a[1], a[2], a[3], (unsigned long)a[4], (unsigned long)a[5]);
  }
}

__attribute__((noinline)) void resume_thread(unsigned index) {
  threadIdx.x = index;
  if (!_setjmp(scheduler)) _longjmp(threads[index].context, 1);
}

// Returns how many of its lanes now wait at a barrier.
int run_warp(unsigned first) {
  Thread* lanes = threads + first;
  for (;;) {
    int counts[STATE_COUNT] = {};
    for (unsigned i = 0; i < 32; ++i) {
      if (lanes[i].state == READY) resume_thread(first + i);
      ++counts[lanes[i].state];
    }
    if (!counts[AT_SHUFFLE]) return counts[AT_BARRIER];
    if (counts[AT_SHUFFLE] < 32) fault = "only some lanes of a warp reached a shuffle";
    for (unsigned i = 0; i < 32; ++i) {
      if (lanes[i].state == AT_SHUFFLE) lanes[i].received = lanes[i ^ lanes[i].offset].sent;
      if (lanes[i].state == AT_SHUFFLE) lanes[i].state = READY;
    }
  }
}

__attribute__((noinline)) void create_thread(unsigned index) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {threads[index].stack, 0, sizeof threads[index].stack};
  makecontext(&context, run_thread, 0);
  threadIdx.x = index;
  if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((constructor)) void initialize() {
  for (unsigned i = 0; i < MAX_THREAD_COUNT; ++i) create_thread(i);
}

void run_block(unsigned block_size) {
  for (unsigned i = 0; i < block_size; ++i) threads[i].state = READY;
  for (;;) {
    unsigned waiting_count = 0;
    for (unsigned w = 0; w < block_size; w += 32) waiting_count += run_warp(blockIdx.x % 2 ? w : block_size - 32 - w);
    if (!waiting_count) return;
    if (waiting_count < block_size) fault = "only some threads of a block reached a barrier";
    for (unsigned i = 0; i < block_size; ++i) if (threads[i].state == AT_BARRIER) threads[i].state = READY;
  }
}
}  // namespace

extern "C" {
void __syncthreads() { yield(AT_BARRIER); }

float __shfl_xor_sync(unsigned mask, float value, int offset) {
  if (mask != 0xffffffffu) fault = "a shuffle left lanes out";
  Thread& self = threads[threadIdx.x];
  self.sent = value, self.offset = offset;
  yield(AT_SHUFFLE);
  return self.received;
}

float from_half_bits(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
unsigned short to_half_bits(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }

// -fsanitize=alignment calls this where a GPU would stop with "misaligned address".
void __ubsan_handle_type_mismatch_v1(void*, void*) { fault = "a misaligned address"; }

const char* launch(Kernel function, unsigned block_count, unsigned block_size, void** values) {
  kernel = function, arguments = values, fault = nullptr, gridDim.x = block_count;
  for (blockIdx.x = 0; blockIdx.x < block_count; ++blockIdx.x) run_block(block_size);
  return fault;
}
}
