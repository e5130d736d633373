// One call of each kind, each with its own sizes. With an argument, that many products of about a millisecond instead.
#include <cublasLt.h>
#include <cublas_v2.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

__global__ void own(float* x) { x[threadIdx.x] = x[threadIdx.x] * x[0] + 1; }

template <class T> T* zeros() {
  T* memory;
  cudaMalloc(&memory, 1 << 28);
  cudaMemset(memory, 0, 1 << 28);
  return memory;
}

int main(int argc, char** argv) {
  const auto N = CUBLAS_OP_N, T = CUBLAS_OP_T;
  double *a = zeros<double>(), *b = zeros<double>(), *c = zeros<double>(), one = 1, zero = 0;
  float *x = (float*)a, *y = (float*)b, *z = (float*)c, onef = 1, zerof = 0;
  cublasHandle_t handle;
  cublasCreate(&handle);
  if (argc > 1) {
    const int n = argc > 2 ? atoi(argv[2]) : 3072;
    auto products = [&](int count) {
      for (int i = 0; i < count; i++) cublasDgemm(handle, N, N, n, n, n, &one, a, n, b, n, &zero, c, n);
      cudaDeviceSynchronize();
    };
    products(1);
    auto start = std::chrono::steady_clock::now();
    products(atoi(argv[1]));
    printf("%f\n", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    return 0;
  }
  cublasDgemm(handle, N, N, 2048, 1024, 512, &one, a, 2048, b, 512, &zero, c, 2048);
  own<<<1, 32>>>(z);
  cublasSgemm(handle, T, N, 640, 320, 160, &onef, x, 160, y, 160, &zerof, z, 640);
  cublasSgemm(handle, N, N, 0, 320, 160, &onef, x, 160, y, 160, &zerof, z, 640);
  cublasSgemm(handle, N, N, 32, 32, 65536, &onef, x, 32, y, 65536, &zerof, z, 32);
  cublasSgemm(handle, N, N, 4096, 1, 1024, &onef, x, 4096, y, 1024, &zerof, z, 4096);
  cublasGemmEx(handle, N, T, 1024, 768, 256, &onef, a, CUDA_R_16BF, 1024, b, CUDA_R_16BF, 768, &zerof, c, CUDA_R_16BF,
               1024, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  cublasDgemmStridedBatched(handle, N, N, 128, 64, 32, &one, a, 128, 4096, b, 32, 2048, &zero, c, 128, 8192, 10);
  double *listed[15], **pointers = zeros<double*>();
  for (int i = 0; i < 15; i++) listed[i] = (i < 5 ? a : i < 10 ? b : c) + i * 65536;
  cudaMemcpy(pointers, listed, sizeof listed, cudaMemcpyHostToDevice);
  cublasDgemmBatched(handle, N, N, 96, 48, 24, &one, pointers, 96, pointers + 5, 24, &zero, pointers + 10, 96, 5);
  cuDoubleComplex complex_one = {1, 0};
  auto *u = (cuDoubleComplex*)a, *w = (cuDoubleComplex*)c;
  cublasZgemm(handle, N, N, 256, 192, 128, &complex_one, u, 256, u, 128, &complex_one, w, 256);

  cublasLtHandle_t lt;
  cublasLtMatmulDesc_t product;
  cublasLtMatrixLayout_t left, right, result;
  cublasLtCreate(&lt);
  cublasLtMatmulDescCreate(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  cublasLtMatrixLayoutCreate(&left, CUDA_R_16F, 1536, 384, 1536);
  cublasLtMatrixLayoutCreate(&right, CUDA_R_16F, 384, 896, 384);
  cublasLtMatrixLayoutCreate(&result, CUDA_R_16F, 1536, 896, 1536);
  cublasLtMatmul(lt, product, &onef, a, left, b, right, &zerof, c, result, c, result, nullptr, nullptr, 0, 0);

  cublasDsyrk(handle, CUBLAS_FILL_MODE_LOWER, N, 1000, 500, &one, a, 1000, &zero, c, 1000);
  cublasDtrsm(handle, CUBLAS_SIDE_LEFT, CUBLAS_FILL_MODE_LOWER, N, CUBLAS_DIAG_UNIT, 2000, 700, &one, a, 2000, c, 2000);
  cublasDgemv(handle, N, 3000, 900, &one, a, 3000, b, 1, &zero, c, 1);
  cublasDaxpy(handle, 100000, &one, a, 1, c, 1);
  cublasDdot(handle, 50000, a, 1, b, 1, &zero), zero = 0;

  std::thread([&] {
    cublasHandle_t other;
    cublasCreate(&other);
    cublasSetMathMode(other, CUBLAS_TF32_TENSOR_OP_MATH);
    cublasSgemm(other, N, N, 1280, 512, 448, &onef, x, 1280, y, 448, &zerof, z, 1280);
  }).join();

  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cudaStreamCreate(&stream);
  cublasSetStream(handle, stream);
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  cublasDgemm(handle, N, N, 704, 576, 192, &one, a, 704, b, 192, &zero, c, 704);
  cudaStreamEndCapture(stream, &graph);
  cudaGraphInstantiate(&replay, graph, 0);
  for (int i = 0; i < 2; i++) cudaGraphLaunch(replay, stream);
  return cudaDeviceSynchronize() != cudaSuccess;
}
