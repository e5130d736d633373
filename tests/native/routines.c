// ./routines NAME N: some BLAS or LAPACK work, with no arithmetic of its own.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

void dgemm_(), sgemm_(), zgemm_(), dsyrk_(), dtrsm_(), daxpy_(), dgetrf_(), dgeqrf_(), dsyev_();

static double* filled(int n) {
  double* values = malloc(2 * sizeof(double) * n * n);
  for (long i = 0; i < 2L * n * n; i++) values[i] = rand() % 1000 + 1000 * n * (i % (n + 1) == 0);
  return values;
}

static void made_at_run_time(void) {
  // addsd xmm0, xmm0; dec edi; jnz to the start; ret
  unsigned char loop[] = {0xf2, 0x0f, 0x58, 0xc0, 0xff, 0xcf, 0x75, 0xf8, 0xc3};
  void* code = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ((void (*)(int))memcpy(code, loop, sizeof loop))(200000);
}

int main(int argc, char** argv) {
  int n = atoi(argv[2]), info, query = -1, back = -1, step = 1;
  if (!n && scanf("%d", &n) != 1) return 9;
  int half = n / 2, room = n * n;
  double *a = filled(n), *b = filled(n), *c = filled(n), one[] = {1, 0}, zero[] = {0, 0};
  float onef = 1, zerof = 0;
  char* asked = argv[1];
  if (strstr(asked, "dgemm")) dgemm_("N", "N", &n, &n, &n, one, a, &n, b, &n, zero, c, &n);
  if (strstr(asked, "fork") && !fork()) return 0;
  if (strstr(asked, "fork")) wait(0);
  if (strstr(asked, "sgemm")) sgemm_("N", "N", &n, &n, &half, &onef, a, &n, b, &n, &zerof, c, &n);
  if (strstr(asked, "zgemm")) zgemm_("N", "T", &n, &half, &n, one, a, &n, b, &n, zero, c, &n);
  if (strstr(asked, "dsyrk")) dsyrk_("L", "N", &n, &half, one, a, &n, zero, c, &n);
  if (strstr(asked, "dtrsm")) dtrsm_("R", "L", "N", "N", &n, &half, one, a, &n, c, &n);
  if (strstr(asked, "daxpy")) daxpy_(&n, one, a, &step, c, &back);
  if (strstr(asked, "dgetrf")) dgetrf_(&n, &n, a, &n, c, &info);
  if (strstr(asked, "dgeqrf")) {
    dgeqrf_(&n, &half, a, &n, b, c, &query, &info);
    dgeqrf_(&n, &half, a, &n, b, c, &room, &info);
  }
  if (strstr(asked, "dsyev")) dsyev_("V", "L", &n, a, &n, b, c, &room, &info, 1L, 1L);
  if (strstr(asked, "rejected")) {
    int huge = 50000;
    dgemm_("N", "N", &huge, &huge, &huge, one, a, &step, b, &step, zero, c, &step);
    dgetrf_(&n, &n, a, &step, c, &info);
  }
  if (strstr(asked, "jit")) made_at_run_time();
  if (strstr(asked, "avx512") && getenv("LD_PRELOAD")) __asm__(".byte 0x62, 0xf1, 0xfd, 0x48, 0x58, 0xc0");
  puts("done");
  return argc > 3 ? atoi(argv[3]) : 0;
}
