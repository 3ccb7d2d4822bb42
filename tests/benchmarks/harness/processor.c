// What a benchmark needs to know about the processor, and cannot ask in Python. See processor.py.

#define _GNU_SOURCE
#include <stddef.h>

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));

// Enough independent sums to hide the latency of a multiply-add, and few enough for 16 registers.
#define CHAINS 12
#define EACH_CHAIN _Pragma("GCC unroll 12") for (int chain = 0; chain < CHAINS; chain++)

// Results are written here so that the compiler cannot drop the work.
volatile float sink;

static void keep(const vector *sums) {
    vector total = {0};
    EACH_CHAIN total += sums[chain];
    for (int lane = 0; lane < LANES; lane++) {
        sink = total[lane];
    }
}

// Runs multiply-adds on registers alone, and returns the number of operations.
double multiply_add(size_t steps, float factor) {
    vector sums[CHAINS], zero = {0};
    EACH_CHAIN sums[chain] = zero + (float)chain;
    for (size_t step = 0; step < steps; step++) {
        EACH_CHAIN sums[chain] = sums[chain] * factor + factor;
    }
    keep(sums);
    return 2.0 * LANES * CHAINS * steps;
}

// Reads memory once, and returns the number of bytes. A core reads faster from a few streams than
// from one.
double read_memory(const vector *memory, size_t bytes) {
    enum { STREAMS = 3, RUN = CHAINS / STREAMS };
    size_t length = bytes / sizeof(vector) / CHAINS * RUN;
    vector sums[CHAINS] = {{0}};
    for (size_t index = 0; index < length; index += RUN) {
        EACH_CHAIN sums[chain] += memory[chain / RUN * length + index + chain % RUN];
    }
    keep(sums);
    return (double)(STREAMS * length * sizeof(vector));
}

#if defined(__x86_64__) && defined(__linux__)

#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static long allow_cpuid(int is_allowed) {
    return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed);
}

// Stands in for a `cpuid` instruction that trapped.
static void answer_cpuid(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const unsigned char *code = (const unsigned char *)registers[REG_RIP];
    if (info->si_code != SI_KERNEL || code[0] != 0x0f || code[1] != 0xa2) {
        signal(number, SIG_DFL);
        return;
    }
    unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], eax, ebx, ecx, edx;
    allow_cpuid(1);
    __cpuid_count(leaf, subleaf, eax, ebx, ecx, edx);
    allow_cpuid(0);
    if (leaf == 7 && subleaf == 0) {
        const unsigned amx = 1u << 22 | 1u << 24 | 1u << 25, avx512_fp16 = 1u << 23;
        ebx &= ~(bit_AVX512F | bit_AVX512DQ | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL);
        ecx &= ~(bit_AVX512VBMI | bit_AVX512VBMI2 | bit_AVX512VNNI);
        edx &= ~(amx | avx512_fp16);
    } else if (leaf == 7 && subleaf == 1) {
        eax &= ~bit_AVX512BF16;
    }
    registers[REG_RAX] = eax;
    registers[REG_RBX] = ebx;
    registers[REG_RCX] = ecx;
    registers[REG_RDX] = edx;
    registers[REG_RIP] += 2;
}

// Hides AVX-512 and AMX from this thread and those that it starts. Returns whether it could.
int hide_avx512(void) {
    struct sigaction action = {.sa_sigaction = answer_cpuid, .sa_flags = SA_SIGINFO};
    return sigaction(SIGSEGV, &action, NULL) == 0 && allow_cpuid(0) == 0;
}

int sees_avx512(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & bit_AVX512F);
}

#else

int hide_avx512(void) {
    return 0;
}

int sees_avx512(void) {
    return 0;
}

#endif
