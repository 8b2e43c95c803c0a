// Lets a processor with AVX2 alone run AMX and 256-bit VNNI code, by doing each instruction's work when it traps.
// Whatever the hardware would refuse, such as a tile that is not configured, ends the process as it would there.
#define _GNU_SOURCE
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

enum { PLAIN, PREFIX_66, PREFIX_F3, PREFIX_F2 };

typedef struct {
  int prefix, opcode, is_wide, reg, vvvv, rm, has_memory, length;
  uint8_t *base;   // with the displacement
  int64_t scaled;  // the index times the scale, which tile moves take as the distance between rows
} Instruction;

typedef struct {
  int rows, bytes;
  uint8_t data[16][64];
} Tile;

static __thread Tile tiles[8];
static struct sigaction earlier;

static int64_t general_register(mcontext_t *cpu, int number) {
  static const int low[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI};
  return cpu->gregs[number < 8 ? low[number] : REG_R8 + number - 8];
}

// Decodes a three-byte VEX instruction of the 0F38 map.
static int decode(mcontext_t *cpu, Instruction *in) {
  const uint8_t *start = (const uint8_t *)cpu->gregs[REG_RIP], *at = start + 5;
  if (start[0] != 0xC4 || (start[1] & 0x1F) != 2) return 0;
  int r = start[1] & 0x80 ? 0 : 8, x = start[1] & 0x40 ? 0 : 8, b = start[1] & 0x20 ? 0 : 8, mod = start[4] >> 6;
  *in = (Instruction){.prefix = start[2] & 3, .opcode = start[3], .is_wide = start[2] & 4, .has_memory = mod != 3,
                      .reg = (start[4] >> 3 & 7) + r, .vvvv = 15 - (start[2] >> 3 & 15), .rm = (start[4] & 7) + b};
  if (in->has_memory) {
    int base = in->rm;
    if (base % 8 == 4) {
      int index = (*at >> 3 & 7) + x;
      in->scaled = index == 4 ? 0 : general_register(cpu, index) * (1 << (*at >> 6));
      base = (*at++ & 7) + b;
    }
    if (mod == 0 && base % 8 == 5) return 0;  // kernels address nothing by the instruction pointer
    int32_t displacement = mod == 1 ? (int8_t)*at : 0;
    if (mod == 2) memcpy(&displacement, at, 4);
    at += mod == 2 ? 4 : mod;
    in->base = (uint8_t *)general_register(cpu, base) + displacement;
  }
  in->length = at - start;
  return 1;
}

static int configure(const uint8_t *table) {
  memset(tiles, 0, sizeof tiles);
  if (!table) return 1;
  int is_valid = table[0] == 1;
  for (int n = 1; n < 16; n++) is_valid &= !table[n];
  for (int n = 0; n < 16; n++) {
    int bytes = table[16 + 2 * n] + 256 * table[17 + 2 * n], rows = table[48 + n];
    is_valid &= n < 8 ? bytes <= 64 && rows <= 16 : !bytes && !rows;
    if (n < 8) tiles[n].rows = rows, tiles[n].bytes = bytes;
  }
  return is_valid;
}

static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? 0 : x; }

static float from_bfloat16(const uint8_t *bytes) {
  float x = 0;
  memcpy((uint8_t *)&x + 2, bytes, 2);
  return flushed(x);
}

static void add_bytes(uint8_t *sum, const uint8_t *left, int is_signed, const uint8_t *right) {
  uint32_t total;
  memcpy(&total, sum, 4);
  for (int n = 0; n < 4; n++) total += (is_signed ? (int8_t)left[n] : left[n]) * (int8_t)right[n];
  memcpy(sum, &total, 4);
}

static void add_pairs(uint8_t *sum, const uint8_t *left, const uint8_t *right) {
  float total;
  memcpy(&total, sum, 4);
  for (int n = 0; n < 4; n += 2) total = flushed(total + from_bfloat16(left + n) * from_bfloat16(right + n));
  memcpy(sum, &total, 4);
}

