// Just enough of CUDA to run TVM's generated kernels on the host, each thread as a coroutine.
//
// A warp runs alone from one barrier to the next. Ascending, warps go in order and cp.async lands as late as it may;
// descending, they go in reverse and it lands at once. A missing barrier or wait gives a wrong result in one of the two.
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __forceinline__
#define __launch_bounds__(...)
using std::isnan;
using uint = unsigned;
using uchar = unsigned char;
using ushort = unsigned short;
using half = _Float16;

struct nv_bfloat16 {
  ushort bits;
  nv_bfloat16() {}
  nv_bfloat16(float x) { bits = x != x ? 0x7FFF : (*(uint*)&x + 0x7FFF + (*(uint*)&x >> 16 & 1)) >> 16; }
  operator float() const { uint wide = bits << 16; return *(float*)&wide; }
};
static nv_bfloat16 __float2bfloat16_rn(float x) { return x; }
#define CUDART_INF_F INFINITY
#define CUDART_INF INFINITY
#define CUDART_NAN_F NAN
#define CUDART_NAN NAN

static int faults;  // misaligned vectors, writes past the end of shared memory, and failed asserts
#define assert(condition) (faults += !(condition))
static void require_aligned(const void* address, size_t bytes) { faults += (uintptr_t)address % bytes != 0; }

#define VECTOR(T, N, name, ...)                                                        \
  struct alignas(sizeof(T) * N) name {                                                 \
    T __VA_ARGS__;                                                                     \
    name() {}                                                                          \
    name(const name& other) { *this = other; }                                         \
    void operator=(const name& other) {                                                \
      require_aligned(this, sizeof(name)), require_aligned(&other, sizeof(name));      \
      memcpy((void*)this, &other, sizeof(name));                                       \
    }                                                                                  \
  };                                                                                   \
  template <class... A> name make_##name(A... parts) {                                 \
    T values[] = {T(parts)...};                                                        \
    name made;                                                                         \
    memcpy((void*)&made, values, sizeof(name));                                        \
    return made;                                                                       \
  }
#define VECTORS(T) VECTOR(T, 2, T##2, x, y) VECTOR(T, 4, T##4, x, y, z, w)
VECTORS(float) VECTORS(int) VECTORS(uint) VECTORS(ushort) VECTORS(half)

template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class T> T min(T a, T b) { return a < b ? a : b; }
static float approximate_ex2(float x) { return exp2f(x); }
static float approximate_rcp(float x) { return 1 / x; }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static half __float2half_rn(float x) { return x; }
static uint __pack_half2(half x, half y) { return *(ushort*)&x | *(ushort*)&y << 16; }

struct Index { int x, y; };
struct Copy { void *to; const void* from; int bytes; };
enum State { RUNNING, AT_BARRIER, DONE };
struct Thread {
  ucontext_t context;
  State state;
  uint64_t offered;
  std::deque<std::vector<Copy>> copies;
  char stack[1 << 17];
};
static Index blockIdx, threadIdx;
static Thread threads[1024];
static int current;
static bool descending;
static ucontext_t scheduler;
static std::function<void()> kernel;
static uchar* buf_dyn_shmem_ptr;

static void pause_as(State state) {
  threads[current].state = state;
  swapcontext(&threads[current].context, &scheduler);
}
static void __syncthreads() { pause_as(AT_BARRIER); }
static uint __activemask() { return ~0u; }
template <class T> T __shfl_sync(uint, T value, int lane, int width) {
  memcpy(&threads[current].offered, &value, sizeof(T));
  pause_as(RUNNING);
  memcpy(&value, &threads[current / width * width + lane % width].offered, sizeof(T));
  pause_as(RUNNING);
  return value;
}
template <class T> void atomicAdd(T* to, T value) { *to += value; }
template <class T> T __shfl_xor_sync(uint mask, T value, int by) { return __shfl_sync(mask, value, current ^ by, 32); }
template <class T> T __shfl_down_sync(uint mask, T value, int by, int width) {
  int lane = current % width;
  return __shfl_sync(mask, value, lane + by < width ? lane + by : lane, width);
}

