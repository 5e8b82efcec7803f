// Marks for code that is compiled for more than one kind of processor.
#pragma once

#if defined(__CUDACC__) || defined(__HIP__)
#define WF_DEVICE __attribute__((device, always_inline)) inline
#define WF_HOST_DEVICE __attribute__((host, device, always_inline)) inline
#define WF_PRAGMA(...) _Pragma(#__VA_ARGS__)
#define WF_UNROLL _Pragma("unroll")
#define WF_UNROLL_BY(count) WF_PRAGMA(unroll(count))
#else
#define WF_DEVICE inline
#define WF_HOST_DEVICE inline
#define WF_UNROLL
#define WF_UNROLL_BY(count)
#endif

#define WF_NO_UNROLL WF_UNROLL_BY(1)