static int multiply_tiles(const Instruction *in) {
  if ((in->rm | in->vvvv) > 7) return 0;
  Tile *sums = &tiles[in->reg], *left = &tiles[in->rm], *right = &tiles[in->vvvv];
  if (sums == left || sums == right || left == right) return 0;
  if (sums->rows != left->rows || sums->bytes != right->bytes || left->bytes != 4 * right->rows) return 0;
  for (int row = 0; row < sums->rows; row++)
    for (int k = 0; k < right->rows; k++)
      for (int at = 0; at < sums->bytes; at += 4) {
        uint8_t *sum = &sums->data[row][at], *a = &left->data[row][4 * k], *b = &right->data[k][at];
        in->opcode == 0x5C ? add_pairs(sum, a, b) : add_bytes(sum, a, in->prefix == PREFIX_F2, b);
      }
  return 1;
}

// Returns where the signal's frame keeps one half of a ymm register. Upper halves that were unused are not stored.
static uint8_t *half_of(mcontext_t *cpu, int number, int half) {
  uint8_t *saved = (uint8_t *)cpu->fpregs, *in_use = saved + 512, *upper = saved + 576;
  if (!(*in_use & 4)) memset(upper, 0, 256);
  *in_use |= 6;
  return half ? upper + 16 * number : (uint8_t *)&cpu->fpregs->_xmm[number];
}

static int vpdpbusd(mcontext_t *cpu, const Instruction *in) {
  for (int half = 0; half < 2; half++) {
    uint8_t *right = in->has_memory ? in->base + in->scaled + 16 * half : half_of(cpu, in->rm, half);
    for (int at = 0; at < 16; at += 4)
      add_bytes(half_of(cpu, in->reg, half) + at, half_of(cpu, in->vvvv, half) + at, 0, right + at);
  }
  return in->is_wide;
}

static int run(mcontext_t *cpu, const Instruction *in) {
  if (in->opcode == 0x50 && in->prefix == PREFIX_66) return vpdpbusd(cpu, in);
  if (in->opcode == 0x49 && in->prefix == PLAIN) return configure(in->has_memory ? in->base + in->scaled : 0);
  if (in->reg > 7 || !tiles[in->reg].rows) return 0;
  Tile *tile = &tiles[in->reg];
  switch (in->opcode << 4 | in->prefix) {
    case 0x490 | PREFIX_F2:  // tilezero
      memset(tile->data, 0, sizeof tile->data);
      return 1;
    case 0x4B0 | PREFIX_F2:  // tileloadd
    case 0x4B0 | PREFIX_66:  // tileloaddt1
      for (int row = 0; row < tile->rows; row++) memcpy(tile->data[row], in->base + row * in->scaled, tile->bytes);
      return 1;
    case 0x4B0 | PREFIX_F3:  // tilestored
      for (int row = 0; row < tile->rows; row++) memcpy(in->base + row * in->scaled, tile->data[row], tile->bytes);
      return 1;
    case 0x5C0 | PREFIX_F3:  // tdpbf16ps
    case 0x5E0 | PREFIX_F2:  // tdpbssd
    case 0x5E0 | PREFIX_66:  // tdpbusd
      return multiply_tiles(in);
  }
  return 0;
}

static void on_illegal_instruction(int signal, siginfo_t *info, void *context) {
  mcontext_t *cpu = &((ucontext_t *)context)->uc_mcontext;
  Instruction in;
  if (decode(cpu, &in) && run(cpu, &in)) {
    cpu->gregs[REG_RIP] += in.length;
  } else {
    sigaction(SIGILL, &earlier, 0);  // the instruction traps again, and that handler gets it
  }
}

void start_emulating(void) {
  struct sigaction replaced, action = {.sa_sigaction = on_illegal_instruction, .sa_flags = SA_SIGINFO};
  sigaction(SIGILL, &action, &replaced);
  if (replaced.sa_sigaction != on_illegal_instruction) earlier = replaced;
}