template <int bytes, int to_size, int from_size>
void copy_async(void* to, int to_offset, const void* from, int from_offset, bool wanted = true) {
  Copy copy{(char*)to + to_offset * to_size, (const char*)from + from_offset * from_size, bytes};
  require_aligned(copy.to, bytes);
  if (!wanted) return (void)memset(copy.to, 0, bytes);
  require_aligned(copy.from, bytes);
  if (descending) memcpy(copy.to, copy.from, bytes);
  else threads[current].copies.back().push_back(copy);
}
static void commit_copies() { threads[current].copies.emplace_back(); }
static void wait_for_copies(size_t in_flight) {
  for (auto& groups = threads[current].copies; groups.size() > in_flight + 1; groups.pop_front())
    for (Copy copy : groups.front()) memcpy(copy.to, copy.from, copy.bytes);
}

// A warp's first thread holds its whole fragment.
namespace nvcuda::wmma {
struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum { mem_row_major };
template <class Use, int, int, int, class T, class Order = row_major> struct fragment {
  static constexpr bool by_rows = std::is_same_v<Order, row_major>;
  T at[16][16];
};
#define EACH_ELEMENT if (current % 32 == 0) for (int i = 0; i < 16; i++) for (int j = 0; j < 16; j++)
template <class F> void fill_fragment(F& f, float value) { EACH_ELEMENT f.at[i][j] = value; }
template <class F, class T> void load_matrix_sync(F& f, const T* from, int stride) {
  require_aligned(from, 16 * sizeof(T)), require_aligned(from + stride, 16);
  EACH_ELEMENT f.at[i][j] = F::by_rows ? from[i * stride + j] : from[j * stride + i];
}
template <class F, class T> void store_matrix_sync(T* to, F& f, int stride, int) {
  require_aligned(to, 32), require_aligned(to + stride, 16);
  EACH_ELEMENT to[i * stride + j] = f.at[i][j];
}
template <class C, class A, class B> void mma_sync(C& sum, A& a, B& b, C& start) {
  EACH_ELEMENT {
    double total = start.at[i][j];
    for (int k = 0; k < 16; k++) total += (double)a.at[i][k] * (double)b.at[k][j];
    sum.at[i][j] = total;
  }
}
}  // namespace nvcuda::wmma

static void run_block(Index shape) {
  int count = shape.x * shape.y, warps = (count + 31) / 32;
  for (int t = 0; t < count; t++) {
    Thread& thread = threads[t];
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack, 0, sizeof(thread.stack)};
    thread.state = RUNNING, thread.copies.assign(1, {});
    makecontext(&thread.context, [] { kernel(), pause_as(DONE); }, 0);
  }
  for (bool waiting = true; waiting;) {
    for (int w = 0; w < warps; w++)
      for (bool running = true; running;) {
        running = false;
        for (int t = w * 32; t < min(count, w * 32 + 32); t++) {
          current = descending ? count - 1 - t : t;
          if (threads[current].state != RUNNING) continue;
          threadIdx = {current % shape.x, current / shape.x}, running = true;
          swapcontext(&scheduler, &threads[current].context);
        }
      }
    waiting = false;
    for (int t = 0; t < count; t++)
      if (threads[t].state == AT_BARRIER) threads[t].state = RUNNING, waiting = true;
  }
}

static void launch(int blocks, Index shape, int shared_bytes, std::function<void()> body) {
  alignas(64) static uchar shared[1 << 18];
  buf_dyn_shmem_ptr = shared, kernel = body;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    memset(shared, 0xFF, sizeof(shared));
    run_block(shape);
    for (size_t n = shared_bytes; n < sizeof(shared); n++) faults += shared[n] != 0xFF;
  }
}
