// Marks for code that is compiled for more than one kind of processor.
#pragma once

#ifdef __CUDACC__
#define WF_DEVICE __device__ __forceinline__
#define WF_HOST_DEVICE __host__ __device__ __forceinline__
#define WF_UNROLL _Pragma("unroll")
#define WF_NO_UNROLL _Pragma("unroll 1")
#else
#define WF_DEVICE inline
#define WF_HOST_DEVICE inline
#define WF_UNROLL
#define WF_NO_UNROLL
#endif
