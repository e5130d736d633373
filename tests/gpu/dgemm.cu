// No PyTorch: holds 1 GiB, runs three 2048 x 1024 x 512 DGEMMs, and exits with the status in its argument.
#include <cublas_v2.h>

#include <cstdlib>

int main(int argc, char** argv) {
  double *memory, one = 1, zero = 0;
  cudaMalloc(&memory, 1 << 30);
  cudaMemset(memory, 0x3f, 1 << 30);
  cublasHandle_t blas;
  cublasCreate(&blas);
  for (int call = 0; call < 3; call++)
    cublasDgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, 2048, 1024, 512, &one, memory, 2048, memory + (1 << 22), 512, &zero,
                memory + (1 << 23), 2048);
  if (cudaDeviceSynchronize() != cudaSuccess) return 99;
  return argc > 1 ? atoi(argv[1]) : 0;
}
